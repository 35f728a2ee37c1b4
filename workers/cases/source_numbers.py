"""Reads the numbers in a kernel's source, and what it compares them with.

This is a fuzzer's dictionary, not a parser. One set of patterns serves C, CUDA, OpenCL and Python,
since a misreading only costs a case that shows nothing.
"""

import math
import re
import struct
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

from workers.backends.arguments import entries_of
from workers.model.expressions import parse
from workers.model.kernel import Kernel

Number = int | float

SUFFIXES = (".c", ".h", ".cc", ".cpp", ".cxx", ".hpp", ".inc", ".cu", ".cuh", ".cl", ".py")
MOST_BYTES = 2**21
MOST_DEFINITIONS = 200
"""Of the functions and macros of a source tree, those nearest to the entry are read."""
MOST_NESTING = 4
FLOAT_BITS = range(0x3000_0000, 0x7F80_0000)
"""A constant in this range may be a float32's bits, as maths libraries write their thresholds."""

_C_COMMENT = re.compile(r"//[^\n]*|/\*.*?(?:\*/|\Z)", re.DOTALL)
_PYTHON_COMMENT = re.compile(r"#(?!define\b)[^\n]*")
_LITERAL = re.compile(
    r"(?<![\w.])(0x[\da-f'_.]{1,40}(?:p[+-]?\d{1,4})?|\.?\d[\d'_.]{0,40}(?:e[+-]?\d{1,3})?)"
    r"[ulfh]{0,3}(?![\w.])",
    re.IGNORECASE,
)
_NUMBER = r"(?<![\w.])\d+(?:\.\d+)?(?:e[+-]\d+)?(?![\w.])"
"""As `repr` writes it, which is how `_plain` leaves every literal."""
_ARITHMETIC = re.compile(rf"{_NUMBER}(?: ?(?:\*\*|<<|//|[-+*/]) ?{_NUMBER}){{1,8}}")
_BRACKETED = re.compile(rf"(?<![\w>\])])\( ?(-?{_NUMBER}) ?\)")
_NAME = re.compile(r"(?<![\w.])[A-Za-z_]\w*+(?! ?(?:[=!]=|[<>]=?|%) ?-?\d)")
"""One that is compared with a number is no constant, whatever it was first given."""
_KEYWORD = re.compile(r"(?<=[(,])\s*[a-z_\d]+(?: ?: ?\w+ ?)?=(?!=)")
"""A keyword argument or its default. In capitals it is a constant, as Triton's are."""
_CONSTANT = re.compile(
    r"# ?define (\w+) ([^\n]{1,80})$|\b(\w+)(?: ?: ?[\w.]+)? ?= ?([-\w.(][^\n,;{}=]{0,80})",
    re.MULTILINE,
)
_TOP_LEVEL = re.compile(r"\n(?=[^\s{})#]|# ?define)")
_DEFINED = re.compile(r"\b(?:class|struct|define) (\w+)|\b(\w+) ?[(=]")
_SUBJECT = r"[A-Za-z_][\w.]{0,40}(?:[\[(][-\w +*]{0,20}[\])])?"
_OPERATOR = r"(?<![-<>=])(?:[=!]=|<=?|>=?|%)(?![<>=])"
_COMPARISON = re.compile(
    rf"\b(?P<subject>{_SUBJECT})[ )\]]*(?P<operator>{_OPERATOR})[ (\n]*(?:\w+[()] ?)?"
    rf"(?P<values>-?{_NUMBER})"
    rf"|(?P<left>-?{_NUMBER}) ?(?P<reversed>{_OPERATOR}) ?(?P<right>{_SUBJECT})"
    rf"|\b(?P<member>{_SUBJECT}) (?:not )?in [(\[{{](?P<members>[-\d., ]{{1,200}})"
    rf"|\b(?:switch|match) ?\(?(?P<switched>{_SUBJECT})|\bcase (?P<label>-?{_NUMBER})"
)
_MIRRORED = str.maketrans("<>", "><")
_CHECK = re.compile(r"assert|check", re.IGNORECASE)


class Comparison(NamedTuple):
    subject: str
    """What is compared, as the source writes it."""
    operator: str
    value: Number
    is_check: bool = False
    """Whether it is in an assertion, and so a limit that the kernel knows of."""


class SourceNumbers(NamedTuple):
    """Both lists begin with what is nearest to the entry."""

    comparisons: list[tuple[Comparison, ...]]
    """Those of each function or macro, in the source's order."""
    reached: int
    """How many of those the entry is seen to use."""
    mentioned: list[Number]
    """The size of every number, compared or not."""


def numbers_of(kernel: Kernel) -> SourceNumbers:
    """The same for every build of the kernel, so that tuning changes no case."""
    paths = [*kernel.sources, *sorted(kernel.files.keys() - {*kernel.sources})]
    files = [(p.endswith(".py"), kernel.files[p]) for p in paths if p.lower().endswith(SUFFIXES)]
    settings = [*kernel.defines.items(), *kernel.kwargs.items()]
    settings += [(name, value) for name, values in kernel.tune.items() for value in values]
    settings += re.findall(r"-D ?(\w+)=(\S+)", " ".join(kernel.flags))
    macros = "".join(f"#define {name} {value}\n" for name, value in settings)
    entries = [entry.rpartition(":")[2].partition(".")[0] for entry in entries_of(kernel).values()]
    return _read(tuple(files), macros, tuple(entries))


