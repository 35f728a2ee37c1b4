"""Ops on quantised tensors. Each serves every format: a case's dtypes say which."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from workers.formats.elements import element
from workers.model.bound import ErrorBound
from workers.model.case import Shape
from workers.model.dtypes import Array
from workers.ops.bounds import finite_abs
from workers.ops.bounds.decoding import decoded_bound, decoded_products_bound
from workers.ops.catalogue import activations, norms
from workers.ops.inputs import ExtraCases, indices
from workers.ops.op import Attr, Domain, Draw, Op, ProfileFunction, Values

NEAREST = "each scale as its format's rule gives it, and each code a nearest one"
DECODED = "exact for a code times a scale; else 4·Σ|terms| of the format's formula"
PRODUCTS = "k·Σ|terms| with the formats multiplied out; 0 for small whole numbers"

AS_BITS = ("normal", "special", "wide", "large", "small", "whole", "ones")
FOR_QUANTISERS = ("normal", "special", "wide", "large", "small", "ties", "shifted", "blocks")
MANY_ROWS: ExtraCases = [(Shape((65_539, 1)), "normal")]
"""Past a grid's limit. With one block in each row, it is beyond the work of a generated case."""


def _blocks(name: str, reach: int, draw: Draw) -> Mapping[str, Array]:
    """Neighbouring blocks that differ in kind and size, so that each needs its own scale."""
    rng, (rows, columns) = draw.rng, draw.shapes[name]
    format = draw.formats.get("y")
    groups = [field.group[1] for field in (format.in_rule_order if format else ())]
    length = rng.choice([group for group in groups if group] or [max(columns, 1)])
    values = rng.standard_normal((rows * columns // length, length))
    kind = rng.integers(0, 8, len(values))
    values[kind == 0] = 0
    values[kind == 1] = np.abs(values[kind == 1])
    values[kind == 2] = -np.abs(values[kind == 2])
    values[kind == 3] = values[kind == 3, :1]
    values[kind == 4, 0] *= 50
    values[kind == 5, -1] *= 50
    values *= np.exp2(rng.integers(-reach, reach, (len(values), 1)))
    return {name: values.reshape(rows, columns)}


def _by_block(name: str) -> dict[str, ProfileFunction]:
    """The usual `wide` puts a huge value in every block, which no 16-bit scale can hold."""
    return {"blocks": partial(_blocks, name, 6), "wide": partial(_blocks, name, 30)}


def _between_codes(draw: Draw) -> Mapping[str, Array]:
    """Values at and next to the midpoints of codes, under scales that are powers of two."""
    from workers.formats import tensor  # Most runs do without it.

    rng, x = draw.rng, draw.rng.uniform(-4, 4, draw.shapes["x"])
    if (format := draw.formats.get("y")) is None or not x.size:
        return {"x": x}
    codes, usual = element(format.codes.dtype), tensor.usual_sizes(format, 4.0)
    given = {
        f.name: np.full((1, 1, 1), _power_above(usual[f.name])) for f in format.fields if f.given
    }
    x = x[None] * (1 if format.factors else codes.highest / 3)
    for field in format.in_rule_order:
        if field.is_float and field.rule and not field.given and field.rounding == "nearest":
            known = tensor.quantise(format, x[0], given)
            ideal = np.abs(tensor.by_rule(field, x, known))
            x = x * tensor.spread(_power_above(ideal) / ideal, field, format.codes, x.shape)
            break
    step, offset = tensor.quantise(format, x[0], given).line()
    middle = sum(codes.neighbours((x - offset) / step)) / 2 * step + offset
    middle *= 1 + draw.dtypes["x"].unit * rng.choice([0, 0, 0, 0, -2, 2, -64, 64], x.shape)
    # The ends of each group stay, since its scale follows from them.
    is_inside = np.isfinite(middle)
    for field in (each for each in format.in_rule_order if not each.given):
        for how in (np.minimum, np.maximum):
            end = tensor.spread(tensor.over_groups(how, x, field), field, format.codes, x.shape)
            is_inside &= (x != end) & (how(middle, end) == end)
    return {"x": np.where(is_inside, middle, x)[0]}


def _power_above(size: Array | float) -> Array:
    return np.asarray(np.ldexp(1.0, np.frexp(size)[1]))


def _each(profiles: tuple[str, ...], *shapes: tuple[int, ...]) -> ExtraCases:
    """Several blocks of the largest kind in a row, which few of the usual shapes have."""
    return [(Shape(sizes), profile) for sizes in shapes for profile in profiles]


def _products(name: str, signature: str, summary: str, first: str, second: str, **more: Any) -> Op:
    return Op(
        name=name,
        signature=signature,
        summary=summary,
        reference=np.inner,
        error=lambda v: decoded_products_bound(v, v.y, first, second),
        bound=PRODUCTS,
        decodes=(first, second),
        profiles=(*AS_BITS, "positive"),
        **more,
    )


def _fused(family: Sequence[Op], name: str, signature: str, last: str) -> Op:
    """An op of the catalogue with its result quantised, under its own reference and bound."""
    op = next(each for each in family if each.name == name)
    return Op(
        name=f"{name}_quantize",
        signature=signature,
        summary=f"{op.summary}, quantised",
        reference=op.reference,
        error=op.error,
        bound=f"as `quantize`, of values within the bound of `{name}`",
        attrs=op.attrs,
        profiles=FOR_QUANTISERS,
        own_profiles=_by_block(last),
        extra_cases=MANY_ROWS,
    )


def _fake_codes(v: Values) -> tuple[Array, Array]:
    """The lowest and highest code before clamping. Only under a power of two is a tie exact."""
    scale = v.scale[:, None]
    ratio = v.x / scale
    error = np.where(np.frexp(scale)[0] == 0.5, 0, 4 * v.compute.unit * finite_abs(ratio))
    low, high = (np.rint(ratio + sign * error) + v.zero_point[:, None] for sign in (-1, 1))
    return low, high


def _fake_quantize(x: Array, scale: Array, zero_point: Array, low: int, high: int) -> Array:
    scale, zero = scale[:, None], zero_point[:, None]
    return np.asarray((np.clip(np.rint(x / scale) + zero, low, high) - zero) * scale)


def _fake_bound(v: Values) -> ErrorBound:
    zero, scale = v.zero_point[:, None], v.scale[:, None]
    low, high = ((np.clip(codes, v.low, v.high) - zero) * scale for codes in _fake_codes(v))
    return ErrorBound(finite_abs(v.y), between=(low, high), unjudged=np.isnan(v.x))


def _passed_through(v: Values, codes: Array) -> Array:
    return np.where((v.low <= codes) & (codes <= v.high), v.dy, 0)


def _fake_gradient_bound(v: Values) -> ErrorBound:
    one, other = (_passed_through(v, codes) for codes in _fake_codes(v))
    ends = np.minimum(one, other), np.maximum(one, other)
    return ErrorBound(underflow=0.0, between=ends, unjudged=np.isnan(v.x))


def _fake_scales(draw: Draw) -> Array:
    exponents = draw.rng.uniform(-2, 2, draw.shapes["scale"]) - math.log2(int(draw.attrs["high"]))
    return np.exp2(np.rint(exponents) + 7 if draw.profile == "ties" else exponents + 1)


def _fake_zero_points(draw: Draw) -> Array:
    low, high = int(draw.attrs["low"]), int(draw.attrs["high"])
    return draw.rng.integers(low, high, draw.shapes["zero_point"], endpoint=True)


def _halves(draw: Draw) -> Mapping[str, Array]:
    return {"x": draw.rng.integers(-80, 81, draw.shapes["x"]) / 8}


_ROWS = ((5, 768), (3, 1280))

OPS = (
    Op(
        name="quantize",
        signature="x[*m,k] -> y[*m,k]:q8_0",
        summary="x in the format of y, with scales for each group, row or tensor, or given ones",
        reference=lambda x: x,
        bound=NEAREST,
        profiles=(*FOR_QUANTISERS, "codes"),
        own_profiles=_by_block("x") | {"codes": _between_codes},
        extra_cases=_each(("blocks", "codes"), *_ROWS, (259, 256)) + MANY_ROWS,
    ),
    Op(
        name="dequantize",
        signature="x[*m,k]:q4_0 -> y[*m,k]",
        summary="the values that x stands for",
        reference=lambda x: x,
        error=lambda v: decoded_bound(v, "x", lambda each: each),
        bound=DECODED,
        decodes=("x",),
        profiles=(*AS_BITS, "positive"),
        extra_cases=_each(("normal", "wide"), *_ROWS, (259, 256)) + MANY_ROWS,
    ),
    Op(
        name="quantized_embedding",
        signature="table[v,d]:q4_0, ids[n]:int32 -> y[n,d]",
        summary="the values of table[ids]",
        reference=lambda table, ids: table[ids],
        error=lambda v: decoded_bound(v, "table", lambda each: each[v.ids]),
        bound=DECODED,
        decodes=("table",),
        domains={"ids": indices("ids", "v")},
        where=("v > 0",),
        profiles=("normal", "special", "wide", "ones"),
        extra_cases=_each(("normal", "wide"), (7, 768, 9)),
    ),
    _products(
        "quantized_dot",
        "a[k]:q4_0, b[k]:q8_0 -> y[]",
        "Σ a·b",
        "a",
        "b",
        extra_cases=_each((*AS_BITS, "positive"), (96,), (768,), (1280,), (4352,)),
        timed_sizes=(65_536,),
        flops="2 * k",
    ),
    _products(
        "quantized_linear",
        "x[m,k], w[n,k]:int4_g128 -> y[m,n]",
        "x @ wᵀ for quantised weights; a 16-bit kernel may round them to its type",
        "x",
        "w",
        extra_cases=_each((*AS_BITS, "positive"), (5, 768, 11)),
        flops="2 * m * k * n",
    ),
    _products(
        "quantized_matmul",
        "a[m,k]:fp8_g128, b[n,k]:fp8_128x128 -> y[m,n]",
        "a @ bᵀ with both quantised along k",
        "a",
        "b",
        extra_cases=[*_each((*AS_BITS, "positive"), (5, 768, 11)), (Shape((3, 384, 261)), "wide")],
        flops="2 * m * k * n",
    ),
    _fused(norms.OPS, "rms_norm", "x[*m,k], weight[k] -> y[*m,k]:fp8_row", "x"),
    _fused(activations.OPS, "swiglu", "a[*m,k], b[*m,k] -> y[*m,k]:fp8_g128", "b"),
    Op(
        name="fake_quantize",
        signature="x[m,k], scale[m]:float32, zero_point[m]:int32 -> y[m,k]",
        summary="(clamp(round(x / scale) + zero_point, low, high) − zero_point) · scale, with ties "
        "to even; the gradient passes where nothing is clamped",
        reference=_fake_quantize,
        error=_fake_bound,
        bound="|y|; next to a tie either code, unless the scale is a power of two",
        attrs={"low": Attr(-128, (0,)), "high": Attr(127, (7,))},
        where=("low <= 0", "high > 0"),
        domains={"scale": Domain(make=_fake_scales), "zero_point": Domain(make=_fake_zero_points)},
        differentiable=("x",),
        gradient=lambda v: _passed_through(
            v, np.rint(v.x / v.scale[:, None]) + v.zero_point[:, None]
        ),
        gradient_error=_fake_gradient_bound,
        profiles=("normal", "special", "wide", "large", "ties"),
        own_profiles={"ties": _halves},
    ),
)
