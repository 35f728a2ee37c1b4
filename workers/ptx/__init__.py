"""Runs PTX on the CPU, and reports the races and stray accesses that a card would hide.

docs/emulation.md says what is checked, and what is not modelled.
"""

from workers.ptx.allocations import Allocation
from workers.ptx.errors import Fault, FaultKind, InvalidLaunch, InvalidPtx, Unsupported
from workers.ptx.module import Module
from workers.ptx.syntax import Signature

__all__ = [
    "Allocation",
    "Fault",
    "FaultKind",
    "InvalidLaunch",
    "InvalidPtx",
    "Module",
    "Signature",
    "Unsupported",
]
