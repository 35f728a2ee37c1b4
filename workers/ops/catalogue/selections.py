"""Ops that pick elements by order: extremes, top-k and sorts. NaN sorts above every number."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from workers.model.bound import EXACT, ErrorBound
from workers.model.case import Shape
from workers.model.dtypes import Array
from workers.ops import inputs
from workers.ops.bounds.inexact import STEP
from workers.ops.op import Attr, Draw, Op, Values

ANY_TIE = "exact; equal elements may come in any order"


def _peaks(draw: Draw, rows: int, k: int) -> Array:
    """Rows with up to three copies of each extreme, so that lanes and blocks tie."""
    values = draw.rng.integers(2, 100, (rows, k))
    np.put_along_axis(values, draw.rng.integers(k, size=(rows, 6)), [1, 101] * 3, 1)
    return values


def _lone(draw: Draw, rows: int, k: int) -> Array:
    """Rows with one maximum, or in the second half one minimum, at `spike_columns`."""
    values = draw.rng.integers(2, 100, (rows, k))
    half = (rows + 1) // 2
    columns = np.resize(inputs.spike_columns(draw, half, k), rows)
    values[np.arange(rows), columns] = np.where(np.arange(rows) < half, 101, 1)
    return values


def _close(draw: Draw, rows: int, k: int) -> Array:
    """Rows of adjacent values, which a comparison in a narrower type takes for ties."""
    dtype, steps = draw.dtypes["x"], draw.rng.integers(0, 8, (rows, k))
    if dtype.kind == "float":
        return 1 + 2 * dtype.unit * steps
    return int(np.iinfo(dtype.numpy).max) - steps


_PROFILES = {
    "peaks": inputs.along_rows(_peaks),
    "lone": inputs.along_rows(_lone),
    "close": inputs.along_rows(_close),
}


def _shares_bound(v: Values) -> ErrorBound:
    """Tied elements may share the gradient in any way, as long as the shares add up to it."""
    tied, dy = v.x == v.y[:, None], v.dy[:, None]
    dtype = v.dtypes["dx"]
    slack = 2 * STEP * dtype.unit * (np.abs(dy) + tied.sum(1, keepdims=True) * dtype.tiny)

    def shares_add_up(dx: Array) -> Array:
        shares = np.where(tied, dx, 0)
        whole = np.abs(shares.sum(1, keepdims=True) - dy) <= slack
        right: Array = tied & whole & (shares * dy >= 0)
        return right

    return replace(EXACT, unjudged=np.isnan(v.y)[:, None], also_right=shares_add_up)


def _shares(v: Values) -> Array:
    tied = v.x == v.y[:, None]
    return np.where(tied, v.dy[:, None] / tied.sum(1, keepdims=True), 0)


def _extreme(
    name: str, word: str, pick: Callable[..., Array], find: Callable[..., Array]
) -> list[Op]:
    common = Op(
        name=name,
        signature="x[*m,k,*n] -> y[*m,*n]",
        summary=f"the {word} element along an axis; NaN if there is one",
        reference=lambda x: pick(x, axis=1),
        where=("k > 0",),
        kinds=("float", "int"),
        own_profiles=_PROFILES,
        extra_cases=inputs.long_rows("lone", "peaks") + inputs.split_rows("negative"),
    )
    return [
        replace(common, differentiable=("x",), gradient=_shares, gradient_error=_shares_bound),
        replace(
            common,
            name=f"arg{name[1:]}",
            signature="x[*m,k,*n] -> y[*m,*n]:int64",
            summary=f"where the first {word} element along an axis is, or the first NaN",
            reference=lambda x: find(x, axis=1),
        ),
    ]


def _order(x: Array, descending: bool) -> Array:
    """An argsort that is stable in both directions."""
    if not descending:
        return np.argsort(x, axis=1, kind="stable")
    order: Array = x.shape[1] - 1 - np.argsort(x[:, ::-1], axis=1, kind="stable")[:, ::-1]
    return order


def _sorted(x: Array, descending: bool, top: int | None = None) -> tuple[Array, Array]:
    order = _order(x, descending)[:, :top]
    return np.take_along_axis(x, order, 1), order


def _sorted_bound(v: Values) -> tuple[ErrorBound, ErrorBound]:
    def points_at_equal(indices: Array) -> Array:
        inside = (indices >= 0) & (indices < v.k)
        safe = np.where(inside, indices, 0).astype(np.int64)
        found = np.take_along_axis(v.x, safe, 1)
        flat = safe + v.k * np.arange(v.m)[:, None]
        once = np.bincount(flat[inside], minlength=v.x.size)[flat] == 1
        right: Array = inside & once & ((found == v.y) | (np.isnan(found) & np.isnan(v.y)))
        return right

    return EXACT, replace(EXACT, also_right=points_at_equal)


def _sorted_gradient(v: Values) -> Array:
    dx: Array = np.zeros_like(v.x)
    np.put_along_axis(dx, v.indices, v.dy, 1)
    return dx


def _sorted_gradient_bound(v: Values) -> ErrorBound:
    def same_within_ties(dx: Array) -> Array:
        """Accepts any permutation of the reference gradient among equal elements of x."""
        mine, theirs = np.lexsort((v.dx, v.x)), np.lexsort((dx, v.x))
        right: Array = np.empty(dx.shape, bool)
        expected = np.take_along_axis(v.dx, mine, 1)
        np.put_along_axis(right, theirs, np.take_along_axis(dx, theirs, 1) == expected, 1)
        return right

    return replace(EXACT, unjudged=np.isnan(v.x), also_right=same_within_ties)


_SORT = Op(
    name="sort",
    signature="x[*m,k] -> y[*m,k], indices[*m,k]:int64",
    summary="the last axis in order, and where each element was; NaN is the largest",
    attrs={"descending": Attr(False, others=(True,))},
    reference=_sorted,
    error=_sorted_bound,
    bound=ANY_TIE,
    kinds=("float", "int"),
    differentiable=("x",),
    gradient=_sorted_gradient,
    gradient_error=_sorted_gradient_bound,
    without=inputs.NO_MASKS,
    own_profiles=_PROFILES | inputs.RISING,
)

OPS = [
    *_extreme("amax", "largest", np.max, np.argmax),
    *_extreme("amin", "smallest", np.min, np.argmin),
    _SORT,
    replace(
        _SORT,
        name="topk",
        signature="x[*m,k] -> y[*m,top], indices[*m,top]:int64",
        summary="the `top` largest of the last axis, largest first, and where they were; NaN leads",
        attrs={"top": Attr(3, others=(1, 17))},
        where=("top >= 0", "k >= top"),
        reference=lambda x, top: _sorted(x, True, top),
        own_profiles=_PROFILES | inputs.RISING | inputs.SPIKES,
        extra_cases=[(Shape((3, 1), attrs={"top": 1}), "normal"), *inputs.long_rows("lone")],
    ),
    Op(
        name="argsort",
        signature="x[*m,k] -> y[*m,k]:int64",
        summary="the indices that sort the last axis stably; NaN is the largest",
        attrs=_SORT.attrs,
        reference=_order,
        kinds=("float", "int"),
        own_profiles=_PROFILES | inputs.RISING,
    ),
]
