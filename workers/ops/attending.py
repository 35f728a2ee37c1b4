"""What the forms of attention in serving and training kernels share: scores, masks and inputs."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from workers.model.dtypes import Array
from workers.ops.derived import FROM_THE_GRAPH, derived, logsumexp, softmax, unrounded
from workers.ops.op import Attr, Draw, Op

SCALE = {"scale": Attr(0.0, others=(0.3,))}
"""0 stands for 1/√d."""
CAUSAL = {"causal": Attr(True, others=(False,))}
WINDOW = {"window": Attr(0, others=(3,))}
"""A query sees only keys that are fewer positions away than this. 0 is no limit."""
SOFTCAP = {"softcap": Attr(0.0, others=(1.5,))}
BASE2 = {"base2": Attr(False)}
"""Whether `lse` is a logarithm to base 2, as in FlashInfer."""
HEAD_SIZES = (64, 80, 128, 256)
ORDINARY = ("normal", "shifted_values", "peaked", "ones")


def sees(positions: Array, keys: Array, causal: bool, window: int) -> Array:
    """Which keys each query sees, from the positions of both in their sequence."""
    behind = positions[..., None] - keys
    visible: Array = ((behind >= 0) | (not causal)) & ((np.abs(behind) < window) | (not window))
    return visible


def alibi(slopes: Any, positions: Array, keys: Array) -> Any:
    """−slope·distance as [b,h,s,t], for queries at positions[b,s]."""
    with unrounded(slopes):
        # A kernel may leave out the query's term, which is the same along its row.
        slopes = slopes[:, None, None]
        return -np.abs(slopes * keys - slopes * positions[:, None, :, None])


def attend(
    q: Any,
    k: Any,
    v: Any,
    visible: Array,
    scale: float = 0.0,
    softcap: float = 0.0,
    base2: bool = False,
    bias: Any = None,
    sinks: Any = None,
) -> tuple[Any, Any]:
    """The output and the log-sum-exp of q[b,h,s,d] over k[b,g,t,d] and v[b,g,t,c].

    `visible` is [b,s,t], or broadcasts to it. A query that sees no key gets 0 and −inf.
    """
    (b, h, s, d), (_, g, t, c), real = q.shape, v.shape, q.dtype.type
    visible = visible[..., None, :, :]
    has_key = visible.any(-1, keepdims=True) | (sinks is not None)
    with unrounded(q):
        rows = (q * (scale or 1 / np.sqrt(real(d)))).reshape(b, g, h // g * s, d)
        scores = (rows @ k.mT).reshape(b, h, s, t)
        if softcap:
            scores = np.tanh(scores / softcap) * softcap
        if bias is not None:
            scores = scores + bias
        if not visible.all():
            scores = np.where(visible, scores, np.where(has_key, -np.inf, 0))
        if sinks is not None:
            column = np.broadcast_to(sinks[:, None, None], (b, h, s, 1))
            scores = np.concatenate([scores, column], -1)
        y = (softmax(scores)[..., :t].reshape(b, g, h // g * s, t) @ v).reshape(b, h, s, c)
        lse = logsumexp(scores) / np.log(real(2)) if base2 else logsumexp(scores)
        if not has_key.all():
            y, lse = np.where(has_key, y, 0), np.where(has_key, lse, -np.inf)
    return y, lse[..., 0]


def draw_slopes(draw: Draw) -> Array:
    """ALiBi's geometric series, from 2^(−8/h) down to 2⁻⁸."""
    h = draw.dims["h"]
    return np.exp2(-8 * np.arange(1, h + 1) / max(h, 1))


def _own_profiles(keys: str, values: str) -> dict[str, Any]:
    def normal(draw: Draw, name: str) -> Array:
        return draw.rng.standard_normal(draw.shapes[name])

    def peaked(draw: Draw) -> Mapping[str, Array]:
        """Scores on which exp overflows. In 16 bits the rounding of q would hide larger ones."""
        return {"q": normal(draw, "q") * (60 if draw.dtypes["q"].size > 2 else 6)}

    def opposed(draw: Draw) -> Mapping[str, Array]:
        """Scores that are all below a finite stand-in for minus infinity, or in 16 bits below 0."""
        q, k = normal(draw, "q"), normal(draw, keys)
        root = 128 if draw.dtypes["q"].size > 2 else 3
        scale = float(draw.attrs["scale"]) or 1 / math.sqrt(q.shape[-1])
        q[..., -1], k[..., -1] = root, -root / scale
        return {"q": q, keys: k}

    def spoilt(draw: Draw) -> Mapping[str, Array]:
        """One NaN query, whose row must not be taken for one that sees no key."""
        q = normal(draw, "q")
        q.flat[-1:] = np.nan
        return {"q": q}

    def shifted_values(draw: Draw) -> Mapping[str, Array]:
        """Values of one sign, so that an error in a row's total shows in any dtype."""
        return {values: normal(draw, values) + 3}

    return {each.__name__: each for each in (peaked, opposed, spoilt, shifted_values)}


def attention_op(keys: str = "k", values: str = "v", **fields: Any) -> Op:
    """Declares an op that is built on `attend`, and has these inputs for its keys and values."""
    own = _own_profiles(keys, values) | fields.pop("own_profiles", {})
    profiles = ("normal", "ones", *own)
    limits = [f"{name} >= 0" for name in ("window", "softcap") if name in fields["attrs"]]
    return derived(
        bound=f"{FROM_THE_GRAPH}; a 16-bit kernel may round the scaled queries and the "
        "probabilities, but not the scores",
        where=(*fields.pop("where"), "d > 0", *limits),
        own_profiles=own,
        profiles=profiles,
        ordinary_profiles=ORDINARY,
        # Whether a NaN reaches the gradient of a hidden key depends on the tiling.
        gradient_profiles=(*(p for p in profiles if p != "spoilt"), "tiny_dy", "huge_dy"),
        statistics=("lse",) if "lse[" in fields["signature"] else (),
        **fields,
    )
