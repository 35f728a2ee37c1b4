"""Splits `flags` into words, and finds the paths in them that start in the suite's folder."""

import os
import re
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from orchestrator.suite.mistakes import MistakeError
from orchestrator.suite.paths import is_file, locate, read_bytes

INCLUDE_FOLDER = (
    *("-I", "-isystem", "-iquote", "-idirafter", "--include-directory-after"),
    *("--include-directory", "--include-path", "--system-include"),
)
LIBRARY_FOLDER = ("-L", "--library-path")
INCLUDED_FILE = ("-include", "-imacros", "--include", "--imacros", "--pre-include")
MAX_RESPONSE_BYTES = 4 * 2**20
MAX_RESPONSE_DEPTH = 16

_FOLDER = (*INCLUDE_FOLDER, *LIBRARY_FOLDER)
_JOINED = re.compile(f"({'|'.join((*_FOLDER, *INCLUDED_FILE, '-T'))})=?(.+)")
_PASSED_ON = re.compile(r"-W[alp],|(?:-Xcompiler|-Xlinker|--compiler-options|--linker-options)=")
_NO_PATH_FOLLOWS = ("-D", "-U", "-x", "-l", "-o", "-u", "-z", "-MF", "-MT", "-soname", "--param")


class Flag(NamedTuple):
    """One word. If it holds a path, that comes last."""

    prefix: str
    option: str = ""
    """The option that the path belongs to, which may be the word before."""
    path: str = ""


def read_flags(written: list[str], folder: Path) -> list[Flag]:
    words: list[str] = []
    for text in filter(None, map(str.strip, written)):
        is_one = text.startswith(("-D", "-I", "-L")) and text[2:3] != " " and " -" not in text
        words += [text] if is_one or " " not in text else _split(text)
    return parse_flags(words, folder)


def parse_flags(words: list[str], folder: Path) -> list[Flag]:
    """As `read_flags`, for words that are split already."""
    return list(_flags(words, folder, "", 0))


def is_local(flag: Flag) -> bool:
    return bool(flag.path) and not flag.path.startswith("/")


def _split(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise MistakeError(f"`{text[:200]}` cannot be split into flags: {error}") from None


def _flags(words: list[str], folder: Path, via: str, depth: int) -> Iterator[Flag]:
    """`via` is what passes these words on to another tool, such as `-Wl,`."""
    before = ""
    for word in filter(None, words):
        inner = None
        if not via and (passed := _PASSED_ON.match(word)):
            inner = list(_flags(word[passed.end() :].split(","), folder, passed[0], depth))
        elif word.startswith("@") and is_file(path := locate(word[1:], folder)):
            if depth == MAX_RESPONSE_DEPTH:
                raise MistakeError(f"the response file `{word[1:]}` names itself")
            text = os.fsdecode(read_bytes(path, MAX_RESPONSE_BYTES))
            inner = list(_flags(_split(text), folder, via, depth + 1))
        # A word stays whole unless something in it has to travel.
        if inner is not None and (re.search("(^|,)@[^/]", word) or any(map(is_local, inner))):
            yield from inner
        else:
            flag = _flag(word, before, folder)
            yield flag._replace(prefix=via + flag.prefix)
        before = before if word == "-Xlinker" else word


def _flag(word: str, before: str, folder: Path) -> Flag:
    if before in _NO_PATH_FOLLOWS or word.startswith(("-D", "-U")) or word in INCLUDED_FILE:
        return Flag(word)
    if before in (*_FOLDER, *INCLUDED_FILE) or not word.startswith("-"):
        option, path = before, word
    elif word not in _FOLDER and (joined := _JOINED.fullmatch(word)):
        option, path = joined.groups()
    else:
        option, _, path = word.partition("=")
    if option in (*_FOLDER, *INCLUDED_FILE) or is_file(locate(path, folder)):
        return Flag(word) if path.startswith("-") else Flag(word.removesuffix(path), option, path)
    return Flag(word)
