"""Words the failure for an output with wrong elements.

It gives sample values, a map, and what the elements have in common: their place, their inputs and
the kind of error. Nothing here decides whether a case fails.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from workers.model.dtypes import BFLOAT16, FLOAT16, FLOAT32, Array, Dtype, round_to
from workers.model.result import Check, Failed, Failure, Sample
from workers.oracle.bounds import Expected
from workers.oracle.case_data import CaseData

MAX_ROWS = 8
MAX_COLUMNS = 64

MAX_SAMPLES = 4

MIN_WRONG = 4
"""Fewer wrong elements than this have too much in common by chance."""


def draw_map(wrong: Array, shape: tuple[int, ...]) -> tuple[str, ...]:
    """Draws where the flat indices `wrong` lie. Leading axes are stacked as rows."""
    columns = shape[-1] if shape else 1
    rows = math.prod(shape[:-1])
    if not 0 < wrong.size < rows * columns:
        return ()
    tall, wide = -(-rows // MAX_ROWS), -(-columns // MAX_COLUMNS)
    heights = np.diff([*range(0, rows, tall), rows])
    widths = np.diff([*range(0, columns, wide), columns])
    cells = wrong // columns // tall * widths.size + wrong % columns // wide
    counts = np.bincount(cells, minlength=heights.size * widths.size).reshape(heights.size, -1)
    marks = np.where(counts == np.outer(heights, widths), "#", np.where(counts > 0, "+", "."))
    legend = "# wrong, . right"
    if tall * wide > 1:
        cell = f"{tall} x {wide}" if rows > 1 else str(wide)
        legend = f"# wrong, + partly, . right; a mark is {cell} elements"
    return (*("".join(line) for line in marks), legend)


def number_text(value: Any, dtype: Dtype) -> str:
    """The shortest text that tells this value from its neighbours."""
    if dtype.kind != "float":
        return str(int(np.asarray(value).view(np.uint8) if dtype.kind == "bool" else value))
    narrow = np.float64 if dtype.size == 8 else np.float32
    return str(narrow(value)).removesuffix(".0")


def element_text(name: str, index: tuple[int, ...]) -> str:
    return f"{name}[{', '.join(map(str, index))}]" if index else name


def unravel(position: int, shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(position, shape)))


@dataclass(slots=True)
class MismatchReport:
    """Makes the failures for `got`, a flat piece that begins `start` elements into an output."""

    case_data: CaseData
    name: str
    got: Array
    start: int = 0

    @property
    def shape(self) -> tuple[int, ...]:
        return self.case_data.geometry.own_shapes[self.name]

    def element(self, position: int) -> str:
        return element_text(self.name, unravel(self.start + position, self.shape))

    def inputs(self) -> Mapping[str, Array]:
        """The flat inputs that line up with `got`. Empty unless the op is elementwise."""
        case_data = self.case_data
        if case_data.op.parsed.form != "elementwise" or self.shape != case_data.case.shape.sizes:
            return {}
        stop = self.start + self.got.size
        return {name: case_data.flat_input(name)[self.start : stop] for name in case_data.inputs}

    def mismatch(self, check: Check, wrong: Array, expected: Expected) -> Failed:
        dtype = expected.dtype
        got, value = self.got[wrong].astype(np.float64), expected.target()[wrong]
        value = (value if dtype.kind == "float" else round_to(value, dtype)).astype(np.float64)
        samples = tuple(self._sample(at, expected) for at in _choose_samples(wrong, got, value))
        first = samples[0]
        message = f"{element_text(self.name, first.index)} is {first.got}, not {first.expected}"
        if first.inputs:
            message += f", for {', '.join(f'{k} = {v}' for k, v in first.inputs.items())}"
        clauses = [
            describe_inputs(wrong, self.inputs(), self.case_data.dtypes)
            or self._describe_rows(wrong),
            self._describe_place(wrong),
            describe_errors(got, value, dtype),
        ]
        return self._failed(check, "mismatch", message, wrong, clauses, samples)

    def imprecise(self, check: Check, excess: float, expected: Expected) -> Failed:
        value = expected.value.reshape(-1).astype(np.float64)
        errors = np.nan_to_num(self.got.astype(np.float64) - value, posinf=0, neginf=0)
        size = np.linalg.norm(errors) / np.linalg.norm(np.nan_to_num(value, posinf=0, neginf=0))
        message = (
            f"{self.name} has a relative RMS error of {size:.2g}, {excess:.3g} times what "
            f"{expected.precision.compute} arithmetic loses in any order"
        )
        pattern = "each element is within its worst case, but together they are too imprecise"
        worst = (self._sample(int(np.argmax(np.abs(errors))), expected),)
        return Failed(Failure(check, "mismatch", message, self.name, worst, pattern))

    def unwritten(self, wrong: Array) -> Failed:
        message = f"{self.element(int(wrong[0]))} is never written"
        clauses = ["never written", self._describe_place(wrong)]
        return self._failed("memory", "unwritten", message, wrong, clauses)

    def _failed(
        self,
        check: Check,
        cause: str,
        message: str,
        wrong: Array,
        clauses: list[str | None],
        samples: tuple[Sample, ...] = (),
    ) -> Failed:
        total = math.prod(self.shape)
        is_whole = self.got.size == total
        if total > 1:
            message += f" ({'' if is_whole else 'at least '}{wrong.size:,} of {total:,} elements)"
        pattern = "; ".join(filter(None, clauses)) or None
        drawing = draw_map(wrong, self.shape) if is_whole else ()
        return Failed(Failure(check, cause, message, self.name, samples, pattern, drawing))

    def _sample(self, position: int, expected: Expected) -> Sample:
        dtype, at = expected.dtype, np.array([position])
        value = expected.target()[at]
        if dtype.kind != "float" or np.abs(value[0]) > dtype.largest:
            value = round_to(value, dtype)
        return Sample(
            unravel(self.start + position, self.shape),
            number_text(self.got[at].reshape(()), dtype),
            number_text(value.reshape(()), dtype),
            f"{float(expected.allowed_at(at)[0]):.2g}",
            {
                name: number_text(values[position], self.case_data.dtypes[name])
                for name, values in self.inputs().items()
            },
        )

    def _describe_place(self, wrong: Array) -> str | None:
        signature, op = self.case_data.op.parsed, self.case_data.op
        shape = self.case_data.geometry.shapes[self.name]
        if self.got.size != math.prod(self.shape):
            return None
        for name, format in op.formats.items() if op.logical else ():
            for part in (each for each in format.parts if name + each.suffix == self.name):
                return f"only bytes that hold {' and '.join(part.names_at(wrong % part.words))}"
        if signature.form == "elementwise":
            return describe_place(wrong, (self.got.size,), ("n",))
        primal = op.primal_of.get(self.name, self.name)
        sizes = next(tensor.sizes for tensor in signature.tensors if tensor.name == primal)
        dims = tuple(size.lstrip("*") for size in sizes or ())
        return describe_place(
            wrong, shape, tuple(d if d.isidentifier() else f"({d})" for d in dims)
        )

    def _describe_rows(self, wrong: Array) -> str | None:
        """Says what the first input's rows have in common where the output is wrong."""
        signature, shapes = self.case_data.op.parsed, self.case_data.geometry.shapes
        name = signature.inputs[0].name if signature.inputs else ""
        if signature.form not in ("rows", "axis") or self.start:
            return None
        rows, shape = self.case_data.inputs[name].reshape(shapes[name]), shapes[self.name]
        if not rows.size or shape[:1] != rows.shape[:1] or len(shape) < rows.ndim - 1:
            return None
        position, values = np.unravel_index(wrong, shape), rows.astype(np.float64)
        hit = (position[0], position[-1])[: rows.ndim - 1]
        kinds = {
            "hold NaN": np.isnan(values).any(axis=1),
            "begin with -inf": values[:, 0] == -np.inf,
            "hold an infinity": np.isinf(values).any(axis=1),
            "are all negative": (values < 0).all(axis=1),
        }
        for words, members in kinds.items():
            if members.shape[-1] > hit[-1].max() and members[hit].all() and not members.all():
                return f"only rows of {name} that {words}"
        return None


