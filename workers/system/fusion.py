"""Runs an elementwise NumPy formula as one C loop, once it has been used enough to repay a build.

    @fused
    def hypotenuse(a, b):
        return np.sqrt(a * a + b * b)

The formula is traced, and its loop becomes a ufunc. Every operation rounds as in NumPy, so the
results are the same, and NumPy serves where there is no C compiler or an array is not float64.

A formula takes arrays, numbers, None, bools, and lists or named tuples of them. It may branch only
on the bools and on what is None, and may read no other state. It returns an array or a tuple.
"""

import ctypes
import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cache, wraps
from pathlib import Path
from typing import Any, TypeVar, cast

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from workers.model.result import MachineError
from workers.system.environment import without_secrets
from workers.system.files import cache_dir
from workers.system.hardware import describe_cpu

CALL_ELEMENTS = 1_500
"""NumPy takes as long to start an operation as to do it on this many elements."""
LOAD_AFTER = 2**14
BUILD_AFTER = 2**19
"""The elements that a formula takes in one process before its loop is looked for, or built."""
BUILD_SECONDS = 20

_FLAGS = ["-O3", "-shared", "-fPIC", "-pipe", "-w", "-nostdlib"]
_FLAGS += ["-fno-math-errno", "-fno-trapping-math", "-ffp-contract=off"]
_FLAGS += {"x86_64": ["-march=native", "-mprefer-vector-width=512"]}.get(os.uname().machine, [])

_FLOAT64 = np.dtype(np.float64)
_EXPONENT_BITS = np.int64(0x7FF << 52)
_NUMBERS = {
    **{"add": "{} + {}", "subtract": "{} - {}", "multiply": "{} * {}", "divide": "{} / {}"},
    **{
        "negative": "-{}",
        "square": "{0} * {0}",
        "where": "pick({}, {}, {})",
        "binade": "binade({})",
    },
    **{"absolute": "__builtin_fabs({})", "sqrt": "__builtin_sqrt({})"},
    "copysign": "__builtin_copysign({}, {})",
    "maximum": "pick(({0} > {1}) | ({0} != {0}), {0}, {1})",
    "minimum": "pick(({0} < {1}) | ({0} != {0}), {0}, {1})",
    "fmax": "pick(({0} > {1}) | ({1} != {1}), {0}, {1})",
    "fmin": "pick(({0} < {1}) | ({1} != {1}), {0}, {1})",
}
_TESTS = {
    **{"less": "{} < {}", "greater": "{} > {}", "less_equal": "{} <= {}", "equal": "{} == {}"},
    **{"bitwise_and": "{} & {}", "bitwise_or": "{} | {}", "isnan": "{0} != {0}"},
    "isinf": "__builtin_fabs({}) == __builtin_inf()",
    "isfinite": "__builtin_fabs({}) < __builtin_inf()",
}
_LOOP = """
enum {{ RUN = 256, ARRAYS = {arrays}, INPUTS = {inputs}, ALL = {operands} }};

typedef union {{ double number; long long bits; }} Both;

/* gcc turns chains of `?:` into branches that it then cannot vectorise. */
static inline double pick(long long test, double yes, double no) {{
    Both a = {{yes}}, b = {{no}};
    a.bits = (a.bits & -test) | (b.bits & ~-test);
    return a.number;
}}

static inline double binade(double x) {{
    Both each = {{x}};
    each.bits &= 0x7FFLL << 52;
    return each.number;
}}

__attribute__((noinline)) static void formula(long n, {parameters}) {{
    for (long i = 0; i < n; i++) {{
        {body}
    }}
}}

/* Operands that are broadcast or strided go through a buffer, so that the formula is vectorised. */
void loop(char **at, const long *size, const long *step, void *unused) {{
    double buffer[ALL][RUN], *p[ALL];
    for (long done = 0; done < *size; done += RUN) {{
        long n = *size - done < RUN ? *size - done : RUN;
        for (int k = 0; k < ALL; k++) {{
            char *start = at[k] + done * step[k];
            int is_number = k < INPUTS && !(ARRAYS >> k & 1);
            p[k] = step[k] == 8 || is_number ? (double *)start : buffer[k];
            if (k < INPUTS && p[k] == buffer[k] && (step[k] || !done))
                for (long i = 0; i < n; i++) p[k][i] = *(volatile double *)(start + i * step[k]);
        }}
        formula(n, {arguments});
        for (int k = INPUTS; k < ALL; k++)
            for (long i = 0; p[k] == buffer[k] && i < n; i++)
                *(volatile double *)(at[k] + (done + i) * step[k]) = p[k][i];
    }}
}}
"""

