"""Ops that compare, choose or work on bits. None of them rounds."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from workers.model.dtypes import Array, round_to
from workers.ops.op import Domain, Draw, Op
from workers.ops.pointwise import ANY_KIND, SELECTED, Slope, binary, pointwise, unary

Reference = Callable[..., Any]


def _neighbours(draw: Draw) -> dict[str, Array]:
    """Inputs in which b is a or adjacent to it, so that comparing in a narrower type fails."""
    rng, dtype = draw.rng, draw.dtypes["a"]
    steps = rng.integers(-1, 2, draw.shapes["b"])
    if dtype.kind == "float":
        a = round_to(rng.standard_normal(draw.shapes["a"]), dtype).astype(np.float64)
        return {"a": a, "b": np.resize(a, steps.shape) * (1 + 2 * dtype.unit * steps)}
    if dtype.kind == "bool":
        return {}
    limits = np.iinfo(dtype.numpy)
    whole = rng.integers(limits.min + 1, limits.max, draw.shapes["a"])
    return {"a": whole, "b": np.resize(whole, steps.shape) + steps}


def _shift_counts(draw: Draw) -> Array:
    return draw.rng.integers(0, 8 * draw.dtypes["a"].size, draw.shapes["b"])


def _conditions(draw: Draw) -> Array:
    return draw.rng.integers(0, 2, draw.shapes["condition"])


def _chosen_if(wins: Reference) -> Slope:
    return Slope(lambda v: wins(v.a, v.b), kinks=lambda v: [(v.a == v.b, 0, 1)], exact=True)


_ORDERED: dict[str, Any] = {"kinds": ANY_KIND, "own_profiles": {"neighbours": _neighbours}}


def _extreme(name: str, summary: str, reference: Reference, a: Reference, b: Reference) -> Op:
    slopes = _chosen_if(a), _chosen_if(b)
    return binary(name, summary, reference, SELECTED, *slopes, shares_ties=True, **_ORDERED)


def _predicate(inputs: str, name: str, summary: str, reference: Reference, **more: Any) -> Op:
    return pointwise(name, f"{inputs} -> y:bool", summary, reference, SELECTED, **more)


_comparison: Callable[..., Op] = partial(_predicate, "a, b", **_ORDERED)
_classify = partial(_predicate, "x")
_logical = partial(_predicate, kinds=ANY_KIND, default_dtype="bool")
_bitwise = partial(binary, bound=SELECTED, kinds=("int", "bool"), default_dtype="int32")
_shift = partial(_bitwise, kinds=("int",), domains={"b": Domain(0, 63, make=_shift_counts)})

OPS = (
    _extreme("maximum", "the larger one; NaN if either is", np.maximum, np.greater, np.less),
    _extreme("minimum", "the smaller one; NaN if either is", np.minimum, np.less, np.greater),
    pointwise(
        "where",
        "condition:bool, a, b -> y",
        "a where the condition holds, else b",
        np.where,
        SELECTED,
        {
            "a": Slope(lambda v: v.condition != 0, exact=True),
            "b": Slope(lambda v: v.condition == 0, exact=True),
        },
        kinds=ANY_KIND,
        domains={"condition": Domain(0, 1, make=_conditions)},
    ),
    _comparison("eq", "a = b", np.equal),
    _comparison("ne", "a ≠ b, which holds if either is NaN", np.not_equal),
    _comparison("lt", "a < b", np.less),
    _comparison("le", "a ≤ b", np.less_equal),
    _comparison("gt", "a > b", np.greater),
    _comparison("ge", "a ≥ b", np.greater_equal),
    _classify("isnan", "whether x is NaN", np.isnan),
    _classify("isinf", "whether x is ±inf", np.isinf),
    _classify("isfinite", "whether x is neither NaN nor ±inf", np.isfinite),
    _logical("a, b", "logical_and", "a ≠ 0 and b ≠ 0", np.logical_and),
    _logical("a, b", "logical_or", "a ≠ 0 or b ≠ 0", np.logical_or),
    _logical("a, b", "logical_xor", "exactly one of a and b is not 0", np.logical_xor),
    _logical("x", "logical_not", "x = 0", np.logical_not),
    _bitwise("bitwise_and", "a & b", np.bitwise_and),
    _bitwise("bitwise_or", "a | b", np.bitwise_or),
    _bitwise("bitwise_xor", "a ^ b", np.bitwise_xor),
    unary("bitwise_not", "~x", np.invert, SELECTED, kinds=("int",), default_dtype="int32"),
    _shift("bitwise_left_shift", "a << b, for b below the width of a", np.left_shift),
    _shift(
        "bitwise_right_shift", "a >> b, keeping the sign, for b below its width", np.right_shift
    ),
)
