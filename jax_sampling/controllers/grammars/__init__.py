"""Controllers that hold the output to a grammar, and their use of llguidance."""
