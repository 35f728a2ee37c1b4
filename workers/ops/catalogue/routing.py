"""Routers of a mixture of experts: each token's best experts, best first, and their weights."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from workers.model.case import Direction, Scalar, Shape
from workers.model.dtypes import Array
from workers.ops.derived import (
    FROM_THE_GRAPH,
    Analysed,
    derived,
    sigmoid,
    softmax,
    top_indices,
    unrounded,
)
from workers.ops.inputs import along_rows, varied
from workers.ops.op import Attr, Domain, Draw, Op, Values

CHOSEN = "weights[*m,top]:float32, experts[*m,top]:int32"
TOP = {"top": Attr(2, others=(1, 8)), "renormalise": Attr(False, others=(True,))}
SCALE = {"scale": Attr(1.0, others=(2.5,))}
MODELS = ((8, 2), (16, 1), (32, 4), (60, 4), (64, 6), (64, 8), (128, 8), (256, 8), (512, 10))
"""Numbers of experts, with how many of them a token gets."""


def _weighed(scores: Any, renormalise: bool, scale: float = 1.0) -> Any:
    return (scores / scores.sum(1, keepdims=True) if renormalise else scores) * scale


def _topk_softmax(logits: Any, top: int, renormalise: bool) -> tuple[Any, Any]:
    with unrounded(logits):
        scores = softmax(logits)
        # Ties among the experts that are far from chosen must leave no gradient in doubt.
        is_near = scores >= np.sort(scores)[:, -top, None] * 0.999
        best = np.sort(np.where(is_near, scores, 0))[:, : -top - 1 : -1]
        return _weighed(best, renormalise), top_indices(scores, top)


def _topk_sigmoid(
    logits: Any, bias: Any, top: int, groups: int = 1, top_groups: int = 1, **attrs: Any
) -> tuple[Any, Any]:
    with unrounded(logits):
        scores = sigmoid(logits)
        keys = scores + bias
        if top_groups < groups:
            keys = _within_best_groups(keys, groups, top_groups)
        experts = top_indices(keys, top)
        return _weighed(np.take_along_axis(scores, experts, 1), **attrs), experts


def _within_best_groups(keys: Any, groups: int, count: int) -> Any:
    m, e = keys.shape
    grouped = keys.reshape(m, groups, e // groups)
    merits = np.sort(grouped)[..., -2:].sum(2)
    # Halfway between the last group in and the first one out, so that only a near tie is in doubt.
    threshold = np.sort(merits)[:, groups - count - 1 : groups - count + 1].mean(1, keepdims=True)
    return np.where((merits >= threshold)[..., None], grouped, -np.inf).reshape(m, e)


def _distinct_experts(v: Values, direction: Direction, found: Analysed) -> Analysed:
    """However open the choice is, a token's experts must exist and differ from each other."""
    if direction == "backward" or (rivals := found[1][1].also_right) is None:
        return found

    def is_right(got: Array) -> Array:
        is_alone = (got[:, :, None] == got[:, None]).sum(2) == 1
        right: Array = rivals(got) & is_alone & (got >= 0) & (got < v.e)
        return right

    return [found[0], (found[1][0], replace(found[1][1], also_right=is_right))]


def _close(draw: Draw, rows: int, e: int) -> Array:
    """Logits that a 16-bit comparison takes for ties, though their scores differ in float32."""
    steps = draw.rng.permuted(np.tile(np.arange(e), (rows, 1)), axis=1)
    return np.asarray(1 + steps * max(2 * draw.dtypes["logits"].unit, 2.0**-13))


def _router(
    name: str,
    summary: str,
    reference: Callable[..., Any],
    models: Sequence[tuple[int, dict[str, Scalar]]],
    **more: Any,
) -> Op:
    return derived(
        name=name,
        summary=summary,
        reference=reference,
        amend=_distinct_experts,
        bound=f"{FROM_THE_GRAPH}; experts whose scores are within their errors of each other may "
        "come in any order, but each only once",
        where=("top > 0", *more.pop("where", ("top <= e",))),
        differentiable=("logits",),
        shapes=[Shape((13, 24))],
        extra_cases=[
            *varied((3, 8), (0, 1, 33, 1_025), positions=(0,)),
            (Shape((2, 3, 8)), "normal"),
            *[
                (Shape((5, e), attrs=attrs | {"renormalise": renormalise}), profile)
                for e, attrs in models
                for renormalise, profile in ((False, "normal"), (True, "normal"), (True, "tied"))
            ],
        ],
        timed_sizes=(1_024, 128),
        **more,
    )


def _tied(draw: Draw) -> dict[str, Array]:
    """Rows with a few equal logits, or as for a padding token only equal ones, and no bias."""
    logits = draw.rng.standard_normal(draw.shapes["logits"])
    logits[::3] = np.rint(logits[::3])
    logits[1::6] = 0
    return {"logits": logits, "bias": np.zeros(draw.dims["e"])}


def _lowered(draw: Draw) -> dict[str, Array]:
    """A bias that takes every key below 0, which is then no mask for an expert."""
    return {"bias": draw.rng.standard_normal(draw.dims["e"]) / 10 - 2}


def _spread(draw: Draw, rows: int, e: int) -> Array:
    """Logits so far apart that the scores of all but a few experts underflow."""
    return draw.rng.normal(0, draw.rng.choice([3, 30, 300], (rows, 1)), (rows, e))


_OWN = {"tied": _tied, "spread": along_rows(_spread, "logits")}
_BIASED: dict[str, Any] = {
    "signature": f"logits[*m,e], bias[e]:float32 -> {CHOSEN}",
    "domains": {"bias": Domain(-4, 4, nan=False)},
    "own_profiles": _OWN | {"lowered": _lowered},
    "profiles": ("normal", "small", *_OWN, "lowered"),
    "gradient_profiles": ("normal", "lowered", "tiny_dy", "huge_dy"),
}
_SIZES: list[tuple[int, dict[str, Scalar]]] = [(e, {"top": k}) for e, k in (*MODELS, (3, 3))]

OPS = [
    _router(
        "topk_softmax",
        "the `top` largest of softmax(logits), and their experts; if renormalise, divided by their "
        "sum",
        _topk_softmax,
        _SIZES,
        signature=f"logits[*m,e] -> {CHOSEN}",
        attrs=TOP,
        own_profiles=_OWN | {"close": along_rows(_close, "logits")},
        profiles=("normal", "negative", "masked", *_OWN, "close"),
        gradient_profiles=("normal", "tied", "close", "tiny_dy", "huge_dy"),
    ),
    _router(
        "topk_sigmoid",
        "the `top` experts by sigmoid(logits) + bias; their weights are the sigmoids alone, "
        "renormalised or not, times scale",
        _topk_sigmoid,
        _SIZES,
        attrs=TOP | SCALE,
        **_BIASED,
    ),
    _router(
        "grouped_topk",
        "topk_sigmoid within the `top_groups` of `groups` runs of experts whose two best have the "
        "largest sum",
        _topk_sigmoid,
        [
            (e, {"top": top, "groups": groups, "top_groups": kept, "scale": 2.5})
            for e, top, groups, kept in ((256, 8, 8, 4), (160, 6, 8, 3), (384, 8, 1, 1))
        ],
        attrs=TOP | SCALE | {"groups": Attr(4), "top_groups": Attr(2, others=(3,))},
        where=(
            "0 < top_groups <= groups",
            "e % groups == 0",
            "e >= 2 * groups",
            "top * groups <= e * top_groups",
        ),
        **_BIASED,
    ),
]
