"""Speculative decoding: the drafters, and their part in a step."""
