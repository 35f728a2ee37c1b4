"""The error bound of one output: what an op declares, and what the oracle enforces."""

from collections.abc import Callable
from dataclasses import dataclass

from workers.model.dtypes import Array


@dataclass(frozen=True, slots=True)
class ErrorBound:
    """What any sensible implementation may lose on one output, beyond its final rounding.

    Each field broadcasts to the output. `u` is the unit roundoff of the compute type.
    """

    scale: Array | float = 0.0
    """E: the error may be u·E. NaN counts as 0."""
    underflow: Array | float = 1.0
    """How often the compute type's smallest normal number may be lost."""
    stored: Array | float = 0.0
    """Like `scale`, for usual intermediates that are rounded to a storage type narrower than u."""
    terms: Array | float = 0.0
    """Σ|products|, of which declared narrow `operands` may lose 2·u_operand."""
    typical: Array | None = None
    """Where errors are independent, an RMS error that no sensible order exceeds, in units of u."""
    unjudged: Array | bool = False
    """Elements whose value is open: undefined, or behind an intermediate that overflows."""
    between: tuple[Array, Array] | None = None
    """A range of right values, as at a kink. Elsewhere both ends are the reference."""
    nan_allowed: Array | bool = False
    """Elements that may be NaN instead of the reference."""
    also_right: Callable[[Array], Array] | None = None
    """Given a kernel's whole output, the elements that are right though they differ: at ties."""
    ties_to_even: bool = False
    """Whether a value halfway between two outputs must go to the even one."""


EXACT = ErrorBound(underflow=0.0)
"""Correctly rounded, subnormal results included."""
