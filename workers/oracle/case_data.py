"""A case made concrete: its inputs, and what a right kernel makes of them."""

import traceback
from collections import Counter
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from workers.model.bound import ErrorBound
from workers.model.case import Case, Scalar
from workers.model.dtypes import Array, Dtype
from workers.model.result import Failed, Failure
from workers.ops.op import Op, Values
from workers.ops.signature import Geometry
from workers.oracle.bounds import Expected, Precision
from workers.oracle.reference import evaluate, gather_values, summed_over_broadcast

PIECE = 2**21
"""Elements of a large case whose reference is held at once, if the op keeps them apart."""


@dataclass(slots=True)
class CaseData:
    op: Op
    case: Case
    geometry: Geometry
    dtypes: Mapping[str, Dtype]
    precision: Precision
    inputs: dict[str, Array]
    """In their dtypes and own shapes; for a backward case, the upstream gradients too."""
    random: dict[str, int] = field(default_factory=dict)
    """A sampler's `seed` and `offset`."""
    drawn: Mapping[str, Array] = field(default_factory=dict)
    """A sampler's forward outputs, on which its gradient depends."""
    computed: dict[str, Expected] | None = None
    largest: int = field(init=False)
    """The elements of its largest tensor."""
    work: int = field(init=False)

    def __post_init__(self) -> None:
        self.largest = self.geometry.largest
        self.work = self.op.work(self.geometry, self.case.attrs)

    @property
    def expected(self) -> dict[str, Expected]:
        """By output or gradient, in its own shape. Empty for a sampler's forward case."""
        if self.computed is None:
            with np.errstate(all="ignore"):
                self.computed = self._whole()
        return self.computed

    def pieces(self) -> Iterator[dict[str, Expected]]:
        """The expected outputs, in consecutive stretches."""
        step = rows_per_piece(self.op, self.case, self.geometry)
        if step is None:
            yield self.expected
            return
        dim = self.op.parsed.dims[0]
        rows, shapes = self.geometry.dims[dim], self.geometry.shapes
        split = self.op.with_rows
        for start in range(0, rows, step):
            count = min(step, rows - start)
            tensors = {
                name: array[start : start + count] if name in split else array
                for name, array in self._shaped(self.inputs).items()
            }
            part = {n: (count, *s[1:]) if n in split else s for n, s in shapes.items()}
            yield self._evaluate(self._values(tensors, {dim: count}), part)

    def pieces_of(self, names: Container[str]) -> Iterator[tuple[str, int, Expected]]:
        """The pieces of these outputs, each with its output and how far into it it starts."""
        done: Counter[str] = Counter()
        for piece in self.pieces():
            for name, expected in piece.items():
                if name in names:
                    yield name, done[name], expected
                    done[name] += expected.value.size

    @property
    def has_nothing_to_judge(self) -> bool:
        """Whether it has outputs, and the op leaves every one of their elements open."""
        if self.op.distribution or rows_per_piece(self.op, self.case, self.geometry):
            return False
        outputs = self.expected.values()
        return 0 < sum(each.value.size for each in outputs) == sum(e.unjudged for e in outputs)

    @property
    def may_be_refused(self) -> bool:
        """Whether a function may raise instead: a softmax over no elements has no maximum."""
        signature = self.op.parsed
        if self.case.inputs in self.op.refusable:
            return True
        if signature.form in ("rows", "axis") and self.geometry.dims[signature.dims[1]] == 0:
            return all(each.value.size == each.unjudged for each in self.expected.values())
        return self.has_nothing_to_judge

    def values(self) -> Values:
        return self._values(self._shaped({**self.inputs, **self.drawn}), {})

    def flat_input(self, name: str) -> Array:
        """An elementwise op's input, with one element for each of the output's."""
        array = self.inputs[name]
        if self.case.shape.operands is not None:
            array = np.broadcast_to(array, self.case.shape.sizes)
        return array.reshape(-1)

    def _shaped(self, tensors: Mapping[str, Array]) -> dict[str, Array]:
        shapes, shape = self.geometry.shapes, self.case.shape
        if shape.operands is not None:
            tensors = {name: np.broadcast_to(array, shape.sizes) for name, array in tensors.items()}
        return {name: array.reshape(shapes[name]) for name, array in tensors.items()}

    def _values(self, tensors: Mapping[str, Array], dims: Mapping[str, int]) -> Values:
        numbers: dict[str, Scalar] = {**self.case.attrs, **self.geometry.dims, **dims}
        return gather_values(tensors, numbers | self.random, self.dtypes, self.precision)

    def _whole(self) -> dict[str, Expected]:
        if self.op.distribution and self.case.direction == "forward":
            return {}
        outputs = self._evaluate(self.values(), self.geometry.shapes)
        for name, expected in outputs.items():
            own, full = self.geometry.own_shapes[name], self.case.shape.sizes
            if self.case.shape.operands is not None and own != full:
                outputs[name] = summed_over_broadcast(expected, full, own)
            else:
                expected.value = expected.value.reshape(own)
        return outputs

    def _evaluate(
        self, values: Values, shapes: Mapping[str, tuple[int, ...]]
    ) -> dict[str, Expected]:
        try:
            return evaluate(self.op, self.case.direction, values, shapes, self.precision)
        except MemoryError:
            raise
        except Exception as error:
            if any(array.size == 0 for array in self.inputs.values()):
                return self._undefined(shapes)
            message = f"the reference of {self.op.name} failed: {type(error).__name__}: {error}"
            trace = traceback.format_exc(limit=-4)
            raise Failed(Failure(None, "reference", message, output=trace), "error") from None

    def _undefined(self, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Expected]:
        """A reference that refuses an empty tensor, as `max` does, defines nothing there."""
        return {
            name: Expected(np.zeros(shapes[name]), ErrorBound(unjudged=True), dtype, self.precision)
            for name in self.op.read_and_written(self.case.direction)[1]
            for dtype in (self.dtypes[name],)
        }


def rows_per_piece(op: Op, case: Case, geometry: Geometry) -> int | None:
    """None if the reference is computed whole: for a small case, or an op that mixes its rows."""
    largest = geometry.largest
    if largest <= 2 * PIECE or op.distribution or case.shape.operands or case.golden is not None:
        return None
    written = op.read_and_written(case.direction)[1]
    if not op.with_rows.issuperset(written):
        return None
    return max(PIECE * geometry.dims[op.parsed.dims[0]] // largest, 1)
