"""The memory that a kernel may touch."""

from collections.abc import Iterable
from typing import NamedTuple


class Allocation(NamedTuple):
    address: int
    """On the host. The kernel uses the same address."""
    size: int
    label: str
    slack: int = 0
    """How many bytes after the end may be read."""
    writable: bool = True
    whole: int = 0
    """Equal and not 0 for the parts of one tensor, between which a pointer may move."""


def merged(allocations: Iterable[Allocation]) -> list[Allocation]:
    """In order of address. Those that overlap, as views of one tensor do, become one."""
    result: list[Allocation] = []
    for each in sorted(allocations):
        last = result[-1] if result else None
        if last is None or each.address >= last.address + max(last.size, 1):
            result.append(each)
            continue
        end = max(one.address + one.size for one in (last, each))
        readable = max(one.address + one.size + one.slack for one in (last, each))
        label = last.label if last.size >= each.size else each.label
        writable = last.writable or each.writable
        result[-1] = Allocation(last.address, end - last.address, label, readable - end, writable)
    return result
