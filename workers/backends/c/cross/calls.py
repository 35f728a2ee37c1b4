"""How a launch's arguments reach the entry: as 8 bytes each, to a generated C function.

The cross compiler thereby applies the processor's calling convention.
"""

from collections.abc import Sequence
from typing import Any

from workers.backends.base import Argument, Number
from workers.backends.structs import Nesting

POINTER = "pointer"
_C_NAMES = {POINTER: "void *", "bool": "_Bool", "float32": "float", "float64": "double"}
_MEMBERS = {POINTER: "pointer", "float32": "single", "float64": "wide"}
_CALLER = """\
#include <stdint.h>
typedef union {{ void *pointer; float single; double wide; uint64_t integer; }} slot;
{types}void call(void (*entry)(void), slot *a) {{
    {store}(({returned} (*)({parameters}))entry)({values});
}}
"""


def kinds_of(args: Sequence[Argument]) -> tuple[str, ...]:
    return tuple(each.ctype if isinstance(each, Number) else POINTER for each in args)


def caller_source(kinds: Sequence[str], returned: str | None, nesting: Nesting | None) -> str:
    """With `returned`, the last argument is the place for the entry's return value."""
    passed = kinds[:-1] if returned else kinds
    types: list[str] = []

    def typed(item: Any) -> tuple[str, str]:
        """A parameter's type and value. Compound literals live until the function returns."""
        if isinstance(item, int):
            return _c_name(passed[item]), f"a[{item}].{_MEMBERS.get(passed[item], 'integer')}"
        names, values = zip(*map(typed, item[1:]), strict=True)
        fields = "".join(f"{name} field{at}; " for at, name in enumerate(names))
        types.append(f"struct s{len(types)} {{ {fields}}};\n")
        name = f"struct s{len(types) - 1}"
        value = f"({name}){{{', '.join(values)}}}"
        return ("void *", f"&{value}") if item[0] == "pointer" else (name, value)

    parameters = list(map(typed, nesting or range(len(passed))))
    return _CALLER.format(
        store=f"*({_c_name(returned)} *)a[{len(passed)}].pointer = " if returned else "",
        returned=_c_name(returned) if returned else "void",
        types="".join(types),
        parameters=", ".join(name for name, _ in parameters) or "void",
        values=", ".join(value for _, value in parameters),
    )


def _c_name(kind: str) -> str:
    return _C_NAMES.get(kind) or f"{kind}_t"
