"""Quantised formats: how one is declared, stored and decoded, and when a quantiser is right.

`repro --save` copies this folder beside its script, so it needs only NumPy and ml_dtypes, and its
imports are relative.
"""
