"""Puts a launch's flat arguments into the structs and behind the pointers that `args` asks for.

`repro --save` copies this file, so it imports nothing else of this package.
"""

import ctypes
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

Nesting = Sequence[Any]
"""For each parameter: a flat argument's index, `["struct", *fields]`, or `["pointer", item]`."""


def nest(nesting: Nesting | None, values: Sequence[Any], as_c: Callable[[Any], Any]) -> list[Any]:
    """The parameters. `as_c` makes a ctypes value of a nested one; the others stay as given."""

    def packed(item: Any) -> Any:
        if isinstance(item, int):
            return as_c(values[item])
        kind, *parts = item
        members = list(map(packed, parts))
        if kind == "pointer":
            return ctypes.pointer(members[0])
        return _struct_of(tuple(map(type, members)))(*members)

    if nesting is None:
        return list(values)
    return [values[item] if isinstance(item, int) else packed(item) for item in nesting]


@cache
def _struct_of(types: tuple[Any, ...]) -> Any:
    fields = [(f"field{position}", each) for position, each in enumerate(types)]
    return type("Parameters", (ctypes.Structure,), {"_fields_": fields})
