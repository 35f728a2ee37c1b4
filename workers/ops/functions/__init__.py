"""Any function or module as an op, from its reference and one example.

The driver runs `inference` once, and ships its findings as a `FunctionSpec`, which `op` turns into
an op. `calls` is the candidate's side.
"""
