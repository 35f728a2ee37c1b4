"""Folds drawn values into what the op and the kernel's contract allow, and into their dtype."""

import math
from dataclasses import replace

import numpy as np

from workers.dtypes import TF32, Array, Dtype, find_dtype, round_to
from workers.kernel import Numerics
from workers.ops.op import Domain

FAR = 1024
"""Beyond this many widths of a range, reflecting would lose every digit."""


def narrowed(domain: Domain, name: str, numerics: Numerics, dtype: Dtype) -> Domain:
    """The part of an op's domain that the kernel says it supports."""
    if name in numerics.domain:
        low, high = numerics.domain[name]
        domain = replace(domain, low=max(domain.low, low), high=min(domain.high, high), nan=False)
    if numerics.finite and dtype.kind == "float":
        low, high = max(domain.low, -dtype.largest), min(domain.high, dtype.largest)
        domain = replace(domain, low=low, high=high, nan=False)
    return domain


def fold(values: Array, domain: Domain, dtype: Dtype) -> Array:
    if dtype.kind != "float":
        values = _fold_integers(values, domain)
        return round_to(np.where(values == 0, 1, values) if domain.divisor else values, dtype)
    if not domain.nan:
        values = np.where(np.isnan(values), 1.0, values)
    if domain.low > -math.inf or domain.high < math.inf:
        values = _reflect(values, domain.low, domain.high)
        values = np.clip(values, _inside(domain.low, 1, dtype), _inside(domain.high, -1, dtype))
    return store(np.rint(values) if domain.whole else values, dtype)


def store(values: Array, dtype: Dtype) -> Array:
    """Rounded to the dtype, where only an infinity becomes one."""
    if dtype.kind == "float" and values.size and not np.abs(values).max() <= dtype.largest:
        clipped = np.clip(values, -dtype.largest, dtype.largest)
        values = np.where(np.isinf(values), values, clipped) if dtype.has_infinity else clipped
    return round_to(values, dtype)


def representable(values: Array, dtype: Dtype, numerics: Numerics) -> Array:
    """Without the values that the kernel says it would lose as it loads them."""
    if dtype.kind != "float":
        return values
    smallest = dtype.tiny if numerics.subnormals == "flush" else 0.0
    for spelling in filter(None, (numerics.compute, numerics.operands)):
        narrow = find_dtype(spelling)
        if spelling == numerics.compute and narrow is not TF32 and narrow.unit > dtype.unit:
            values = round_to(store(values.astype(np.float64), narrow).astype(np.float64), dtype)
        if narrow.largest < dtype.largest:
            limit = _inside(narrow.largest, -1, dtype)
            wide = values.astype(np.float64)
            values = round_to(np.where(np.isinf(wide), wide, wide.clip(-limit, limit)), dtype)
        if narrow.smallest_subnormal > dtype.smallest_subnormal:
            smallest = max(smallest, narrow.tiny)
    if smallest:
        values = values.copy()
        values[np.abs(values.astype(np.float64)) < smallest] = 0
    return values


def _reflect(values: Array, low: float, high: float) -> Array:
    """Reflection keeps the variety that clipping would pile up on the ends."""
    width = high - low
    below = values < low
    distance = np.where(below, low - values, values - high)
    if math.isfinite(width) and width > 0:
        wave = width - np.abs(distance % (2 * width) - width)
        inward = np.where(distance > FAR * width, width * (width / distance), wave)
    else:
        inward = distance if width else np.zeros_like(distance)
    return np.where(distance > 0, np.where(below, low + inward, high - inward), values)


def _inside(end: float, direction: int, dtype: Dtype) -> float:
    """The value of the dtype that is nearest to an end of a range without leaving the range."""
    if math.isinf(end):
        return end
    end = min(max(end, -dtype.largest), dtype.largest)
    exponent = max(math.frexp(end)[1] - 1, dtype.min_exponent)
    spacing = math.ldexp(1, exponent - dtype.digits + 1)
    return direction * math.ceil(direction * end / spacing) * spacing


def _fold_integers(values: Array, domain: Domain) -> Array:
    limits = np.iinfo(np.int64)
    low = math.ceil(domain.low) if domain.low > limits.min else int(limits.min)
    high = math.floor(domain.high) if domain.high < limits.max else int(limits.max)
    outside = (values < low) | (values > high)
    if not outside.any():
        return values
    offsets = values % (high - low + 1) if high - low < 2**62 else np.abs(values // 2)
    return np.where(outside, low + offsets if math.isfinite(domain.low) else high - offsets, values)
