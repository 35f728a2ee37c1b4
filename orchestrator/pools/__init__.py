"""Pools of workers: local processes, or Ray actors. `base.py` is the interface."""
