"""The line of source that an instruction comes from."""

import posixpath
import re
from collections.abc import Iterable, Mapping
from pathlib import PurePosixPath

from workers.ptx.syntax import Instruction

_LIBRARY = re.compile(
    r"/triton/language/|/nvidia/.*/include/|/cuda[^/]*/(?:.*/)?include/|^/usr/include/"
    r"|/include/(?:ATen|c10|cccl|cooperative_groups|crt|cub|cuda|thrust)\b|orchestrate_include/"
    r"|__nv_nvrtc_builtin_header"
)


def line_of(instruction: Instruction, files: Mapping[int, str]) -> str:
    """The user's own line rather than a library's, and the kernel's if it is in a helper."""
    places = [(files[file], line) for file, line, _ in instruction.source if file in files]
    if not places:
        return f"line {instruction.line} of the PTX"
    own = [place for place in places if not _LIBRARY.search(place[0])] or places[-1:]
    inner, outer = (f"{PurePosixPath(path).name}:{line}" for path, line in (own[0], own[-1]))
    return inner if inner == outer else f"{inner} (called at {outer})"


def own_lines(instruction: Instruction, files: Mapping[int, str]) -> list[tuple[str, int]]:
    """The path and number of its line, and of the calls that it was inlined through."""
    return _own((() if instruction.is_merged else (each[:2] for each in instruction.source)), files)


def lines_in(body: str, files: Mapping[int, str]) -> list[tuple[str, int]]:
    """As `own_lines`, for all of a function that has not been parsed."""
    found = re.findall(r"(?:\.loc|inlined_at)\s+(\d+)\s+(\d+)", body)
    return _own(((int(file), int(line)) for file, line in found), files)


def _own(places: Iterable[tuple[int, int]], files: Mapping[int, str]) -> list[tuple[str, int]]:
    known = ((files[file], line) for file, line in places if line and file in files)
    return [(posixpath.normpath(path), line) for path, line in known if not _LIBRARY.search(path)]
