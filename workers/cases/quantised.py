"""Draws quantised inputs: as bits, so that every code and extreme scales occur, or by quantising.

No quantiser makes every code that a format can hold, so the usual profiles draw each field by
itself. The others, and a suite's own distributions, give values, which the format's rules quantise.
"""

import math
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from workers.cases.inputs import TensorMaker
from workers.formats.declaration import SUM, Field, Format
from workers.formats.elements import element
from workers.formats.packing import field_grid
from workers.formats.tensor import Quantised, quantise, usual_sizes
from workers.model.case import DEFAULT_PROFILE
from workers.model.dtypes import FLOAT32, Array
from workers.model.kernel import Numerics
from workers.ops.op import Domain
from workers.ops.stored import StoredGeometry, StoredOp

AS_BITS = (DEFAULT_PROFILE, "special", "wide", "large", "small", "whole", "ones")
USUAL_AMAX = 4.0
MIXED_EXPONENT = 24
"""Scales of an op that mixes elements stay within 2 to the ± this, lest most sums overflow."""
SPECIAL_SCALES = 3
"""One NaN hides every other fault in its sum, so an op that mixes elements gets only so many."""
LARGEST_WHOLE = 15
_UNUSED = Domain(make=lambda draw: np.zeros((), np.float32))


def make_stored(maker: TensorMaker) -> dict[str, Array]:
    """The inputs of a `StoredOp`, as its kernel gets them."""
    op, geometry, inputs = maker.op, maker.geometry, maker.case.inputs
    assert isinstance(op, StoredOp) and isinstance(geometry, StoredGeometry)
    profiles = {
        name: inputs if isinstance(inputs, str) else inputs.get(name, DEFAULT_PROFILE)
        for name in op.formats
    }
    as_bits = {
        name: _UNUSED
        for name, format in op.quantised_inputs.items()
        if profiles[name] in AS_BITS or not all(field.rule for field in format.in_rule_order)
    }
    values = replace(op.decoding, domains={**op.decoding.domains, **as_bits})
    tensors = replace(maker, op=values, geometry=geometry.logical, dtypes=op.logical_dtypes).make()
    dtypes = (op.logical_dtypes[tensor.name] for tensor in op.decoding.parsed.inputs)
    mixes = sum(dtype.kind == "float" for dtype in dtypes) > 1
    for name, format in op.formats.items():
        profile = profiles[name]
        drawer = _FieldDrawer(name, format, maker.rng, maker.numerics, mixes)
        found = Quantised(format, geometry.logical.shapes[name])
        given = {f.name: drawer.given(f, found, profile) for f in format.fields if f.given}
        if name in op.quantised_outputs:
            packed = replace(found, fields=given).packed(name)
        else:
            if name in as_bits:
                found.fields = {f.name: drawer.draw(f, found, profile) for f in format.fields}
            else:
                found = quantise(format, tensors[name].reshape(found.shape), given)
            inside = {f.name: drawer.supported(f, found.fields[f.name]) for f in format.fields}
            packed = found.changed(inside).packed(name)
        tensors |= {part: each.reshape(geometry.own_shapes[part]) for part, each in packed.items()}
    return {tensor.name: tensors[tensor.name] for tensor in op.parsed.inputs}


@cache
def _every_number(dtype: str | tuple[float, ...]) -> Array:
    kind = element(dtype)
    return kind.decode(np.arange(2**kind.bits))


@cache
def _may_be_negative(format: Format) -> frozenset[str]:
    """The float fields to which the rules can give either sign, as ggml's do."""
    floats = [field for field in format.in_rule_order if field.is_float]
    sizes = usual_sizes(format, USUAL_AMAX)
    return frozenset(f.name for f in floats if "peak" in f.uses or sizes[f.name] < 0)


