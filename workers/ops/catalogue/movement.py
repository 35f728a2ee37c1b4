"""Ops that move elements by position or by index, and sum any that land in one place."""

from functools import partial
from typing import Any

import numpy as np

from workers.model.bound import ErrorBound
from workers.model.case import Shape
from workers.model.dtypes import Array
from workers.ops.bounds.summation import SUM_BOUND, scattered_bound
from workers.ops.derived import derived
from workers.ops.inputs import indices, varied
from workers.ops.op import Attr, Op, Values
from workers.ops.segments import offsets_of, segment_of_row

COPY_PROFILES = ("normal", "special", "wide")
SUM_PROFILES = (*COPY_PROFILES, "whole", "ones", "ties", "positive", "small", "large")


def _add_along_rows(index: Array, k: int, terms: Array) -> Array:
    """out[i, index[i, j]] += terms[i, j]"""
    out = np.zeros(len(index) * k, terms.dtype)
    np.add.at(out, (index + k * np.arange(len(index))[:, None]).ravel(), terms.ravel())
    return out.reshape(len(index), k)


def _add_rows(index: Array, rows: int, terms: Array) -> Array:
    """out[index[i]] += terms[i]"""
    width = terms.shape[1]
    out = np.zeros(rows * width, terms.dtype)
    np.add.at(out, (index[:, None] * width + np.arange(width)).ravel(), terms.ravel())
    return out.reshape(rows, width)


def _scatter_add_bound(v: Values) -> ErrorBound:
    index = np.concatenate([np.broadcast_to(np.arange(v.k), v.x.shape), v.index], axis=1)
    terms = np.concatenate([v.x, v.src], axis=1)
    return scattered_bound(v, v.y, partial(_add_along_rows, index, v.k), terms)


def _segment_sum(x: Array, offsets: Array) -> Array:
    return _add_rows(segment_of_row(offsets), len(offsets) - 1, x)


def _op(name: str, signature: str, summary: str, **more: Any) -> Op:
    more = {"kinds": ("float", "int"), "profiles": COPY_PROFILES, "differentiable": ("x",)} | more
    return Op(name=name, signature=signature, summary=summary, **more)


OPS = [
    _op(
        "transpose",
        "x[m,n] -> y[n,m]",
        "y[j,i] = x[i,j]",
        reference=np.transpose,
        gradient=lambda v: v.dy.T,
    ),
    _op(
        "concat",
        "a[m,p], b[m,q] -> y[m,p+q]",
        "each row of a, followed by that row of b",
        reference=lambda a, b: np.concatenate([a, b], axis=1),
        differentiable=("a", "b"),
        gradient=lambda v: (v.dy[:, : v.p], v.dy[:, v.p :]),
    ),
    _op(
        "tril",
        "x[m,n] -> y[m,n]",
        "x[i,j] where j ≤ i + diagonal, and 0 elsewhere",
        attrs={"diagonal": Attr(0, others=(-1, 2))},
        reference=lambda x, diagonal: np.tril(x, diagonal),
        gradient=lambda v: np.tril(v.dy, v.diagonal),
    ),
    _op(
        "gather",
        "x[m,k], index[m,n]:int64 -> y[m,n]",
        "y[i,j] = x[i, index[i,j]]",
        where=("k > 0",),
        domains={"index": indices("index", "k")},
        reference=lambda x, index: np.take_along_axis(x, index, 1),
        profiles=(*COPY_PROFILES, "whole", "ties"),
        gradient=lambda v: _add_along_rows(v.index, v.k, v.dy),
        gradient_error=lambda v: scattered_bound(
            v, v.dx, partial(_add_along_rows, v.index, v.k), v.dy
        ),
    ),
    _op(
        "embedding",
        "weight[v,d], index[m]:int64 -> y[m,d]",
        "y[i] = weight[index[i]]",
        where=("v > 0",),
        domains={"index": indices("index", "v")},
        reference=lambda weight, index: weight[index],
        profiles=(*COPY_PROFILES, "whole", "ties"),
        differentiable=("weight",),
        gradient=lambda v: _add_rows(v.index, v.v, v.dy),
        gradient_error=lambda v: scattered_bound(
            v, v.dweight, partial(_add_rows, v.index, v.v), v.dy
        ),
    ),
    derived(
        name="token_position_embedding",
        signature="weight[v,d], positional[p,d], index[b,s]:int32 -> y[b,s,d]",
        dims=("b", "s", "d", "v", "p"),
        summary="y[i,j] = weight[index[i,j]] + positional[j]",
        where=("v > 0", "s <= p"),
        domains={"index": indices("index", "v")},
        reference=lambda weight, positional, index: weight[index] + positional[: index.shape[1]],
        differentiable=("weight", "positional"),
        profiles=(*COPY_PROFILES, "whole", "ties", "ones"),
        shapes=[Shape((3, 7, 19, 11, 9))],
        extra_cases=[
            *varied((2, 3, 4, 5, 70), (0, 1, 8, 33, 65), positions=(0, 1, 2)),
            (Shape((2, 8, 768, 50, 8)), "normal"),
            (Shape((2, 9, 2, 66_001, 9)), "normal"),
            (Shape((5, 1_024, 2, 3, 1_024)), "whole"),
        ],
        timed_sizes=(4, 256, 768, 4_096, 1_024),
    ),
    _op(
        "scatter_add",
        "x[m,k], index[m,n]:int64, src[m,n] -> y[m,k]",
        "x, with each src[i,j] added at [i, index[i,j]]",
        where=("k > 0",),
        domains={"index": indices("index", "k")},
        reference=lambda x, index, src: x + _add_along_rows(index, x.shape[1], src),
        error=_scatter_add_bound,
        bound=SUM_BOUND,
        profiles=SUM_PROFILES,
        differentiable=("x", "src"),
        gradient=lambda v: (v.dy, np.take_along_axis(v.dy, v.index, 1)),
    ),
    _op(
        "segment_sum",
        "x[m,k], offsets[s+1]:int64 -> y[s,k]",
        "y[q] = the sum of rows offsets[q] to offsets[q+1] of x; 0 for an empty segment",
        dims=("m", "k", "s"),
        where=("s > 0",),
        domains={"offsets": offsets_of("m", "s")},
        reference=_segment_sum,
        error=lambda v: scattered_bound(v, v.y, partial(_segment_sum, offsets=v.offsets), v.x),
        bound=SUM_BOUND,
        profiles=SUM_PROFILES,
        gradient=lambda v: v.dy[segment_of_row(v.offsets)],
    ),
]
