"""Reads from an example what each input may hold, and draws other values that keep to that.

A kernel may rely on what its callers guarantee, such as sorted offsets or a causal mask. A rule
therefore keeps every such property that the example has, unless chance explains it.
"""

import math
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from workers.model.dtypes import Array
from workers.model.function import Axis, Structure, ValueRule
from workers.ops.signature import ShapeError, Sizes

QUANTILES = 33
SAMPLE = 2**18
FEWEST_FOR_A_PATTERN = 8
BY_CHANCE = 0.3
"""A property that random values would have more often than this is no evidence."""
FAR_BELOW = 4
"""Integers that stay this many times below a size may have nothing to do with it."""
UNUSED_SHARE = 0.2
SUM_TOLERANCE = 0.02
"""How far from 1 a row of probabilities may add up in bfloat16."""

Shapes = Mapping[str, Sizes]


class Surroundings(NamedTuple):
    """What an integer input may refer to."""

    shapes: Shapes
    lists: Collection[str]
    """The other integer inputs with one axis, which offsets usually point into."""
    tables: Collection[str]
    """The other integer inputs with several axes, such as block tables."""
    numbers: Collection[int]
    scatters: bool
    """Whether the reference writes at indices, so that a repeated one would be a race."""


def read_rule(array: Array, surroundings: Surroundings) -> ValueRule:
    """The rule that the example's values suggest. Only running the reference shows real ranges."""
    array = _leading_part(array)
    if array.size == 0:
        return ValueRule("real" if array.dtype.kind == "f" else "levels", (0.0, 0.0))
    if array.size == 1 and array.dtype.kind == "f":
        return ValueRule("scalar", (float(array.item()),))
    distinct = np.unique(array[..., :SAMPLE] if array.ndim else array)
    structure, fill = _structure(array) if distinct.size > 1 else (None, None)
    inside = array if fill is None else array[_triangle(array.shape, structure)]
    is_mask = distinct.size == 2 and array.size >= FEWEST_FOR_A_PATTERN
    if array.dtype.kind in "iu" and not is_mask:
        return _integer_rule(array, surroundings, structure)
    rule = ValueRule("real", _quantiles(inside), structure=structure, fill=fill)
    if array.dtype.kind == "f" and array.ndim and array.shape[-1] > 1 and distinct[0] >= 0:
        sums = array.sum(-1, np.float64)
        if distinct.size > 2 and np.abs(sums - 1).max() < SUM_TOLERANCE:
            return replace(rule, kind="probabilities")
    is_whole = distinct.size > 2 and (distinct == np.rint(distinct)).all()
    if array.dtype.kind == "f" and not is_mask and not is_whole and np.isfinite(distinct).all():
        return rule
    rows = array.reshape(-1, (array.shape or (1,))[-1])
    always = [v for v in distinct[:2] if is_mask and fill is None and (rows == v).any(-1).all()]
    always.sort(key=lambda value: np.count_nonzero(rows == value))
    return replace(rule, kind="levels", in_every_row=tuple(map(float, always)))


def _leading_part(array: Array) -> Array:
    """Whole matrices from the start of a large batch."""
    while array.ndim > 2 and array.size > SAMPLE:
        array = array[0]
    return array


