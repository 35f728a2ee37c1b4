"""Attention over a cache of p pages of s tokens each, and writing to that cache.

Token j of sequence i is in slot j % s of page page_table[i, j // s], and lengths[i] counts the
tokens of that sequence, those of its queries included.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from workers.model.case import Scalar, Shape
from workers.model.dtypes import Array
from workers.ops.attending import (
    BASE2,
    HEAD_SIZES,
    SCALE,
    SOFTCAP,
    WINDOW,
    alibi,
    attend,
    attention_op,
    draw_slopes,
    sees,
)
from workers.ops.inputs import ExtraCases, varied
from workers.ops.op import Attr, Domain, Draw, Op
from workers.ops.segments import cuts, made_together, restarted

CACHES = "k_cache[p,s,g,d], v_cache[p,s,g,d]"
PAGES = "page_table[b,w]:int32, lengths[b]:int32"
HAS_PAGES = ("p > 0", "s > 0", "w > 0")
GROUPS = ("g > 0", "h % g == 0")


def _slots(page_table: Array, size: int, count: int) -> Array:
    """The slot in the flattened cache of each sequence's first `count` tokens."""
    page, within = np.divmod(np.arange(count), size)
    slots: Array = page_table[:, page] * size + within
    return slots


def _attend_to_pages(
    q: Any,
    k_cache: Any,
    v_cache: Any,
    page_table: Array,
    lengths: Array,
    window: int = 0,
    slopes: Any = None,
    **more: Any,
) -> tuple[Any, Any]:
    """For q[b,h,n,d]: sequences that have n queries each."""
    p, s = k_cache.shape[:2]
    keys = np.arange(lengths.max(initial=1))
    slots, is_live = _slots(page_table, s, len(keys)), keys < lengths[:, None]

    def rows(cache: Any) -> Any:
        found = cache.reshape(p * s, *cache.shape[2:])[slots]
        return np.swapaxes(np.where(is_live[..., None, None], found, 0), 1, 2)

    positions = lengths[:, None] + np.arange(-q.shape[2], 0)
    bias = None if slopes is None else alibi(slopes, positions, keys)
    visible = sees(positions, keys, True, window)
    return attend(q, rows(k_cache), rows(v_cache), visible, bias=bias, **more)


def _decode(q: Any, *cache: Any, **more: Any) -> tuple[Any, Any]:
    y, lse = _attend_to_pages(q[:, :, None], *cache, **more)
    return y[:, :, 0], lse[:, :, 0]


def _prefill(
    q: Any,
    k_cache: Any,
    v_cache: Any,
    page_table: Array,
    lengths: Array,
    q_offsets: Array,
    **attrs: Any,
) -> tuple[Any, Any]:
    y, lse, counts = np.zeros_like(q), np.zeros_like(q, shape=q.shape[:2]), np.diff(q_offsets)
    for count in np.unique(counts[counts > 0]):
        chosen = counts == count
        rows = q_offsets[:-1][chosen, None] + np.arange(count)
        pages = k_cache, v_cache, page_table[chosen], lengths[chosen]
        found = _attend_to_pages(np.swapaxes(q[rows], 1, 2), *pages, **attrs)
        y[rows], lse[rows] = (np.swapaxes(each, 1, 2) for each in found)
    return y, lse


def _latent(
    q: Any, cache: Any, page_table: Array, lengths: Array, rotary: int, **attrs: Any
) -> tuple[Any, Any]:
    values = cache[:, :, None, : q.shape[2] - rotary]
    return _decode(q, cache[:, :, None], values, page_table, lengths, **attrs)


def _query_counts(draw: Draw) -> Array:
    b, room = draw.dims["b"], draw.dims["w"] * draw.dims["s"]
    if "q_offsets" not in draw.shapes:
        return np.ones(b, np.int64)
    counts: Array = np.minimum(np.diff(cuts(draw.rng, draw.dims["m"], b)), room)
    moved = np.minimum(np.cumsum(room - counts), draw.dims["m"] - counts.sum())
    counts += np.diff(moved, prepend=0)
    return counts


def _pages(draw: Draw) -> Mapping[str, Array]:
    """Pages in no order, shared if there are too few, and lengths at and around a page's end."""
    rng, (b, w), p, s = draw.rng, draw.shapes["page_table"], draw.dims["p"], draw.dims["s"]
    counts, room = _query_counts(draw), w * s
    page_table = rng.choice(p, (b, w), replace=b * w > p)
    page_table = (page_table - page_table[:1, :1] - 1) % p  # The last page is in use.
    ends = rng.integers(1, w + 1, b) * s
    kinds = [rng.integers(1, room + 1, b), ends, ends - s + 1, ends - 1, counts]
    lengths = np.choose(rng.permutation(b + len(kinds))[:b] % len(kinds), kinds)
    lengths[rng.permutation(b)[:1]] = room - rng.integers(min(s, 3))  # One fills its table.
    lengths = np.maximum(lengths, counts)
    if draw.profile == "keyless":
        lengths[1::2] = counts[1::2] // 2
    offsets = np.concatenate([[0], np.cumsum(counts)])
    return {"page_table": page_table, "lengths": lengths, "q_offsets": offsets}


