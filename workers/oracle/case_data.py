"""The data of a case: its input tensors, and its expected outputs with their bounds.

The op's reference is evaluated on demand, in a type that is wider than the kernel's.
"""

import math
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from workers.model.bound import EXACT, ErrorBound
from workers.model.case import DEFAULT_PROFILE, Case, Direction
from workers.model.dtypes import Array, Dtype
from workers.model.result import Failed, Failure, Skipped
from workers.ops.op import Op, OutputDistribution, Values
from workers.ops.signature import Geometry, Sizes
from workers.oracle.bounds import Expected, Precision
from workers.system.tracebacks import RAISED, error_line, own_traceback

PIECE = 2**21
"""The elements of a large case whose reference is in memory at once, if rows are independent."""

SPREAD_PROFILES = ("normal", "example", "milli", "tens", "thousands")
"""Profiles with few equal values. An op's analysis allows for errors of one sign on all of them."""

_PLAIN_FIELDS = ("scale", "underflow", "stored", "terms", "typical", "unjudged", "nan_allowed")


@dataclass(slots=True)
class CaseData:
    op: Op
    case: Case
    geometry: Geometry
    dtypes: Mapping[str, Dtype]
    precision: Precision
    inputs: dict[str, Array]
    """The tensors as the kernel gets them; for a backward case, the upstream gradients too."""
    random: dict[str, int] = field(default_factory=dict)
    """A sampler's `seed` and `offset`."""
    drawn: Mapping[str, Array] = field(default_factory=dict)
    """A sampler's forward outputs, on which its gradient depends."""
    computed: dict[str, Expected] | None = None
    """Caches `expected`."""
    largest: int = field(init=False)
    """The number of elements in the largest tensor."""
    work: int = field(init=False)

    def __post_init__(self) -> None:
        self.largest = self.geometry.largest
        self.work = self.op.work(self.geometry, self.case.attrs)

    @property
    def expected(self) -> dict[str, Expected]:
        """The expected outputs or gradients, by name. Empty for a sampler's forward case."""
        if self.computed is None:
            self.computed = self._whole()
        return self.computed

    def pieces(self) -> Iterator[dict[str, Expected]]:
        """Yields the expected outputs in blocks of rows; a small case is one block."""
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
        """Yields the name, flat offset and expected values of each piece of these outputs."""
        done: dict[str, int] = {}
        for piece in self.pieces():
            for name, expected in piece.items():
                if name in names:
                    yield name, done.setdefault(name, 0), expected
                    done[name] += expected.value.size

    @property
    def has_nothing_to_judge(self) -> bool:
        """Whether there are output elements, and the op defines none of them."""
        if self.op.distribution or rows_per_piece(self.op, self.case, self.geometry):
            return False
        outputs = self.expected.values()
        for each in outputs:
            if each.unjudged < each.value.size:
                return False
        return any(each.value.size for each in outputs)

    @property
    def may_be_refused(self) -> bool:
        """Whether the kernel may raise instead, as for a softmax over no elements."""
        signature = self.op.parsed
        if self.case.inputs in self.op.refusable:
            return True
        if self.op.distribution:
            try:
                return not all(each.is_defined for each in self.distributions())
            except Skipped:
                return True
        if signature.form in ("rows", "axis") and self.geometry.dims[signature.dims[1]] == 0:
            return all(each.value.size == each.unjudged for each in self.expected.values())
        return self.has_nothing_to_judge

    @property
    def errors_are_independent(self) -> bool:
        """Whether the inputs are random enough for tests on all of an output's errors together."""
        case, numerics = self.case, self.precision.numerics
        profiles = SPREAD_PROFILES if self.op.analyse else ("normal",)
        is_drawn = case.inputs in profiles and case.values is None and case.golden is None
        is_plain = not numerics.domain and not numerics.tolerance and case.layout != "broadcast"
        return is_drawn and is_plain

    def values(self) -> Values:
        return self._values(self._shaped({**self.inputs, **self.drawn}), {})

    def distributions(self) -> Sequence[OutputDistribution]:
        """How a sampler's outputs are distributed. Raises `CaseEnded` if a user's function does."""
        assert self.op.distribution
        try:
            with np.errstate(all="ignore"):
                return self.op.distribution(self.values())
        except MemoryError:
            raise
        except RAISED as error:
            if self.case.inputs == DEFAULT_PROFILE and all(x.size for x in self.inputs.values()):
                raise reference_error(self.op, error) from None
            raise Skipped(f"the op is not defined here: {error_line(error)}") from None

    def flat_input(self, name: str) -> Array:
        """An elementwise op's input, with one element for each of the output's."""
        array = self.inputs[name]
        if self.case.shape.operands is not None:
            array = np.broadcast_to(array, self.case.shape.sizes)
        return array.reshape(-1)

    def _shaped(self, tensors: Mapping[str, Array]) -> dict[str, Array]:
        """Converts tensors from the case's shapes to those of the op's signature."""
        shapes, shape = self.geometry.shapes, self.case.shape
        if shape.operands is not None:
            tensors = {name: np.broadcast_to(array, shape.sizes) for name, array in tensors.items()}
        return {name: array.reshape(shapes[name]) for name, array in tensors.items()}

    def _values(self, tensors: Mapping[str, Array], dims: Mapping[str, int]) -> Values:
        """Gathers what an op's functions see: the tensors in the wide type, attrs, dims, types."""
        dtypes, precision, numerics = self.dtypes, self.precision, self.precision.numerics
        names: dict[str, Any] = {**self.case.attrs, **self.geometry.dims, **dims, **self.random}
        for name, array in tensors.items():
            names[name] = widen(array, dtypes[name], precision.wide)
        if self.op.distribution:
            names["shapes"] = self.geometry.shapes
        return Values(
            **names,
            compute=precision.compute,
            operands=precision.operands,
            dtypes=dtypes,
            saturates=numerics.saturate,
            flushes=numerics.subnormals == "flush",
            independent=self.errors_are_independent,
        )

    @np.errstate(all="ignore")
    def _whole(self) -> dict[str, Expected]:
        if self.op.distribution and self.case.direction == "forward":
            return {}
        outputs = self._evaluate(self.values(), self.geometry.shapes)
        for name, expected in outputs.items():
            own, full = self.geometry.own_shapes[name], self.case.shape.sizes
            if self.case.shape.operands is not None and own != full:
                outputs[name] = _summed_over_broadcast(expected, full, own)
            else:
                expected.value = expected.value.reshape(own)
        return outputs

    def _evaluate(self, values: Values, shapes: Mapping[str, Sizes]) -> dict[str, Expected]:
        try:
            return evaluate(self.op, self.case.direction, values, shapes, self.precision)
        except (MemoryError, Skipped):
            raise
        except RAISED as error:
            if any(array.size == 0 for array in self.inputs.values()):
                return self._undefined(shapes)
            raise reference_error(self.op, error) from None

    def _undefined(self, shapes: Mapping[str, Sizes]) -> dict[str, Expected]:
        """Unjudged outputs, for a reference that raises on an empty tensor, as `max` does."""
        bound = ErrorBound(unjudged=True)
        return {
            name: Expected(np.zeros(shapes[name]), bound, self.dtypes[name], self.precision)
            for name in self.op.read_and_written(self.case.direction)[1]
        }


