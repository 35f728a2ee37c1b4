"""Decides which cases a kernel has, and fills their input tensors: the start of a case's life.

`matrix` numbers the cases that `plan` crosses from `edge_shapes` and `profiles`. A case is only a
description until a worker calls `inputs`.
"""
