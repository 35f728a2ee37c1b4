"""Error bounds for sums, whatever the order in which a kernel adds the terms.

No term passes through more than k additions, so to first order the error is at most k·u·Σ|terms|.
That is loose for long sums, so two tighter checks join it: small whole numbers must add exactly,
and independent errors must grow like √k (`ErrorBound.typical`).
"""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from workers.model.bound import EXACT, ErrorBound
from workers.model.dtypes import Array
from workers.ops.bounds import finite_abs, is_whole
from workers.ops.op import Values

SUM_BOUND = "k·Σ|terms|, the worst case of any order; 0 for small whole numbers"

TYPICAL_MARGIN = 2.0
"""A sequential sum, the worst order, has an RMS error near u·√(k·(Σterms² + sum²)) / 4."""
MATRIX_UNIT_DEPTH = 16
"""Matrix units add this many narrow products at once, and truncate instead of rounding."""


def sum_bound(
    values: Values,
    total: Array,
    magnitude: Array,
    count: Array | float,
    *,
    squares: Array | None = None,
    whole: bool = False,
) -> ErrorBound:
    """The bound of `total`, a sum whose finite terms have Σ|terms| = `magnitude`.

    `count` is the number of terms plus the roundings within one term. `whole` says that all terms
    are whole and computed exactly. `squares` is Σterms²: give it only if, on normal inputs, the
    terms have either sign, because the errors of a sum of one sign are not independent.
    """
    compute = values.compute
    scale = count * magnitude
    # Σ|terms| bounds every partial sum in every order. A NaN total is NaN regardless.
    overflows = magnitude + compute.unit * scale > compute.largest
    if whole:  # Up to 1/u, every partial sum is a whole number that the type holds.
        scale = np.where(magnitude <= 1 / compute.unit, 0, scale)
    typical = None
    if squares is not None:
        typical = TYPICAL_MARGIN * np.sqrt(count * (squares + total * total))
    return ErrorBound(
        scale=scale,
        underflow=count,
        terms=magnitude,
        typical=typical,
        unjudged=overflows & ~np.isnan(total),
    )


def terms_bound(values: Values, terms: Array, axis: int, *, roundings: int = 0) -> ErrorBound:
    """The bound of `terms.sum(axis)`, where each term has been rounded `roundings` times."""
    if terms.dtype.kind != "f":
        return EXACT
    size = finite_abs(terms)
    return sum_bound(
        values,
        terms.sum(axis),
        size.sum(axis),
        terms.shape[axis] + roundings,
        squares=(size * size).sum(axis),
        whole=is_whole(terms),
    )


def products_bound(
    values: Values,
    total: Array,
    combine: Callable[[Array, Array], Array],
    a: Array,
    b: Array,
    count: int,
) -> ErrorBound:
    """The bound of `total = combine(a, b)`, whose elements are sums of `count` products."""
    if total.dtype.kind != "f":
        return EXACT
    # A bound needs no long double, whose products do not run on BLAS.
    size_a, size_b = (finite_abs(x).astype(np.float64, copy=False) for x in (a, b))
    bound = sum_bound(
        values,
        total,
        combine(size_a, size_b),
        count + 1,
        squares=combine(size_a * size_a, size_b * size_b),
        whole=is_whole(a, b),
    )
    return on_matrix_units(values, bound, count)


def on_matrix_units(values: Values, bound: ErrorBound, count: int) -> ErrorBound:
    """Widens the bound of `count` products for narrow operands, which a matrix unit may add."""
    if bound.typical is None or all(d.size >= values.compute.size for d in values.dtypes.values()):
        return bound
    # Truncation errs to one side, so it grows faster with the count than rounding does.
    return replace(bound, typical=bound.typical * (1 + math.sqrt(count) / MATRIX_UNIT_DEPTH))


def scattered_bound(
    values: Values, total: Array, add_up: Callable[[Array], Array], terms: Array, roundings: int = 0
) -> ErrorBound:
    """The bound of `total = add_up(terms)`, whose elements have differing numbers of terms."""
    if total.dtype.kind != "f":
        return EXACT
    size = finite_abs(terms).astype(np.float64, copy=False)
    count = add_up(np.ones_like(size)) + roundings
    return sum_bound(values, total, add_up(size), count, whole=not roundings and is_whole(terms))
