"""The reparameterised sample of a diagonal normal distribution, whose gradients sum over rows."""

from dataclasses import replace

import numpy as np

from workers.model.bound import ErrorBound
from workers.ops.op import Op, Values
from workers.ops.pointwise import overflows, storage
from workers.ops.summation import finite_size, is_whole, terms_loss


def _loss(v: Values) -> ErrorBound:
    """A fused multiply-add survives a product that overflows, and a plain one does not."""
    product = v.scale * v.eps
    size = finite_size(product)
    return ErrorBound(
        scale=2 * size + finite_size(v.y),
        stored=size + storage(v).tiny,
        unjudged=overflows(storage(v), product),
    )


def _gradient_losses(v: Values) -> tuple[ErrorBound, ErrorBound]:
    products = v.eps * v.dy
    dscale = terms_loss(v, products, 0, roundings=1)
    kept_in = storage(v)
    # Every large float is whole, but only small whole numbers survive a rounding.
    kept_exactly = is_whole(products) and finite_size(products).max(initial=0) <= 1 / kept_in.unit
    if kept_in is not v.compute and not kept_exactly:
        # Products that are rounded to 16 bits err independently, so the sum grows like a walk.
        sizes = finite_size(products) + kept_in.tiny
        walk = 8 * np.sqrt((sizes * sizes).sum(0))
        dscale = replace(dscale, stored=np.minimum(sizes.sum(0), walk), typical=None)
    unjudged = np.logical_or(dscale.unjudged, overflows(kept_in, products).any(0))
    return terms_loss(v, v.dy, 0), replace(dscale, unjudged=unjudged)


OPS = (
    Op(
        name="normal_diag_sample",
        signature="mean[k], scale[k], eps[m,k] -> y[m,k]",
        dims=("m", "k"),
        summary="mean + scale·eps",
        reference=lambda mean, scale, eps: mean + scale * eps,
        error=_loss,
        bound="an ulp of the product and of the result; the gradients are sums of m terms",
        differentiable=("mean", "scale"),
        gradient=lambda v: (v.dy.sum(0), (v.eps * v.dy).sum(0)),
        gradient_error=_gradient_losses,
    ),
)
