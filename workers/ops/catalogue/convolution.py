"""Two-dimensional convolution, with stride, padding, dilation and groups."""

from dataclasses import dataclass, replace

import numpy as np

from workers.model.bound import ErrorBound
from workers.model.case import Shape
from workers.model.dtypes import Array
from workers.ops.bounds.summation import SUM_BOUND, products_bound
from workers.ops.inputs import varied
from workers.ops.op import Attr, Op, Values
from workers.ops.window import EDGE_SIZES, Window, positions_along


@dataclass(frozen=True)
class Convolution:
    """A convolution and its two gradients, each as a matrix product per sample and group."""

    window: Window
    groups: int

    @classmethod
    def of(cls, v: Values) -> "Convolution":
        window = Window(v.x.shape[2:], v.weight.shape[2:], v.stride, v.padding, v.dilation)
        return cls(window, v.groups)

    def forward(self, x: Array, weight: Array) -> Array:
        y: Array = self._filters(weight) @ self._grouped(self.window.unfold(x), 2)
        return y.reshape(len(x), len(weight), *self.window.positions)

    def to_input(self, dy: Array, weight: Array) -> Array:
        columns = self._filters(weight).swapaxes(1, 2) @ self._grouped(dy, 1)
        _, c, r, s = weight.shape
        return self.window.fold(columns.reshape(len(dy), c * self.groups, r * s, *dy.shape[2:]))

    def to_weight(self, dy: Array, x: Array) -> Array:
        each = self._grouped(dy, 1) @ self._grouped(self.window.unfold(x), 2).swapaxes(2, 3)
        total: Array = each.sum(0)
        return total.reshape(dy.shape[1], x.shape[1] // self.groups, *self.window.taps)

    def _filters(self, weight: Array) -> Array:
        o, c, r, s = weight.shape
        return weight.reshape(self.groups, o // self.groups, c * r * s)

    def _grouped(self, x: Array, feature_axes: int) -> Array:
        features = int(np.prod(x.shape[1 : 1 + feature_axes])) // self.groups
        return x.reshape(len(x), self.groups, features, x.shape[-2] * x.shape[-1])


def _conv2d(x: Array, weight: Array, **attrs: int) -> Array:
    return Convolution.of(Values(x=x, weight=weight, **attrs)).forward(x, weight)


def _conv_bound(v: Values) -> ErrorBound:
    """A kernel may skip the padding or multiply by it, which differs for a non-finite weight."""
    conv = Convolution.of(v)
    bound = products_bound(v, v.y, conv.forward, v.x, v.weight, v.c // v.groups * v.r * v.s)
    if np.isfinite(v.weight).all():
        return bound
    non_finite = 1.0 * ~np.isfinite(v.weight)
    meets_padding = (
        conv.forward(np.ones(v.x.shape), non_finite) < non_finite.sum((1, 2, 3))[:, None, None]
    )
    return replace(bound, unjudged=bound.unjudged | meets_padding)


def _conv_gradient(v: Values) -> tuple[Array, Array]:
    conv = Convolution.of(v)
    return conv.to_input(v.dy, v.weight), conv.to_weight(v.dy, v.x)


def _conv_gradient_bound(v: Values) -> tuple[ErrorBound, ErrorBound]:
    """A kernel may dilate dy with zeros, so one non-finite operand leaves a gradient unjudged."""
    conv = Convolution.of(v)
    dx = products_bound(v, v.dx, conv.to_input, v.dy, v.weight, v.o // v.groups * v.r * v.s)
    dweight = products_bound(v, v.dweight, conv.to_weight, v.dy, v.x, v.dy.size // max(v.o, 1))
    return (
        replace(dx, unjudged=dx.unjudged | ~np.isfinite(v.weight).all()),
        replace(dweight, unjudged=dweight.unjudged | ~np.isfinite(v.x).all()),
    )


_ROWS = positions_along("h", "dilation*(r-1)-1")
_COLUMNS = positions_along("w", "dilation*(s-1)-1")

OPS = [
    Op(
        name="conv2d",
        signature=f"x[n,c,h,w], weight[o,c//groups,r,s] -> y[n,o,{_ROWS},{_COLUMNS}]",
        summary="the cross-correlation of x with each of o filters, padded with zeros",
        attrs={
            "stride": Attr(1, others=(2,)),
            "padding": Attr(0, others=(1,)),
            "dilation": Attr(1, others=(2,)),
            "groups": Attr(1, others=(2,)),
        },
        where=(
            "stride > 0 and dilation > 0 and groups > 0 and padding >= 0 and r > 0 and s > 0",
            "c % groups == 0 and o % groups == 0",
            "h + 2 * padding > dilation * (r - 1) and w + 2 * padding > dilation * (s - 1)",
        ),
        reference=_conv2d,
        error=_conv_bound,
        bound=SUM_BOUND,
        kinds=("float", "int"),
        differentiable=("x", "weight"),
        gradient=_conv_gradient,
        gradient_error=_conv_gradient_bound,
        shapes=[Shape((2, 4, 7, 10, 6, 3, 2))],
        extra_cases=[
            *varied((2, 3, 5, 6, 2, 3, 3), EDGE_SIZES, positions=range(5), padding=1),
            *varied((1, 3, 9, 8, 5, 1, 1), (1, 2, 5, 7), positions=(5, 6)),
            *varied(
                (2, 6, 9, 12, 6, 3, 3), (11, 12), positions=(2,), stride=2, padding=1, groups=6
            ),
            *varied(
                (1, 2, 9, 12, 3, 3, 2), (11, 12), positions=(2,), stride=3, padding=3, dilation=2
            ),
            *varied((1, 1, 2, 2, 1, 2, 2), (66_001,), ("whole",), positions=range(5)),
        ],
        longest={"r": 33, "s": 33},
        timed_sizes=(4, 32, 32, 32, 32, 3, 3),
        flops=f"2 * n * o * (c // groups) * r * s * ({_ROWS}) * ({_COLUMNS})",
    ),
]