def _quantiles(array: Array) -> tuple[float, ...]:
    ordered = np.sort(array.reshape(-1)[:: array.size // SAMPLE | 1].astype(np.float64))
    return tuple(ordered[np.linspace(0, ordered.size - 1, QUANTILES).round().astype(int)].tolist())


def _triangle(shape: Sizes, structure: Structure | None) -> Array:
    side = np.tril if structure == "lower" else np.triu
    return np.broadcast_to(side(np.ones(shape[-2:], np.bool_)), shape)


def _structure(array: Array) -> tuple[Structure | None, float | None]:
    if array.size < FEWEST_FOR_A_PATTERN:
        return None, None
    length = array.shape[-1]
    if array.ndim > 1 and array.shape[-2] == length > 2:
        diagonal = array.diagonal(0, -2, -1)
        for side in ("lower", "upper"):
            outside = array[~_triangle(array.shape, side)]
            if (outside == outside[0]).all() and (diagonal != outside[0]).any():
                return side, float(outside[0])
        if np.array_equal(array, array.swapaxes(-1, -2)):
            return "symmetric", None
    if length > 1 and (array != array[..., :1]).any():
        if (array[..., 1:] >= array[..., :-1]).all():
            return "ascending", None
        if (array[..., 1:] <= array[..., :-1]).all():
            return "descending", None
    if length > 2 and np.array_equal(array[..., : length // 2], array[..., length // 2 :]):
        return "halves", None
    return "pairs" if length > 2 and np.array_equal(
        array[..., ::2], array[..., 1::2]
    ) else None, None


def _integer_rule(
    array: Array, surroundings: Surroundings, structure: Structure | None
) -> ValueRule:
    shapes, lists, _, numbers, scatters = surroundings
    negative = np.unique(array[array < 0])
    unused = float(negative[0]) if negative.size == 1 and array.itemsize >= 4 else None
    used = array if unused is None else array[array >= 0]
    low, high = (int(used.min()), int(used.max())) if used.size else (0, 0)
    if low < 0 or array.itemsize < 4:  # Quantised data.
        return ValueRule("integers", low=low, high=high)
    sizes = {(name, at): size for name, shape in shapes.items() for at, size in enumerate(shape)}

    def axes_of(size: int) -> tuple[Axis, ...]:
        return tuple(axis for axis in sizes if sizes[axis] == size)

    nearest = min((size for size in sizes.values() if size >= max(high, 2)), default=-1)
    rule = ValueRule(
        "integers", (), min(low, 1), high, axes_of(nearest), reaches_size=high == nearest
    )
    most = high if high in numbers or high * FAR_BELOW < nearest else None
    steps = np.diff(array.reshape(-1))
    if array.ndim == 1 and array.size > 1 and unused is None:
        if array[0] == 0 and (steps >= 0).all() and steps.max() > 1:
            longer = tuple((name, 0) for name in lists if shapes[name][0] > high)
            rule = replace(rule, axes=longer) if longer and not rule.reaches_size else rule
            most = min((n for n in numbers if steps.max() <= n < 2 * steps.max()), default=None)
            return replace(rule, kind="offsets", low=min(int(steps.min()), 1), most=most)
        if (total := int(array.sum())) != array.size and axes_of(total):
            return replace(rule, kind="counts", axes=axes_of(total), reaches_size=True)
    areas = {pair: sizes[pair[0]] * sizes[pair[1]] for pair in _areas(surroundings)}
    areas = {pair: area for pair, area in areas.items() if high <= area <= high * FAR_BELOW}
    reaches = high == nearest or high in areas.values()
    rule = replace(rule, areas=tuple(areas), most=most, reaches_size=reaches)
    choices = high - low + 1
    for extent, rows in (("all", used.reshape(1, -1)), ("row", np.atleast_2d(array))):
        count = rows.shape[-1]
        if count > 1 and np.diff(np.sort(rows, axis=-1), axis=-1).all():
            chance = math.exp(-rows.size * (count - 1) / (2 * choices))
            is_order = array.ndim == 1 and count == choices  # A permutation.
            is_choice = extent == "row" and array.ndim > 1  # Such as a token's experts.
            if scatters or (chance < BY_CHANCE and (is_order or is_choice)):
                rule = replace(rule, distinct=extent)
                break
    is_ordered = structure in ("ascending", "descending")
    return replace(rule, fill=unused, structure=structure if is_ordered else None)


def _areas(surroundings: Surroundings) -> Iterator[tuple[Axis, Axis]]:
    """The slots of a paged cache, and the positions that a row of a block table covers."""
    for name, shape in surroundings.shapes.items():
        if len(shape) > 2:
            yield (name, 0), (name, 1)
            for table in surroundings.tables:
                yield from (((table, 1), (name, at)) for at in range(1, len(shape)))


def typical_size(rule: ValueRule) -> float:
    """The example's root mean square; 1 if it is all zeros."""
    return float(np.sqrt(np.mean(np.square(rule.values[1:-1] or rule.values)))) or 1.0


def draw(rule: ValueRule, shape: Sizes, shapes: Shapes, rng: np.random.Generator) -> Array:
    """Values distributed like the example's. Raises `ShapeError` if the shape admits none."""
    if not math.prod(shape):
        return np.zeros(shape)
    if rule.kind in ("integers", "offsets", "counts"):
        return _draw_integers(rule, shape, shapes, rng)
    if rule.kind == "scalar":
        return np.full(shape, rule.values[0])
    if rule.kind == "levels":
        values = rng.choice(rule.values, shape)
        rows = values.reshape(-1, (shape or (1,))[-1])
        start = rng.integers(rows.shape[1], size=len(rows))
        for shift, value in enumerate(rule.in_every_row):
            rows[np.arange(len(rows)), (start + shift) % rows.shape[1]] = value
        return _structured(values, rule)
    places = rng.uniform(0, len(rule.values) - 1, shape)
    return conformed(np.interp(places, np.arange(len(rule.values)), rule.values), rule)


def skip_reals(shape: Sizes, rng: np.random.Generator) -> None:
    """Leaves the generator where `draw` would for real values."""
    generator: Any = rng.bit_generator
    before = generator.state
    generator.state = before | {"state": generator.advance(math.prod(shape)).state["state"]}


def conformed(values: Array, rule: ValueRule) -> Array:
    """Real values, moved into the rule's range and structure."""
    if rule.kind == "probabilities":
        positive = np.abs(values) + np.finfo(np.float32).tiny
        shares: Array = positive / positive.sum(-1, keepdims=True)
        return shares
    if (rule.low, rule.high) == (-math.inf, math.inf):
        return _structured(np.asarray(values), rule)
    outside = (values < rule.low) | (values > rule.high)
    if math.isfinite(width := rule.high - rule.low):
        values = np.where(outside, rule.low + np.abs(values) % (width or 1) * bool(width), values)
    else:
        values = np.where(outside, -values, values)
    return _structured(np.asarray(values), rule)


def _structured(values: Array, rule: ValueRule) -> Array:
    length = (values.shape or (1,))[-1]
    match rule.structure:
        case "lower" | "upper":
            return np.where(_triangle(values.shape, rule.structure), values, rule.fill or 0)
        case "symmetric" if values.shape[-2] == length:
            return np.where(_triangle(values.shape, "lower"), values, values.swapaxes(-1, -2))
        case "ascending" | "descending":
            return np.sort(values)[..., :: 1 if rule.structure == "ascending" else -1]
        case "halves":
            return values[..., np.arange(length) % max(length // 2, 1)]
        case "pairs":
            return values[..., np.arange(length) // 2 * 2]
    return values


def _draw_integers(
    rule: ValueRule, shape: Sizes, shapes: Shapes, rng: np.random.Generator
) -> Array:
    low, high, count = int(rule.low), int(rule.high), math.prod(shape)
    if rule.axes:
        high = min(shapes[name][at] for name, at in rule.axes) - (not rule.reaches_size)
    if rule.kind != "integers":
        parts = count - (rule.kind == "offsets" and rule.reaches_size)
        if (spare := high - low * parts) < 0 or (high and not parts):
            raise ShapeError(f"{high} elements cannot be split into {parts} parts")
        cuts = np.sort(rng.integers(0, spare, max(parts - 1, 0), endpoint=True))
        lengths = np.diff(cuts, prepend=0, append=spare) + low
        if rule.most and parts and lengths.max() > rule.most:
            if spare > parts * (rule.most - low):
                raise ShapeError(f"{parts} parts of at most {rule.most} do not make {high}")
            lengths = rng.multivariate_hypergeometric([rule.most - low] * parts, spare) + low
        return lengths if rule.kind == "counts" else np.cumsum([0, *lengths])[:count]
    areas = (math.prod(shapes[name][at] for name, at in pair) for pair in rule.areas)
    high = min(high, rule.most or high, *(area - (not rule.reaches_size) for area in areas))
    run = {"all": count, "row": (shape or (1,))[-1], None: 1}[rule.distinct]
    low = min(low, max(high, 0))
    if high - low + 1 < run:
        raise ShapeError(f"there are no {run} valid indices")
    if rule.distinct:
        values = low + np.stack(
            [rng.choice(high - low + 1, run, False) for _ in range(count // run)]
        )
    else:
        values = rng.integers(low, high, count, endpoint=True)
        if count > 3:  # The ends of a range are where kernels go wrong.
            values[rng.choice(count, 2, False)] = low, high
    values = _structured(values.reshape(shape), rule)
    if rule.fill is not None and count > 1:
        is_unused = rng.random(shape) < UNUSED_SHARE
        is_unused.flat[rng.integers(count)] = False
        values = np.where(is_unused, int(rule.fill), values)
    return values
