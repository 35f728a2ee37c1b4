"""From kernels to results: select, place, schedule. `execute.py` has a run from top to bottom."""
