"""One call of an ATen op as its rule sees it, and the table of rules."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
import torch

from workers.model.dtypes import Dtype
from workers.ops.graph.algebra.bounded import Bounded, constant
from workers.ops.graph.aten.memory import OURS, to_tensor
from workers.ops.graph.nested import mapped

Rule = Callable[..., Bounded | Sequence[Bounded | None]]
"""Takes the `Call` and the op's arguments, with a `Bounded` for each tensor."""

SomeRule = TypeVar("SomeRule", bound=Rule)

RULES: dict[str, Rule] = {}
"""By the op's name. The rule of `add` serves `add_` and `add(out=)` too."""
EXACT_RULES: set[str] = set()
"""The ops that add no error: if their operands are exact, so is torch's own result."""


def rule(*names: str, exact: bool = False) -> Callable[[SomeRule], SomeRule]:
    def register(function: SomeRule) -> SomeRule:
        RULES.update(dict.fromkeys(names, function))
        EXACT_RULES.update(names if exact else ())
        return function

    return register


@dataclass(slots=True)
class Call:
    op: Any
    name: str
    outputs: Sequence[Any]
    """What torch itself returned, which gives the shapes and dtypes."""
    common: Dtype | None
    """The float type of the op's first result, or else that of its first float operand."""
    updated: dict[int, Bounded] = field(default_factory=dict)
    """Arguments that the op changes without returning them, by position."""

    @property
    def dtype(self) -> Dtype:
        return OURS.get(self.outputs[0].dtype) or OURS[torch.int64]

    def lift(self, operand: Any) -> Bounded:
        """A tensor as it is, and a number as a constant that may be rounded to the op's type."""
        if not isinstance(operand, Bounded):
            return constant(operand, self.common)
        # torch first converts an operand of a wider type, such as an integer or one without axes.
        return operand if operand.held is self.common else operand.rounded(self.common)

    def wide(self, *arguments: Any, name: str | None = None, **keywords: Any) -> Any:
        """Runs the op on arrays, in their own types. Returns an array, or a list of them."""
        given = mapped(to_tensor, np.ndarray, [arguments, keywords])
        is_aten = self.op.namespace == "aten"  # Its name then gives the form that is not in place.
        op = getattr(torch.ops.aten, name or self.name) if is_aten else self.op
        result = op(*given[0], **given[1])
        return mapped(lambda tensor: tensor.numpy(), torch.Tensor, result)


def axes_of(x: Bounded, dim: int | Sequence[int] | None) -> tuple[int, ...]:
    rank = x.value.ndim
    dims = [dim] if isinstance(dim, int) else dim or range(rank)
    return tuple(each % rank for each in dims) if rank else ()
