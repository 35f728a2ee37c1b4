"""The layers of a mixture of experts after its router: sorting tokens, products, and combining."""

from typing import Any

import numpy as np

from workers.model.case import Shape
from workers.model.dtypes import Array
from workers.ops.derived import derived, stored
from workers.ops.inputs import varied
from workers.ops.op import Attr, Domain, Draw
from workers.ops.segments import offsets_of, segment_of_row

PROFILES = ("normal", "special", "wide", "whole", "ones")
MODELS = ((8, 2), (64, 1), (128, 8), (256, 8))
"""Numbers of experts, with how many of them a token gets."""


def _experts(draw: Draw) -> Array:
    """Distinct experts for each token, the last among them. Under `ones` all tokens agree."""
    (m, top), e = draw.shapes["experts"], int({**draw.attrs, **draw.dims}["e"])
    rows = 1 if draw.profile == "ones" else m
    # Gaps that add up to less than e, so that a row wraps around at most once.
    gaps = draw.rng.integers(1, e // top + 1, (rows, top))
    chosen = (draw.rng.integers(e, size=(rows, 1)) + np.cumsum(gaps, 1)) % e
    chosen[-1:] = (chosen[-1:] - chosen[-1:, :1] - 1) % e
    return draw.rng.permuted(np.broadcast_to(chosen, (m, top)), axis=1)


def _permute(x: Any, experts: Array, e: int) -> tuple[Any, Array, Array]:
    order = np.argsort(experts, axis=None, kind="stable")
    offsets = np.searchsorted(experts.ravel()[order], np.arange(e + 1))
    return x[order // experts.shape[1]], offsets, np.argsort(order).reshape(experts.shape)


def _places(draw: Draw) -> Array:
    m, top = draw.shapes["places"]
    places = draw.rng.permutation(m * top).reshape(m, top)
    if draw.profile == "dropped":
        places[draw.rng.random((m, top)) < 0.4] = -1
        places[1:2] = -1
    return places


def _combine(x: Any, places: Array, weights: Any) -> Any:
    return np.where(places[..., None] >= 0, x[places] * stored(weights)[..., None], 0).sum(1)


def _by_expert(x: Any, weight: Any, rows: Array, experts: Array) -> Any:
    """x[rows[i]] @ weight[experts[i]]ᵀ. Experts with equally many rows share one product."""
    order, counts = np.argsort(experts, kind="stable"), np.bincount(experts)
    starts, y = np.cumsum(counts) - counts, np.zeros_like(x, shape=(len(rows), weight.shape[1]))
    for count in np.unique(counts[counts > 0]):
        (chosen,) = np.nonzero(counts == count)
        places = order[starts[chosen, None] + np.arange(count)]
        y[places] = x[rows[places]] @ weight[chosen].mT
    return y


def _expert_matmul(x: Any, weight: Any, experts: Array) -> Any:
    m, top = experts.shape
    y = _by_expert(x, weight, np.arange(m).repeat(top), experts.ravel())
    return y.reshape(m, top, weight.shape[1])


_EXPERTS = {"experts": Domain(low=0, make=_experts, ordered=True)}

OPS = [
    derived(
        name="permute_tokens",
        signature="x[m,k], experts[m,top]:int32 -> y[m*top,k], offsets[e+1]:int32, "
        "places[m,top]:int32",
        summary="a copy of each token for each of its experts, sorted stably by expert; where each "
        "expert's rows begin, and where each copy went",
        where=("0 < top <= e",),
        domains=_EXPERTS,
        reference=_permute,
        attrs={"e": Attr(5)},
        differentiable=("x",),
        profiles=PROFILES,
        shapes=[Shape((11, 19, 2))],
        extra_cases=[
            *varied((3, 5, 2), (0, 1, 33, 128, 1_025), positions=(0, 1)),
            *[
                (Shape((37, 8, top), attrs={"e": e}), "normal")
                for e, top in (*MODELS, (1, 1), (1_025, 3))
            ],
            (Shape((1, 1, 66_001), attrs={"e": 66_003}), "normal"),
            (Shape((33_001, 1, 2)), "ones"),
        ],
        timed_sizes=(256, 1_024, 2),
    ),
    derived(
        name="combine_tokens",
        signature="x[m*top,k], places[m,top]:int32, weights[m,top]:float32 -> y[m,k]",
        dims=("m", "k", "top"),
        summary="y[i] = Σ weights[i,j]·x[places[i,j]], without the places that are −1",
        where=("top > 0",),
        domains={"places": Domain(low=-1, make=_places, ordered=True)},
        reference=_combine,
        differentiable=("x", "weights"),
        own_profiles={"dropped": lambda draw: {}},
        profiles=(*PROFILES, "dropped"),
        shapes=[Shape((11, 19, 3))],
        extra_cases=[
            *varied((3, 5, 2), (0, 1, 33, 128, 1_025), positions=(0, 1)),
            *varied((5, 64, 2), (1, 2, 4, 6, 8), ("normal", "dropped"), positions=(2,)),
            (Shape((33_001, 1, 2)), "normal"),
        ],
        timed_sizes=(256, 1_024, 2),
    ),
    derived(
        name="grouped_matmul",
        signature="x[m,k], weight[e,n,k], offsets[e+1]:int32 -> y[m,n]",
        dims=("m", "k", "n", "e"),
        summary="rows offsets[q] to offsets[q+1] of x, times weight[q]ᵀ",
        where=("e > 0",),
        domains={"offsets": offsets_of("m", "e")},
        reference=lambda x, weight, offsets: _by_expert(
            x, weight, np.arange(len(x)), segment_of_row(offsets)
        ),
        differentiable=("x", "weight"),
        profiles=PROFILES,
        shapes=[Shape((13, 19, 7, 4))],
        extra_cases=[
            *varied((5, 3, 4, 2), (0, 1, 33, 129), positions=(0, 1, 2)),
            *varied((20, 4, 3, 2), (1, 8, 64, 256), positions=(3,)),
            *[(Shape(sizes), "normal") for sizes in ((128, 64, 64, 2), (150, 67, 35, 3))],
            *[(Shape(sizes), "whole") for sizes in ((3, 4_099, 2, 2), (4_099, 2, 3, 2))],
        ],
        timed_sizes=(256, 256, 256, 8),
        flops="2 * m * k * n",
    ),
    derived(
        name="expert_matmul",
        signature="x[m,k], weight[e,n,k], experts[m,top]:int32 -> y[m,top,n]",
        dims=("m", "k", "n", "e", "top"),
        summary="y[i,j] = x[i] @ weight[experts[i,j]]ᵀ",
        where=("0 < top <= e",),
        domains=_EXPERTS,
        reference=_expert_matmul,
        differentiable=("x", "weight"),
        profiles=PROFILES,
        shapes=[Shape((7, 19, 5, 4, 2))],
        extra_cases=[
            *varied((3, 5, 4, 2, 2), (0, 1, 33, 129), positions=(0, 1, 2)),
            *[(Shape((9, 4, 3, e, top)), "normal") for e, top in MODELS],
            *[(Shape(sizes), "normal") for sizes in ((64, 64, 64, 2, 1), (70, 67, 35, 3, 2))],
            (Shape((2, 4_099, 2, 3, 2)), "whole"),
        ],
        timed_sizes=(128, 256, 256, 8, 2),
        flops="2 * m * top * k * n",
    ),
]
