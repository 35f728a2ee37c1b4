"""What `orchestrate repro --save` copies: `repro.py`, and one launcher as `launcher.py`.

They import nothing of this package. A native launcher has `load`; an array launcher has
`to_device`, `to_host`, `call` and, if its framework can, `differentiate`.
"""
