"""The line of source that an instruction comes from."""

import re
from collections.abc import Mapping
from pathlib import PurePosixPath

from workers.ptx.syntax import Instruction

_LIBRARY = re.compile(
    r"/triton/language/|/nvidia/.*/include/|/cuda[^/]*/(?:.*/)?include/|^/usr/include/"
    r"|/include/(?:ATen|c10|cccl|cooperative_groups|crt|cub|cuda|thrust)\b|orchestrate_include/"
    r"|__nv_nvrtc_builtin_header"
)


def line_of(instruction: Instruction, files: Mapping[int, str]) -> str:
    """The user's own line, if the instruction was inlined from a library's header."""
    places = [(files[file], line) for file, line, _ in instruction.source if file in files]
    if not places:
        return f"line {instruction.line} of the PTX"
    path, line = next((place for place in places if not _LIBRARY.search(place[0])), places[-1])
    return f"{PurePosixPath(path).name}:{line}"
