"""Makes a case's input tensors: fills them from a profile, and moves them into the op's domain."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from workers.cases.edits import EDITS, Edit, edit_of, editable
from workers.cases.profiles import (
    PROFILES,
    UPSTREAM_EXPONENTS,
    FillRequest,
    Role,
    draw_integers,
    parse_distribution,
)
from workers.model.case import DEFAULT_PROFILE, Case
from workers.model.dtypes import E8M0, TF32, Array, Dtype, convert, find_dtype, round_to
from workers.model.kernel import Numerics
from workers.model.result import Failed, Failure, Skipped
from workers.ops.op import Domain, Draw, Op
from workers.ops.signature import Geometry
from workers.system.tracebacks import RAISED, error_line, own_traceback

FAR = 1024
"""A value that is more widths than this outside a range would lose every digit if reflected."""

ANY_VALUE = Domain()
TILED_FROM = 2**24
TILE = 1_048_583
"""Tensors above `TILED_FROM` repeat a block this long: a prime, so a wrapped index shows."""

_UPSTREAM_PROFILES = {"whole": "whole", "ones": "whole", "positive": "positive"}


def narrowed(domain: Domain, name: str, numerics: Numerics, dtype: Dtype) -> Domain:
    """The part of an op's domain that the kernel says it supports."""
    if name in numerics.domain:
        low, high = numerics.domain[name]
        domain = replace(domain, low=max(domain.low, low), high=min(domain.high, high), nan=False)
    if numerics.finite and dtype.kind == "float":
        low, high = max(domain.low, -dtype.largest), min(domain.high, dtype.largest)
        domain = replace(domain, low=low, high=high, nan=False)
    return domain


def into_domain(values: Array, domain: Domain, dtype: Dtype) -> Array:
    """Moves values into the domain, and rounds them to the dtype."""
    if dtype.kind != "float":
        values = _integers_into_domain(values, domain)
        return round_to(np.where(values == 0, 1, values) if domain.divisor else values, dtype)
    if not domain.nan:
        values = np.where(np.isnan(values), 1.0, values)
    if domain.low > -math.inf or domain.high < math.inf:
        values = _reflect(values, domain.low, domain.high)
        values = np.clip(values, _inside(domain.low, 1, dtype), _inside(domain.high, -1, dtype))
    return store(np.rint(values) if domain.whole else values, dtype)


def store(values: Array, dtype: Dtype) -> Array:
    """Rounds to the dtype, clipping so that no finite value becomes infinite."""
    # Where it settles the matter, the sum of squares takes a third of the time of the maximum.
    is_usual = dtype.kind == "float" and dtype is not E8M0 and values.dtype == np.float64
    if is_usual and math.sqrt(np.vdot(values, values)) <= dtype.largest:
        return convert(values, dtype)
    if dtype is E8M0:
        values = np.maximum(np.abs(values), dtype.tiny)
    if dtype.kind == "float" and values.size and not np.abs(values).max() <= dtype.largest:
        clipped = np.clip(values, -dtype.largest, dtype.largest)
        values = np.where(np.isinf(values), values, clipped) if dtype.has_infinity else clipped
    return round_to(values, dtype)


def representable(values: Array, dtype: Dtype, numerics: Numerics) -> Array:
    """Replaces the values that the kernel's declared numerics would change as it loads them."""
    smallest = dtype.tiny if numerics.subnormals == "flush" else 0.0
    if dtype.kind != "float" or not (smallest or numerics.compute or numerics.operands):
        return values
    for spelling in filter(None, (numerics.compute, numerics.operands)):
        narrow = find_dtype(spelling)
        if spelling == numerics.compute and narrow is not TF32 and narrow.unit > dtype.unit:
            values = round_to(store(values.astype(np.float64), narrow).astype(np.float64), dtype)
        if narrow.largest < dtype.largest:
            limit = _inside(narrow.largest, -1, dtype)
            wide = values.astype(np.float64)
            values = round_to(np.where(np.isinf(wide), wide, wide.clip(-limit, limit)), dtype)
        if narrow.smallest_subnormal > dtype.smallest_subnormal:
            smallest = max(smallest, narrow.tiny)
    if smallest:
        values = np.array(values)
        values[np.abs(values.astype(np.float64)) < smallest] = 0
    return values


def _reflect(values: Array, low: float, high: float) -> Array:
    """Reflects values into a range. Clipping would pile them up on its ends."""
    width = high - low
    below = values < low
    distance = np.where(below, low - values, values - high)
    if math.isfinite(width) and width > 0:
        wave = width - np.abs(distance % (2 * width) - width)
        inward = np.where(distance > FAR * width, width * (width / distance), wave)
    else:
        inward = distance if width else np.zeros_like(distance)
    return np.where(distance > 0, np.where(below, low + inward, high - inward), values)


