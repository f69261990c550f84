"""Requests and their sequences, from admission to their end, and the choice of which ones run."""
