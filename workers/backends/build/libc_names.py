"""Lets a kernel be called `exp` or `tanh`, as its op is, and still call the library's function.

A header turns each such name into a macro that counts its arguments. With as many as the C
library's function takes, the name stays. With more it is the kernel's, and gets a prefix.
"""

import re
from collections.abc import Iterable

PREFIX = "orchestrate_"
HEADER = "orchestrate_names.h"
MAX_ARGUMENTS = 32

_NAMES_BY_ARITY = {
    1: "abs acos acosh asin asinh atan atanh cbrt ceil cos cosh erf erfc exp exp10 exp2 expm1 fabs "
    "floor gamma isfinite isinf isnan lgamma log log10 log1p log2 logb nearbyint rint round "
    "signbit sin sinh sqrt tan tanh tgamma trunc",
    2: "atan2 copysign div fdim fmax fmin fmod frexp hypot ldexp modf nextafter pow remainder",
    3: "fma",
}
ARITY = {name: arity for arity, names in _NAMES_BY_ARITY.items() for name in names.split()}

_ANY_NAME = "|".join(ARITY).encode()
_MENTION = re.compile(rb"\b(%b)\b" % _ANY_NAME)
_DEFINITION = re.compile(rb"void\s+(?:%b)\s*\(" % _ANY_NAME)


def renaming_header(sources: Iterable[bytes], entries: Iterable[str]) -> bytes | None:
    """The renaming header, or None if no function here is named like one of the C library's."""
    text = b"\n".join(sources)
    named = ARITY.keys() & entries
    if not named and not _DEFINITION.search(text):
        return None
    slots = ", ".join(f"_{position}" for position in range(MAX_ARGUMENTS))
    lines = [
        "#pragma GCC system_header",
        "#ifndef _GNU_SOURCE\n#define _GNU_SOURCE\n#endif",
        "#include <math.h>\n#include <stdlib.h>",
        f"#define ORCHESTRATE_PICK({slots}, name, ...) name",
    ]
    for name in sorted(named | {found.decode() for found in _MENTION.findall(text)}):
        # C's `isnan` and its like are macros themselves, with no function behind them.
        lines += [f"#ifdef {name}\n#undef {name}", _macro(name, f"__builtin_{name}")]
        lines += ["#else", _macro(name, name), "#endif"]
    return "".join(f"{line}\n" for line in lines).encode()


def _macro(name: str, library_name: str) -> str:
    choices = [PREFIX + name] * (MAX_ARGUMENTS - ARITY[name]) + [library_name] * ARITY[name]
    return f"#define {name}(...) ORCHESTRATE_PICK(__VA_ARGS__, {', '.join(choices)}, )(__VA_ARGS__)"
