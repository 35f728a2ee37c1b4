"""From kernels to results: select, plan, schedule. `execute.py` has a run from top to bottom."""
