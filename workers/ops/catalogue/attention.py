"""Scaled dot-product attention: plain or causal, masked, and grouped-query."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from workers.model.bound import ErrorBound
from workers.model.case import Shape
from workers.model.dtypes import Array
from workers.ops.bounds import finite_abs
from workers.ops.bounds.exponentials import Exponentials, growth, softmax
from workers.ops.bounds.inexact import Inexact, exact
from workers.ops.inputs import varied
from workers.ops.op import Attr, Domain, Draw, Op, Values

CAUSAL = {"causal": Attr(False, others=(True,))}
LENGTHS = (0, 1, 2, 7, 8, 9, 16, 17, 31, 32, 33, 63, 64, 65, 129, 257)


@dataclass(frozen=True)
class Heads:
    """The tensors as [b,g,rows,d], with the queries of heads that share keys stacked as rows."""

    q: Array
    k: Array
    v: Array
    visible: Array
    scale: float

    @classmethod
    def of(cls, v: Values) -> "Heads":
        (b, h, s, d), (_, g, t, _) = v.q.shape, v.k.shape
        visible = np.tri(s, t, dtype=bool) if getattr(v, "causal", False) else np.ones((s, t), bool)
        if getattr(v, "mask", None) is not None:
            visible = v.mask.astype(bool)[:, None]
        sharing = h // max(g, 1)
        stacked = np.tile(visible, (sharing, 1))
        scale = 1 / np.sqrt(v.q.dtype.type(d))
        return cls(v.q.reshape(b, g, sharing * s, d), v.k, v.v, stacked, scale)

    def probabilities(self) -> Array:
        return softmax(np.where(self.visible, self.q @ self.k.mT * self.scale, -np.inf))

    def inexact_probabilities(
        self, v: Values, choose: Callable[[Exponentials], Inexact]
    ) -> Inexact:
        """The softmax with its error. A score's error moves the whole row, through the total."""
        scores = (exact(v, self.q) * self.scale).stored() @ self.k.mT
        masked = np.where(self.visible, scores.value, -np.inf)
        p = choose(Exponentials(exact(v, masked)))
        # Multiplying keeps the NaN of a hidden score, as a kernel that adds its mask would.
        errors = scores.error * self.visible
        slack = errors + errors.max(-1, keepdims=True)
        moved = np.where(np.isfinite(slack), growth(p.value, slack) * self.visible, np.inf)
        overflows = (scores.abs / self.scale > v.compute.largest).any(-1, keepdims=True)
        # A fused score·scale − max keeps the rounding of the maximum, and exp magnifies that.
        overflows |= finite_abs(masked.max(-1, keepdims=True)) * v.compute.unit > 1
        return replace(p, error=p.error + moved).unbounded(overflows).stored()


def _attention(
    q: Array, k: Array, v: Array, mask: Array | None = None, causal: bool = False
) -> Array:
    heads = Heads.of(Values(q=q, k=k, v=v, causal=causal, mask=mask))
    y: Array = heads.probabilities() @ v
    return y.reshape(q.shape)


def _bound(v: Values) -> ErrorBound:
    heads = Heads.of(v)
    y = heads.inexact_probabilities(v, Exponentials.probabilities).stored() @ exact(v, v.v)
    if np.isfinite(y.error).all():
        return y.bound(v.y)
    nan_keys = np.isnan(v.k).any(-1, keepdims=True) | np.isnan(v.v)
    nan_queries = np.isnan(heads.q).any(-1, keepdims=True) & heads.visible.any(-1, keepdims=True)
    has_nan = nan_queries | (heads.visible @ (1.0 * nan_keys) > 0)
    return y.bound(v.y, certain=has_nan.reshape(v.y.shape))


def _gradient(v: Values) -> tuple[Array, Array, Array]:
    heads = Heads.of(v)
    p, dy = heads.probabilities(), v.dy.reshape(heads.q.shape)
    dp = dy @ v.v.mT
    dscores = p * (dp - (p * dp).sum(-1, keepdims=True)) * heads.scale
    return (dscores @ v.k).reshape(v.q.shape), dscores.mT @ heads.q, p.mT @ dy


def _gradient_bound(v: Values) -> tuple[ErrorBound, ErrorBound, ErrorBound]:
    heads = Heads.of(v)
    p = heads.inexact_probabilities(v, Exponentials.recomputed).stored()
    dy = exact(v, v.dy.reshape(heads.q.shape))
    dp = (dy @ v.v.mT).stored()
    # Σ p·dp may as well be taken as Σ dy·y, from the stored output.
    direct, saved = (p * dp).sum(-1), ((p @ v.v).stored() * dy).sum(-1)
    centre = replace(direct, error=np.maximum(direct.error, saved.error))
    dscores = ((p * (dp - centre)).stored() * heads.scale).stored()
    return (
        (dscores @ v.k).bound(v.dq),
        (dscores.transposed() @ heads.q).bound(v.dk),
        (p.transposed() @ dy).bound(v.dv),
    )


def _mask(draw: Draw) -> Array:
    """A mask of scattered, leading or trailing keys. Only `special` hides all keys from a query."""
    rng, (b, s, t) = draw.rng, draw.shapes["mask"]
    column, spared = np.arange(t), rng.integers(t, size=(b, s, 1))
    kinds = [column >= spared, column <= spared, rng.random((b, s, t)) < 0.5]
    visible: Array = np.choose(rng.integers(3, size=(b, s, 1)), kinds) | (column == spared)
    if draw.profile == "special" and s > 2:
        visible[-1:, 1] = False
    return visible


def _opposed(draw: Draw) -> Mapping[str, Array]:
    """Inputs whose scores are all near −16,384, below a finite stand-in for minus infinity."""
    q, k = (draw.rng.standard_normal(draw.shapes[name]) for name in "qk")
    q[..., 0], k[..., 0] = 128, -128 * math.sqrt(draw.dims["d"])
    return {"q": q, "k": k}


def _nan_query(draw: Draw) -> Mapping[str, Array]:
    """Inputs with one NaN query, whose row must not be taken for one that sees no key."""
    q = draw.rng.standard_normal(draw.shapes["q"])
    q.flat[-1:] = np.nan
    return {"q": q}


def _variant(name: str, summary: str, heads: tuple[int, ...], **more: Any) -> Op:
    """Declares an attention op. `heads` are the usual sizes of the dims before s, t and d."""
    s, t, d = range(len(heads), len(heads) + 3)
    single = (1,) * len(heads)
    causal: dict[str, Any] = {"causal": True} if "attrs" in more else {}
    where = ("t > 0", "d > 0", *more.pop("where", ()))
    return Op(
        name=name,
        summary=summary,
        reference=_attention,
        error=_bound,
        bound="that of its two products and its softmax; a 16-bit kernel may round the "
        "probabilities and the scaled queries; a row that sees no key is not judged",
        differentiable=("q", "k", "v"),
        gradient=_gradient,
        gradient_error=_gradient_bound,
        own_profiles={"opposed": _opposed, "spoilt": _nan_query},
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
