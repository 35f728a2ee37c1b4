"""Gated activations of feed-forward layers: one input, through a function, scales another."""

from collections.abc import Callable
from typing import Any

import numpy as np

from workers.model.case import Shape
from workers.ops.derived import derived, gelu, gelu_tanh, sigmoid, silu
from workers.ops.inputs import varied
from workers.ops.op import Attr, Domain, Op
from workers.ops.pointwise import both_signs

SWITCHES = Domain(points=(-104.0, -52.0, *both_signs(3, 5.5, 7, 10, 20, 44.4, 88.7)))
"""Where exp leaves the range, where kernels switch to an asymptote, and the usual limit."""
PROFILES = ("normal", "special", "wide", "edges", "large", "small")
WIDTHS = (0, 1, 2, 3, 7, 8, 9, 31, 32, 33, 127, 129, 513, 1_025, 2_880)
CLAMP = {"alpha": Attr(1.702, others=(1.0,)), "limit": Attr(7.0, others=(0.75,))}
CLAMPED = "a·sigmoid(alpha·a)·(b + 1), with a clamped to at most limit and b to ±limit"
HALVES = ", where a and b are the halves of a row"


def _clamped(a: Any, b: Any, alpha: float, limit: float) -> Any:
    a, b = np.minimum(a, limit), np.clip(b, -limit, limit)
    return a * sigmoid(a * alpha) * (b + 1)


def _of_two(name: str, summary: str, reference: Callable[..., Any], **more: Any) -> Op:
    return derived(
        name=name,
        signature="a, b -> y",
        summary=summary,
        reference=reference,
        differentiable=("a", "b"),
        domains={"a": SWITCHES, "b": SWITCHES},
        profiles=PROFILES,
        shapes=[Shape((5, 61))],
        extra_cases=[*varied((1,), (*WIDTHS, 66_001)), (Shape((1_024,)), "special")],
        **more,
    )


def _of_one(name: str, summary: str, combine: Callable[..., Any], **more: Any) -> Op:
    """Declares an op of two parts of each row, as one projection for gate and up gives them."""

    def reference(x: Any, interleaved: bool = False, **attrs: Any) -> Any:
        parts = (x[:, ::2], x[:, 1::2]) if interleaved else np.split(x, 2, 1)
        return combine(*parts, **attrs)

    return derived(
        name=name,
        signature="x[*m,2*k] -> y[*m,k]",
        summary=summary,
        reference=reference,
        differentiable=("x",),
        domains={"x": SWITCHES},
        profiles=PROFILES,
        shapes=[Shape((9, 74))],
        extra_cases=[
            *varied((3, 10), [2 * k for k in WIDTHS], positions=(1,)),
            *varied((3, 10), (0, 1, 257), positions=(0,)),
            *[(Shape(sizes), "normal") for sizes in ((2, 3, 6), (1, 28_672), (66_001, 2))],
            *[(Shape((8, 128)), profile) for profile in ("special", "edges")],
        ],
        timed_sizes=(256, 8_192),
        **more,
    )


OPS = [
    _of_two("geglu", "gelu(a)·b", lambda a, b: gelu(a) * b),
    _of_two("geglu_tanh", "gelu_tanh(a)·b", lambda a, b: gelu_tanh(a) * b),
    _of_two("reglu", "relu(a)·b", lambda a, b: np.maximum(a, 0) * b),
    _of_two("clamped_swiglu", CLAMPED, _clamped, attrs=CLAMP),
    _of_one("glu", f"a·sigmoid(b){HALVES}", lambda a, b: a * sigmoid(b)),
    _of_one("silu_and_mul", f"silu(a)·b{HALVES}", lambda a, b: silu(a) * b),
    _of_one("gelu_and_mul", f"gelu(a)·b{HALVES}", lambda a, b: gelu(a) * b),
    _of_one("gelu_tanh_and_mul", f"gelu_tanh(a)·b{HALVES}", lambda a, b: gelu_tanh(a) * b),
    _of_one(
        "clamped_silu_and_mul",
        f"clamped_swiglu(a, b){HALVES}, or if interleaved its even and odd elements",
        _clamped,
        attrs=CLAMP | {"interleaved": Attr(False, others=(True,))},
    ),
]
