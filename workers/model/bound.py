"""The error bound of one output: what an op declares, and what the oracle enforces.

An element may differ from the exact result by its rounding to the output's dtype, plus u·scale,
plus tiny·underflow; u is the unit roundoff of the compute type and tiny its smallest normal number.
A bound describes the op, not a kernel: it must hold for every reasonable formula and order of
evaluation. `stored` and `terms` count only for kernels whose dtypes or declared numerics call for
them, which `workers.oracle` decides.
"""

from collections.abc import Callable
from dataclasses import dataclass

from workers.model.dtypes import Array


@dataclass(frozen=True, slots=True)
class ErrorBound:
    """The error that an output may have beyond its final rounding. Arrays broadcast to it."""

    scale: Array | float = 0.0
    """Absolute error in units of u. NaN counts as 0."""
    underflow: Array | float = 1.0
    """Absolute error in units of tiny: one for each underflow, times what later multiplies it."""
    stored: Array | float = 0.0
    """Error in unit roundoffs of a narrower storage type, from intermediates rounded to it."""
    terms: Array | float = 0.0
    """Σ|products|. A kernel that declares narrow `operands` gets 2·u_operand of it as well."""
    typical: Array | None = None
    """A limit on the RMS error in units of u, enforced only where errors are independent."""
    unjudged: Array | bool = False
    """Elements that may hold anything: the op is undefined, or an intermediate overflows."""
    between: tuple[Array, Array] | None = None
    """A range of right values, as at a kink. Where only one is right, both ends equal it."""
    nan_allowed: Array | bool = False
    """Elements that may be NaN instead of the reference."""
    also_right: Callable[[Array], Array] | None = None
    """Maps a kernel's whole output to a mask of further right elements, as for ties."""
    ties_to_even: bool = False
    """Whether a value halfway between two outputs must go to the even one."""
    any_non_finite: bool = False
    """Whether NaN and both infinities are all right where the reference is one of them."""
    estimated: tuple[str, ...] = ()
    """What has no rule, so that its part of the bound is an estimate by perturbation."""


EXACT = ErrorBound(underflow=0.0)
"""Allows only the final rounding, subnormal results included."""
