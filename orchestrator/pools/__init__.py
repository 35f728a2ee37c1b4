"""Where workers come from: this machine's own processes, or Ray. `base.py` is the interface."""