@dataclass(slots=True)
class _FieldDrawer:
    name: str
    format: Format
    rng: np.random.Generator
    numerics: Numerics
    mixes: bool
    """Whether the op has other float inputs, and so probably multiplies and adds."""

    def given(self, field: Field, tensor: Quantised, profile: str) -> Array:
        """A scale that a quantiser gets. Most values fit under it, and some must be clamped."""
        shape = field_grid(field, tensor.grid)
        if not field.is_float:
            return self.supported(field, self._any(field, shape))
        usual = np.full(shape, usual_sizes(self.format, USUAL_AMAX)[field.name])
        if profile == "codes":
            sizes = np.ldexp(1.0, np.frexp(usual)[1])
        else:
            sizes = usual * np.exp2(self.rng.uniform(-2, 1, shape))
        return self.supported(field, element(field.dtype).nearest(sizes))

    def draw(self, field: Field, tensor: Quantised, profile: str) -> Array:
        shape, kind = field_grid(field, tensor.grid), element(field.dtype)
        if SUM in field.uses:
            return np.zeros(shape)
        if field is not self.format.codes and field.is_float:
            values = self._scales(field, shape, profile)
        elif profile == "ones":  # The codes that overflow a narrow accumulator first.
            values = np.full(shape, max(kind.lowest, kind.highest, key=abs))
            values *= field is self.format.codes or field.name in self.format.factors
        elif profile == "whole":
            top = LARGEST_WHOLE if field is self.format.codes else 3
            wholes = np.arange(-top, top + 1.0)
            values = self.rng.choice(wholes[kind.nearest(wholes) == wholes], shape)
        else:
            values = self._any(field, shape)
        if profile == "special" and field.is_float and values.size:
            self._add_special(field, values)
        return values

    def _any(self, field: Field, shape: tuple[int, ...]) -> Array:
        """Every finite number of the type, all equally often."""
        if field.bits > 16:
            kind = element(field.dtype)
            values = kind.decode(self.rng.integers(0, 2**field.bits, shape))
            return np.where(np.isfinite(values), values, 1.0)
        numbers = _every_number(field.dtype)
        return self.rng.choice(numbers[np.isfinite(numbers)], shape)

    def _scales(self, field: Field, shape: tuple[int, ...], profile: str) -> Array:
        kind, rng = element(field.dtype), self.rng
        if profile in ("whole", "ones"):
            return rng.choice([1.0, 2.0] if profile == "whole" else [1.0], shape)
        low, high = (math.log2(end) for end in (_smallest(field), kind.highest))
        if self.mixes:
            low, high = max(low, -MIXED_EXPONENT), min(high, MIXED_EXPONENT)
        centre = math.log2(abs(usual_sizes(self.format, USUAL_AMAX)[field.name]) or 1)
        ranges = {"wide": (low, high), "large": (high - 4, high), "small": (low, low + 4)}
        sizes = np.exp2(rng.uniform(*ranges.get(profile, (centre - 2, centre + 1)), shape))
        if field.name in _may_be_negative(self.format):
            sizes *= rng.choice([-1.0, 1.0], shape)
        return kind.nearest(sizes)

    def _add_special(self, field: Field, values: Array) -> None:
        kind, pool = element(field.dtype), []
        if field is not self.format.codes:
            pool += [float(kind.nearest(np.zeros(1))[0]), _smallest(field), kind.highest]
        if not self.numerics.finite and self._key(field) not in self.numerics.domain:
            numbers = _every_number(field.dtype) if field.bits <= 16 else np.array([np.nan, np.inf])
            pool += [np.nan] * bool(np.isnan(numbers).any()) + [np.inf] * (np.inf in numbers)
        if pool:
            is_few = self.mixes or field is self.format.codes
            count = self.rng.integers(SPECIAL_SCALES + 1) if is_few else -(-values.size // 2)
            values.flat[self.rng.integers(values.size, size=count)] = self.rng.choice(pool, count)

    def _key(self, field: Field) -> str:
        return f"{self.name}_{field.name}"

    def supported(self, field: Field, values: Array) -> Array:
        """Moves the numbers into what the kernel declares for this field."""
        kind = element(field.dtype)
        if self.numerics.subnormals == "flush" and field.is_float:
            normal = kind.neighbours(np.array([FLOAT32.tiny]))[1]
            values = np.where((np.abs(values) < FLOAT32.tiny) & (values != 0), normal, values)
        if ends := self.numerics.domain.get(self._key(field)):
            below, above = kind.neighbours(np.array(ends, np.float64))
            values = values.clip(above[0], below[1])
        return values


def _smallest(field: Field) -> float:
    return float(element(field.dtype).neighbours(np.array([1e-300]))[1][0])
