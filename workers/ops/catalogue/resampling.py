"""Images at another size: interpolation and padding, with PyTorch's conventions."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from workers.model.bound import EXACT, ErrorBound
from workers.model.case import Shape
from workers.model.dtypes import Array
from workers.ops.bounds import finite_abs, overflows, storage
from workers.ops.bounds.inexact import STEP
from workers.ops.bounds.summation import scattered_bound
from workers.ops.inputs import varied
from workers.ops.op import Attr, Op, Values
from workers.ops.window import FEW_SIZES

COORDINATE_ERROR = 2 * STEP
"""Units of u·(coordinate + 1): the scale, its product with the index and two offsets each round."""
BLENDS = 4 * STEP
"""Units of u for a weight and a sum of two products, along each axis."""
COPIED_PROFILES = ("normal", "special", "wide", "whole")


def _added_at(terms: Array, places: Array, size: int, axis: int) -> Array:
    """The transpose of `take`."""
    moved = np.moveaxis(terms, axis, 0)
    total = np.zeros((size, *moved.shape[1:]), terms.dtype)
    np.add.at(total, places, moved)
    return np.moveaxis(total, 0, axis)


@dataclass(frozen=True)
class Copy:
    """Each output pixel is a copy of one input pixel."""

    rows: Array
    columns: Array
    image: tuple[int, ...]

    def forward(self, x: Array) -> Array:
        return x.take(self.rows, 2).take(self.columns, 3)

    def backward(self, dy: Array) -> Array:
        return _added_at(_added_at(dy, self.rows, self.image[0], 2), self.columns, self.image[1], 3)


def _nearest_sources(size: int, count: int, half_pixel: bool) -> Array:
    return (2 * np.arange(count) + half_pixel) * size // max(2 * count, 1)


def _nearest(image: tuple[int, ...], sizes: tuple[int, int], half_pixel: bool) -> Copy:
    rows, columns = map(partial(_nearest_sources, half_pixel=half_pixel), image, sizes)
    return Copy(rows, columns, image)


def _nearest_of(v: Values) -> Copy:
    return _nearest((v.h, v.w), (v.out_h, v.out_w), v.half_pixel)


def _disputed(size: int, count: int, half_pixel: bool) -> tuple[Array, Array]:
    """Marks the outputs whose source a rounded scale changes, and their possible sources."""
    exact = _nearest_sources(size, count, half_pixel)
    outputs, sources = np.zeros(count, bool), np.zeros(size, bool)
    real: Any
    for real in (np.float32, np.float64):
        at, up = np.arange(count, dtype=real) + real(half_pixel / 2), real(count) / real(size)
        for place in (at * (real(size) / real(count)), at / up, at * (1 / up), at * size / count):
            other = np.minimum(place.astype(np.int64), size - 1)
            outputs |= other != exact
            sources[other[other != exact]] = True
    sources[exact[outputs]] = True
    return outputs, sources


def _disputed_pixels(v: Values, side: int) -> Array:
    rows, columns = _disputed(v.h, v.out_h, v.half_pixel), _disputed(v.w, v.out_w, v.half_pixel)
    mask: Array = rows[side][:, None] | columns[side]
    return mask


def _nearest_gradient_bound(v: Values) -> ErrorBound:
    bound = scattered_bound(v, v.dx, _nearest_of(v).backward, v.dy)
    return replace(bound, unjudged=bound.unjudged | _disputed_pixels(v, 1))


@dataclass(frozen=True)
class Blend:
    """Along one axis, each output is a weighted sum of the inputs at `places`."""

    places: Array
    """[tap, output]: the two neighbours, and the next on each side, which rounding may reach."""
    weights: Array
    errors: Array
    """How far each weight may be off, in units of u."""
    size: int
    axis: int

    def forward(self, x: Array, weights: Array) -> Array:
        return np.asarray(sum(_weighted(x.take(at, self.axis), w) for at, w in self._taps(weights)))

    def backward(self, dy: Array, weights: Array) -> Array:
        taps = self._taps(weights)
        return np.asarray(
            sum(_added_at(_weighted(dy, w), at, self.size, self.axis) for at, w in taps)
        )

    def _taps(self, weights: Array) -> list[tuple[Array, Array]]:
        shaped = weights[..., None] if self.axis == 2 else weights
        return [(at, w) for at, w in zip(self.places, shaped, strict=True) if w.any()]


def _weighted(x: Array, weights: Array) -> Array:
    return np.where(weights == 0, 0, x * weights)


def _blend(like: Array, count: int, axis: int, align_corners: bool, unit: float = 0) -> Blend:
    size, at = like.shape[axis], np.arange(count, dtype=like.dtype)
    place = (
        at * (size - 1) / max(count - 1, 1) if align_corners else (at + 0.5) * size / count - 0.5
    )
    place = place.clip(0, size - 1)
    taps = np.floor(place) + np.arange(-1, 3)[:, None]
    gaps, shift = np.abs(taps - place), COORDINATE_ERROR * (place + 1)
    errors = np.where(gaps <= 1 + unit * shift, shift, 0).astype(np.float64)
    return Blend(
        taps.clip(0, size - 1).astype(np.int64), np.maximum(1 - gaps, 0), errors, size, axis
    )


def _blends(x: Array, out_h: int, out_w: int, align_corners: bool, unit: float = 0) -> list[Blend]:
    return [_blend(x, out_h, 2, align_corners, unit), _blend(x, out_w, 3, align_corners, unit)]


def _bilinear(x: Array, out_h: int, out_w: int, align_corners: bool) -> Array:
    rows, columns = _blends(x, out_h, out_w, align_corners)
    return columns.forward(rows.forward(x, rows.weights), columns.weights)


def _bilinear_gradient(v: Values) -> Array:
    rows, columns = _blends(v.x, v.out_h, v.out_w, v.align_corners)
    return columns.backward(rows.backward(v.dy, rows.weights), columns.weights)


def _bilinear_bound(v: Values, apply: Callable[..., Array], source: Array) -> ErrorBound:
    """A kernel may weigh both neighbours, or add a share of their difference to one of them."""
    rows, columns = _blends(v.x, v.out_h, v.out_w, v.align_corners, v.compute.unit)

    def through(x: Array, row_weights: Array, column_weights: Array) -> Array:
        return apply(columns, apply(rows, x, row_weights), column_weights)

    size, near = finite_abs(source).astype(np.float64), (rows.errors > 0, columns.errors > 0)
    nearby = through(size, *near)
    count = through(np.ones_like(size[:1, :1]), *near)
    moved = through(size, rows.errors, near[1]) + through(size, near[0], columns.errors)
    # A weight of 0 may or may not be multiplied by an infinity, and a difference may overflow.
    is_wild = ~np.isfinite(source) | overflows(storage(v), 4 * size)
    unjudged: Any = False
    if is_wild.any():
        has_nan = through(np.isnan(source) * 1.0, rows.weights > 0.01, columns.weights > 0.01) > 0
        unjudged = (through(is_wild * 1.0, *near) > 0) & ~has_nan
    return ErrorBound(
        scale=moved + BLENDS * nearby + count * through(size, rows.weights, columns.weights),
        underflow=count,
        stored=STEP * nearby,
        unjudged=unjudged,
    )


def _widths(v: Any) -> tuple[tuple[int, int], tuple[int, int]]:
    return (v.top, v.bottom), (v.left, v.right)


def _padding(mode: Any, v: Values) -> Copy:
    image = v.x.shape[2:]
    rows, columns = (np.pad(np.arange(n), w, mode) for n, w in zip(image, _widths(v), strict=True))
    return Copy(rows, columns, image)


def _pad_constant(x: Array, value: float, **widths: int) -> Array:
    return np.pad(x, ((0, 0), (0, 0), *_widths(Values(**widths))), constant_values=value)


_WIDTHS = {
    "left": Attr(1, (0,)),
    "right": Attr(2, (0,)),
    "top": Attr(2, (0,)),
    "bottom": Attr(1, (0,)),
}
_PAD_CONSTANT = Op(
    name="pad_constant",
    signature="x[n,c,h,w] -> y[n,c,top+h+bottom,left+w+right]",
    summary="x with a border of value",
    attrs=_WIDTHS | {"value": Attr(0.0, others=(3.0,))},
    where=("min(left, right, top, bottom) >= 0",),
    reference=_pad_constant,
    kinds=("float", "int"),
    differentiable=("x",),
    gradient=lambda v: v.dy[:, :, v.top : v.top + v.h, v.left : v.left + v.w],
    profiles=COPIED_PROFILES,
    shapes=[Shape((2, 3, 5, 7))],
    extra_cases=[
        *varied((2, 3, 4, 5), FEW_SIZES),
        # The widest borders of each mode, in which one pixel is the source of many.
        *varied((1, 2, 6, 6), (1, 2, 5, 6), positions=(2, 3), left=5, right=4, top=3, bottom=5),
        *varied((1, 2, 3, 3), (3,), positions=(2,), left=300, right=0, top=0, bottom=2),
        *varied((1, 1, 1, 2), (66_001,), ("whole",), left=1, right=1, top=0, bottom=0),
    ],
    timed_sizes=(4, 32, 64, 64),
)


def _pad(name: str, mode: str, summary: str, where: str) -> Op:
    return replace(
        _PAD_CONSTANT,
        name=name,
        summary=summary,
        attrs=_WIDTHS,
        where=(*_PAD_CONSTANT.where, where),
        reference=lambda x, **widths: _padding(mode, Values(x=x, **widths)).forward(x),
        gradient=lambda v: _padding(mode, v).backward(v.dy),
        gradient_error=lambda v: scattered_bound(v, v.dx, _padding(mode, v).backward, v.dy),
    )


def _resized(flag: str) -> list[tuple[Shape, Any]]:
    """Sizes that grow and shrink by whole and other factors, to and from 1, and not at all."""
    pairs = [(1, 1), (1, 5), (5, 1), (4, 8), (8, 4), (3, 9), (7, 7), (17, 65), (65, 17), (33, 32)]
    pairs += [(2, 600), (2, 66_001), (66_001, 3)]
    sizes = [(shape, out) for a, b in pairs for shape, out in (((a, 2), (b, 3)), ((2, a), (3, b)))]
    return [
        (Shape((1, 1, *image), attrs={"out_h": out_h, "out_w": out_w, flag: is_set}), "normal")
        for image, (out_h, out_w) in sizes
        for is_set in ((False, True) if max(*image, out_h, out_w) < 66_001 else (False,))
    ] + [
        *varied((2, 3, 4, 5), FEW_SIZES, positions=(0, 1), out_h=8, out_w=10),
        *varied((1, 1, 1, 2), (66_001,), positions=(0, 1), out_h=1, out_w=3),
    ]


_OUT_SIZES = {"out_h": Attr(11), "out_w": Attr(5)}
_NEAREST = Op(
    name="interpolate_nearest",
    signature="x[n,c,h,w] -> y[n,c,out_h,out_w]",
    summary="row i is x's row ⌊i·h / out_h⌋, or with half_pixel ⌊(i + ½)·h / out_h⌋; columns alike",
    attrs=_OUT_SIZES | {"half_pixel": Attr(False, others=(True,))},
    where=("h > 0 and w > 0 and out_h > 0 and out_w > 0",),
    reference=lambda x, out_h, out_w, half_pixel: _nearest(
        x.shape[2:], (out_h, out_w), half_pixel
    ).forward(x),
    error=lambda v: replace(EXACT, unjudged=_disputed_pixels(v, 0)),
    bound="exact; not judged where a rounded scale picks another pixel",
    kinds=("float", "int", "bool"),
    differentiable=("x",),
    gradient=lambda v: _nearest_of(v).backward(v.dy),
    gradient_error=_nearest_gradient_bound,
    profiles=COPIED_PROFILES,
    shapes=[Shape((2, 3, 4, 9))],
    extra_cases=_resized("half_pixel"),
    timed_sizes=(16, 64, 32, 32),
)

OPS = [
    _NEAREST,
    replace(
        _NEAREST,
        name="interpolate_bilinear",
        summary="row i blends the two rows around (i + ½)·h / out_h − ½, kept inside x, or with "
        "align_corners around i·(h − 1) / (out_h − 1); columns alike",
        attrs=_OUT_SIZES | {"align_corners": Attr(False, others=(True,))},
        reference=_bilinear,
        error=lambda v: _bilinear_bound(v, Blend.forward, v.x),
        bound="a few ulp of the neighbours, and as many more as their coordinate; "
        "a 16-bit kernel may round the weights",
        kinds=("float",),
        gradient=_bilinear_gradient,
        gradient_error=lambda v: _bilinear_bound(v, Blend.backward, v.dy),
        profiles=None,
        extra_cases=_resized("align_corners"),
    ),
    _PAD_CONSTANT,
    _pad(
        "pad_reflect",
        "reflect",
        "x with a border that mirrors it, without repeating the edge",
        "max(left, right) < w and max(top, bottom) < h",
    ),
    _pad("pad_replicate", "edge", "x with a border that repeats its edge", "h > 0 and w > 0"),
    _pad(
        "pad_circular",
        "wrap",
        "x with a border that continues from the opposite edge",
        "max(left, right, 1) <= w and max(top, bottom, 1) <= h",
    ),
]
