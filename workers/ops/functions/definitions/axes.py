"""A definition's axes as expressions of its free dims, and what its constraints demand."""

import ast
import builtins
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from workers.model.expressions import ExpressionError, parse
from workers.ops.functions.definitions.format import ConstAxis, Definition, ExprAxis, VarAxis
from workers.ops.functions.reference import new_name
from workers.ops.functions.tensors import BadReference
from workers.ops.signature import ShapeError, Sizes

OFFSETS = re.compile(r"indptr|cu_seq|offsets$")
BATCH = re.compile(r"batch|num_seq")
LIBRARIES = ("torch", "math")
"""What a constraint may name beside axes, inputs and Python's own functions."""


class Axes:
    """Raises `BadReference`, whose text starts with the field."""

    def __init__(self, definition: Definition, workloads: Sequence[Mapping[str, int]] = ()) -> None:
        self._definition = definition
        self._tensors = definition.outputs | definition.inputs
        self.names: dict[str, str] = {}
        """The identifier that stands for each input, and then for each output."""
        for name in definition.inputs:
            self.names[name] = new_name(name, self.names.values())
        self.outputs: list[str] = []
        for name in definition.outputs:
            self.outputs.append(new_name(name, [*self.names.values(), *self.outputs]))
        self._formulas: dict[str, ast.expr] = {}
        for name, axis in definition.axes.items():
            if isinstance(axis, ConstAxis):
                self._formulas[name] = ast.Constant(axis.value)
            elif isinstance(axis, ExprAxis):
                self._formulas[name] = _parsed(axis.expression, f"axes.{name}.expression")
        written = enumerate(definition.constraints or ())
        trees = [part for at, text in written for part in _parts(text, f"constraints[{at}]")]
        known = {*definition.axes, *definition.inputs, *LIBRARIES, *vars(builtins)}
        self.ignored = [ast.unparse(tree) for tree in trees if not _names(tree) <= known]
        """The constraints that name something which is neither an axis nor an input."""
        trees = [_ShapesAsAxes(definition).visit(t) for t in trees if _names(t) <= known]
        self._check_fields()
        for tree in trees:
            self._solve(tree)
        self._tie_offsets(workloads)
        self.dims: dict[str, str] = {}
        """The identifier of each axis that is free."""
        for name in (name for name in definition.axes if name not in self._formulas):
            taken = [*self.names.values(), *self.outputs, *self.dims.values()]
            self.dims[name] = new_name(name, taken)
        self.sizes = {name: self._size_text(name) for name in definition.axes}
        self.conditions: dict[str, str] = {}
        """Each constraint on sizes alone, with its form for `where`."""
        self.on_values: list[str] = []
        for tree in trees:
            if text := self.of_dims(tree):
                self.conditions[ast.unparse(tree)] = text
            else:
                self.on_values.append(ast.unparse(tree))

    def _check_fields(self) -> None:
        axes = self._definition.axes
        for name, tensor in self._tensors.items():
            side = "inputs" if name in self._definition.inputs else "outputs"
            for axis in tensor.shape or ():
                if axis not in axes and not str(axis).isdecimal():
                    raise BadReference(f"{side}.{name}.shape: `{axis}` is not among the `axes`")
        for name, formula in self._formulas.items():
            if unknown := sorted(_names(formula) - axes.keys()):
                raise BadReference(f"axes.{name}.expression: `{unknown[0]}` is no axis")
            if name in self._reached(formula):
                raise BadReference(f"axes.{name}.expression: it depends on itself")

    def _reached(self, tree: ast.expr) -> set[str]:
        found, new = set(), _names(tree)
        while new:
            found |= new
            formulas = (self._formulas[name] for name in new & self._formulas.keys())
            new = {name for formula in formulas for name in _names(formula)} - found
        return found

    def _solve(self, tree: ast.expr) -> None:
        """Takes `len_indptr == batch_size + 1` as the formula of that axis."""
        match tree:
            case ast.Compare(left, [ast.Eq()], [right]):
                for one, other in ((left, right), (right, left)):
                    if isinstance(one, ast.Name) and self._is_free(one.id):
                        is_of_axes = _names(other) <= self._definition.axes.keys()
                        if is_of_axes and one.id not in self._reached(other):
                            self._formulas[one.id] = other
                            return

    def _is_free(self, axis: str | int) -> bool:
        is_var = isinstance(self._definition.axes.get(str(axis)), VarAxis)
        return is_var and axis not in self._formulas

    def _tie_offsets(self, workloads: Sequence[Mapping[str, int]]) -> None:
        """Offsets are one longer than the batch, which not every definition says."""
        for name, tensor in self._definition.inputs.items():
            length = str((tensor.shape or [""])[0])
            for axis in self._definition.axes if OFFSETS.search(name) else ():
                is_open = axis != length and self._is_free(length) and self._is_free(axis)
                is_shown = all(each.get(axis, -2) + 1 == each.get(length) for each in workloads)
                if is_open and is_shown and BATCH.search(axis):
                    self._formulas[length] = ast.BinOp(ast.Name(axis), ast.Add(), ast.Constant(1))

    def _inlined(self, tree: ast.expr) -> ast.expr:
        axes = self

        class Inliner(ast.NodeTransformer):
            def visit_Name(self, node: ast.Name) -> ast.expr:
                formula = axes._formulas.get(node.id)
                return axes._inlined(formula) if formula else ast.Name(axes.dims[node.id])

            def visit_Call(self, node: ast.Call) -> ast.expr:
                return ast.Call(node.func, list(map(self.visit, node.args)), node.keywords)

        inlined: ast.expr = Inliner().visit(ast.parse(ast.unparse(tree), mode="eval").body)
        return inlined

    def of_dims(self, tree: ast.expr) -> str:
        """An expression of axes in the suite's own language, or "" if it is something else."""
        with suppress(KeyError, ExpressionError):
            return parse(ast.unparse(self._inlined(tree))).text
        return ""

    def _size_text(self, axis: str) -> str:
        if axis in self.dims:
            return self.dims[axis]
        if not (text := self.of_dims(self._formulas[axis])):
            raise BadReference(f"axes.{axis}.expression: it is not arithmetic on axes")
        with suppress(ShapeError):
            return str(size_of(text, {}))
        return text.replace(" ", "")

    @property
    def where(self) -> tuple[str, ...]:
        """The conditions that the choice of dims does not meet by itself."""
        sides = {text: text.split(" == ") for text in self.conditions.values()}
        unmet = (text for text, both in sides.items() if both != [both[0]] * 2)
        return tuple(text for text in unmet if parse(text).names & {*self.dims.values()})

    def shape_texts(self, tensor: str, is_output: bool = False) -> list[str]:
        spec = (self._definition.outputs if is_output else self._tensors)[tensor]
        return [self.sizes.get(str(axis), str(axis)) for axis in spec.shape or ()]

    def shape(self, tensor: str, dims: Mapping[str, int], is_output: bool = False) -> Sizes:
        return tuple(size_of(text, dims) for text in self.shape_texts(tensor, is_output))

    def free(self, axes: Mapping[str, int]) -> dict[str, int]:
        """The dims of a workload."""
        return {dim: axes[axis] for axis, dim in self.dims.items()}

    def values(self, dims: Mapping[str, int]) -> dict[str, int]:
        """The size of every axis. Raises `ShapeError` if these dims break a constraint."""
        values = {axis: size_of(text, dims) for axis, text in self.sizes.items()}
        for written, text in self.conditions.items():
            with suppress(ExpressionError):
                if parse(text)(dims):
                    continue
            raise ShapeError(f"the constraint `{written}` does not hold")
        return values


