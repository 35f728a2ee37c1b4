"""Turning a native kernel's sources into something that loads: macros, compilers, the cache."""