def _stale(caches: tuple[str, ...], draw: Draw) -> Mapping[str, Array]:
    """NaN in every slot that holds no token, as in a cache that was never cleared."""
    made, p, s = _pages(restarted(draw)), draw.dims["p"], draw.dims["s"]
    slots, is_used = _slots(made["page_table"], s, draw.dims["w"] * s), np.zeros(p * s, bool)
    is_used[slots[np.arange(slots.shape[1]) < made["lengths"][:, None]]] = True
    filled = {name: draw.rng.standard_normal(draw.shapes[name]) for name in caches}
    for cache in filled.values():
        cache[~is_used.reshape(p, s)] = np.nan
    return filled


def _paged_op(keys: str = "k_cache", values: str = "v_cache", **fields: Any) -> Op:
    made = [name for name in ("page_table", "lengths", "q_offsets") if name in fields["signature"]]
    own = {"stale": partial(_stale, tuple({keys: 0, values: 0})), "keyless": lambda draw: {}}
    return attention_op(
        keys,
        values,
        where=(*HAS_PAGES, *fields.pop("where")),
        domains=made_together(_pages, *made) | fields.pop("domains", {}),
        own_profiles=own,
        **fields,
    )


def _cases(*shapes: tuple[int, ...], **attrs: Scalar) -> ExtraCases:
    return [(Shape(sizes, attrs=attrs), p) for sizes in shapes for p in ("normal", "stale")]


def _decode_op(name: str, summary: str, tensors: str, cases: ExtraCases, **more: Any) -> Op:
    """`tensors` is the signature after the lengths."""
    small = (3, 2, 1, 4, 8, 4, 2)
    return _paged_op(
        name=name,
        summary=summary,
        signature=f"q[b,h,d], {CACHES}, {PAGES}{tensors}",
        dims=("b", "h", "g", "d", "p", "s", "w"),
        where=GROUPS,
        shapes=[Shape((5, 6, 2, 7, 17, 4, 3))],
        extra_cases=[
            *varied(small, (0, 1, 33, 257), positions=(0,)),
            *[(Shape((2, h, g, 4, 5, 3, 2)), "normal") for h, g in ((3, 3), (28, 4), (64, 8))],
            *_cases(*((3, 8, 2, d, 10, 16, 3) for d in HEAD_SIZES)),
            # Pages of 1 to 256 tokens, and sequences past the 512 at which kernels split them.
            *_cases((5, 2, 1, 8, 200, 1, 37), (3, 2, 1, 8, 120, 16, 37), (2, 2, 1, 8, 7, 256, 3)),
            *_cases((2, 1, 1, 2, 66_001, 1, 9), (2, 1, 1, 4, 520, 32, 257)),
            *cases,
        ],
        timed_sizes=(8, 8, 2, 128, 256, 16, 32),
        flops="4 * b * h * w * s * d",
        **more,
    )


def _windows(sizes: tuple[int, ...]) -> ExtraCases:
    return [case for window in (1, 16, 21, 128) for case in _cases(sizes, window=window)]


def _write(k: Array, v: Array, k_cache: Array, v_cache: Array, slots: Array) -> tuple[Array, ...]:
    written, kept = (k_cache.copy(), v_cache.copy()), slots >= 0
    for cache, rows in zip(written, (k, v), strict=True):
        cache[np.divmod(slots[kept], cache.shape[1])] = rows[kept]
    return written


