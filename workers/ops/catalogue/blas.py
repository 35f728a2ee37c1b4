"""The BLAS routines. Each adds to `c`, which a kernel overwrites if it declares `inplace`."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import product

import numpy as np

from workers.model.bound import ErrorBound
from workers.model.case import Shape
from workers.model.dtypes import Array
from workers.ops.bounds import finite_abs, is_whole, overflows, storage
from workers.ops.bounds.inexact import STEP
from workers.ops.bounds.summation import SUM_BOUND, on_matrix_units, products_bound, sum_bound
from workers.ops.inputs import ExtraCases, cancelling_pairs, whole_numbers
from workers.ops.op import Attr, Draw, Op, Values

ALPHA = Attr(2.0, others=(1.0, 0.7, 0.0))
BETA = Attr(-3.0, others=(0.0, 1.0, 1.3))
"""Whole numbers keep sums exact; 0 and 1 have paths of their own; no float32 holds 0.7 or 1.3."""
TRANSPOSE = Attr(False, others=(True,))
SCALED_BOUND = f"{SUM_BOUND}; a 16-bit kernel may round both parts before it adds them"

Combine = Callable[[Array, Array], Array]


def _flipped(x: Array, is_transposed: bool) -> Array:
    return x.T if is_transposed else x


def _times(factor: float, x: Array) -> Array:
    """A factor of 0 means that x is not read."""
    return factor * x if factor else np.zeros_like(x)


def _scaled_bound(
    v: Values, total: Array, combine: Combine, a: Array, b: Array, count: int, c: Array | None
) -> ErrorBound:
    """The bound of `total` = alpha·combine(a, b) + beta·c. Alpha may scale a, b or their sum."""
    size_a, size_b = (finite_abs(x).astype(np.float64, copy=False) for x in (a, b))
    beta = 0.0 if c is None else getattr(v, "beta", 1.0)
    added = finite_abs(c) * abs(beta) if c is not None else np.zeros(())
    unscaled = combine(size_a, size_b)
    bound = sum_bound(
        v,
        total,
        abs(v.alpha) * unscaled + added,
        count + 2 + 2 * STEP,
        squares=v.alpha**2 * combine(size_a * size_a, size_b * size_b) + added * added,
        whole=is_whole(a, b, added, np.array([v.alpha, beta])),
    )
    narrow, gain = storage(v), max(abs(v.alpha), 1)
    # What underflows before it is scaled is magnified by alpha, or else by the other operand.
    reach = gain * (count + 2) + combine(size_a > 0, size_b) + combine(size_a, size_b > 0)
    unjudged = bound.unjudged | overflows(v.compute, gain * unscaled)
    if overflows(v.compute, gain * np.array([size_a.max(initial=0), size_b.max(initial=0)])).any():
        wild_a, wild_b = (overflows(v.compute, gain * x) * 1.0 for x in (size_a, size_b))
        unjudged |= combine(wild_a, np.ones(b.shape)) + combine(np.ones(a.shape), wild_b) > 0
    stored: Array | float = 0.0
    if not v.alpha or narrow is not v.compute:
        exact = combine(a, b)
        stored = abs(v.alpha) * finite_abs(exact) * 2 + added
        unjudged |= overflows(narrow, gain * exact) | overflows(narrow, added)
        unjudged |= ~np.isfinite(exact) & (not v.alpha)  # Not every library skips the product.
    bound = replace(bound, underflow=reach, stored=stored, unjudged=unjudged)
    return on_matrix_units(v, bound, count)


def _scaled_copy_bound(v: Values, dc: Array) -> ErrorBound:
    return ErrorBound(2 * STEP * finite_abs(dc), stored=finite_abs(dc))


def _gemm(
    a: Array, b: Array, c: Array, alpha: float, beta: float, trans_a: bool, trans_b: bool
) -> Array:
    return _times(alpha, _flipped(a, trans_a) @ _flipped(b, trans_b)) + _times(beta, c)


def _gemm_bound(v: Values) -> ErrorBound:
    a, b = _flipped(v.a, v.trans_a), _flipped(v.b, v.trans_b)
    return _scaled_bound(v, v.y, np.matmul, a, b, v.k, v.c)


def _gemm_factors(v: Values) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    """The two matrices whose product is the gradient of a, and those for b."""
    a, b = _flipped(v.a, v.trans_a), _flipped(v.b, v.trans_b)
    return (b, v.dy.T) if v.trans_a else (v.dy, b.T), (v.dy.T, a) if v.trans_b else (a.T, v.dy)


def _gemm_gradient_bound(v: Values) -> tuple[ErrorBound, ...]:
    of_a, of_b = _gemm_factors(v)
    return (
        _scaled_bound(v, v.da, np.matmul, *of_a, v.n, None),
        _scaled_bound(v, v.db, np.matmul, *of_b, v.m, None),
        _scaled_copy_bound(v, v.dc),
    )


def _gemv(a: Array, x: Array, c: Array, alpha: float, beta: float, trans_a: bool) -> Array:
    return _times(alpha, _flipped(a, trans_a) @ x) + _times(beta, c)


def _gemv_gradient(v: Values) -> tuple[Array, ...]:
    da, dx = _flipped(np.outer(v.dy, v.x), v.trans_a), v.dy @ _flipped(v.a, v.trans_a)
    return _times(v.alpha, da), _times(v.alpha, dx), v.beta * v.dy


def _gemv_gradient_bound(v: Values) -> tuple[ErrorBound, ...]:
    column, row = (v.x, v.dy) if v.trans_a else (v.dy, v.x)
    return (
        _scaled_bound(v, v.da, np.outer, column, row, 1, None),
        _scaled_bound(v, v.dx, np.matmul, v.dy, _flipped(v.a, v.trans_a), v.m, None),
        _scaled_copy_bound(v, v.dc),
    )


def _axpy_bound(v: Values) -> ErrorBound:
    """One rounding of alpha, and one of the product if it is not fused with the sum."""
    product, narrow = _times(v.alpha, v.x), storage(v)
    unjudged = overflows(narrow, product) | (~np.isfinite(v.x) & (not v.alpha))
    size = finite_abs(product)
    return ErrorBound(STEP * (2 * size + finite_abs(v.c)), stored=2 * size, unjudged=unjudged)


def _unread(draw: Draw) -> Mapping[str, Array]:
    """What memory that was never written may hold, in part of `c`."""
    shape = draw.shapes["c"]
    garbage = draw.rng.choice([np.nan, np.nan, np.inf, -np.inf], shape)
    is_garbage = (draw.rng.random(shape) < 0.25) | (draw.attrs["beta"] == 0)
    return {"c": np.where(is_garbage, garbage, draw.rng.standard_normal(shape))}


def _balanced(draw: Draw) -> Mapping[str, Array]:
    """Vectors whose products nearly cancel, so that a dropped term shows in any output dtype."""
    a, b = (whole_numbers(draw, draw.shapes[name], name) for name in "ab")
    first, second = cancelling_pairs(draw, draw.dims["n"])
    a[second], b[second] = a[first], -b[first]
    return {"a": a, "b": b}


def _each_path(flags: tuple[str, ...], *shapes: tuple[int, ...]) -> ExtraCases:
    """Crosses the transposes with beta = 0, since a library has a kernel for each of these."""
    return [
        (Shape(sizes, attrs={"beta": beta, **dict(zip(flags, chosen, strict=True))}), profile)
        for sizes in shapes
        for chosen in product((False, True), repeat=len(flags))
        for beta, profile in ((BETA.default, "whole"), (0.0, "unread"))
    ]


_A = "a[k if trans_a else m,m if trans_a else k]"

OPS = [
    Op(
        name="gemm",
        signature=f"{_A}, b[n if trans_b else k,k if trans_b else n], c[m,n] -> y[m,n]",
        summary="alpha·a @ b + beta·c, where a or b may be stored transposed; "
        "c is not read if beta is 0",
        dims=("m", "k", "n"),
        attrs={"alpha": ALPHA, "beta": BETA, "trans_a": TRANSPOSE, "trans_b": TRANSPOSE},
        reference=_gemm,
        error=_gemm_bound,
        bound=SCALED_BOUND,
        differentiable=("a", "b", "c"),
        gradient=lambda v: (*(_times(v.alpha, p @ q) for p, q in _gemm_factors(v)), v.beta * v.dy),
        gradient_error=_gemm_gradient_bound,
        own_profiles={"unread": _unread},
        extra_cases=_each_path(
            ("trans_a", "trans_b"), (3, 0, 5), (1, 9, 7), (7, 9, 1), (16, 16, 16), (35, 521, 67)
        ),
        flops="2 * m * k * n",
    ),
    Op(
        name="gemv",
        signature=f"{_A}, x[k], c[m] -> y[m]",
        summary="alpha·a @ x + beta·c, where a may be stored transposed; "
        "c is not read if beta is 0",
        dims=("m", "k"),
        attrs={"alpha": ALPHA, "beta": BETA, "trans_a": TRANSPOSE},
        reference=_gemv,
        error=lambda v: _scaled_bound(v, v.y, np.matmul, _flipped(v.a, v.trans_a), v.x, v.k, v.c),
        bound=SCALED_BOUND,
        differentiable=("a", "x", "c"),
        gradient=_gemv_gradient,
        gradient_error=_gemv_gradient_bound,
        own_profiles={"unread": _unread},
        extra_cases=_each_path(("trans_a",), (3, 0), (1, 9), (32, 32), (35, 4_099), (4_099, 35)),
        flops="2 * m * k",
    ),
    Op(
        name="dot",
        signature="a[n], b[n] -> y[]",
        summary="Σ a·b",
        reference=np.matmul,
        error=lambda v: products_bound(v, v.y, np.matmul, v.a, v.b, v.n),
        bound=SUM_BOUND,
        kinds=("float", "int"),
        differentiable=("a", "b"),
        gradient=lambda v: (v.dy * v.b, v.dy * v.a),
        gradient_error=lambda v: (STEP * finite_abs(v.da), STEP * finite_abs(v.db)),
        own_profiles={"whole": _balanced},
        timed_sizes=(2**20,),
        flops="2 * n",
    ),
    Op(
        name="axpy",
        signature="x, c -> y",
        summary="alpha·x + c",
        attrs={"alpha": Attr(0.7, others=(1.0, -2.0, 0.0))},
        reference=lambda x, c, alpha: _times(alpha, x) + c,
        error=_axpy_bound,
        bound="2 ulp of alpha·x and 1 of c; a 16-bit kernel may round alpha and the product",
        differentiable=("x", "c"),
        gradient=lambda v: (v.alpha * v.dy, v.dy),
        gradient_error=lambda v: (_scaled_copy_bound(v, v.dx), 0.0),
    ),
]
