"""Error bounds for ops on quantised inputs, whose kernels decode them in any order.

A kernel may multiply a format's formula out, and scale a block's sum in place of its terms. So
errors grow with Σ|terms| of the formula, which does not cancel where a code meets its zero point.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from workers.model.bound import EXACT, ErrorBound
from workers.model.dtypes import Array, Dtype, round_to
from workers.ops.bounds import finite_abs, is_whole, storage
from workers.ops.bounds.summation import MATRIX_UNIT_DEPTH, TYPICAL_MARGIN
from workers.ops.op import Values

if TYPE_CHECKING:
    from workers.formats.tensor import Quantised

ROUNDINGS = 4
"""Of one value: two scales, the code and an offset."""
NARROW_ROUNDINGS = 2


class Operand(NamedTuple):
    """An input, quantised or not, as the bound of a product needs it."""

    value: Array
    size: Array
    reach: Array
    """A limit on every product of some of an element's factors."""
    has_offset: bool
    is_whole: bool


def operand(v: Values, name: str) -> Operand:
    value = getattr(v, name)
    if (tensor := v.decoded_from.get(name)) is None:
        size = finite_abs(value).astype(np.float64)
        return Operand(value, size, size.clip(1), False, is_whole(value))
    is_exact = is_whole(*tensor.fields.values(), value)
    size = finite_abs(tensor.magnitudes)
    return Operand(value, size, tensor.reach, tensor.format.has_offset, is_exact)


def _is_one_product(tensor: "Quantised", narrow: Dtype) -> bool:
    """Whether each value is a code times at most one scale, neither of which `narrow` changes."""
    if len(tensor.fields) > 2 or tensor.format.has_offset:
        return False
    factors = tensor.fields.values() if narrow.size < 4 else ()
    return all((round_to(x, narrow) == x)[np.isfinite(x)].all() for x in factors)


def narrow_error(x: Operand, narrow: Dtype) -> Array:
    """What decoding in a 16-bit type may lose, in units of its roundoff."""
    if x.is_whole and x.size.max(initial=0) <= 1 / narrow.unit:
        return np.zeros(x.size.shape)
    return NARROW_ROUNDINGS * (x.size + narrow.tiny * x.reach)


def decoded_bound(v: Values, name: str, pick: Callable[[Array], Array]) -> ErrorBound:
    """The bound of an output that is `pick` of an input's values."""
    tensor, narrow = v.decoded_from.get(name), storage(v)
    if tensor is None or _is_one_product(tensor, narrow):
        return EXACT
    x = operand(v, name)
    scale = ROUNDINGS * x.size
    if narrow is not v.compute:
        scale = scale + narrow_error(x, narrow) * (narrow.unit / v.compute.unit)
    reach = pick(x.reach)
    return ErrorBound(pick(scale), reach, unjudged=reach > narrow.largest, any_non_finite=True)


def decoded_products_bound(v: Values, total: Array, first: str, second: str) -> ErrorBound:
    """The bound of `total`, which holds the dot product of each row of `first` and of `second`."""
    a, b, compute = operand(v, first), operand(v, second), v.compute

    def combine(x: Array, y: Array) -> Array:
        return np.asarray(np.inner(x, y))

    count = a.size.shape[-1] + 2 * ROUNDINGS
    magnitude, reach = combine(a.size, b.size), combine(a.reach, b.reach)
    squares = combine(a.size**2, b.size**2)
    is_exact = (magnitude <= 1 / compute.unit) & a.is_whole & b.is_whole
    scale = np.where(is_exact, 0, count * magnitude)
    truncation = 1 + count**0.5 / MATRIX_UNIT_DEPTH
    typical = TYPICAL_MARGIN * truncation * np.sqrt(count * (squares + total * total))
    unjudged = reach * (1 + count * compute.unit) > compute.largest
    for x, other, name in ((a, b, second), (b, a, first)):
        narrow = v.dtypes[name]
        if name in v.decoded_from or narrow.size != 2 or narrow.kind != "float":
            continue
        # Beside a 16-bit operand, a kernel decodes into that type for its matrix unit.
        lost, ratio = narrow_error(x, narrow), narrow.unit / compute.unit
        pair = combine if x is a else (lambda p, q: combine(q, p))
        scale = scale + ratio * pair(lost, other.size)
        spread = pair(lost**2, other.size**2) + lost.any() * total * total
        typical = np.hypot(typical, ratio * np.sqrt(spread))
        unjudged = unjudged | (pair(1.0 * (x.reach > narrow.largest), np.ones_like(other.size)) > 0)
    return ErrorBound(
        scale=scale,
        underflow=ROUNDINGS * reach,
        terms=magnitude,
        # Products of two unsigned codes have one sign, so their errors are not independent.
        typical=None if a.has_offset and b.has_offset else typical,
        unjudged=unjudged & np.isfinite(total),
        any_non_finite=True,
    )
