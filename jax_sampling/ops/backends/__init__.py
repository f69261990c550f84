"""The ways to run a draw. Each gives the same tokens; see `interface.py` and `registry.py`."""
