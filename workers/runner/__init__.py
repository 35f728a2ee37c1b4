"""Takes one case from its description to its result, in this process. Start at `runner.py`."""
