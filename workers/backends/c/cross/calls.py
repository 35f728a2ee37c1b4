"""How a launch's arguments reach the entry: as 8 bytes each, to a generated C function.

The cross compiler thereby applies the processor's calling convention.
"""

from collections.abc import Sequence

from workers.backends.base import Argument, Number

POINTER = "pointer"
_C_NAMES = {POINTER: "void *", "bool": "_Bool", "float32": "float", "float64": "double"}
_MEMBERS = {POINTER: "pointer", "float32": "single", "float64": "wide"}
_CALLER = """\
#include <stdint.h>
typedef union {{ void *pointer; float single; double wide; uint64_t integer; }} slot;
void call(void (*entry)(void), slot *a) {{
    {store}(({returned} (*)({parameters}))entry)({values});
}}
"""


def kinds_of(args: Sequence[Argument]) -> tuple[str, ...]:
    return tuple(each.ctype if isinstance(each, Number) else POINTER for each in args)


def caller_source(kinds: Sequence[str], returned: str | None) -> str:
    """With `returned`, the last argument is the place for the entry's return value."""
    passed = kinds[:-1] if returned else kinds
    values = (f"a[{at}].{_MEMBERS.get(kind, 'integer')}" for at, kind in enumerate(passed))
    return _CALLER.format(
        store=f"*({_c_name(returned)} *)a[{len(passed)}].pointer = " if returned else "",
        returned=_c_name(returned) if returned else "void",
        parameters=", ".join(map(_c_name, passed)) or "void",
        values=", ".join(values),
    )


def _c_name(kind: str) -> str:
    return _C_NAMES.get(kind) or f"{kind}_t"
