"""Says what the wrong elements of one output have in common: their place, inputs and error."""

import math
from collections.abc import Iterator, Mapping

import numpy as np

from workers.model.dtypes import BFLOAT16, FLOAT16, FLOAT32, Array, Dtype

MIN_EVIDENCE = 4
"""Fewer wrong elements than this share too much by chance."""


def describe_place(wrong: Array, shape: tuple[int, ...], dims: tuple[str, ...]) -> str | None:
    """`wrong` holds flat indices into `shape`, and `dims` names its axes."""
    if wrong.size == math.prod(shape):
        return "every element" if wrong.size > 1 else None
    clauses = [
        clause
        for positions, size, dim in zip(np.unravel_index(wrong, shape), shape, dims, strict=True)
        if (clause := _along_axis(np.unique(positions), size, dim, wrong.size))
    ] if shape else []  # fmt: skip
    return f"only {' and '.join(clauses)}" if clauses else None


def _along_axis(hit: Array, size: int, dim: str, count: int) -> str | None:
    first, last = int(hit[0]), int(hit[-1])
    rest = size - first
    if hit.size == size:
        return None
    is_dense = 2 * hit.size > rest
    tile = max(1 << rest.bit_length(), 4)
    if first and is_dense and first % tile == 0:
        return f"the last {dim} mod {tile} elements ({rest} of {size})"
    if hit.size == 1 and first in (0, size - 1) and (count > 1 or size >= MIN_EVIDENCE):
        return f"the {'last' if first else 'first'} index along {dim}"
    is_telling = hit.size == rest or (is_dense and first >= MIN_EVIDENCE**2)
    if first and is_telling and hit.size >= min(MIN_EVIDENCE, size - 1):
        return f"from index {first} on along {dim}"
    if hit.size == last + 1 >= MIN_EVIDENCE:
        return f"the first {hit.size} indices along {dim}"
    step = int(np.gcd.reduce(np.diff(hit))) if hit.size >= 2 * MIN_EVIDENCE else 1
    return f"indices that are {first % step} mod {step} along {dim}" if step > 1 else None


def describe_inputs(
    wrong: Array, inputs: Mapping[str, Array], dtypes: Mapping[str, Dtype]
) -> str | None:
    """`inputs` are flat, and line up with the output."""
    for name, stored in inputs.items():
        values = stored.astype(np.float64)
        suffix = f" in {name}" if len(inputs) > 1 else ""
        for words, members in _classes(values, dtypes[name]):
            if members[wrong].all() and not members.all():
                return f"only {words} inputs{suffix}"
    if len(inputs) > 1:
        first, second, *_ = inputs.values()
        if (first[wrong] == second[wrong]).all() and (first != second).any():
            return f"only where {' == '.join(list(inputs)[:2])}"
    for name, stored in inputs.items():
        if clause := _range_of(wrong, stored.astype(np.float64), name):
            return clause
    return None


def _classes(values: Array, dtype: Dtype) -> Iterator[tuple[str, Array]]:
    yield "NaN", np.isnan(values)
    yield "infinite", np.isinf(values)
    yield "NaN and infinite", ~np.isfinite(values)
    yield "zero", values == 0
    if dtype.kind == "float":
        yield "subnormal", (np.abs(values) < dtype.tiny) & (values != 0)


def _range_of(wrong: Array, values: Array, name: str) -> str | None:
    """The tightest range that holds the wrong elements, if they make up most of it."""
    hit = values[wrong]
    if wrong.size < 2 or np.isnan(hit).any():
        return None
    sizes, hit_sizes = np.abs(values), np.abs(hit)
    ranges = {
        f"{name} == {hit[0]:.9g}": values == hit[0],
        f"{name} >= {hit.min():.6g}": values >= hit.min(),
        f"{name} <= {hit.max():.6g}": values <= hit.max(),
        f"|{name}| >= {hit_sizes.min():.6g}": sizes >= hit_sizes.min(),
        f"|{name}| <= {hit_sizes.max():.6g}": sizes <= hit_sizes.max(),
    }
    counts = {text: int(inside.sum()) for text, inside in ranges.items() if inside[wrong].all()}
    text = min(counts, key=counts.__getitem__)
    is_telling = counts[text] <= 1.5 * wrong.size and counts[text] < 0.9 * values.size
    return f"only where {text}" if is_telling else None


def describe_errors(got: Array, value: Array, dtype: Dtype) -> str | None:
    """Both hold the wrong elements only, as floats."""
    if np.isnan(value).all():
        return "NaN is lost"
    if np.isnan(got).all():
        return "NaN where there should be none"
    if np.isinf(got).all() and np.isfinite(value).all():
        return "an infinity where the result is finite"
    if not got.any():
        subnormal = dtype.kind == "float" and (np.abs(value) < dtype.tiny).all()
        return "subnormal results are flushed to zero" if subnormal else "they are 0"
    if (got == -value).all():
        return "the sign is wrong"
    if dtype.kind != "float":
        return "off by one" if (np.abs(got - value) == 1).all() else None
    if got.size < MIN_EVIDENCE or not (np.isfinite(got) & np.isfinite(value)).all():
        return None
    return _describe_size(got, value, dtype)


def _describe_size(got: Array, value: Array, dtype: Dtype) -> str | None:
    ratios = got / value
    factor = float(np.median(ratios))
    if value.min() < value.max() and np.abs(ratios - factor).max() < abs(factor - 1) / 16:
        return f"{factor:.6g} times the expected value"
    error = float(np.median(np.abs(ratios - 1)))
    if error <= 2 * dtype.unit:
        is_cut = (np.abs(got) < np.abs(value)).all()
        return "rounded toward zero" if is_cut else "errors of about one ulp"
    for narrow in (FLOAT32, FLOAT16, BFLOAT16):
        if narrow.unit > dtype.unit and narrow.unit / 6 < error <= narrow.unit * 4 / 3:
            return f"errors of {narrow.name} size"
    return (
        f"errors of about {error / (2 * dtype.unit):.0f} ulp" if error < 200 * dtype.unit else None
    )
