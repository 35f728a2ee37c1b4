"""The reparameterised sample of a diagonal normal distribution, whose gradients sum over rows."""

from dataclasses import replace

import numpy as np

from workers.model.bound import ErrorBound
from workers.ops.bounds import finite_abs, is_whole, overflows, storage
from workers.ops.bounds.summation import terms_bound
from workers.ops.op import Op, Values


def _bound(v: Values) -> ErrorBound:
    """Leaves a product that overflows unjudged: only a fused multiply-add survives it."""
    product = v.scale * v.eps
    size = finite_abs(product)
    return ErrorBound(
        scale=2 * size + finite_abs(v.y),
        stored=size + storage(v).tiny,
        unjudged=overflows(storage(v), product),
    )


def _gradient_bounds(v: Values) -> tuple[ErrorBound, ErrorBound]:
    products = v.eps * v.dy
    dscale = terms_bound(v, products, 0, roundings=1)
    narrowest = storage(v)
    # Every large float is whole, but only small whole numbers survive a rounding.
    kept_exactly = is_whole(products) and finite_abs(products).max(initial=0) <= 1 / narrowest.unit
    if narrowest is not v.compute and not kept_exactly:
        # Products that are rounded to 16 bits err independently, as in a random walk.
        sizes = finite_abs(products) + narrowest.tiny
        walk = 8 * np.sqrt((sizes * sizes).sum(0))
        dscale = replace(dscale, stored=np.minimum(sizes.sum(0), walk), typical=None)
    unjudged = np.logical_or(dscale.unjudged, overflows(narrowest, products).any(0))
    return terms_bound(v, v.dy, 0), replace(dscale, unjudged=unjudged)


OPS = (
    Op(
        name="normal_diag_sample",
        signature="mean[k], scale[k], eps[m,k] -> y[m,k]",
        dims=("m", "k"),
        summary="mean + scale·eps",
        reference=lambda mean, scale, eps: mean + scale * eps,
        error=_bound,
        bound="an ulp of the product and of the result; the gradients are sums of m terms",
        differentiable=("mean", "scale"),
        gradient=lambda v: (v.dy.sum(0), (v.eps * v.dy).sum(0)),
        gradient_error=_gradient_bounds,
    ),
)
