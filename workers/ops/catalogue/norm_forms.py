"""Forms of layer_norm and rms_norm: after a residual, without a weight, or with 1 + it."""

from collections.abc import Callable
from typing import Any

import numpy as np

from workers.model.case import Shape
from workers.ops import inputs
from workers.ops.derived import derived, rsqrt, unrounded
from workers.ops.op import Attr, Op

EPS = {"eps": Attr(1e-5, others=(1e-2,))}
PROFILES = ("normal", "special", "wide", "large", "small", "ties", "shifted", "spikes")
WIDTHS = (1, 2, 7, 8, 33, 64, 127, 768, 1_025, 4_096, 7_168, 8_201)
ADDED = "total = x + residual, and y = "


def _rms(x: Any, eps: float) -> Any:
    with unrounded(x):
        mean_square = (x * x).mean(1, keepdims=True) + eps
    return x * rsqrt(mean_square)


def _standardised(x: Any, eps: float) -> tuple[Any, Any, Any]:
    with unrounded(x):
        mean, rstd = x.mean(1), rsqrt(x.var(1) + eps)
        centred = x - mean[:, None]
    return centred * rstd[:, None], mean, rstd


def _layer_norm(x: Any, weight: Any, bias: Any, eps: float) -> tuple[Any, Any, Any]:
    unit, mean, rstd = _standardised(x, eps)
    return unit * weight + bias, mean, rstd


def _gemma(x: Any, weight: Any, eps: float) -> Any:
    return _rms(x, eps) * (1 + weight)


def _after_adding(norm: Callable[..., Any]) -> Callable[..., Any]:
    """A kernel may normalise the total as it stores it, or before it is rounded."""

    def reference(x: Any, residual: Any, *parameters: Any, eps: float) -> tuple[Any, Any]:
        total = np.add(x, residual)
        return norm(total, *parameters, eps), total

    return reference


def _norm(name: str, signature: str, summary: str, reference: Any, **more: Any) -> Op:
    given = signature.partition("->")[0]
    return derived(
        name=name,
        signature=signature,
        summary=summary,
        reference=reference,
        attrs=EPS,
        where=("k > 0",),
        differentiable=tuple(t for t in ("x", "residual", "weight", "bias") if f"{t}[" in given),
        profiles=PROFILES,
        own_profiles=inputs.SPIKES | inputs.ALIKE,
        shapes=[Shape((12, 37))],
        extra_cases=[
            *inputs.varied((2, 5), WIDTHS, positions=(1,)),
            *inputs.varied((2, 5), (0, 1, 33, 257), positions=(0,)),
            *[(Shape((8, 128)), profile) for profile in ("large", "small", "shifted")],
            (Shape((2, 3, 5)), "normal"),
            (Shape((4, 4_099)), "spikes"),
            (Shape((1_100, 8)), "alike"),
        ],
        **more,
    )


OPS = [
    _norm(
        "add_rms_norm",
        "x[*m,k], residual[*m,k], weight[k] -> y[*m,k], total[*m,k]",
        f"{ADDED}rms_norm(total)",
        _after_adding(lambda x, weight, eps: _rms(x, eps) * weight),
    ),
    _norm(
        "add_layer_norm",
        "x[*m,k], residual[*m,k], weight[k], bias[k] -> y[*m,k], total[*m,k]",
        f"{ADDED}layer_norm(total)",
        _after_adding(lambda *given: _layer_norm(*given)[0]),
    ),
    _norm("gemma_rms_norm", "x[*m,k], weight[k] -> y[*m,k]", "rms_norm with 1 + weight", _gemma),
    _norm(
        "add_gemma_rms_norm",
        "x[*m,k], residual[*m,k], weight[k] -> y[*m,k], total[*m,k]",
        f"{ADDED}gemma_rms_norm(total)",
        _after_adding(_gemma),
    ),
    _norm("unweighted_rms_norm", "x[*m,k] -> y[*m,k]", "rms_norm without a weight", _rms),
    _norm(
        "unweighted_layer_norm",
        "x[*m,k] -> y[*m,k]",
        "layer_norm without a weight or a bias",
        lambda x, eps: _standardised(x, eps)[0],
    ),
    _norm(
        "layer_norm_with_statistics",
        "x[*m,k], weight[k], bias[k] -> y[*m,k], mean[*m]:float32, rstd[*m]:float32",
        "layer_norm, with each row's mean and 1 / √(var + eps)",
        _layer_norm,
        statistics=("mean", "rstd"),
    ),
]
