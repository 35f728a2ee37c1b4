"""One case from its description to its result. `runner.py` is the way in."""