Formula = TypeVar("Formula", bound=Callable[..., Any])


class _Traced(NDArrayOperatorsMixin):
    """One element of an array, as a C expression."""

    dtype = _FLOAT64

    def __init__(self, lines: list[str], text: str) -> None:
        self.lines, self.text = lines, text

    def apply(self, name: str, operands: Sequence[Any]) -> "_Traced":
        kind, pattern = ("_Bool", _TESTS[name]) if name in _TESTS else ("double", _NUMBERS[name])
        variable = f"t{len(self.lines)}"
        self.lines.append(f"{kind} {variable} = {pattern.format(*map(_text, operands))};")
        return _Traced(self.lines, variable)

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **keywords: Any) -> Any:
        assert method == "__call__"
        assert not keywords
        return self.apply(ufunc.__name__, operands)

    def __array_function__(self, function: Any, types: Any, arguments: Any, keywords: Any) -> Any:
        return self.apply(function.__name__, arguments)

    def __bool__(self) -> bool:
        raise TypeError("a fused formula cannot branch on a number")


def _text(operand: Any) -> str:
    if isinstance(operand, _Traced):
        return operand.text
    return f"({float(operand).hex().replace('inf', '__builtin_inf()')})"


def binade(x: Any) -> Any:
    """The largest power of two up to |x|, for normal float64 values."""
    if isinstance(x, _Traced):
        return x.apply("binade", [x])
    return (np.asarray(x).view(np.int64) & _EXPONENT_BITS).view(np.float64)


@dataclass(slots=True)
class _Variant:
    """A formula for one pattern of arguments."""

    used: int = 0
    next_try: float = LOAD_AFTER
    ufunc: Any = None
    gather: Callable[[Any], Any] | None = None
    """Makes the formula's kind of tuple from the ufunc's."""


class _Unfit(Exception):
    """An argument is of a type that no loop takes."""


def fused(formula: Formula) -> Formula:
    variants: dict[Hashable, _Variant] = {}

    @wraps(formula)
    def call(*arguments: Any) -> Any:
        operands: list[Any] = []
        try:
            pattern = _pattern(arguments, operands)
        except _Unfit:
            return formula(*arguments)
        variant = variants.get(pattern) or variants.setdefault(pattern, _Variant())
        if variant.ufunc is None:
            variant.used += CALL_ELEMENTS + getattr(operands[0], "size", 1)
            if variant.used >= variant.next_try:
                _prepare(variant, formula, arguments)
            if variant.ufunc is None:
                return formula(*arguments)
        results = variant.ufunc(*operands)
        return variant.gather(results) if variant.gather else results

    return cast(Formula, call)


def _pattern(arguments: Sequence[Any], operands: list[Any]) -> Hashable:
    """What decides the loop's text. It collects the operands on its way."""
    kinds: list[Any] = []
    for each in arguments:
        kind = type(each)
        if (kind is np.ndarray and each.dtype == _FLOAT64) or kind is np.float64:
            operands.append(each)
            kinds.append("array")
        elif kind is float or kind is int:
            operands.append(float(each))
            kinds.append("number")
        elif each is None or kind is bool:
            kinds.append(each)
        elif isinstance(each, (tuple, list)):
            kinds.append(_pattern(each, operands))
        else:
            raise _Unfit
    return tuple(kinds)


