"""Convolutions and their transposes, with stride, padding, dilation and groups."""

import math
from dataclasses import dataclass, replace

import numpy as np

from workers.model.bound import ErrorBound
from workers.model.case import Shape
from workers.model.dtypes import Array
from workers.ops.bounds.summation import SUM_BOUND, products_bound
from workers.ops.inputs import varied
from workers.ops.op import Attr, Op, Values
from workers.ops.window import EDGE_SIZES, FEW_SIZES, Window, positions_along


@dataclass(frozen=True)
class Convolution:
    """A convolution and its two gradients, each as a matrix product per sample and group."""

    window: Window
    groups: int

    @classmethod
    def of(cls, v: Values) -> "Convolution":
        window = Window(v.x.shape[2:], v.weight.shape[2:], v.stride, v.padding, v.dilation)
        return cls(window, getattr(v, "groups", v.x.shape[1]))  # Without groups it is depthwise.

    @classmethod
    def transposed_by(cls, v: Values) -> "Convolution":
        """The convolution whose gradient in its input is this transposed one."""
        taps, extra = v.weight.shape[2:], v.output_padding + 1 - 2 * v.padding
        sizes = zip(v.x.shape[2:], taps, strict=True)
        image = tuple((size - 1) * v.stride + v.dilation * (r - 1) + extra for size, r in sizes)
        return cls(Window(image, taps, v.stride, v.padding, v.dilation), v.groups)

    def forward(self, x: Array, weight: Array) -> Array:
        y: Array = self._filters(weight) @ self._grouped(self.window.unfold(x), 2)
        return y.reshape(len(x), len(weight), *self.window.positions)

    def to_input(self, dy: Array, weight: Array) -> Array:
        columns = self._filters(weight).swapaxes(1, 2) @ self._grouped(dy, 1)
        channels, taps = weight.shape[1] * self.groups, math.prod(self.window.taps)
        return self.window.fold(columns.reshape(len(dy), channels, taps, *dy.shape[2:]))

    def to_weight(self, dy: Array, x: Array) -> Array:
        each = self._grouped(dy, 1) @ self._grouped(self.window.unfold(x), 2).swapaxes(2, 3)
        total: Array = each.sum(0)
        return total.reshape(dy.shape[1], x.shape[1] // self.groups, *self.window.taps)

    def _filters(self, weight: Array) -> Array:
        return weight.reshape(self.groups, len(weight) // self.groups, math.prod(weight.shape[1:]))

    def _grouped(self, x: Array, feature_axes: int) -> Array:
        features = int(np.prod(x.shape[1 : 1 + feature_axes])) // self.groups
        return x.reshape(len(x), self.groups, features, math.prod(x.shape[1 + feature_axes :]))

    def terms_of_input(self, weight: Array) -> int:
        """The most terms in an element of `to_input`."""
        return len(weight) // self.groups * math.prod(self.window.taps)


def _convolution(x: Array, weight: Array, **attrs: int) -> Array:
    return Convolution.of(Values(x=x, weight=weight, **attrs)).forward(x, weight)


def _conv_bound(v: Values) -> ErrorBound:
    """A kernel may skip the padding or multiply by it, which differs for a non-finite weight."""
    conv = Convolution.of(v)
    bound = products_bound(v, v.y, conv.forward, v.x, v.weight, math.prod(v.weight.shape[1:]))
    if np.isfinite(v.weight).all():
        return bound
    non_finite = 1.0 * ~np.isfinite(v.weight)
    in_all = non_finite.sum(tuple(range(1, v.x.ndim)), keepdims=True)[:, 0]
    meets_padding = conv.forward(np.ones(v.x.shape), non_finite) < in_all
    return replace(bound, unjudged=bound.unjudged | meets_padding)


def _conv_gradient(v: Values) -> tuple[Array, Array]:
    conv = Convolution.of(v)
    return conv.to_input(v.dy, v.weight), conv.to_weight(v.dy, v.x)


def _if_finite(bound: ErrorBound, operand: Array) -> ErrorBound:
    """A kernel may dilate or pad the other operand with zeros, which meet all of this one."""
    return replace(bound, unjudged=bound.unjudged | (not np.isfinite(operand).all()))


def _conv_gradient_bound(v: Values) -> tuple[ErrorBound, ErrorBound]:
    conv, places = Convolution.of(v), v.dy.size // max(len(v.weight), 1)
    dx = products_bound(v, v.dx, conv.to_input, v.dy, v.weight, conv.terms_of_input(v.weight))
    dweight = products_bound(v, v.dweight, conv.to_weight, v.dy, v.x, places)
    return _if_finite(dx, v.weight), _if_finite(dweight, v.x)


def _transposed(x: Array, weight: Array, **attrs: int) -> Array:
    return Convolution.transposed_by(Values(x=x, weight=weight, **attrs)).to_input(x, weight)


def _transposed_bound(v: Values) -> ErrorBound:
    conv = Convolution.transposed_by(v)
    bound = products_bound(v, v.y, conv.to_input, v.x, v.weight, conv.terms_of_input(v.weight))
    return _if_finite(bound, v.weight)


def _transposed_gradient(v: Values) -> tuple[Array, Array]:
    conv = Convolution.transposed_by(v)
    return conv.forward(v.dy, v.weight), conv.to_weight(v.x, v.dy)


def _transposed_gradient_bound(v: Values) -> tuple[ErrorBound, ErrorBound]:
    conv, places = Convolution.transposed_by(v), v.x.size // max(v.c, 1)
    dx = products_bound(v, v.dx, conv.forward, v.dy, v.weight, math.prod(v.weight.shape[1:]))
    dweight = products_bound(v, v.dweight, conv.to_weight, v.x, v.dy, places)
    return _if_finite(dx, v.weight), _if_finite(dweight, v.x)


def _spread(size: str, taps: str) -> str:
    """A transposed convolution's output size, as an expression for a signature."""
    return f"({size}-1)*stride+dilation*({taps}-1)+output_padding+1-2*padding"


_ROWS = positions_along("h", "dilation*(r-1)-1")
_COLUMNS = positions_along("w", "dilation*(s-1)-1")
_STEPS = positions_along("l", "dilation*(r-1)-1")

_CONV2D = Op(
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
    reference=_convolution,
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
        *varied((2, 6, 9, 12, 6, 3, 3), (11, 12), positions=(2,), stride=2, padding=1, groups=6),
        *varied((1, 2, 9, 12, 3, 3, 2), (11, 12), positions=(2,), stride=3, padding=3, dilation=2),
        *varied((1, 1, 2, 2, 1, 2, 2), (66_001,), ("whole",), positions=range(5)),
    ],
    longest={"r": 33, "s": 33},
    timed_sizes=(4, 32, 32, 32, 32, 3, 3),
    flops=f"2 * n * o * (c // groups) * r * s * ({_ROWS}) * ({_COLUMNS})",
)
_TRANSPOSED = replace(
    _CONV2D,
    name="conv_transpose2d",
    signature="x[n,c,h,w], weight[c,o//groups,r,s] -> "
    f"y[n,o,{_spread('h', 'r')},{_spread('w', 's')}]",
    summary="the gradient of conv2d in its input: each pixel of x adds a scaled filter to y",
    dims=("n", "c", "h", "w", "o", "r", "s"),
    attrs={
        "stride": Attr(2, others=(1,)),
        "padding": Attr(0, others=(1,)),
        "output_padding": Attr(0, others=(1,)),
        "dilation": Attr(1, others=(2,)),
        "groups": Attr(1, others=(2,)),
    },
    where=(
        *_CONV2D.where[:2],
        "0 <= output_padding < stride and h > 0 and w > 0",
        f"{_spread('h', 'r')} > 0 and {_spread('w', 's')} > 0",
    ),
    reference=_transposed,
    error=_transposed_bound,
    gradient=_transposed_gradient,
    gradient_error=_transposed_gradient_bound,
    shapes=[Shape((2, 4, 4, 5, 6, 3, 2))],
    extra_cases=[
        *varied((2, 3, 3, 4, 2, 4, 4), FEW_SIZES, positions=range(5), padding=1),
        *varied((1, 3, 4, 3, 2, 1, 1), (1, 2, 5), positions=(5, 6), stride=3, output_padding=2),
        *varied((1, 2, 4, 5, 3, 3, 3), (4, 5), positions=(2,), padding=1, output_padding=1),
        *varied((2, 6, 4, 5, 6, 3, 3), (4, 5), positions=(2,), padding=3, dilation=2, groups=6),
        *varied((1, 1, 1, 1, 1, 2, 2), (66_001,), ("whole",), positions=range(5)),
    ],
    timed_sizes=(4, 32, 16, 16, 32, 4, 4),
    flops="2 * n * c * h * w * (o // groups) * r * s",
)
_ONE_AXIS = (
    "stride > 0 and dilation > 0 and groups > 0 and padding >= 0 and r > 0",
    _CONV2D.where[1],
)

OPS = [
    replace(
        _CONV2D,
        name="conv1d",
        signature=f"x[n,c,l], weight[o,c//groups,r] -> y[n,o,{_STEPS}]",
        where=(*_ONE_AXIS, "l + 2 * padding > dilation * (r - 1)"),
        shapes=[Shape((2, 4, 37, 6, 3))],
        extra_cases=[
            *varied((2, 3, 11, 2, 3), EDGE_SIZES, positions=range(4), padding=1),
            *varied((1, 3, 140, 2, 1), (1, 2, 4, 7, 31, 128), positions=(4,)),
            *varied((2, 6, 12, 6, 4), (11, 12), positions=(2,), stride=3, padding=5, groups=6),
            *varied((1, 2, 12, 3, 3), (11, 12), positions=(2,), stride=2, padding=3, dilation=3),
            *varied((1, 1, 2, 1, 2), (66_001,), ("whole",), positions=range(4)),
        ],
        longest={"r": 1_025},
        timed_sizes=(4, 64, 1_024, 64, 3),
        flops=f"2 * n * o * (c // groups) * r * ({_STEPS})",
    ),
    _CONV2D,
    replace(
        _CONV2D,
        name="depthwise_conv2d",
        signature=f"x[n,c,h,w], weight[c*multiplier,1,r,s] -> y[n,c*multiplier,{_ROWS},{_COLUMNS}]",
        summary="conv2d in which filter i sees only channel i // multiplier",
        attrs={
            "stride": Attr(1, others=(2,)),
            "padding": Attr(1, others=(0,)),
            "dilation": Attr(1, others=(2,)),
            "multiplier": Attr(1, others=(2,)),
        },
        where=(
            "stride > 0 and dilation > 0 and multiplier > 0 and padding >= 0",
            "c > 0 and r > 0 and s > 0",
            _CONV2D.where[2],
        ),
        shapes=[Shape((2, 5, 7, 10, 3, 3))],
        extra_cases=[
            *varied((2, 3, 5, 6, 3, 3), EDGE_SIZES, positions=range(4)),
            *varied((1, 3, 9, 8, 3, 3), (1, 2, 5, 7), positions=(4, 5)),
            *varied((2, 9, 11, 12, 5, 5), (11, 12), positions=(3,), stride=2, padding=2),
            *varied((1, 17, 15, 14, 7, 7), (17,), positions=(1,), padding=3, multiplier=3),
            *varied((1, 1, 2, 2, 2, 2), (66_001,), ("whole",), positions=range(4), padding=0),
        ],
        timed_sizes=(4, 128, 56, 56, 3, 3),
        flops=f"2 * n * c * multiplier * r * s * ({_ROWS}) * ({_COLUMNS})",
    ),
    replace(
        _TRANSPOSED,
        name="conv_transpose1d",
        signature=f"x[n,c,l], weight[c,o//groups,r] -> y[n,o,{_spread('l', 'r')}]",
        summary="the gradient of conv1d in its input: each step of x adds a scaled filter to y",
        dims=("n", "c", "l", "o", "r"),
        where=(*_ONE_AXIS, "0 <= output_padding < stride and l > 0", f"{_spread('l', 'r')} > 0"),
        shapes=[Shape((2, 4, 19, 6, 3))],
        extra_cases=[
            *varied((2, 3, 5, 2, 4), FEW_SIZES, positions=range(4), padding=1),
            *varied((1, 3, 9, 2, 1), (1, 2, 7, 16), positions=(4,), stride=8, output_padding=5),
            *varied((1, 2, 4, 3, 3), (4, 5), positions=(2,), padding=1, output_padding=1),
            *varied((2, 6, 5, 6, 3), (4, 5), positions=(2,), padding=3, dilation=2, groups=6),
            *varied((1, 1, 1, 1, 2), (66_001,), ("whole",), positions=range(4)),
        ],
        longest={"r": 1_025},
        timed_sizes=(4, 64, 256, 32, 4),
        flops="2 * n * c * l * (o // groups) * r",
    ),
    _TRANSPOSED,
]
