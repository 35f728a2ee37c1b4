"""Gated activations of feed-forward layers: one input, through a function, scales another."""

from collections.abc import Callable
from typing import Any

from workers.model.case import Shape
from workers.ops.derived import derived, silu
from workers.ops.inputs import varied
from workers.ops.op import Domain, Op

SWITCHES = (-104.0, -88.7, -20.0, -10.0, -5.5, -3.0, 0.0, 3.0, 5.5, 10.0, 20.0, 44.4, 88.7)
"""Where exp leaves the range, and where kernels switch to an asymptote."""
WIDTHS = (0, 2, 4, 6, 14, 16, 18, 62, 64, 66, 254, 258, 1_026, 2_050, 5_760)


def _of_halves(name: str, summary: str, combine: Callable[..., Any], **more: Any) -> Op:
    """Declares an op of the two halves of each row, as a fused gate and up projection gives."""

    def reference(x: Any, **attrs: Any) -> Any:
        k = x.shape[1] // 2
        return combine(x[:, :k], x[:, k:], **attrs)

    return derived(
        name=name,
        signature="x[*m,2*k] -> y[*m,k]",
        summary=summary,
        reference=reference,
        differentiable=("x",),
        domains={"x": Domain(points=SWITCHES)},
        profiles=("normal", "special", "wide", "edges", "large", "small", "negative"),
        shapes=[Shape((7, 74)), Shape((4, 128))],
        extra_cases=[
            *varied((3, 10), WIDTHS, positions=(1,)),
            *varied((3, 10), (0, 1, 33, 257), positions=(0,)),
            *[(Shape(sizes), "normal") for sizes in ((2, 3, 6), (1, 28_672), (66_001, 2))],
        ],
        timed_sizes=(256, 8_192),
        **more,
    )


OPS = [
    _of_halves(
        "silu_and_mul", "silu(a)·b, where a and b are the halves of a row", lambda a, b: silu(a) * b
    ),
]
