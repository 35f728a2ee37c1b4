"""Calls a built kernel on a case's inputs, in guarded memory, and checks what it touched.

`runner` asks for each launch, and hands the outputs to `oracle`. Start at `caller.py`.
"""
