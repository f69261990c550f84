"""Runs controllers beside a model: on worker threads, within limits, and into arrays for a draw."""
