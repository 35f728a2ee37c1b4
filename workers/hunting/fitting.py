"""Moves a generated shape to a nearby one that the op and the kernel support."""

import ast
from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from workers.cases import Case, Scalar, Shape, Variant
from workers.expressions import Expression, parse
from workers.kernel import Kernel
from workers.ops.op import Op
from workers.ops.signature import ShapeError
from workers.scope import case_scope, holds

USUAL_MULTIPLES = (2, 4, 8, 16, 32, 64, 128, 256)


class ShapeFitter:
    def __init__(self, kernel: Kernel, variant: Variant, op: Op) -> None:
        self._context = (kernel, variant, op)
        self._conditions = [part for text in (*op.where, *kernel.where) for part in _parts(text)]

    def fit(self, shape: Shape, attrs: dict[str, Scalar]) -> Shape | None:
        """Meets one condition after another, each by changing one size."""
        scope = self._scope(shape, attrs)
        for count, condition in enumerate(self._conditions, start=1):
            if scope is None or holds(condition.text, scope):
                continue
            for nearby in _nearby(shape, _constants(condition, scope)):
                scope = self._scope(nearby, attrs)
                if scope and all(holds(each.text, scope) for each in self._conditions[:count]):
                    shape = nearby
                    break
            else:
                return None
        return None if scope is None else shape

    def _scope(self, shape: Shape, attrs: dict[str, Scalar]) -> dict[str, Any] | None:
        try:
            return case_scope(*self._context, Case(shape, attrs))
        except ShapeError:
            return None


def _parts(text: str) -> list[Expression]:
    """The sides of `a and b`, which are easier to meet one at a time."""
    parse(text)
    tree = ast.parse(text.strip(), mode="eval").body
    if isinstance(tree, ast.BoolOp) and isinstance(tree.op, ast.And):
        return [part for side in tree.values for part in _parts(ast.unparse(side))]
    return [parse(text)]


def _constants(condition: Expression, scope: dict[str, Any]) -> set[int]:
    named = (scope.get(name) for name in condition.names)
    found = condition.integers | {value for value in named if isinstance(value, int)}
    return {value for value in found | {a * b for a in found for b in found} if value > 0}


def _nearby(shape: Shape, constants: set[int]) -> Iterator[Shape]:
    """Shapes with one size changed, the nearest first.

    Rounding up comes before rounding down: it turns 2^j + 1 into 2^j + 8, which has a tail.
    """
    if shape.operands is not None:
        return
    changes = []
    for position, size in enumerate(shape.sizes):
        options = {1, size + 1, 1 << max(size - 1, 0).bit_length()}
        for constant in constants:
            options |= {constant - 1, constant, constant + 1}
            options |= {constant // other for other in shape.sizes if other}
        for step in (*constants, *USUAL_MULTIPLES):
            options.add((size // step + 1) * step)
        for option in options - {0, size}:
            distance = option / max(size, 1) if option > size else 2 * size / option
            changes.append((distance, -position, option))
    for _, position, option in sorted(changes):
        sizes = list(shape.sizes)
        sizes[-position] = option
        yield replace(shape, sizes=tuple(sizes))
