"""The data of a case with quantised tensors. The op's reference sees only their values."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from workers.formats.judging import Conventions, Judge
from workers.formats.packing import unpack
from workers.formats.tensor import Quantised, quantise
from workers.model.bound import EXACT
from workers.model.dtypes import FLOAT32, Array, round_to
from workers.ops.op import Values
from workers.ops.stored import StoredGeometry, StoredOp
from workers.oracle.bounds import Expected, half_ulp
from workers.oracle.case_data import CaseData

ALWAYS_HELD = 16
"""No scale overflows for values below this, so a case with only those has something to judge."""


@dataclass(slots=True)
class DecodedData(CaseData):
    """The case as the op is declared: each quantised input is its exact values."""

    quantised: Mapping[str, Quantised] = field(default_factory=dict)

    def pieces(self) -> Iterator[dict[str, Expected]]:
        yield self.expected

    def _values(self, tensors: Mapping[str, Array], dims: Mapping[str, int]) -> Values:
        plain = {name: array for name, array in tensors.items() if name not in self.quantised}
        values = CaseData._values(self, plain, dims)
        for name, tensor in self.quantised.items():
            setattr(values, name, tensor.values.astype(self.precision.wide, copy=False))
        values.decoded_from = self.quantised
        return values


@dataclass(slots=True)
class StoredData(CaseData):
    """The case as the kernel gets it."""

    op: StoredOp
    geometry: StoredGeometry
    _decoded: DecodedData | None = None

    @property
    def decoded(self) -> DecodedData:
        if self._decoded is None:
            op, shapes = self.op, self.geometry.logical.own_shapes
            quantised = {name: self.unpacked(name, self.inputs) for name in op.quantised_inputs}
            inputs = {t.name: self.inputs[t.name] for t in op.decoding.parsed.inputs}
            with np.errstate(all="ignore"):
                inputs |= {n: each.values.reshape(shapes[n]) for n, each in quantised.items()}
            about = self.case, self.geometry.logical, op.logical_dtypes, self.precision
            self._decoded = DecodedData(op.decoding, *about, inputs, quantised=quantised)
        return self._decoded

    def unpacked(self, name: str, tensors: Mapping[str, Array]) -> Quantised:
        shape = self.geometry.logical.shapes[name]
        return Quantised.unpacked(self.op.formats[name], name, tensors, shape)

    @property
    def has_nothing_to_judge(self) -> bool:
        names = self.op.quantised_outputs
        if self.decoded.has_nothing_to_judge or len(names) < len(self.decoded.expected):
            return self.decoded.has_nothing_to_judge
        return all(map(self._is_all_open, names))

    def _is_all_open(self, name: str) -> bool:
        values, slack = self.before_quantising(name)
        if np.abs(values).max(initial=0) < ALWAYS_HELD and np.isfinite(slack).all():
            return False
        return bool(
            Judge(self._plainly_quantised(name), values, slack, self.conventions).open.all()
        )

    def _plainly_quantised(self, name: str) -> Quantised:
        format, shape = self.op.formats[name], self.geometry.logical.shapes[name]
        parts = [part for part in format.parts if part.fields[0].given]
        given = unpack(format, {p.suffix: self.inputs[name + p.suffix] for p in parts}, shape)
        return quantise(format, self.decoded.expected[name].value.reshape(shape), given)

    def _whole(self) -> dict[str, Expected]:
        """For a quantised output, this is one right answer among several. No verdict uses it."""
        expected = dict(self.decoded.expected)
        for name in self.op.quantised_outputs:
            for part, array in self._plainly_quantised(name).packed(name).items():
                dtype = self.dtypes[part]
                wide = array.astype(np.float64 if dtype.kind == "float" else np.int64)
                value = wide.reshape(self.geometry.own_shapes[part])
                expected[part] = Expected(value, EXACT, dtype, self.precision)
        return {tensor.name: expected[tensor.name] for tensor in self.op.parsed.outputs}

    def before_quantising(self, name: str) -> tuple[Array, Array]:
        """An output's exact values, and how far a right kernel's may be from each."""
        expected, precision = self.decoded.expected[name], self.precision
        bound, value = expected.bound, expected.value.reshape(-1).astype(np.float64)
        slack: Any = precision.slack(bound, np.abs(value), FLOAT32, slice(None))
        if bound.between is not None:
            slack = slack + np.fmax(np.fmax(value - bound.between[0], bound.between[1] - value), 0)
        is_open = bound.unjudged | bound.nan_allowed
        # A fused kernel may round its result as it would without the quantiser.
        narrow = expected.dtype if expected.dtype.size == 2 else precision.compute
        is_rounded = (slack > 0) | (round_to(value, narrow).astype(np.float64) != value)
        if is_rounded.any():
            slack = slack + np.where(is_rounded, half_ulp(np.abs(value) + slack, narrow), 0)
            is_open = is_open | (np.abs(value) + slack > narrow.largest)
        shape = self.geometry.logical.shapes[name]
        slack = np.broadcast_to(np.where(is_open, np.inf, slack), value.shape)
        return value.reshape(shape), slack.reshape(shape)

    @property
    def conventions(self) -> Conventions:
        compute, numerics = self.precision.compute, self.precision.numerics
        narrow = compute if compute.size < 8 else FLOAT32  # Scales have at most 32 bits.
        declared = numerics.ties, numerics.rounding, numerics.min_scale or 0.0
        return Conventions(narrow.unit, narrow.tiny, narrow.largest, *declared)
