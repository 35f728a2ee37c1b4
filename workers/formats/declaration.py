"""A quantised format, as plain data that travels with a build."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property
from graphlib import CycleError, TopologicalSorter
from typing import Literal, get_args

import numpy as np

from .elements import FLOAT_BITS, Array, Ties, bits_of, canonical
from .formulas import ARITHMETIC, POSITIONS, evaluate, names_in

Rounding = Literal["nearest", "down", "up"]

STATISTICS = ("amax", "peak", "lo", "hi")
"""What a rule may know of its group: the largest magnitude, that with its sign, and the ends."""
SUM = "sum"
"""In a rule, the sum of the group's codes."""
WORDS = ("uint8", "int8", "uint16", "int16", "uint32", "int32", "int64")


@dataclass(frozen=True)
class Field:
    """Numbers of one kind in a format: its codes, its scales, its zero points."""

    name: str
    dtype: str | tuple[float, ...]
    """A type such as `uint4`, `e4m3` or `float16`, or the value of each code."""
    per: int | str | tuple[int, int] = 1
    """The elements that share one: so many of a row, (rows, columns), `row` or `tensor`."""
    rule: str | None = None
    """What a quantiser stores in it, from `amax`, `peak`, `lo`, `hi`, `sum` and other fields."""
    _: KW_ONLY
    rounding: Rounding = "nearest"
    """How the rule's result is rounded to `dtype`."""
    given: bool = False
    """Whether a quantiser gets it as an input. Its rule then only says what size it has."""
    at: str | None = None
    """The position of bit `b` of item `i` in the struct or the pack. Without `b`, of bit 0."""
    word: str | None = None
    """The dtype of its own tensor. By default its own, or `uint8` if no tensor has that."""
    pack: int | None = None
    """How many items `at` arranges in its own tensor. By default the fewest that fill words."""
    axis: int = -1
    """The axis along which neighbours are packed: -1, or -2 for across rows."""

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name.isidentifier():
            raise ValueError(f"a field's name is an identifier, not {self.name!r}")
        if self.name in (*STATISTICS, SUM, "min", "max"):
            raise ValueError(f"`{self.name}` has a meaning in rules; call the field otherwise")
        object.__setattr__(self, "dtype", canonical(self.dtype))
        if isinstance(self.per, list):
            object.__setattr__(self, "per", tuple(self.per))
        sizes = self.per if isinstance(self.per, tuple) and len(self.per) == 2 else (self.per,)
        if self.per not in ("row", "tensor") and not all(map(_is_count, sizes)):
            self._refuse("per", 'a count, (rows, columns), "row" or "tensor"')
        if self.rounding not in get_args(Rounding):
            self._refuse("rounding", " or ".join(get_args(Rounding)))
        if self.word not in (None, *WORDS):
            self._refuse("word", " or ".join(WORDS))
        if self.axis not in (-1, -2):
            self._refuse("axis", "-1 or -2")
        if self.pack is not None and not _is_count(self.pack):
            self._refuse("pack", "a count")

    def _refuse(self, key: str, wanted: str) -> None:
        raise ValueError(f"`{key}` of `{self.name}` is {wanted}, not {getattr(self, key)!r}")

    @property
    def bits(self) -> int:
        return bits_of(self.dtype)

    @property
    def group(self) -> tuple[int, int]:
        """The rows and columns that share one. 0 is all of them."""
        if isinstance(self.per, str):
            return int(self.per == "row"), 0
        return self.per if isinstance(self.per, tuple) else (1, self.per)

    @property
    def is_float(self) -> bool:
        return self.dtype in FLOAT_BITS

    @property
    def uses(self) -> frozenset[str]:
        return names_in(self.rule or "0")


def _is_count(value: object) -> bool:
    return type(value) is int and value > 0


