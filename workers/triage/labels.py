"""A case in words, with its values where they are few or mostly equal."""

from collections.abc import Iterator
from itertools import islice

import numpy as np

from workers.cases.matrix import Matrix
from workers.model.case import DEFAULT_LAYOUT, Case
from workers.model.dtypes import Array, Dtype, round_to
from workers.triage.quantised import field_tensors, unpacked
from workers.triage.trials import Tensors, as_tensors, dtype_of

MAX_LISTED = 12
MAX_EXCEPTIONS = 3
MAX_TENSORS = 12
"""A network has hundreds of parameters."""
MAX_DIGITS = 17


def describe(matrix: Matrix, case: Case) -> str:
    parts = [f"shape {list(case.shape.sizes)}"]
    if matrix.op.spec:
        parts = [
            f"{dim} = {size}" for dim, size in zip(matrix.op.dims, case.shape.sizes, strict=True)
        ]
    parts += (f"{name} {list(sizes)}" for name, sizes in (case.shape.operands or {}).items())
    for name, value in case.attrs.items():
        if value != matrix.op.default_attrs.get(name):
            parts.append(f"{name} = {str(value).lower() if isinstance(value, bool) else value}")
    if case.layout != DEFAULT_LAYOUT:
        parts.append(f"{case.layout} layout")
    if case.golden is not None:
        parts.append(f"golden {case.golden}")
    elif case.example is not None:
        parts.append(f"example {case.example}")
    elif case.values is not None:
        shown = _inputs(matrix, case, as_tensors(matrix, case, case.values))
        parts += (_tensor(*each) for each in islice(shown, MAX_TENSORS))
    elif isinstance(case.inputs, str):
        parts.append(f"{case.inputs} inputs")
    else:
        parts += (f"{name} ~ {text}" for name, text in case.inputs.items())
    return ", ".join(parts)


def _inputs(matrix: Matrix, case: Case, tensors: Tensors) -> Iterator[tuple[str, Array, Dtype]]:
    quantised = unpacked(matrix, case, tensors) if matrix.op.logical else {}
    packed = {name + part.suffix for name, each in quantised.items() for part in each.format.parts}
    for name, array in tensors.items():
        if name in quantised:
            yield from field_tensors(name, quantised[name])
        elif name not in packed:
            yield name, array, dtype_of(matrix, name)


def _tensor(name: str, array: Array, dtype: Dtype) -> str:
    if array.size == 0:
        return f"{name} empty"
    bits = array.view(dtype.bits)
    patterns, firsts, counts = np.unique(bits, return_index=True, return_counts=True)
    if array.size <= MAX_LISTED and (patterns.size > 1 or array.size <= 2):
        return f"{name} = {_nested(array, dtype)}"
    usual = counts.argmax()
    others = np.argwhere(bits != patterns[usual])
    if len(others) > MAX_EXCEPTIONS:
        ends = (_number(pick.reduce(array, None), dtype) for pick in (np.fmin, np.fmax))
        return f"{name} from {' to '.join(ends)}"
    text = f"{name} all {_number(array.flat[firsts[usual]], dtype)}"
    but = (f"{name}{at.tolist()} = {_number(array[tuple(at)], dtype)}" for at in others)
    return f"{text} but {' and '.join(but)}" if len(others) else text


def _nested(array: Array, dtype: Dtype) -> str:
    if array.ndim == 0:
        return _number(array[()], dtype)
    return f"[{', '.join(_nested(np.asarray(row), dtype) for row in array)}]"


def _number(value: np.generic | Array, dtype: Dtype) -> str:
    """The fewest digits that give this value of the dtype."""
    if dtype.kind != "float":
        return str(int(value.item()))
    exact = float(np.asarray(value).astype(np.float64))
    for digits in range(MAX_DIGITS):
        short = float(f"{exact:.{digits}e}")
        if round_to(np.asarray(short), dtype) == value:
            return f"{short:.0e}" if digits == 0 and abs(short) >= 1e6 else _plainly(short)
    return str(exact)


def _plainly(number: float) -> str:
    return repr(number).removesuffix(".0")
