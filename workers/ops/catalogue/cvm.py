"""The continuous value model of click-through prediction: ragged rows and a declared gradient."""

import numpy as np

from workers.model.bound import EXACT, ErrorBound
from workers.model.case import DEFAULT_PROFILE, Shape
from workers.model.dtypes import Array
from workers.ops.bounds import finite_abs
from workers.ops.op import Attr, Domain, Draw, Op, Values
from workers.ops.pointwise import FEW

COUNTERS = 2
"""Each row starts with its counts of shows and of clicks."""


def _reference(x: Array, cvm: Array, offsets: Array, use_cvm: bool) -> Array:
    if not use_cvm:
        return x[:, COUNTERS:]
    y = x.copy()
    y[:, 0] = np.log1p(x[:, 0])
    y[:, 1] = np.log1p(x[:, 1]) - y[:, 0]
    return y


def _bound(v: Values) -> ErrorBound:
    if not v.use_cvm:
        return EXACT
    # The definition rounds x + 1, which costs each logarithm u whatever its size.
    logs = 1 + finite_abs(np.log1p(v.x[:, :COUNTERS]))
    scale, stored = np.zeros_like(v.y), np.zeros_like(v.y)
    scale[:, :COUNTERS] = FEW * np.cumsum(logs, axis=1)
    stored[:, 1] = finite_abs(v.y[:, 0])
    return ErrorBound(scale, underflow=0.0, stored=stored)


def _gradient(v: Values) -> Array:
    """The declared gradient, not a derivative: each row gets the counters of its sequence."""
    counters = np.repeat(v.cvm, np.diff(v.offsets), axis=0)
    return np.concatenate([counters, v.dy[:, COUNTERS:] if v.use_cvm else v.dy], axis=1)


def _offsets(draw: Draw) -> Array:
    """Offsets of unequal sequences, a quarter empty. With s = m, `normal` gives each one row."""
    rng, rows, sequences = draw.rng, draw.dims["m"], draw.dims["s"]
    if sequences == 0 or (sequences == rows and draw.profile == DEFAULT_PROFILE):
        return np.arange(sequences + 1)
    weights = rng.exponential(size=sequences) * (rng.random(sequences) < 0.75)
    weights[rng.integers(sequences)] += 0.5
    return np.concatenate([[0], np.cumsum(rng.multinomial(rows, weights / weights.sum()))])


def _signed(draw: Draw) -> dict[str, Array]:
    """Inputs with valid counts, and values of either sign in the columns that are copied."""
    x = draw.rng.standard_normal(draw.shapes["x"])
    x[:, :COUNTERS] = draw.rng.integers(0, 1000, x[:, :COUNTERS].shape)
    return {"x": x}


OPS = (
    Op(
        name="cvm",
        signature="x[m,k], cvm[s,2], offsets[s+1]:int64 -> y[m,k-2+2*use_cvm]",
        summary="with use_cvm, y₀ = ln(x₀ + 1), y₁ = ln(x₁ + 1) − y₀ and the rest is copied; "
        "without, x[:, 2:]",
        reference=_reference,
        error=_bound,
        bound="a few ulp of each logarithm or of 1; copies are exact",
        attrs={"use_cvm": Attr(True, (False,))},
        where=("k >= 2", "s > 0 or m == 0"),
        domains={"x": Domain(low=0), "offsets": Domain(low=0, make=_offsets, ordered=True)},
        differentiable=("x",),
        gradient=_gradient,
        own_profiles={"signed": _signed},
        extra_cases=[(Shape((70, 11, 23)), "signed"), (Shape((9, 11, 9)), DEFAULT_PROFILE)],
    ),
)
