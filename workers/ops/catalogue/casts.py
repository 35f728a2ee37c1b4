"""Conversion between dtypes. A case's dtypes for x and y select the conversion."""

import math

import numpy as np

from workers.model.bound import EXACT, ErrorBound
from workers.model.dtypes import FLOAT32, Array, Dtype
from workers.ops.bounds import finite_abs
from workers.ops.op import Draw, Values
from workers.ops.pointwise import ANY_KIND, ErrorFormula, Slope, unary


def _bound(v: Values) -> ErrorBound:
    source, target = v.dtypes["x"], v.dtypes["y"]
    if source.kind == "float" and target.kind == "int":
        if v.saturates and target.size < 8:
            return ErrorBound(underflow=0.0, unjudged=np.isnan(v.x))
        limits, whole = np.iinfo(target.numpy), np.trunc(v.x)
        fits = (whole >= limits.min) & (whole < float(limits.max + 1))
        return ErrorBound(underflow=0.0, unjudged=~fits)
    if target.kind != "float":
        return EXACT
    if target.size < 4 and source is not FLOAT32 and source.size >= 4:
        # Hardware has no direct conversion, so these round to float32 on their way.
        return ErrorBound(finite_abs(v.x) * (FLOAT32.unit / v.compute.unit), underflow=0.0)
    return ErrorBound(underflow=0.0, ties_to_even=True)


def _midpoints(target: Dtype, draw: Draw) -> Array:
    """Values halfway between neighbours in `target`, from its subnormals up to overflow."""
    rng, shape = draw.rng, draw.shapes["x"]
    top = math.frexp(target.largest)[1] - 1
    exponents = rng.integers(target.min_exponent, top, shape, endpoint=True)
    exponents = np.choose(rng.integers(0, 3, shape), [exponents, target.min_exponent, 0])
    steps = rng.integers(0, 2**target.digits, shape)
    steps = np.where(exponents > target.min_exponent, steps | 2 ** (target.digits - 1), steps)
    halves = np.ldexp(steps + 0.5, exponents - target.digits + 1)
    overflow = target.largest + math.ldexp(1, top - target.digits)
    ends = rng.choice([overflow, target.largest, target.smallest_subnormal / 2], shape)
    return np.where(rng.random(shape) < 0.2, ends, halves)


def _boundaries(draw: Draw) -> dict[str, Array]:
    """The values at which the result changes, and their neighbours in the source type."""
    rng, shape = draw.rng, draw.shapes["x"]
    source, target = draw.dtypes["x"], draw.dtypes["y"]
    signs, nudges = rng.choice([-1, 1], shape), rng.integers(-1, 2, shape)
    if source.kind == "float" and target.kind == "float" and target.digits < source.digits:
        return {"x": signs * _midpoints(target, draw) * (1 + 2 * source.unit * nudges)}
    if source.kind == "float" and target.kind == "int":
        powers = np.exp2(rng.integers(0, 8 * target.size, shape, endpoint=True))
        wholes = signs * (powers - rng.integers(0, 2, shape))
        return {"x": wholes * (1 + 2 * source.unit * nudges)}
    if source.kind == "int" and target.kind == "float" and target.digits < 8 * source.size - 1:
        odd = rng.integers(2**target.digits, 2 ** (target.digits + 1), shape) | 1
        shifts = rng.integers(0, 8 * source.size - 1 - target.digits, shape)
        return {"x": signs * ((odd << shifts) + nudges)}
    return {}


OPS = (
    unary(
        "cast",
        "x in the dtype of y: floats round to nearest even, or truncate to an integer; "
        "integers wrap; a bool is x ≠ 0",
        lambda x: x,
        ErrorFormula(
            "correctly rounded; beyond an integer type's range only `saturate` is judged", _bound
        ),
        Slope(lambda v: 1.0, exact=True),
        kinds=ANY_KIND,
        default_dtype={"x": "float32", "y": "float16"},
        own_profiles={"boundaries": _boundaries},
    ),
)
