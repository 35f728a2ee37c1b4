"""Rotary position embeddings."""

from collections.abc import Callable
from typing import Any

import numpy as np

from workers.model.bound import ErrorBound
from workers.model.case import Shape
from workers.model.dtypes import Array
from workers.ops.bounds.inexact import exact
from workers.ops.derived import derived, stored, unrounded
from workers.ops.inputs import indices, varied
from workers.ops.op import Attr, Domain, Draw, Op, Values

BASE = 100.0
"""The frequency base: far below the usual 10,000, so that short sequences turn every pair."""
INTERLEAVED = {"interleaved": Attr(False, others=(True,))}
PROFILES = ("normal", "special", "wide", "small")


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


def _turned(x: Any, cos: Any, sin: Any, interleaved: bool) -> Any:
    """Turns the first pairs of x[m,h,d] by the angles [m,pairs], and keeps the other elements."""
    pairs, cos, sin = cos.shape[1], cos[:, None], sin[:, None]
    order = np.arange(x.shape[2])
    if interleaved:
        order[: 2 * pairs] = order[: 2 * pairs].reshape(pairs, 2).T.ravel()
    a, b, rest = (x[..., part] for part in np.split(order, [pairs, 2 * pairs]))
    return np.concatenate([a * cos - b * sin, b * cos + a * sin, rest], 2)[..., np.argsort(order)]


def _from_table(q: Any, k: Any, table: Any, positions: Array, interleaved: bool) -> Any:
    cos, sin = np.split(stored(table[positions]), 2, 1)
    return _turned(q, cos, sin, interleaved), _turned(k, cos, sin, interleaved)


def _cosines_then_sines(draw: Draw) -> Array:
    p, r = draw.shapes["table"]
    angles = np.arange(p)[:, None] * BASE ** -(np.arange(0, r, 2) / r)
    return np.concatenate([np.cos(angles), np.sin(angles)], 1)


def _at_positions(x: Any, positions: Array, theta: float, rotary: int, interleaved: bool) -> Any:
    pairs = (rotary or x.shape[2]) // 2
    with unrounded(x):
        # Each frequency from the one before, as ggml has it, errs more than a power or an exp.
        exponents = np.where(np.arange(pairs) > 0, x.dtype.type(-1) / pairs, 0)
        ratios = np.ones_like(x, shape=pairs) * x.dtype.type(theta) ** exponents
        angles = positions[:, None] * np.cumprod(ratios)
    return _turned(x, np.cos(angles), np.sin(angles), interleaved)


def _positions(draw: Draw) -> Array:
    """Positions in no order, and under `late` past what a 16-bit integer holds."""
    shape = draw.shapes["positions"]
    if draw.profile == "late":
        return draw.rng.integers(2**15, 2**17, shape)
    return draw.rng.integers(0, draw.rng.choice([4, 300, 5_000], shape))


OPS = [
    Op(
        name="rope",
        signature="x[b,s,h,d], cos[s,d//2], sin[s,d//2] -> y[b,s,h,d]",
        summary="turns pair i of every head by its position's angle; the pair is (i, i + d/2), "
        "or (2i, 2i + 1) if interleaved",
        attrs=INTERLEAVED,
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
    derived(
        name="rope_from_table",
        signature="q[m,h,d], k[m,g,d], table[p,r], positions[m]:int64 "
        "-> q_out[m,h,d], k_out[m,g,d]",
        dims=("m", "h", "g", "d", "r", "p"),
        summary="rope on the first r elements of every head of q and k; row positions[i] of the "
        "table holds token i's r/2 cosines, then its sines",
        attrs=INTERLEAVED,
        where=("r > 0", "r % 2 == 0", "r <= d", "p > 0"),
        domains={
            "table": Domain(low=-1, high=1, nan=False, make=_cosines_then_sines),
            "positions": indices("positions", "p"),
        },
        reference=_from_table,
        differentiable=("q", "k"),
        profiles=PROFILES,
        shapes=[Shape((5, 3, 2, 11, 6, 23)), Shape((7, 4, 2, 16, 16, 40))],
        extra_cases=[
            *varied((3, 2, 1, 6, 4, 9), (0, 1, 33), positions=(0, 1, 2)),
            *[
                (Shape((3, h, g, d, r, 50), attrs={"interleaved": interleaved}), "normal")
                for h, g, d, r in ((32, 8, 128, 128), (4, 4, 80, 32), (3, 1, 256, 64))
                for interleaved in (False, True)
            ],
            (Shape((5, 1, 1, 2, 2, 66_001)), "normal"),
            (Shape((1_025, 1, 1, 2, 2, 7)), "normal"),
        ],
        timed_sizes=(256, 32, 8, 128, 128, 4_096),
    ),
    derived(
        name="rope_at_positions",
        signature="x[m,h,d], positions[m]:int32 -> y[m,h,d]",
        summary="rope on the first r elements of every head, where r is `rotary`, or d if that is "
        "0; pair j of token i turns by positions[i]·theta^(−2j/r)",
        attrs={"theta": Attr(1e4, others=(5e5,)), "rotary": Attr(0, others=(4,))} | INTERLEAVED,
        where=("d > 0", "d % 2 == 0", "rotary % 2 == 0", "0 <= rotary <= d"),
        domains={"positions": Domain(low=0, make=_positions)},
        reference=_at_positions,
        differentiable=("x",),
        profiles=(*PROFILES, "late"),
        own_profiles={"late": lambda draw: {}},
        shapes=[Shape((7, 3, 14))],
        extra_cases=[
            *varied((3, 2, 6), (0, 1, 33, 1_025), positions=(0, 1)),
            *varied((5, 2, 2), (2, 64, 128, 256), ("normal", "late"), positions=(2,)),
            *varied((5, 2, 2), (64, 80, 128), positions=(2,), rotary=32, interleaved=True),
        ],
        timed_sizes=(256, 32, 128),
    ),
]
