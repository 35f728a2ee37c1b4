"""Moves a generated shape into the `where` of an op and a kernel."""

import ast
from collections.abc import Collection, Hashable, Iterator
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from workers.cases.scope import case_scope, holds
from workers.model.case import Case, Scalar, Shape, Variant
from workers.model.expressions import Expression, parse
from workers.model.kernel import Kernel
from workers.ops.op import Op
from workers.ops.signature import Geometry, ShapeError

Attrs = dict[str, Scalar]

USUAL_MULTIPLES = (2, 4, 8, 16, 32, 64, 128, 256)
NOT_OF_A_SHAPE = {"inputs", "layout", "direction", "device_kind", "device_model"}
"""No change of shape meets a condition on these alone, so it is left to each case."""


class ShapeFitter:
    """Moves a shape to a nearby one that meets the `where` of the op and the kernel."""

    def __init__(self, kernel: Kernel, variant: Variant, op: Op) -> None:
        self._context = (kernel, variant, op)
        parts = (part for text in (*op.where, *kernel.where) for part in _parts(text))
        others = NOT_OF_A_SHAPE - {*op.parsed.dims, *op.all_attrs, *kernel.constants(variant)}
        self._conditions = [part for part in parts if not (part.names and part.names <= others)]
        self._names = {name for each in self._conditions for name in each.names}
        self._geometries: dict[Hashable, Geometry | None] = {}
        self._accepted: set[Hashable] = set()

    def geometry(self, shape: Shape, attrs: Attrs) -> Geometry | None:
        """None if the shape does not fit the op. Remembered, since it is most of a plan's time."""
        if (key := _key(shape, attrs)) not in self._geometries:
            self._geometries[key] = None
            with suppress(ShapeError):
                self._geometries[key] = self._context[2].parsed.geometry(shape, attrs)
        return self._geometries[key]

    def work(self, shape: Shape, attrs: Attrs) -> int:
        geometry = self.geometry(shape, attrs)
        return self._context[2].work(geometry, attrs) if geometry else 0

    def fit(self, shape: Shape, attrs: Attrs, kept: Collection[int] = ()) -> Shape | None:
        """Meets each condition in turn by changing one size. None if that does not work.

        The sizes at the positions `kept` may only grow.
        """
        if self.accepts(shape, attrs):
            return shape
        shape = self._context[2].parsed.evened(shape, attrs)
        scope = self._scope(shape, attrs)
        for count, condition in enumerate(self._conditions, start=1):
            if scope is None or holds(condition.text, scope):
                continue
            for nearby in _nearby(shape, _constants(condition, scope)):
                if any(nearby.sizes[at] < shape.sizes[at] for at in kept):
                    continue
                scope = self._scope(nearby, attrs)
                if scope and all(holds(each.text, scope) for each in self._conditions[:count]):
                    shape = nearby
                    break
            else:
                return None
        return None if scope is None else shape

    def accepts(self, shape: Shape, attrs: Attrs) -> bool:
        if not self.geometry(shape, attrs):
            return False
        if not self._conditions or (key := _key(shape, attrs)) in self._accepted:
            return True
        scope = self._scope(shape, attrs) or {}
        if all(holds(each.text, scope) for each in self._conditions):
            self._accepted.add(key)
        return key in self._accepted

    def _scope(self, shape: Shape, attrs: Attrs) -> dict[str, Any] | None:
        """The names that the conditions need. Most need only dims and attrs, which are cheap."""
        if not (geometry := self.geometry(shape, attrs)):
            return None
        scope: dict[str, Any] = attrs | geometry.dims
        if scope and self._names <= scope.keys():
            return scope
        return case_scope(*self._context, Case(shape, attrs))


def _key(shape: Shape, attrs: Attrs) -> Hashable:
    return shape.sizes, shape.label if shape.operands else None, *attrs.items()


def _parts(text: str) -> list[Expression]:
    """Splits `a and b` into conditions, which are easier to meet one at a time."""
    parse(text)
    tree = ast.parse(text.strip(), mode="eval").body
    if isinstance(tree, ast.BoolOp) and isinstance(tree.op, ast.And):
        return [part for side in tree.values for part in _parts(ast.unparse(side))]
    return [parse(text)]


def _constants(condition: Expression, scope: dict[str, Any]) -> set[int]:
    """The integers that a condition mentions, and their products: likely limits and multiples."""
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
