"""Arithmetic on exact values that carry the errors a right kernel may have. Needs only NumPy.

Every function here charges the roundings of the compute type. A front end adds the rounding to a
node's own dtype, with `Bounded.rounded`.
"""