def reference_error(op: Op, error: BaseException) -> Failed:
    message = f"the reference of {op.name} failed: {error_line(error)}"
    return Failed(Failure(None, "reference", message, output=own_traceback(error)), "error")


def rows_per_piece(op: Op, case: Case, geometry: Geometry) -> int | None:
    """The rows to compute at once; None for all, as in a small case or if the op mixes rows."""
    largest = geometry.largest
    if largest <= 2 * PIECE or op.distribution or case.shape.operands or case.golden is not None:
        return None
    written = op.read_and_written(case.direction)[1]
    if not op.with_rows.issuperset(written):
        return None
    return max(PIECE * geometry.dims[op.parsed.dims[0]] // largest, 1)


def widen(array: Array, dtype: Dtype, wide: np.dtype[Any]) -> Array:
    if dtype.kind != "float":
        return array.astype(np.int64 if dtype.kind == "int" else np.bool_)
    # Narrow types convert to long double slowly, or not at all.
    is_direct = dtype.size >= 4 or wide == np.float64
    return (array if is_direct else array.astype(np.float32)).astype(wide)


def evaluate(
    op: Op, direction: Direction, values: Values, shapes: Mapping[str, Sizes], precision: Precision
) -> dict[str, Expected]:
    """Computes the outputs or gradients, and adds them to `values`. A sampler's must be there."""
    scope, names = vars(values), op.read_and_written(direction)[1]
    found = op.analyse(values, direction) if op.analyse else None
    if found is not None:
        scope.update(_named([value for value, _ in found], names, shapes))
        bounds: Any = [bound for _, bound in found]
    else:
        bounds = _declared(op, direction, values, shapes)
        bounds = bounds if isinstance(bounds, tuple) else (bounds,) * len(names)
    return {
        name: Expected(
            scope[name], _flat_bound(bound, shapes[name]), values.dtypes[name], precision
        )
        for name, bound in zip(names, bounds, strict=True)
    }


def _declared(op: Op, direction: Direction, values: Values, shapes: Mapping[str, Sizes]) -> Any:
    """Adds the op's reference and gradient to `values`, and returns what it declares as bounds."""
    scope = vars(values)
    if op.reference is not None:
        inputs = [scope[tensor.name] for tensor in op.parsed.inputs]
        outputs = op.reference(*inputs, **{name: scope[name] for name in op.attrs})
        scope.update(_named(outputs, op.read_and_written("forward")[1], shapes))
    if direction == "forward" or not op.gradient:
        return op.error(values)
    scope.update(_named(op.gradient(values), op.read_and_written(direction)[1], shapes))
    return op.gradient_error(values) if op.gradient_error else EXACT


def _named(returned: Any, names: Sequence[str], shapes: Mapping[str, Sizes]) -> dict[str, Array]:
    arrays = returned if isinstance(returned, (tuple, list)) else (returned,)
    if len(arrays) != len(names):
        raise ValueError(f"it returns {len(arrays)} arrays for {', '.join(names)}")
    return {name: _fitted(array, name, shapes[name]) for name, array in zip(names, arrays)}  # noqa: B905


def _fitted(returned: Any, name: str, shape: Sizes) -> Array:
    array = np.asarray(returned)
    if array.dtype.kind not in "fiub":
        raise TypeError(f"it returns {type(returned).__name__} for {name}, not an array of numbers")
    if array.shape == shape:
        return array
    if [size for size in array.shape if size != 1] == [size for size in shape if size != 1]:
        return array.reshape(shape)
    if array.ndim:
        raise ValueError(f"it returns {name} as {list(array.shape)}, not {list(shape)}")
    return np.full(shape, array)


def _flat_bound(bound: ErrorBound | Array | float, shape: Sizes) -> ErrorBound:
    def flat(field: Any) -> Any:
        if not isinstance(field, np.ndarray):
            return bool(field) if isinstance(field, np.bool_) else field
        is_whole = field.size == math.prod(shape)
        return (field if is_whole else np.broadcast_to(field, shape)).reshape(-1)

    if not isinstance(bound, ErrorBound):
        return ErrorBound(scale=flat(bound))
    if bound is EXACT:
        return bound
    between = bound.between and (flat(bound.between[0]), flat(bound.between[1]))
    fields = {name: flat(getattr(bound, name)) for name in _PLAIN_FIELDS}
    if test := bound.also_right:
        fields["also_right"] = lambda got: flat(test(got.reshape(shape)))
    return replace(bound, **fields, between=between)


def _summed_over_broadcast(expected: Expected, full: Sizes, own: Sizes) -> Expected:
    """Sums the gradient of a broadcast input, and its bound, over the broadcast axes."""
    padded = (1,) * (len(full) - len(own)) + own
    axes = tuple(axis for axis, size in enumerate(padded) if size != full[axis])
    count = math.prod(full[axis] for axis in axes)

    def total(field: Any) -> Array:
        spread = np.broadcast_to(field, (math.prod(full),)).reshape(full)
        return np.asarray(spread.sum(axes)).reshape(-1)

    bound, terms = expected.bound, expected.value.reshape(-1)
    low, high = bound.between or (terms, terms)
    sizes = np.nan_to_num(np.maximum(np.abs(low), np.abs(high)), posinf=0)
    magnitude = total(sizes)
    overflows = total(sizes > expected.dtype.largest) > 0
    overflows |= magnitude > expected.precision.compute.largest
    summed = ErrorBound(
        scale=total(np.fmax(bound.scale, 0)) + count * magnitude,
        underflow=total(np.fmax(bound.underflow, 0)) + count,
        # Frameworks store each term in the gradient's dtype before they add them.
        stored=total(np.fmax(bound.stored, 0)) + magnitude,
        unjudged=(total(bound.unjudged) > 0) | overflows,
        between=bound.between and (total(low), total(high)),
        nan_allowed=total(bound.nan_allowed) > 0,
        any_non_finite=bound.any_non_finite,
        estimated=bound.estimated,
    )
    return Expected(total(terms).reshape(own), summed, expected.dtype, expected.precision)