def _free_slots(draw: Draw) -> Array:
    """Distinct slots, the last among them. Under `padded`, many tokens have none."""
    m, count = draw.dims["m"], draw.dims["p"] * draw.dims["s"]
    slots = draw.rng.choice(count, m, replace=False)
    slots[slots == slots.max(initial=0)] = count - 1
    if draw.profile == "padded":
        slots[(draw.rng.random(m) < 0.4) | (np.arange(m) == m // 2)] = -1
    return slots


OPS = [
    _decode_op(
        "paged_attention",
        "windowed_attention of each sequence's last token over its pages",
        " -> y[b,h,d], lse[b,h]:float32",
        [
            *_windows((5, 2, 1, 8, 60, 16, 11)),
            (Shape((3, 4, 2, 16, 9, 16, 3), attrs={"softcap": 50.0}), "peaked"),
        ],
        attrs=SCALE | WINDOW | SOFTCAP | BASE2,
        reference=_decode,
    ),
    _decode_op(
        "paged_alibi_attention",
        "paged_attention with the slopes of alibi_attention",
        ", slopes[h]:float32 -> y[b,h,d]",
        [],
        attrs=SCALE,
        domains={"slopes": Domain(low=0, nan=False, make=draw_slopes)},
        reference=lambda *inputs, **attrs: _decode(*inputs[:-1], slopes=inputs[-1], **attrs)[0],
    ),
    _decode_op(
        "paged_sink_attention",
        "paged_attention with the sinks of sink_attention",
        ", sinks[h]:float32 -> y[b,h,d]",
        _windows((5, 2, 1, 8, 60, 16, 11)),
        attrs=SCALE | WINDOW,
        reference=lambda *inputs, **attrs: _decode(*inputs[:-1], sinks=inputs[-1], **attrs)[0],
    ),
    _paged_op(
        name="paged_prefill_attention",
        signature=f"q[m,h,d], {CACHES}, {PAGES}, q_offsets[b+1]:int32 "
        "-> y[m,h,d], lse[m,h]:float32",
        dims=("b", "m", "h", "g", "d", "p", "s", "w"),
        summary="paged_attention of any number of last tokens of each sequence, causally",
        attrs=SCALE | WINDOW | SOFTCAP | BASE2,
        where=(*GROUPS, "b > 0", "m <= b * w * s"),
        reference=_prefill,
        shapes=[Shape((4, 11, 4, 2, 7, 14, 4, 3))],
        extra_cases=[
            *varied((3, 5, 2, 1, 4, 8, 4, 2), (0, 1, 24), positions=(1,)),
            *varied((3, 5, 2, 1, 4, 8, 4, 2), (1, 33), positions=(0,)),
            *[(Shape((2, 3, h, g, 4, 5, 3, 2)), "normal") for h, g in ((3, 3), (28, 4))],
            *_cases(*((2, 9, 4, 1, d, 7, 16, 3) for d in HEAD_SIZES)),
            *_cases((3, 20, 2, 1, 8, 120, 1, 37), (2, 133, 1, 1, 8, 20, 16, 9)),
            *_cases((2, 5, 1, 1, 8, 7, 256, 3)),
            *_windows((2, 40, 1, 1, 8, 24, 16, 11)),
            (Shape((22_001, 66_001, 1, 1, 1, 9, 4, 1)), "normal"),
        ],
        timed_sizes=(2, 128, 4, 2, 64, 64, 16, 16),
        flops="4 * m * h * w * s * d",
    ),
    _paged_op(
        "cache",
        "cache",
        name="latent_attention",
        signature=f"q[b,h,d], cache[p,s,d], {PAGES} -> y[b,h,d-rotary], lse[b,h]:float32",
        dims=("b", "h", "d", "p", "s", "w"),
        summary="MLA decoding: paged_attention with one key for all heads, whose value is that key "
        "without its last `rotary` elements",
        attrs={"scale": Attr(192**-0.5, others=(0.3,)), "rotary": Attr(64, others=(8,))} | BASE2,
        where=("0 <= rotary < d",),
        reference=_latent,
        shapes=[Shape((5, 3, 83, 17, 4, 3))],
        extra_cases=[
            *varied((3, 2, 72, 8, 4, 2), (0, 1, 33), positions=(0, 1)),
            *_cases((2, 16, 576, 5, 16, 2), (2, 128, 576, 9, 1, 4), (1, 4, 576, 3, 64, 2)),
            *_cases((2, 2, 12, 24, 64, 11), rotary=4),
            *varied((1, 1, 2, 1, 1, 1), (66_001,), positions=(0, 1, 3, 4, 5), rotary=1),
        ],
        timed_sizes=(4, 16, 576, 16, 64, 4),
        flops="4 * b * h * w * s * d",
    ),
    Op(
        name="write_kv_cache",
        signature=f"k[m,g,d], v[m,g,d], {CACHES}, slots[m]:int64 -> k_out[p,s,g,d], v_out[p,s,g,d]",
        summary="the caches with token i in slot slots[i] % s of page slots[i] // s; a token whose "
        "slot is −1 is left out",
        where=("p > 0", "s > 0", "m <= p * s"),
        domains={"slots": Domain(low=-1, make=_free_slots, ordered=True)},
        reference=_write,
        own_profiles={"padded": lambda draw: {}},
        profiles=("normal", "special", "wide", "padded"),
        shapes=[Shape((7, 3, 5, 6, 4)), Shape((20, 2, 64, 3, 16))],
        extra_cases=[
            *varied((3, 2, 4, 9, 16), (0, 1, 33, 129), ("normal", "padded"), positions=(0, 1, 2)),
            *varied((5, 8, 128, 7, 16), (1, 16, 256), ("padded",), positions=(4,)),
            (Shape((5, 1, 2, 66_001, 1)), "normal"),
            (Shape((66_001, 1, 1, 4_200, 16)), "padded"),
        ],
        timed_sizes=(256, 8, 128, 64, 16),
    ),
]
