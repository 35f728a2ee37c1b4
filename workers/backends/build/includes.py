"""Follows `#include`, `__has_include` and `.incbin` through text, where no compiler can be asked.

That is on the driver, which may have none, and for NVRTC and OpenCL, which do not say what they
read. No condition is evaluated, so this finds every file that any build could read, and some more.
"""

import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

MAX_DEPTH = 8
"""Of the folders in a name that macros put together. Links can form a cycle."""

_GAP = rb"(?:[ \t\f\v]|/\*(?s:.*?)\*/)*+"
_NAME = rb'(?:"([^"\n\0]+)"|<([^>\n\0]+)>|(?=\w))'
_INCLUDE = re.compile(
    rb"(?:^|\*/)[ \t\f\v]*(?:\#|%%:)%b(?:include_next|include|import|embed)\b%b%b"
    % (_GAP, _GAP, _NAME),
    re.MULTILINE,
)
_HAS = rb"__has_(?:include_next|include|embed)(?:__)?"
_HAS_INCLUDE = re.compile(rb"%b%b\(%b%b" % (_HAS, _GAP, _GAP, _NAME))
_HAS_ALIAS = re.compile(rb"define[ \t]+\w+[ \t]+%b[ \t]*$" % _HAS, re.MULTILINE)
_ASSEMBLED = re.compile(rb'\.(?:incbin|include)\b(?:\s|\\t)*(?:\\?"([^"\\\n\0]+)\\?"|[\\"#\w])')
_WHOLE_NAME = re.compile(rb'"([^"\\\n\0]+)\\?"|<([\w./+-]+)>')
_PATH = re.compile(rb"[\w./+-]+")
_WORD = re.compile(rb"\w+")


class Mentions(NamedTuple):
    """The names of files in one text."""

    quoted: tuple[str, ...] = ()
    angled: tuple[str, ...] = ()
    tested: tuple[str, ...] = ()
    """By `__has_include`."""
    assembled: tuple[str, ...] = ()
    computes: bool = False
    """Whether it reads a file whose name comes from a macro."""
    computes_test: bool = False
    assembles: bool = False


class Place(NamedTuple):
    """A folder in which names are looked for."""

    path: Path
    travels: bool


Visit = Callable[[Place, str], tuple[Place, bytes] | None]
"""Looks for a name in a folder. Returns the folder that the file is in, and its contents."""


@lru_cache(maxsize=4096)
def mentions(text: bytes) -> Mentions:
    if b"\0" in text[:64]:
        return Mentions()
    text = re.sub(rb"\\[ \t]*\n", b"", re.sub(rb"\r\n?", b"\n", text.removeprefix(b"\xef\xbb\xbf")))
    included, tested = _INCLUDE.findall(text), _HAS_INCLUDE.findall(text)
    assembled = _ASSEMBLED.findall(text)
    return Mentions(
        _decoded(quoted for quoted, _ in included),
        _decoded(angled for _, angled in included),
        _decoded(map(b"".join, tested)),
        _decoded(assembled),
        (b"", b"") in included or b"" in assembled,
        (b"", b"") in tested or (b"__has_" in text and bool(_HAS_ALIAS.search(text))),
        bool(assembled),
    )


def _decoded(names: Iterable[bytes]) -> tuple[str, ...]:
    return tuple(os.fsdecode(name) for name in names if name)


def follow(
    starts: Iterable[tuple[Place, str]],
    search: Sequence[Place],
    home: Place,
    macros: bytes,
    visit: Visit,
    lists: Callable[[Place], bool],
) -> None:
    """Visits all that the files at `starts` may read, when they are compiled in `home`.

    `macros` is the text of all that is defined from outside. Only folders that `lists` allows are
    searched for names that macros may put together.
    """
    pending = list(starts)
    tried: set[tuple[Place, str]] = set()
    seen: dict[tuple[Place, bytes], None] = {}
    computing: set[Place] = set()
    while pending:
        if (wanted := pending.pop()) not in tried:
            tried.add(wanted)
            if (found := visit(*wanted)) and found not in seen:
                seen[found] = None
                place, named = found[0], mentions(found[1])
                names = (*named.quoted, *named.angled, *named.tested, *named.assembled)
                places = (place, home) if named.assembles else (place,)
                pending += [(each, name) for name in names for each in (*places, *search)]
                if named.computes or named.computes_test:
                    computing.update(places, search)
        if computing and not pending:
            text = b"\n".join([macros, *(text for _, text in seen if b"\0" not in text[:64])])
            pending = [each for each in _computed(computing, text, lists) if each not in tried]


def _computed(
    places: Collection[Place], text: bytes, lists: Callable[[Place], bool]
) -> Iterator[tuple[Place, str]]:
    """The names that are written anywhere in a text, and those that its words can spell."""
    paths = _decoded(set(_PATH.findall(text)))
    whole = {*_decoded(map(b"".join, _WHOLE_NAME.findall(text))), *(p for p in paths if "." in p)}
    upward = {found[0] for path in paths if (found := re.match(r"(\.\./)+", path))}
    words, pastes = set(_decoded(set(_WORD.findall(text)))), b"##" in text or b"incbin" in text
    for place in places:
        yield from ((place, name) for name in whole if not name.startswith("/"))
        for start in ("", *upward) if lists(place) else ():
            yield from ((place, name) for name in _spelled(place.path, start, words, pastes))


def _spelled(folder: Path, start: str, words: set[str], pastes: bool) -> Iterator[str]:
    with suppress(OSError), os.scandir(folder / start) as entries:
        for entry in entries:
            parts = re.findall(r"\w+", entry.name)
            if entry.name.startswith(".") or not all(_spells(p, words, pastes) for p in parts):
                continue
            if entry.is_dir():
                if start.count("/") < MAX_DEPTH:
                    yield from _spelled(folder, f"{start}{entry.name}/", words, pastes)
            elif len(parts) > 1 and parts[-1] in words:  # Not a log or a program.
                yield start + entry.name


def _spells(word: str, words: set[str], pastes: bool) -> bool:
    """Whether it is one of the words, or with `pastes` several. Any number may be predefined."""
    ends = [0]
    for end in range(1, len(word) + 1):
        pieces = (word[start:end] for start in (ends if pastes else [0]))
        if any(piece in words or piece.isdigit() for piece in pieces):
            ends.append(end)
    return ends[-1] == len(word)
