"""Says what is wrong with a quantiser's output. Nothing here decides whether a case fails."""

import math
from collections.abc import Iterator

import numpy as np

from .declaration import Format
from .elements import Array, Ties, element
from .judging import Judge, WrongField
from .tensor import Quantised, over_groups, statistics

TIES: dict[Ties, str] = {
    "even": "to even",
    "away": "away from zero",
    "toward_zero": "toward zero",
    "up": "up",
    "down": "down",
}


def number(value: float) -> str:
    return str(np.float32(value)).removesuffix(".0")


def block_length(format: Format) -> int:
    """The elements of a row that make a block for a reader; 0 if it has none."""
    return format.struct or min((f.group[1] for f in format.fields if f.group[1] > 1), default=0)


def element_name(tensor: Quantised, name: str, position: int) -> str:
    index = [int(each) for each in np.unravel_index(position, tensor.shape)]
    if not (length := block_length(tensor.format)):
        return f"{name}{index}"
    return f"{name}{index} (element {index[-1] % length} of block {index[-1] // length})"


def fields_at(tensor: Quantised, position: int) -> dict[str, str]:
    return {name: number(value) for name, value in tensor.at(position).items()}


def listed(numbers: dict[str, str]) -> str:
    return ", ".join(f"{name} = {text}" for name, text in numbers.items())


def circumstances(judge: Judge, wrong: WrongField, which: int) -> dict[str, str]:
    """What the number of a wrong field should follow from."""
    position = int(wrong.elements[which])
    fields = fields_at(judge.got, position)
    if wrong.cause == "code":
        del fields[wrong.field.name]
        return {"value": number(judge.values.flat[position]), **fields}
    index = np.unravel_index(position, judge.got.grid)
    pers = (0 if wrong.field.per == "tensor" else 1, *wrong.field.group)
    group = tuple(at // per if per else 0 for at, per in zip(index, pers, strict=True))
    stats = {n: number(v[group]) for n, v in statistics(judge.values, wrong.field).items()}
    if wrong.cause == "loss":
        return {"lo": stats["lo"], "hi": stats["hi"], wrong.field.name: fields[wrong.field.name]}
    return {name: text for name, text in (stats | fields).items() if name in wrong.field.uses}


def sentence(judge: Judge, name: str, wrong: WrongField, which: int = 0) -> str:
    field, position = wrong.field, int(wrong.elements[which])
    got, expected, unrounded = (n[which] for n in (wrong.got, wrong.expected, wrong.unrounded))
    known = listed(circumstances(judge, wrong, which))
    if wrong.cause == "code":
        return (
            f"{element_name(judge.got, name, position)} has the code {number(got)}, not "
            f"{number(expected)}, the nearest to {unrounded:.7g}, for {known} "
            f"({wrong.got.size:,} of {judge.values.size:,} codes)"
        )
    *row, start = (int(each) for each in np.unravel_index(position, judge.got.shape))
    columns = f"{start}:{start + field.group[1]}" if field.group[1] else ":"
    if field.group[0] > 1:
        row[-1] = f"{row[-1]}:{row[-1] + field.group[0]}"  # type: ignore[call-overload]
    group = name if field.per == "tensor" else f"{name}[{', '.join(map(str, [*row, columns]))}]"
    count = f"({wrong.got.size:,} of {judge.got.fields[field.name].size:,} groups)"
    if wrong.cause == "loss":
        return (
            f"{group} has an RMS error of {got:.3g}, where the format's plain scales give "
            f"{expected:.3g} and {unrounded:.3g} is allowed, for {known} {count}"
        )
    rule = field.rule if field.rounding == "nearest" else f"{field.rule}, rounded {field.rounding}"
    return (
        f"`{field.name}` of {group} is {number(got)}, not {number(expected)}, which is {rule}"
        f"{known and f', for {known}'} {count}"
    )


def pattern(judge: Judge, wrong: WrongField) -> str | None:
    """What all the wrong numbers have in common."""
    explain = _code_patterns if wrong.cause == "code" else _scale_patterns
    return next((words for words, holds in explain(judge, wrong) if holds), None)


def _scale_patterns(judge: Judge, wrong: WrongField) -> Iterator[tuple[str, bool]]:
    got, ideal = wrong.got, wrong.unrounded
    yield "only groups of zeros", _are_zeros(judge, wrong.elements)
    if wrong.cause != "scale":
        return
    yield "the sign is wrong", bool((got == -wrong.expected).all())
    ratios = got / wrong.expected
    factor = float(np.median(ratios))
    is_common = np.abs(ratios - factor).max() < abs(factor - 1) / 8
    yield f"{factor:.4g} times the expected scale", bool(is_common and math.isfinite(factor))
    below, above = element(wrong.field.dtype).neighbours(ideal)
    yield "rounded down", bool((got == below).all())
    yield "rounded up", bool((got == above).all())
    yield f"never below {number(got[0])}", bool(np.ptp(got) == 0 and (got > ideal).all())


def _code_patterns(judge: Judge, wrong: WrongField) -> Iterator[tuple[str, bool]]:
    got, exact, kind = wrong.got, wrong.unrounded, element(wrong.field.dtype)
    yield "only groups of zeros, as from 0/0", _are_zeros(judge, wrong.elements)
    is_beyond = (exact < kind.lowest) | (exact > kind.highest)
    yield "only values beyond the codes' range, which must be clamped", bool(is_beyond.all())
    below, above = kind.neighbours(exact)
    if (exact == (below + above) / 2).all():
        for ties, words in TIES.items():
            yield f"only ties, which it rounds {words}", (got == kind.nearest(exact, ties)).all()
    yield "rounded toward zero", bool((got == np.where(exact < 0, above, below)).all())
    yield "rounded down", bool((got == below).all())
    expected = judge.got.codes.copy()
    expected.flat[wrong.elements] = wrong.expected
    yield "the right codes, in another order", is_reordering(judge.got.codes, expected)
    yield "the sign is wrong", bool((got == -wrong.expected).all())


def _are_zeros(judge: Judge, elements: Array) -> bool:
    scales = [each for each in judge.format.fields if each.name in judge.format.factors]
    if not scales:
        return False
    field = max(scales, key=lambda each: judge.got.fields[each.name].size)
    is_zero = over_groups(np.maximum, np.abs(judge.values), field) == 0
    return bool(judge.by_element(is_zero, field).flat[elements].all())


def is_reordering(got: Array, expected: Array) -> bool:
    """Whether each row has the right numbers in the wrong places."""
    return bool(np.allclose(np.sort(got), np.sort(expected), 2.0**-7, 0, equal_nan=True))