@lru_cache(maxsize=16)
def _read(
    files: tuple[tuple[bool, bytes], ...], macros: str, entries: tuple[str, ...]
) -> SourceNumbers:
    texts, left = [_plain(macros.encode(), False)], MOST_BYTES
    for is_python, content in files:
        texts.append(_plain(content[:left], is_python))
        left = max(left - len(content), 0)
    constants = _constants(texts)
    comparisons, mentioned = [], _mentioned(texts[0])
    definitions, reached = _nearest_first(texts[1:], entries)
    for definition in definitions[:MOST_DEFINITIONS]:
        folded = _folded(_substituted(definition, constants))
        comparisons.append(_comparisons(folded))
        mentioned = mentioned + _mentioned(folded) + _mentioned(definition)
    distinct = {repr(number): number for number in mentioned}  # 20 is not 20.0.
    return SourceNumbers(comparisons, reached or len(comparisons), list(distinct.values()))


@lru_cache(maxsize=64)
def _plain(content: bytes, is_python: bool) -> str:
    """The text with no comments, single spaces, and each literal as `repr` writes it."""
    comment = _PYTHON_COMMENT if is_python else _C_COMMENT
    text = re.sub(r"[^\S\n]+", " ", comment.sub(" ", content.decode(errors="replace")))
    return _LITERAL.sub(_literal, text)


def _literal(found: re.Match[str]) -> str:
    text = re.sub("['_]", "", found[1].lower())
    with suppress(ValueError, OverflowError):
        if text.startswith("0x"):
            return repr(float.fromhex(text) if "p" in text else int(text, 16))
        return repr(int(text) if text.isdigit() else float(text))
    return "_"


def _number(text: str) -> Number:
    return int(text) if text.lstrip("-").isdigit() else float(text)


def _constants(texts: list[str]) -> dict[str, str]:
    """The names that are given one value only. Of a macro's values, the first counts."""
    macros: dict[str, str] = {}
    assigned: dict[str, set[str]] = {}
    for text in texts:
        for macro, body, name, value in _CONSTANT.findall(_KEYWORD.sub("", text)):
            if macro:
                macros.setdefault(macro, body.strip())
            else:
                assigned.setdefault(name, set()).add(value.strip())
    unknown = {name: min(values) for name, values in assigned.items() if len(values) == 1} | macros
    known: dict[str, str] = {}
    for _ in range(MOST_NESTING):
        before = len(known)
        for name in unknown.keys() - known.keys():
            # A cast or a call such as `tl.constexpr(64)` is taken to change nothing.
            value = re.sub(r"^[A-Za-z_][\w.]*\(|\(\w*[a-z]\w*\)(?= ?[-\d(])", "", unknown[name])
            unknown[name] = _folded(_substituted(value, known)).strip("() ")
        for name, value in unknown.items():
            if re.fullmatch(rf"-?{_NUMBER}", value) and value not in ("0", "0.0"):
                known[name] = value
        if len(known) == before:
            break
    return known


def _substituted(text: str, constants: Mapping[str, str]) -> str:
    return _NAME.sub(lambda name: constants.get(name[0], name[0]), text)


@lru_cache(maxsize=1024)
def _folded(text: str) -> str:
    """Works out arithmetic on numbers alone, such as `(1 << 14) + 1`."""
    for _ in range(MOST_NESTING):
        before, text = text, _BRACKETED.sub(r"\1", _ARITHMETIC.sub(_evaluated, text))
        if text == before:
            break
    return text


def _evaluated(found: re.Match[str]) -> str:
    with suppress(ValueError, OverflowError):
        value = parse(found[0])({})
        if math.isfinite(value):
            return repr(int(value) if "." not in found[0] and value == int(value) else value)
    return found[0]


def _nearest_first(texts: list[str], entries: tuple[str, ...]) -> tuple[list[str], int]:
    """The top-level definitions: the entries, what they name, and so on; then all others.

    Also returns how many come before those others.
    """
    definitions = [part for text in texts for part in _TOP_LEVEL.split(text)]
    places: dict[str, list[int]] = {}
    for place, definition in enumerate(definitions):
        for kind, called in _DEFINED.findall(definition.partition("\n")[0].partition("{")[0]):
            places.setdefault(kind or called, []).append(place)
    order = [place for entry in entries for place in places.pop(entry, ())]
    for place in order:  # It grows meanwhile.
        names = re.findall(r"\w+", definitions[place])
        order += [other for name in names for other in places.pop(name, ())]
    ranked = (definitions[place] for place in dict.fromkeys([*order, *range(len(definitions))]))
    return list(ranked), len({*order})


@lru_cache(maxsize=1024)
def _comparisons(text: str) -> tuple[Comparison, ...]:
    return tuple(dict.fromkeys(each for each in _find_comparisons(text) if each.value))


def _find_comparisons(text: str) -> Iterator[Comparison]:
    switched = ""
    for found in _COMPARISON.finditer(text):
        switched = found["switched"] or switched
        subject = found["subject"] or found["right"] or found["member"] or switched
        operator = found["operator"] or (found["reversed"] or "==").translate(_MIRRORED)
        values = found["values"] or found["left"] or found["members"] or found["label"] or ""
        line = text[max(found.start() - 100, 0) : found.start()].rpartition("\n")[2]
        for value in map(_number, re.findall(rf"-?{_NUMBER}", values)):
            yield Comparison(subject, operator, value, bool(_CHECK.search(line)))
            if isinstance(value, int) and value in FLOAT_BITS:
                yield Comparison(subject, operator, struct.unpack("<f", value.to_bytes(4)[::-1])[0])


@lru_cache(maxsize=1024)
def _mentioned(text: str) -> tuple[Number, ...]:
    """A whole number with a sign of its own, as a mask's −10000, counts as a real one."""
    found = re.findall(rf"([=(,?:] ?-)?({_NUMBER})", text)
    return tuple(float(number) if sign else _number(number) for sign, number in found)