def _choose_samples(wrong: Array, got: Array, value: Array) -> list[int]:
    """Picks the elements to show: a clearly wrong one near 1 in size, then an even spread."""
    sizes = np.fmax(np.abs(got), np.abs(value))
    errors = np.nan_to_num(np.abs(got - value) / sizes, nan=1.0)
    distance_from_1 = np.nan_to_num(np.abs(np.log(sizes)), nan=0, posinf=1e4)
    best = int(np.argmin(np.where(errors >= errors.max() / 4, distance_from_1, np.inf)))
    spread = np.linspace(0, wrong.size - 1, MAX_SAMPLES).astype(int).tolist()
    return [int(wrong[at]) for at in dict.fromkeys([best, *spread])][:MAX_SAMPLES]


def describe_place(wrong: Array, shape: tuple[int, ...], dims: tuple[str, ...]) -> str | None:
    """Says where the flat indices `wrong` lie in `shape`, whose axes are named `dims`."""
    if wrong.size == math.prod(shape):
        return "every element" if wrong.size > 1 else None
    clauses = [
        clause
        for positions, size, dim in zip(np.unravel_index(wrong, shape), shape, dims, strict=True)
        if (clause := _along_axis(_distinct(positions), size, dim, wrong.size))
    ] if shape else []  # fmt: skip
    return f"only {' and '.join(clauses)}" if clauses else None


def _distinct(positions: Array) -> Array:
    """`np.unique` hashes integers, which takes most of a second for a million."""
    ordered = np.sort(positions)
    found: Array = ordered[np.diff(ordered, prepend=-1) > 0]
    return found


