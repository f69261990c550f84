"""Runnable examples. Each is run by the tests."""
