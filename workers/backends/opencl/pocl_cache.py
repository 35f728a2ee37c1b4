"""Removes damaged entries from PoCL's cache, which PoCL trusts and then crashes on."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from workers.backends.build.binaries import is_whole
from workers.system.files import cache_dir

_BITCODE = b"BC\xc0\xde"


def folder() -> Path:
    return Path(os.environ.get("POCL_CACHE_DIR") or cache_dir() / "pocl")


def remove_damaged() -> None:
    """A program's entry is `XX/HASH/`, with its bitcode and a library for each kind of launch."""
    for entry in folder().glob("??/*/"):
        with suppress(OSError):
            bitcode = map(Path.read_bytes, entry.glob("program.bc"))
            libraries = map(Path.read_bytes, entry.glob("*/*/*.so"))
            if not all(map(_is_whole_bitcode, bitcode)) or not all(map(is_whole, libraries)):
                shutil.rmtree(entry)


def _is_whole_bitcode(content: bytes) -> bool:
    """Each block at the top of a bitcode file gives its length in words."""
    at = len(_BITCODE)
    while at + 8 <= len(content) and content[at] & 3 == 1:
        at += 8 + 4 * int.from_bytes(content[at + 4 : at + 8], "little")
    return content.startswith(_BITCODE) and len(_BITCODE) < at == len(content)
