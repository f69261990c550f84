"""Turns a JSON Schema into one that llguidance enforces in full, or says why there is none."""