def _prepare(variant: _Variant, formula: Callable[..., Any], arguments: Sequence[Any]) -> None:
    lines: list[str] = []
    are_arrays: list[bool] = []

    def traced(each: Any) -> Any:
        if each is None or type(each) is bool:
            return each
        if isinstance(each, tuple | list):
            return getattr(each, "_make", list)(map(traced, each))
        name, is_array = f"p{len(are_arrays)}", type(each) not in (float, int)
        are_arrays.append(is_array)
        lines.append(f"double {name}_i = {name}{'[i]' * is_array};")
        return _Traced(lines, f"{name}_i")

    returned = formula(*map(traced, arguments))
    results = returned if isinstance(returned, tuple) else (returned,)
    inputs = len(are_arrays)
    lines += [f"p{inputs + at}[i] = {_text(each)};" for at, each in enumerate(results)]
    stars = ["*restrict " * each for each in are_arrays + [True] * len(results)]
    source = _LOOP.format(
        arrays=sum(each << at for at, each in enumerate(are_arrays)),
        inputs=inputs,
        operands=len(stars),
        parameters=", ".join(f"double {star}p{at}" for at, star in enumerate(stars)),
        arguments=", ".join(f"{'' if star else '*'}p[{at}]" for at, star in enumerate(stars)),
        body="\n        ".join(lines),
    )
    may_build = variant.used >= BUILD_AFTER
    variant.next_try = float("inf") if may_build else BUILD_AFTER
    if library := _library(source, may_build):
        variant.ufunc = _as_ufunc(library, inputs, len(results))
        variant.gather = getattr(returned, "_make", None)


@cache
def _machine() -> str:
    model, features = describe_cpu()
    return repr((_FLAGS, model, sorted(features)))


def _library(source: str, may_build: bool) -> ctypes.CDLL | None:
    """From the cache. None for whatever goes wrong, since NumPy can do the work."""
    try:
        path = cache_dir() / "loops" / hashlib.sha256((_machine() + source).encode()).hexdigest()
        if not path.exists() and may_build and shutil.which("cc"):
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=path.parent) as draft:
                subprocess.run(
                    ["cc", *_FLAGS, "-x", "c", "-", "-o", built := Path(draft, "loop.so")],
                    input=source.encode(),
                    env=without_secrets(),
                    capture_output=True,
                    timeout=BUILD_SECONDS,
                    check=True,
                )
                built.replace(path)
        return ctypes.CDLL(str(path))
    except (OSError, MachineError, subprocess.SubprocessError):
        return None


_kept: list[Any] = []
"""What the ufuncs point to."""


def _as_ufunc(library: ctypes.CDLL, inputs: int, outputs: int) -> Any:
    loops = (ctypes.c_void_p * 1)(ctypes.cast(library.loop, ctypes.c_void_p))
    data, types = (ctypes.c_void_p * 1)(), bytes([_FLOAT64.num]) * (inputs + outputs)
    _kept.append((library, loops, data, types, name := b"fused"))
    no_identity = -1
    return _ufunc_maker()(loops, data, types, 1, inputs, outputs, no_identity, name, None, 0)


@cache
def _ufunc_maker() -> Any:
    """`PyUFunc_FromFuncAndData`, from its fixed place in the table of NumPy's C interface."""
    address, number = ctypes.c_void_p, ctypes.c_int
    opened = ctypes.PYFUNCTYPE(ctypes.POINTER(address), ctypes.py_object, ctypes.c_char_p)
    capsule = sys.modules["numpy._core._multiarray_umath"]._UFUNC_API
    table = opened(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, None)
    parameters = *[address] * 3, *[number] * 4, address, address, number
    return ctypes.PYFUNCTYPE(ctypes.py_object, *parameters)(table[1])