def _along_axis(hit: Array, size: int, dim: str, count: int) -> str | None:
    first, last = int(hit[0]), int(hit[-1])
    rest = size - first
    if hit.size == size:
        return None
    is_dense = 2 * hit.size > rest
    tile = max(1 << rest.bit_length(), 4)
    if first and is_dense and first % tile == 0:
        return f"the last {dim} mod {tile} elements ({rest} of {size})"
    if hit.size == 1 and first in (0, size - 1) and (count > 1 or size >= MIN_WRONG):
        return f"the {'last' if first else 'first'} index along {dim}"
    is_significant = hit.size == rest or (is_dense and first >= MIN_WRONG**2)
    if first and is_significant and hit.size >= min(MIN_WRONG, size - 1):
        return f"from index {first} on along {dim}"
    if hit.size == last + 1 >= MIN_WRONG:
        return f"the first {hit.size} indices along {dim}"
    step = int(np.gcd.reduce(np.diff(hit))) if hit.size >= 2 * MIN_WRONG else 1
    return f"indices that are {first % step} mod {step} along {dim}" if step > 1 else None


def describe_inputs(
    wrong: Array, inputs: Mapping[str, Array], dtypes: Mapping[str, Dtype]
) -> str | None:
    """Says what sets the wrong elements' inputs apart. `inputs` line up with the flat output."""
    for name, stored in inputs.items():
        values = stored.astype(np.float64)
        suffix = f" in {name}" if len(inputs) > 1 else ""
        for words, members in _classes(values, dtypes[name]):
            if members[wrong].all() and not members.all():
                return f"only {words} inputs{suffix}"
    if len(inputs) > 1:
        first, second, *_ = inputs.values()
        if (first[wrong] == second[wrong]).all() and (first != second).any():
            return f"only where {' == '.join(list(inputs)[:2])}"
    for name, stored in inputs.items():
        if clause := _range_of(wrong, stored.astype(np.float64), name):
            return clause
    return None


def _classes(values: Array, dtype: Dtype) -> Iterator[tuple[str, Array]]:
    yield "NaN", np.isnan(values)
    yield "infinite", np.isinf(values)
    yield "NaN and infinite", ~np.isfinite(values)
    yield "zero", values == 0
    if dtype.kind == "float":
        yield "subnormal", (np.abs(values) < dtype.tiny) & (values != 0)


def _range_of(wrong: Array, values: Array, name: str) -> str | None:
    """The tightest range that holds the wrong elements, if they make up most of it."""
    hit = values[wrong]
    if wrong.size < 2 or np.isnan(hit).any():
        return None
    sizes, hit_sizes = np.abs(values), np.abs(hit)
    ranges = {
        f"{name} == {hit[0]:.9g}": values == hit[0],
        f"{name} >= {hit.min():.6g}": values >= hit.min(),
        f"{name} <= {hit.max():.6g}": values <= hit.max(),
        f"|{name}| >= {hit_sizes.min():.6g}": sizes >= hit_sizes.min(),
        f"|{name}| <= {hit_sizes.max():.6g}": sizes <= hit_sizes.max(),
    }
    counts = {text: int(inside.sum()) for text, inside in ranges.items() if inside[wrong].all()}
    text = min(counts, key=counts.__getitem__)
    is_significant = counts[text] <= 1.5 * wrong.size and counts[text] < 0.9 * values.size
    return f"only where {text}" if is_significant else None


def describe_errors(got: Array, value: Array, dtype: Dtype) -> str | None:
    """Says what kind of error it is. Both arrays hold the wrong elements only, as floats."""
    if np.isnan(value).all():
        return "NaN is lost"
    if np.isnan(got).all():
        return "NaN where there should be none"
    if np.isinf(got).all() and np.isfinite(value).all():
        return "an infinity where the result is finite"
    if not got.any():
        subnormal = dtype.kind == "float" and (np.abs(value) < dtype.tiny).all()
        return "subnormal results are flushed to zero" if subnormal else "they are 0"
    if (got == -value).all():
        return "the sign is wrong"
    if dtype.kind != "float":
        return "off by one" if (np.abs(got - value) == 1).all() else None
    if got.size < MIN_WRONG or not (np.isfinite(got) & np.isfinite(value)).all():
        return None
    return _describe_size(got, value, dtype)


def _describe_size(got: Array, value: Array, dtype: Dtype) -> str | None:
    ratios = got / value
    factor = float(np.median(ratios))
    if value.min() < value.max() and np.abs(ratios - factor).max() < abs(factor - 1) / 16:
        return f"{factor:.6g} times the expected value"
    error = float(np.median(np.abs(ratios - 1)))
    if error <= 2 * dtype.unit:
        is_cut = (np.abs(got) < np.abs(value)).all()
        return "rounded toward zero" if is_cut else "errors of about one ulp"
    for narrow in (FLOAT32, FLOAT16, BFLOAT16):
        if narrow.unit > dtype.unit and narrow.unit / 6 < error <= narrow.unit * 4 / 3:
            return f"errors of {narrow.name} size"
    return (
        f"errors of about {error / (2 * dtype.unit):.0f} ulp" if error < 200 * dtype.unit else None
    )
