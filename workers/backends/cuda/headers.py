"""What a CUDA source may take for granted: element types, and the common standard headers.

NVRTC has no host headers. These stand in for the parts of them that device code uses.
"""

import re
from collections.abc import Iterable

from workers.backends.arguments import entries_of
from workers.backends.base import BuildRequest
from workers.backends.build import libc_names
from workers.backends.build.macros import CUDA_TYPES, macros

PRELUDE = "orchestrate_prelude.h"
STANDARD_FOLDER = "orchestrate_include"
ABSENT_FOLDER = "orchestrate_absent"

_BELOW = r"\w[\w.+-]*(?:/\w[\w.+-]*)*"

# `long long` is what libcu++ declares under NVRTC, and a source may include both.
_INTEGERS = {8: "char", 16: "short", 32: "int", 64: "long long"}
_STDINT = "".join(
    f"typedef signed {name} int{bits}_t;\ntypedef unsigned {name} uint{bits}_t;\n"
    f"namespace std {{ using ::int{bits}_t; using ::uint{bits}_t; }}\n"
    for bits, name in _INTEGERS.items()
)
_STDINT += "typedef long long intptr_t;\ntypedef unsigned long long uintptr_t;\n"
# What glibc's headers give every source that nvcc compiles.
_SHORT_NAMES = "typedef unsigned uint;\ntypedef unsigned short ushort;\ntypedef long ssize_t;\n"
_MATHS = (
    "abs fabs fmax fmin fma fmod exp exp2 expm1 log log2 log10 log1p pow sqrt cbrt hypot sin cos "
    "tan asin acos atan atan2 sinh cosh tanh erf erfc lgamma ceil floor trunc round rint copysign "
    "isfinite isinf isnan signbit"
)


def _defines(values: dict[str, str]) -> str:
    return "".join(
        f"#ifndef {name}\n#define {name} ({value})\n#endif\n" for name, value in values.items()
    )


_MATH = "".join(f"namespace std {{ using ::{name}; }}\n" for name in _MATHS.split()) + _defines(
    {
        "INFINITY": "__builtin_bit_cast(float, 0x7f800000)",
        "NAN": "__builtin_bit_cast(float, 0x7fc00000)",
        "HUGE_VALF": "INFINITY",
        "HUGE_VAL": "(double)INFINITY",
        "M_E": "2.71828182845904523536",
        "M_PI": "3.14159265358979323846",
        "M_LN2": "0.69314718055994530942",
        "M_LOG2E": "1.44269504088896340736",
        "M_SQRT2": "1.41421356237309504880",
        "M_SQRT1_2": "0.70710678118654752440",
        "M_2_SQRTPI": "1.12837916709551257390",
    }
)
_FLOAT = _defines(
    {
        "FLT_MAX": "0x1.fffffep127f",
        "FLT_MIN": "0x1p-126f",
        "FLT_EPSILON": "0x1p-23f",
        "DBL_MAX": "0x1.fffffffffffffp1023",
        "DBL_MIN": "0x1p-1022",
        "DBL_EPSILON": "0x1p-52",
    }
)
_LIMITS = _defines(
    {
        "INT_MAX": "0x7fffffff",
        "INT_MIN": "-0x7fffffff - 1",
        "UINT_MAX": "0xffffffffU",
        "LLONG_MAX": "0x7fffffffffffffffLL",
        "LLONG_MIN": "-0x7fffffffffffffffLL - 1",
        "INT32_MAX": "0x7fffffff",
        "INT32_MIN": "-0x7fffffff - 1",
        "UINT32_MAX": "0xffffffffU",
        "INT64_MAX": "0x7fffffffffffffffLL",
        "INT64_MIN": "-0x7fffffffffffffffLL - 1",
    }
)
_STANDARD = {
    "stdint": _STDINT + _LIMITS,
    "inttypes": "#include <stdint.h>\n",
    "math": _MATH,
    "float": _FLOAT,
    "limits": _LIMITS,
    "stdlib": _SHORT_NAMES,
    **dict.fromkeys(("assert", "stdbool", "stddef", "stdio", "string"), ""),  # Built in.
}
FROM_LIBCUXX = ("algorithm", "array", "limits", "tuple", "type_traits", "utility")
_OF_CUB = (
    *(f"block/block_{name}" for name in ("load", "store", "reduce", "scan", "radix_sort")),
    *(f"warp/warp_{name}" for name in ("reduce", "scan")),
)
"""The real cub.cuh has the algorithms that the host starts too."""
_HEADERS = {
    **{f"{name}.h": text for name, text in _STANDARD.items()},
    "cub/cub.cuh": "".join(f"#include <cub/{part}.cuh>\n" for part in _OF_CUB),
    **{f"c{name}": f"#include <{name}.h>\n" for name in _STANDARD},
    **{
        name: f"#include <cuda/std/{name}>\nnamespace std {{ using namespace ::cuda::std; }}\n"
        for name in FROM_LIBCUXX
    },
}
STANDARD_HEADERS = {
    f"{STANDARD_FOLDER}/{name}": f"#pragma once\n{text}".encode() for name, text in _HEADERS.items()
}


def absent(included: Iterable[str]) -> dict[str, bytes]:
    """Empty headers, to be searched last: only host code needs one that NVRTC does not find."""
    return {f"{ABSENT_FOLDER}/{name}": b"" for name in included if re.fullmatch(_BELOW, name)}


def files_with_prelude(request: BuildRequest) -> dict[str, bytes]:
    """The kernel's files, and the header that goes before each source."""
    kernel = request.kernel
    files = dict(kernel.files)
    lines = [
        f"#include <{name}.h>" for name in ("stdint", "stdlib", "math", "cuda_fp16", "cuda_bf16")
    ]
    defined = macros(kernel, request.variant, request.op, CUDA_TYPES)
    lines += [f"#define {name} {text}" for name, text in sorted(defined.items())]
    if header := libc_names.renaming_header(files.values(), entries_of(kernel).values()):
        files[libc_names.HEADER] = header
        lines.append(f'#include "{libc_names.HEADER}"')
    return files | {PRELUDE: "".join(f"{line}\n" for line in lines).encode()}


def renamed(entry: str) -> str:
    """The name that an entry is compiled under: prefixed if it is a maths function's, as `exp`."""
    return libc_names.PREFIX + entry if entry.partition("<")[0] in libc_names.ARITY else entry
