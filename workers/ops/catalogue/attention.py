"""Scaled dot-product attention: plain or causal, masked, and grouped-query."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from workers.model.bound import ErrorBound
from workers.model.case import Shape
from workers.model.dtypes import Array
from workers.ops.exponentials import Exponentials, growth, softmax
from workers.ops.extra_cases import varied
from workers.ops.inexact import Inexact, exact
from workers.ops.op import Attr, Domain, Draw, Op, Values
from workers.ops.summation import finite_size

CAUSAL = {"causal": Attr(False, others=(True,))}
LENGTHS = (0, 1, 2, 7, 8, 9, 16, 17, 31, 32, 33, 63, 64, 65, 129, 257)


@dataclass(frozen=True)
class Heads:
    """The tensors as [b,g,rows,d], where the queries of heads that share keys are stacked."""

    q: Array
    k: Array
    v: Array
    visible: Array
    scale: float

    @classmethod
    def of(cls, v: Values) -> "Heads":
        (b, h, s, d), (_, g, t, _) = v.q.shape, v.k.shape
        visible = np.tri(s, t, dtype=bool) if getattr(v, "causal", False) else np.ones((s, t), bool)
        if hasattr(v, "mask"):
            visible = v.mask.astype(bool)[:, None]
        sharing = h // max(g, 1)
        stacked = np.tile(visible, (sharing, 1))
        scale = 1 / np.sqrt(v.q.dtype.type(d))
        return cls(v.q.reshape(b, g, sharing * s, d), v.k, v.v, stacked, scale)

    def probabilities(self) -> Array:
        return softmax(np.where(self.visible, self.q @ _turned(self.k) * self.scale, -np.inf))

    def inexact_probabilities(
        self, v: Values, choose: Callable[[Exponentials], Inexact]
    ) -> Inexact:
        """An error in one score moves its own probability, and through the total all others."""
        scores = (exact(v, self.q) * self.scale).stored() @ _turned(self.k)
        masked = np.where(self.visible, scores.value, -np.inf)
        p = choose(Exponentials(exact(v, masked)))
        # Multiplying keeps the NaN of a hidden score, as a kernel that adds its mask would.
        errors = scores.error * self.visible
        slack = errors + errors.max(-1, keepdims=True)
        moved = np.where(np.isfinite(slack), growth(p.value, slack) * self.visible, np.inf)
        overflows = (scores.size / self.scale > v.compute.largest).any(-1, keepdims=True)
        # A fused score·scale − max keeps the rounding of the maximum, and exp magnifies that.
        overflows |= finite_size(masked.max(-1, keepdims=True)) * v.compute.unit > 1
        return replace(p, error=np.where(overflows, np.inf, p.error + moved)).stored()


def _turned(matrix: Array) -> Array:
    return matrix.swapaxes(-1, -2)


def _attention(q: Array, k: Array, v: Array, *mask: Array, causal: bool = False) -> Array:
    heads = Heads.of(
        Values(q=q, k=k, v=v, causal=causal, **dict(zip(["mask"], mask, strict=False)))
    )
    y: Array = heads.probabilities() @ v
    return y.reshape(q.shape)


def _error(v: Values) -> ErrorBound:
    heads = Heads.of(v)
    y = heads.inexact_probabilities(v, Exponentials.probabilities).stored() @ exact(v, v.v)
    if np.isfinite(y.error).all():
        return y.loss(v.y)
    spoilt_keys = np.isnan(v.k).any(-1, keepdims=True) | np.isnan(v.v)
    spoilt_queries = np.isnan(heads.q).any(-1, keepdims=True) & heads.visible.any(-1, keepdims=True)
    spoilt = spoilt_queries | (heads.visible @ (1.0 * spoilt_keys) > 0)
    return y.loss(v.y, certain=spoilt.reshape(v.y.shape))


def _gradient(v: Values) -> tuple[Array, Array, Array]:
    heads = Heads.of(v)
    p, dy = heads.probabilities(), v.dy.reshape(heads.q.shape)
    dp = dy @ _turned(v.v)
    dscores = p * (dp - (p * dp).sum(-1, keepdims=True)) * heads.scale
    return (dscores @ v.k).reshape(v.q.shape), _turned(dscores) @ heads.q, _turned(p) @ dy


def _gradient_error(v: Values) -> tuple[ErrorBound, ErrorBound, ErrorBound]:
    heads = Heads.of(v)
    p = heads.inexact_probabilities(v, Exponentials.recomputed).stored()
    dy = exact(v, v.dy.reshape(heads.q.shape))
    dp = (dy @ _turned(v.v)).stored()
    # Σ p·dp may as well be taken as Σ dy·y, from the stored output.
    direct, saved = (p * dp).sum(-1), ((p @ v.v).stored() * dy).sum(-1)
    centre = replace(direct, error=np.maximum(direct.error, saved.error))
    dscores = ((p * (dp - centre)).stored() * heads.scale).stored()
    return (
        (dscores @ v.k).loss(v.dq),
        (dscores.transposed() @ heads.q).loss(v.dk),
        (p.transposed() @ dy).loss(v.dv),
    )


def _mask(draw: Draw) -> Array:
    """Hides scattered keys, the first ones or the last ones. Only `special` hides a whole row."""
    rng, (b, s, t) = draw.rng, draw.shapes["mask"]
    column, spared = np.arange(t), rng.integers(t, size=(b, s, 1))
    kinds = [column >= spared, column <= spared, rng.random((b, s, t)) < 0.5]
    visible: Array = np.choose(rng.integers(3, size=(b, s, 1)), kinds) | (column == spared)
    if draw.profile == "special" and s > 2:
        visible[-1:, 1] = False
    return visible


def _opposed(draw: Draw) -> Mapping[str, Array]:
    """All scores lie near −16,384, below a finite stand-in for minus infinity."""
    q, k = (draw.rng.standard_normal(draw.shapes[name]) for name in "qk")
    q[..., 0], k[..., 0] = 128, -128 * math.sqrt(draw.dims["d"])
    return {"q": q, "k": k}


def _spoilt(draw: Draw) -> Mapping[str, Array]:
    """All scores of one query are NaN, which must not be taken for a row that sees no key."""
    q = draw.rng.standard_normal(draw.shapes["q"])
    q.flat[-1:] = np.nan
    return {"q": q}


def _variant(name: str, summary: str, heads: tuple[int, ...], **more: Any) -> Op:
    """`heads` are the sizes of the dims before s, t and d in most cases."""
    s, t, d = range(len(heads), len(heads) + 3)
    single = (1,) * len(heads)
    causal: dict[str, Any] = {"causal": True} if "attrs" in more else {}
    where = ("t > 0", "d > 0", *more.pop("where", ()))
    return Op(
        name=name,
        summary=summary,
        reference=_attention,
        error=_error,
        bound="that of its two products and its softmax; a 16-bit kernel may round the "
        "probabilities and the scaled queries; a row that sees no key is not judged",
        differentiable=("q", "k", "v"),
        gradient=_gradient,
        gradient_error=_gradient_error,
        recipes={"opposed": _opposed, "spoilt": _spoilt},
        shapes=[Shape((*heads, 5, 7, 3)), Shape((1, *heads[1:], 19, 35, 16))],
        extra_cases=[
            *varied((*heads, 3, 5, 4), (0, 1, 3, 6), positions=range(len(heads))),
            *varied((*heads, 3, 5, 4), LENGTHS, positions=(s, t, d)),
            *varied((*single, 67, 67, 8), (33, 64, 67, 130), positions=(s, t), **causal),
            *varied((*single, 2, 2, 2), (8_195, 66_001), ("normal", "ones"), positions=(s, t)),
        ],
        timed_sizes=(*(2, 4, 2)[: len(heads)], 128, 128, 64),
        flops="4 * b * h * s * t * d",
        where=where,
        **more,
    )


OPS = [
    _variant(
        "attention",
        "softmax(q·kᵀ / √d)·v for each head; if causal, query i sees keys 0 to i",
        (2, 3),
        signature="q[b,h,s,d], k[b,h,t,d], v[b,h,t,d] -> y[b,h,s,d]",
        dims=("b", "h", "s", "t", "d"),
        attrs=CAUSAL,
    ),
    _variant(
        "masked_attention",
        "attention in which query i sees key j where mask[i,j] is true, in every head",
        (2, 3),
        signature="q[b,h,s,d], k[b,h,t,d], v[b,h,t,d], mask[b,s,t]:bool -> y[b,h,s,d]",
        dims=("b", "h", "s", "t", "d"),
        domains={"mask": Domain(make=_mask)},
    ),
    _variant(
        "grouped_query_attention",
        "attention in which each run of h/g query heads shares one of g key and value heads",
        (2, 6, 2),
        signature="q[b,h,s,d], k[b,g,t,d], v[b,g,t,d] -> y[b,h,s,d]",
        dims=("b", "h", "g", "s", "t", "d"),
        attrs=CAUSAL,
        where=("g > 0", "h % g == 0"),
    ),
]