def size_of(text: str, dims: Mapping[str, int]) -> int:
    """Raises `ShapeError`."""
    try:
        size = parse(text)(dims)
    except ExpressionError as error:
        raise ShapeError(str(error)) from None
    if not isinstance(size, int | float) or not 0 <= size < 2**63 or size != int(size):
        raise ShapeError(f"`{text}` would be {size}, which is no size")
    return int(size)


class _ShapesAsAxes(ast.NodeTransformer):
    """Turns `x.shape[1]` into the name of that axis."""

    def __init__(self, definition: Definition) -> None:
        self._inputs = definition.inputs

    def visit(self, node: ast.AST) -> Any:
        text = ast.unparse(node) if isinstance(node, ast.Subscript | ast.Call) else ""
        if found := re.fullmatch(r"(\w+)\.(?:shape\[|size\()(-?\d+)[\])]|len\((\w+)\)", text):
            with suppress(KeyError, IndexError):
                axis = str((self._inputs[found[1] or found[3]].shape or [])[int(found[2] or 0)])
                return ast.Constant(int(axis)) if axis.isdecimal() else ast.Name(axis)
        return self.generic_visit(node)


def _parsed(text: str, field: str) -> ast.expr:
    try:
        return ast.parse(text.strip(), mode="eval").body
    except (SyntaxError, ValueError, RecursionError):
        raise BadReference(f"{field}: `{text}` is not a Python expression") from None


def _parts(text: str, field: str) -> Iterator[ast.expr]:
    tree = _parsed(text, field)
    yield from tree.values if isinstance(getattr(tree, "op", None), ast.And) else [tree]  # type: ignore[attr-defined]


def _names(tree: ast.AST) -> set[str]:
    """The names that it reads, less the variables of its comprehensions."""
    names = [node for node in ast.walk(tree) if isinstance(node, ast.Name)]
    bound = {node.id for node in names if isinstance(getattr(node, "ctx", None), ast.Store)}
    return {node.id for node in names} - bound
