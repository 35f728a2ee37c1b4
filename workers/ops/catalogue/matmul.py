"""Matrix products: plain, batched, with a bias, and with scales for 8-bit operands."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from workers.model.bound import ErrorBound
from workers.model.case import Shape
from workers.model.dtypes import Array
from workers.ops.bounds.inexact import STEP, exact
from workers.ops.bounds.summation import SUM_BOUND, products_bound, terms_bound
from workers.ops.inputs import cancelling_pairs, varied, whole_numbers
from workers.ops.op import Domain, Draw, Op, Values

PRUNED_INFINITIES = 2


def _gradient_bound(v: Values) -> tuple[ErrorBound, ErrorBound]:
    return (
        products_bound(v, v.da, np.matmul, v.dy, v.b.mT, v.n),
        products_bound(v, v.db, np.matmul, v.a.mT, v.dy, v.m),
    )


def _balanced(draw: Draw) -> Mapping[str, Array]:
    """Operands whose long sums nearly cancel, so that a dropped term shows in any output dtype."""
    a, b = (whole_numbers(draw, draw.shapes[name], name) for name in "ab")
    first, second = cancelling_pairs(draw, draw.dims["k"])
    a[..., ::2, second], b[..., second, :] = a[..., ::2, first], -b[..., first, :]
    return {"a": a, "b": b}


def _pruned(first: str, second: str, draw: Draw) -> Mapping[str, Array]:
    """Operands with zeros and a few infinities. A kernel that skips zeros misses the NaN."""
    operands = {}
    for name in (first, second):
        shape = draw.shapes[name]
        values = whole_numbers(draw, shape, name) * draw.rng.integers(0, 2, shape).astype(float)
        if draw.dtypes[name].has_infinity and values.size > PRUNED_INFINITIES:
            values.flat[draw.rng.integers(values.size, size=PRUNED_INFINITIES)] = np.inf
        operands[name] = values
    return operands


def _linear_bound(v: Values) -> ErrorBound:
    """The bias is one more term. A 16-bit kernel may round the product before it adds that."""
    x = np.concatenate([v.x, np.ones((v.m, 1))], axis=1)
    weight = np.concatenate([v.weight.T, v.bias[None]])
    bound = products_bound(v, v.y, np.matmul, x, weight, v.k + 1)
    product = exact(v, v.y - v.bias).stored()
    if product.is_exact:
        return bound
    overflows = np.isinf(product.error) & np.isfinite(product.value)
    return replace(bound, stored=product.abs, typical=None, unjudged=bound.unjudged | overflows)


def _linear_gradient_bound(v: Values) -> tuple[ErrorBound, ErrorBound, ErrorBound]:
    return (
        products_bound(v, v.dx, np.matmul, v.dy, v.weight, v.n),
        products_bound(v, v.dweight, np.matmul, v.dy.T, v.x, v.m),
        terms_bound(v, v.dy, 0),
    )


def _scaled_bound(v: Values) -> ErrorBound:
    """Scales may be applied to the operands, so whole numbers need not add exactly."""
    a, b = v.a * v.a_scale[:, None], v.b * v.b_scale
    return products_bound(v, v.y, np.matmul, a, b, v.k + 2 * int(STEP))


def _scales(name: str) -> Domain:
    def make(draw: Draw) -> Array:
        exponents = draw.rng.uniform(-6, 2, draw.shapes[name])
        # Powers of two keep whole numbers whole, and so keep their sums exact.
        return np.exp2(np.rint(exponents / 6) + 1 if draw.profile == "whole" else exponents)

    return Domain(low=0, nan=False, make=make)


_BLOCKED = [(Shape(sizes), "pruned") for sizes in ((131, 67, 133), (128, 64, 128), (67, 259, 69))]
_MATMUL = Op(
    name="matmul",
    signature="a[m,k], b[k,n] -> y[m,n]",
    summary="a @ b",
    reference=np.matmul,
    error=lambda v: products_bound(v, v.y, np.matmul, v.a, v.b, v.k),
    bound=SUM_BOUND,
    kinds=("float", "int"),
    differentiable=("a", "b"),
    gradient=lambda v: (v.dy @ v.b.mT, v.a.mT @ v.dy),
    gradient_error=_gradient_bound,
    own_profiles={"whole": _balanced, "pruned": partial(_pruned, "a", "b")},
    extra_cases=_BLOCKED,
    flops="2 * m * k * n",
)

OPS = [
    _MATMUL,
    replace(
        _MATMUL,
        name="batched_matmul",
        signature="a[batch,m,k], b[batch,k,n] -> y[batch,m,n]",
        summary="a[i] @ b[i] for each i",
        shapes=[Shape((2, 7, 3, 5)), Shape((3, 11, 37, 9))],
        extra_cases=[
            *varied(
                (2, 3, 5, 4),
                (0, 1, 2, 7, 8, 9, 16, 17, 31, 32, 33, 65, 129, 257),
                ("normal", "special"),
            ),
            *varied((2, 35, 33, 37), (64, 67), positions=(1, 2, 3)),
            *varied((2, 1, 2, 2), (66_001,), ("whole",)),
            *varied((2, 3, 5, 4), (4_099,), ("normal", "ones"), positions=(2,)),
            (Shape((2, 67, 65, 69)), "pruned"),
        ],
        timed_sizes=(16, 128, 128, 128),
        flops="2 * batch * m * k * n",
    ),
    Op(
        name="linear",
        signature="x[m,k], weight[n,k], bias[n] -> y[m,n]",
        summary="x @ weightᵀ + bias",
        reference=lambda x, weight, bias: x @ weight.T + bias,
        error=_linear_bound,
        bound=f"{SUM_BOUND}; a 16-bit kernel may round before the bias",
        differentiable=("x", "weight", "bias"),
        gradient=lambda v: (v.dy @ v.weight, v.dy.T @ v.x, v.dy.sum(0)),
        gradient_error=_linear_gradient_bound,
        own_profiles={"pruned": partial(_pruned, "x", "weight")},
        extra_cases=_BLOCKED,
        flops="2 * m * k * n",
    ),
    Op(
        name="scaled_matmul",
        signature="a[m,k], b[k,n], a_scale[m]:float32, b_scale[n]:float32 -> y[m,n]:float32",
        summary="(a @ b) · a_scale[row] · b_scale[column], for float8 or int8 operands",
        reference=lambda a, b, a_scale, b_scale: (a @ b) * a_scale[:, None] * b_scale,
        error=_scaled_bound,
        bound=SUM_BOUND,
        kinds=("float", "int"),
        default_dtype="float8_e4m3fn",
        domains={"a_scale": _scales("a_scale"), "b_scale": _scales("b_scale")},
        flops="2 * m * k * n",
    ),
]
