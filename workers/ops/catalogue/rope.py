"""Rotary position embeddings."""

from collections.abc import Callable

import numpy as np

from workers.model.bound import ErrorBound
from workers.model.case import Shape
from workers.model.dtypes import Array
from workers.ops.bounds.inexact import exact
from workers.ops.inputs import varied
from workers.ops.op import Attr, Domain, Draw, Op, Values

BASE = 100.0
"""The frequency base: far below the usual 10,000, so that short sequences turn every pair."""


def _table(function: Callable[[Array], Array]) -> Domain:
    def make(draw: Draw) -> Array:
        s, pairs = draw.shapes["cos"]
        return function(np.arange(1, s + 1)[:, None] * BASE ** -(np.arange(pairs) / max(pairs, 1)))

    return Domain(low=-1, high=1, nan=False, make=make)


def _factors(x: Array, cos: Array, sin: Array, interleaved: bool) -> tuple[Array, Array, Array]:
    """Each element's cosine, its partner, and the partner's sine."""
    d = x.shape[-1]
    column = np.arange(d)
    if interleaved:
        pair, second, partner = column // 2, column % 2 == 1, column ^ 1
    else:
        pair, second, partner = column % (d // 2), column >= d // 2, np.roll(column, d // 2)
    return cos[:, None, pair], x[..., partner], np.where(second, 1, -1) * sin[:, None, pair]


def _rope(x: Array, cos: Array, sin: Array, interleaved: bool) -> Array:
    cosines, partners, sines = _factors(x, cos, sin, interleaved)
    y: Array = x * cosines + partners * sines
    return y


def _bound(v: Values, x: Array, y: Array) -> ErrorBound:
    cosines, partners, sines = _factors(x, v.cos, v.sin, v.interleaved)
    total = (exact(v, x) * cosines).stored() + (exact(v, partners) * sines).stored()
    return total.bound(y, certain=~(np.isfinite(x) & np.isfinite(partners)))


OPS = [
    Op(
        name="rope",
        signature="x[b,s,h,d], cos[s,d//2], sin[s,d//2] -> y[b,s,h,d]",
        summary="turns pair i of every head by its position's angle; the pair is (i, i + d/2), "
        "or (2i, 2i + 1) if interleaved",
        attrs={"interleaved": Attr(False, others=(True,))},
        where=("d % 2 == 0",),
        domains={"cos": _table(np.cos), "sin": _table(np.sin)},
        reference=_rope,
        error=lambda v: _bound(v, v.x, v.y),
        bound="a few ulp of the larger product, which a 16-bit kernel may round",
        differentiable=("x",),
        gradient=lambda v: _rope(v.dy, v.cos, -v.sin, v.interleaved),
        gradient_error=lambda v: _bound(v, v.dy, v.dx),
        timed_sizes=(4, 256, 8, 128),
        shapes=[Shape((2, 5, 3, 6)), Shape((1, 9, 2, 38))],
        extra_cases=[
            *varied((2, 5, 3, 4), (0, 1, 2, 7, 8, 9, 17, 31, 32, 33, 65, 129, 257)),
            *varied((2, 3, 2, 4), (2, 14, 16, 34, 64, 130), positions=(3,), interleaved=True),
            *varied((1, 1, 1, 2), (66_002,)),
        ],
    ),
]