@dataclass(frozen=True, eq=False)
class Part:
    """One of the tensors that a format is stored in: a sequence of equal records."""

    suffix: str
    """What follows the quantised tensor's name. Empty for the part with the codes."""
    dtype: str
    fields: tuple[Field, ...]
    positions: tuple[Array, ...]
    """For each field, the place in a record of each bit of each item."""
    words: int
    """The elements of `dtype` in a record."""

    def names_at(self, words: Array) -> list[str]:
        """The fields that have bits in these elements of a record."""
        pairs = zip(self.fields, self.positions, strict=True)
        return [
            f.name for f, places in pairs if np.isin(places // bits_of(self.dtype), words).any()
        ]


@dataclass(frozen=True)
class Format:
    """A way to store a float tensor in few bits. docs/quantisation.md has examples."""

    name: str
    fields: tuple[Field, ...]
    """In the order in which they are stored. The one with `per=1` holds the codes."""
    value: str
    """An element's value, from the fields. It must be linear in the code."""
    _: KW_ONLY
    struct: int | None = None
    """The elements of a struct that holds their fields together. None gives each field a tensor."""
    transposed: bool = False
    """Whether each tensor is stored with its last two axes swapped."""
    ties: Ties = "even"
    """The code that a quantiser picks for a value halfway between two."""
    searched: bool = False
    """Whether a quantiser may pick any scales that lose about as little as the rules' do."""

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not re.fullmatch(r"[A-Za-z]\w*", self.name, re.ASCII):
            raise ValueError(f"a format's name has letters, digits and `_`, not {self.name!r}")
        if not isinstance(self.fields, Sequence) or {type(f) for f in self.fields} != {Field}:
            raise TypeError(f"the fields of {self.name} are a list of `Field`")
        object.__setattr__(self, "name", self.name.lower())
        object.__setattr__(self, "fields", tuple(self.fields))
        try:
            self._check_fields()
            self._check_formulas()
            _ = self.parts, self.in_rule_order
        except ValueError as error:
            raise ValueError(f"the format {self.name}: {error}") from None

    def __str__(self) -> str:
        return self.name

    def retyped(self, dtypes: Mapping[str, str]) -> "Format":
        """The same format with other types for some fields, such as scales in bfloat16."""
        if not dtypes:
            return self
        fields = (
            replace(each, dtype=dtypes[each.name], word=None) if each.name in dtypes else each
            for each in self.fields
        )
        return replace(self, fields=tuple(fields))

    def _check_fields(self) -> None:
        if len({field.name for field in self.fields}) < len(self.fields):
            raise ValueError("two fields have one name")
        if sum(field.group == (1, 1) for field in self.fields) != 1:
            raise ValueError("one field holds the codes, and each of the others needs a `per`")
        if self.codes.rule or self.codes.given:
            raise ValueError("a code is always a nearest one, so it takes no `rule` or `given`")
        if self.ties not in get_args(Ties):
            raise ValueError(f"`ties` is {' or '.join(get_args(Ties))}, not {self.ties!r}")
        if self.struct is not None and not _is_count(self.struct):
            raise ValueError(f"`struct` counts the elements of one, and is not {self.struct!r}")

    def _check_formulas(self) -> None:
        own = [field.name for field in self.fields]
        _require_names(self.value, own)
        others = {name: 1.25 + position for position, name in enumerate(own)}
        zero, one, three = (
            evaluate(self.value, others | {self.codes.name: code}, ARITHMETIC) for code in (0, 1, 3)
        )
        if zero == one or not math.isclose(three - zero, 3 * (one - zero)):
            raise ValueError(f"`{self.value}` is not linear in `{self.codes.name}`")
        for field in self.fields:
            known = [*STATISTICS, SUM, *(n for n in own if n not in (field.name, self.codes.name))]
            _require_names(field.rule or "0", known)
            evaluate(field.rule or "0", dict.fromkeys(known, 1.0))
            if SUM in field.uses and field.name in names_in(self.value):
                raise ValueError(f"`{field.name}` comes from the codes, so `value` cannot use it")
            for other in (each for each in self.fields if each.name in field.uses):
                if not all(map(_holds_whole, other.group, field.group)):
                    raise ValueError(f"`{field.name}` uses `{other.name}`, of a smaller group")

    @cached_property
    def codes(self) -> Field:
        return next(field for field in self.fields if field.group == (1, 1))

    @cached_property
    def in_rule_order(self) -> tuple[Field, ...]:
        """The fields but for the codes, each after those that its rule uses."""
        named = {field.name: field for field in self.fields if field is not self.codes}
        needs = {name: sorted(field.uses & named.keys()) for name, field in named.items()}
        try:
            return tuple(named[name] for name in TopologicalSorter(needs).static_order())
        except CycleError as cycle:
            raise ValueError(
                f"the rules of {' and '.join(cycle.args[1][1:])} need each other"
            ) from None

    @cached_property
    def factors(self) -> frozenset[str]:
        """The fields that multiply the code: the scales, as opposed to zero points and offsets."""
        ones = {field.name: 1.0 for field in self.fields} | {self.codes.name: 1j}
        step = evaluate(self.value, ones).imag
        others = (field.name for field in self.in_rule_order)
        return frozenset(n for n in others if evaluate(self.value, ones | {n: 3.0}).imag != step)

    @cached_property
    def has_offset(self) -> bool:
        """Whether the code 0 can stand for anything but 0."""
        fields = {field.name: 1.25 + at for at, field in enumerate(self.fields)}
        return bool(evaluate(self.value, fields | {self.codes.name: 0.0}))

    @cached_property
    def parts(self) -> tuple[Part, ...]:
        """The tensors: first the one with the codes, then the others in order."""
        inside = [f for f in self.fields if self.struct and type(f.per) is int and not f.given]
        parts = [self._struct(inside)] if inside else []
        parts += (self._own_part(field) for field in self.fields if field not in inside)
        return tuple(sorted(parts, key=lambda part: bool(part.suffix)))

    def _struct(self, fields: Sequence[Field]) -> Part:
        assert self.struct
        for field in fields:
            if self.struct % field.group[1]:
                raise ValueError(f"a struct of {self.struct} holds no whole `{field.name}`")
            if field.word or field.pack or field.axis != -1:
                raise ValueError(f"`{field.name}` is in a struct, so only `at` places it")
        return _part("", "uint8", fields, [self.struct // field.group[1] for field in fields])

    def _own_part(self, field: Field) -> Part:
        is_plain = field.dtype in WORDS or (field.is_float and field.bits >= 8)
        dtype = field.word or (str(field.dtype) if is_plain else "uint8")
        count = field.pack or math.lcm(field.bits, bits_of(dtype)) // field.bits
        packs_along = field.group[field.axis]
        if count > 1 and not packs_along:
            raise ValueError(f"`{field.name}` has one item on its axis, which fills no {dtype}")
        return _part("" if field is self.codes else f"_{field.name}", dtype, [field], [count])

    @cached_property
    def multiples(self) -> tuple[int, int]:
        """What the numbers of rows and of columns must be multiples of."""
        rows, columns = 1, math.lcm(*(field.group[1] or 1 for field in self.fields))
        for part in self.parts:
            field, count = part.fields[0], len(part.positions[0])
            if field.axis == -1:
                columns = math.lcm(columns, count * (field.group[1] or 1))
            elif count > 1:
                rows = math.lcm(rows, count * field.group[0])
        return rows, columns

    @cached_property
    def spans_rows(self) -> bool:
        """Whether it needs a matrix, because rows are grouped, packed together or transposed."""
        return self.transposed or any(f.axis == -2 or f.group[0] > 1 for f in self.fields)

    @cached_property
    def alignment(self) -> int:
        """The bytes that a C compiler would align its struct to."""
        part = self.parts[0]
        sizes = [field.bits // 8 for field in part.fields if field.bits in (16, 32)]
        return math.gcd(max(sizes, default=1), part.words) if self.struct else 1


def _holds_whole(outer: int, inner: int) -> bool:
    return not outer or bool(inner and outer % inner == 0)


def _require_names(text: str, known: Sequence[str]) -> None:
    if unknown := sorted(names_in(text) - set(known)):
        raise ValueError(f"`{text}` uses `{unknown[0]}`; there are {', '.join(known)}")


def _part(suffix: str, dtype: str, fields: Sequence[Field], counts: Sequence[int]) -> Part:
    positions, total = [], 0
    for field, count in zip(fields, counts, strict=True):
        items, bits = np.ogrid[:count, : field.bits]
        places = total + items * field.bits + bits
        if field.at:
            _require_names(field.at, ["i", "b"])
            places = evaluate(field.at, {"i": items, "b": bits}, POSITIONS)
            places = places + bits * ("b" not in names_in(field.at))
        positions.append(np.broadcast_to(places, (count, field.bits)))
        total += count * field.bits
    what = " and ".join(f"`{field.name}`" for field in fields)
    if total % bits_of(dtype):
        raise ValueError(f"the {total} bits of {what} fill no whole {dtype}")
    taken = np.concatenate([places.ravel() for places in positions])
    if unused := sorted(set(range(total)).difference(taken.tolist())):
        raise ValueError(f"`at` leaves bit {unused[0]} of the {total} of {what} unused")
    whole = tuple(places.astype(np.intp) for places in positions)
    return Part(suffix, dtype, tuple(fields), whole, total // bits_of(dtype))
