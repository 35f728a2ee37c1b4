"""Moves the bits of a format's fields into the tensors that store them, and out again."""

import math
from collections.abc import Iterator, Mapping

import numpy as np

from .declaration import Field, Format, Part
from .elements import Array, element, numpy_dtype

Sizes = tuple[int, ...]
Grid = tuple[int, int, int]
"""A tensor as a batch of matrices."""


def grid_of(shape: Sizes) -> Grid:
    rows, columns = (1, 1, *shape)[-2:]
    return math.prod(shape[:-2]), rows, columns


def field_grid(field: Field, grid: Grid) -> Grid:
    """How many of a field there are. The last group of rows may be short."""
    rows, columns = (
        -(-n // per) if per else 1 for n, per in zip(grid[1:], field.group, strict=True)
    )
    return 1 if field.per == "tensor" else grid[0], rows, columns


def stored_shape(format: Format, part: Part, shape: Sizes) -> Sizes:
    field = part.fields[0]
    if field.per == "tensor":
        return (1,)
    sizes = [*shape[:-2], *field_grid(field, grid_of(shape))[-len(shape[-2:]) :]]
    sizes[field.axis] = sizes[field.axis] // len(part.positions[0]) * part.words
    return (*sizes[:-2], sizes[-1], sizes[-2]) if format.transposed else tuple(sizes)


def _runs(positions: Array) -> Iterator[tuple[int, int, Array, Array]]:
    """Splits a field's bits into runs that lie in one byte for every item.

    Yields a run's first bit and its mask, and each item's byte and shift.
    """
    continues = ((np.diff(positions) == 1) & (positions[:, 1:] % 8 != 0)).all(axis=0)
    starts = [0, *(np.flatnonzero(~continues) + 1).tolist(), positions.shape[1]]
    for first, end in zip(starts, starts[1:], strict=False):  # noqa: RUF007
        byte, shift = np.divmod(positions[:, first], 8)
        yield first, 2 ** (end - first) - 1, byte, shift.astype(np.uint8)


def unpack(format: Format, tensors: Mapping[str, Array], shape: Sizes) -> dict[str, Array]:
    """The values of each field, as a `Grid`. `tensors` has some parts, under their suffixes."""
    fields, grid = {}, grid_of(shape)
    for part in (each for each in format.parts if each.suffix in tensors):
        is_across = part.fields[0].axis == -2
        stored = tensors[part.suffix].reshape(stored_shape(format, part, shape))
        if format.transposed != is_across and stored.ndim > 1:
            stored = stored.swapaxes(-1, -2)
        octets = np.ascontiguousarray(stored).reshape(-1).view(np.uint8)
        records = octets.reshape(-1, part.words * stored.itemsize)
        for field, positions in zip(part.fields, part.positions, strict=True):
            patterns = np.zeros((len(records), len(positions)), np.uint32)
            for first, mask, byte, shift in _runs(positions):
                patterns |= (records[:, byte] >> shift & mask).astype(np.uint32) << first
            batch, rows, columns = field_grid(field, grid)
            values = element(field.dtype).decode(patterns)
            fields[field.name] = (
                values.reshape(batch, columns, rows).swapaxes(1, 2)
                if is_across
                else values.reshape(batch, rows, columns)
            )
    return fields


def pack(format: Format, fields: Mapping[str, Array], shape: Sizes) -> dict[str, Array]:
    """The inverse of `unpack`."""
    tensors = {}
    for part in (each for each in format.parts if each.fields[0].name in fields):
        dtype, is_across = numpy_dtype(part.dtype), part.fields[0].axis == -2
        sizes = stored_shape(format, part, shape)
        records = np.zeros((math.prod(sizes) // part.words, part.words * dtype.itemsize), np.uint8)
        for field, positions in zip(part.fields, part.positions, strict=True):
            values = fields[field.name].swapaxes(1, 2) if is_across else fields[field.name]
            patterns = element(field.dtype).encode(values.reshape(-1, len(positions)))
            for first, mask, byte, shift in _runs(positions):
                pieces = (patterns >> first & mask).astype(np.uint8) << shift
                for each in set(shift.tolist()):  # Items with one shift lie in different bytes.
                    records[:, byte[shift == each]] |= pieces[:, shift == each]
        stored = records.view(dtype)
        if format.transposed != is_across and len(sizes) > 1:
            stored = stored.reshape(*sizes[:-2], sizes[-1], sizes[-2]).swapaxes(-1, -2)
        tensors[part.suffix] = np.ascontiguousarray(stored).reshape(sizes)
    return tensors