def _inside(end: float, direction: int, dtype: Dtype) -> float:
    """The value of the dtype that is nearest to an end of a range without leaving the range."""
    if math.isinf(end):
        return end
    end = min(max(end, -dtype.largest), dtype.largest)
    exponent = max(math.frexp(end)[1] - 1, dtype.min_exponent)
    spacing = math.ldexp(1, exponent - dtype.digits + 1)
    return direction * math.ceil(direction * end / spacing) * spacing


def _integers_into_domain(values: Array, domain: Domain) -> Array:
    limits = np.iinfo(np.int64)
    low = math.ceil(domain.low) if domain.low > limits.min else int(limits.min)
    high = math.floor(domain.high) if domain.high < limits.max else int(limits.max)
    outside = (values < low) | (values > high)
    if not outside.any():
        return values
    offsets = values % (high - low + 1) if high - low < 2**62 else np.abs(values // 2)
    return np.where(outside, low + offsets if math.isfinite(domain.low) else high - offsets, values)


@dataclass(slots=True)
class TensorMaker:
    """Draws the inputs of one case from `rng`."""

    op: Op
    case: Case
    geometry: Geometry
    dtypes: Mapping[str, Dtype]
    numerics: Numerics
    rng: np.random.Generator
    spares_a_row: bool = False

    def make(self) -> dict[str, Array]:
        """Returns each input in its dtype and the case's shape."""
        inputs = self.case.inputs
        profile = inputs if isinstance(inputs, str) else DEFAULT_PROFILE
        if edit := edit_of(self.op, inputs):
            inputs = DEFAULT_PROFILE
        if edit or profile in UPSTREAM_EXPONENTS:
            profile = DEFAULT_PROFILE
        recipe = self.op.own_profiles.get(profile)
        prepared = recipe(self._draw(profile)) if recipe else {}
        tensors = {}
        for name in self.op.read_and_written(self.case.direction)[0]:
            dtype = self.dtypes[name]
            if isinstance(inputs, str):
                chosen = inputs if name in self.op.primal_of else profile
            else:
                chosen = inputs.get(name, profile)
            values = self._make(name, chosen, prepared.get(name))
            if edit and values.size and name in editable(self.op):
                values = self._edited(name, values, *edit)
            values = np.asarray(representable(values, dtype, self.numerics))
            tensors[name] = values.reshape(self.geometry.own_shapes[name])
        if self.case.layout == "broadcast":
            self._repeat_one_row(tensors)
        return tensors

    def _edited(self, name: str, values: Array, edit: str, argument: str) -> Array:
        dtype, names = self.dtypes[name], editable(self.op)
        domain = narrowed(self.op.domains.get(name, ANY_VALUE), name, self.numerics, dtype)
        along = 1 if self.op.parsed.form == "axis" and values.ndim == 3 else -1
        rows = np.moveaxis(np.atleast_1d(values), along, -1)
        rows = rows.astype(np.float64 if dtype.kind == "float" else np.int64, order="C")
        is_chosen = name == (argument if argument in names else names[0])
        about = is_chosen, self.op.parsed.form == "elementwise", domain.divisor, self.spares_a_row
        EDITS[edit](Edit(rows, dtype, self.rng, argument, *about))
        return into_domain(np.ascontiguousarray(np.moveaxis(rows, -1, along)), domain, dtype)

    def _repeat_one_row(self, tensors: dict[str, Array]) -> None:
        """Makes one tensor's rows equal, for a stride of 0. It prefers an upstream gradient."""
        free = [name for name in tensors if not self.op.domains.get(name, ANY_VALUE).make]
        free = [name for name in free if tensors[name].ndim and tensors[name].size]
        free = [name for name in free if name in self.op.primal_of] or free
        if free:
            chosen = tensors[free[self.rng.integers(len(free))]]
            chosen[1:] = chosen[0]

    def _make(self, name: str, profile: str, prepared: Array | None) -> Array:
        dtype, shape = self.dtypes[name], self._shape(name)
        domain = self.op.domains.get(name, ANY_VALUE)
        if profile not in PROFILES and profile not in self.op.own_profiles:
            return store(parse_distribution(profile)(self.rng, shape), dtype)
        if prepared is None and domain.make:
            prepared = self._made(name, domain.make, profile)
        if prepared is not None:
            # The op made these inside its own domain, so only the kernel's limits still apply.
            values = np.array(np.broadcast_to(prepared, shape), order="C")
            if dtype.kind == "int" and name in self.numerics.domain and domain.make:
                values = self._among_valid(name, values, domain)
            return into_domain(values, narrowed(ANY_VALUE, name, self.numerics, dtype), dtype)
        if profile in self.op.own_profiles:
            profile = DEFAULT_PROFILE
        domain = narrowed(domain, name, self.numerics, dtype)
        if math.prod(shape) <= TILED_FROM:
            return into_domain(self._fill(name, profile, shape, domain), domain, dtype)
        return np.resize(
            into_domain(self._fill(name, profile, (TILE,), domain), domain, dtype), shape
        )

    def _made(self, name: str, make: Callable[[Draw], Array], profile: str) -> Array:
        try:
            made = np.asarray(make(self._draw(profile)))
            if made.dtype.kind not in "fiub":
                raise TypeError(f"it returns {made.dtype.name} values, not numbers")
            return np.broadcast_to(made, self._shape(name))
        except (MemoryError, Skipped):
            raise
        except RAISED as error:
            message = f"`make` for {name} of {self.op.name} failed: {error_line(error)}"
            failure = Failure(None, "reference", message, output=own_traceback(error))
            raise Failed(failure, "error") from None

    def _among_valid(self, name: str, made: Array, domain: Domain) -> Array:
        """Moves integers that the op made into the kernel's domain, and no further than they reach.

        Only the op knows which indices are valid, so none may pass the largest that it made. The
        value of an attr, such as `ignore_index`, says nothing of that.
        """
        low, high = self.numerics.domain[name]
        inside = (low <= made) & (made <= high)
        if inside.all():
            return made
        ordinary = made[~np.isin(made, [v for v in self.case.attrs.values() if type(v) is int])]
        ordinary = ordinary if ordinary.size else np.maximum(made, 0).min()
        valid = Domain(
            max(low, domain.low, min(ordinary.min(), 0)), min(high, domain.high, ordinary.max())
        )
        if domain.ordered or np.ceil(valid.low) > valid.high:
            raise Skipped(f"{self.op.name} has no {name} within the kernel's `domain` here")
        moved = _integers_into_domain(made, Domain(low, high))
        return np.where(inside, made, _integers_into_domain(moved, valid))

    def _shape(self, name: str) -> tuple[int, ...]:
        if self.op.parsed.form == "elementwise":
            return (math.prod(self.geometry.own_shapes[name]),)
        return self.geometry.shapes[name]

    def _draw(self, profile: str) -> Draw:
        shapes = {name: self._shape(name) for name in self.geometry.shapes}
        about = self.geometry.dims, self.case.attrs, shapes, self.dtypes
        return Draw(self.rng, *about, profile, self.case.draw, formats=self.op.formats)

    def _fill(self, name: str, profile: str, shape: tuple[int, ...], domain: Domain) -> Array:
        dtype, size = self.dtypes[name], math.prod(shape)
        if size == 0:
            return np.zeros(shape, np.float64 if dtype.kind == "float" else np.int64)
        if name in self.op.primal_of and isinstance(self.case.inputs, str):
            if profile in ("special", "edges") and self.op.parsed.form == "elementwise":
                # Few distinct values, so that equal inputs meet equal upstream gradients.
                return self.rng.choice(self.rng.uniform(0.5, 2, 2) * (1, -1), shape)
            if exponent := UPSTREAM_EXPONENTS.get(profile):
                gradients = (self.dtypes[each] for each in self.op.primal_of)
                narrowest = min(gradients, key=lambda each: each.largest)
                return np.ldexp(self.rng.standard_normal(shape), exponent(narrowest))
            profile = _UPSTREAM_PROFILES.get(profile, DEFAULT_PROFILE)
        along_middle = self.op.parsed.form == "axis" and len(shape) == 3
        length = shape[1] if along_middle else (shape or (1,))[-1]
        matrix = (size // length, length)
        role = self._role(name)
        request = FillRequest(
            self.rng, matrix, dtype, domain, role, self.case.draw, self.spares_a_row
        )
        values = PROFILES[profile](request) if dtype.kind == "float" else None
        if values is None:
            values = draw_integers(profile, request)
        if along_middle:
            return np.ascontiguousarray(values.reshape(shape[0], shape[2], length).swapaxes(1, 2))
        return values.reshape(shape)

    def _role(self, name: str) -> Role:
        signature = self.op.parsed
        if signature.form == "elementwise":
            return "elements"
        is_first = name == signature.inputs[0].name
        return "rows" if is_first and signature.form != "dims" else "operand"
