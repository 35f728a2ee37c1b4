"""Calling a kernel: its arguments, and the guarded memory that its tensors lie in."""
