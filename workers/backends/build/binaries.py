"""Reads the headers of shared libraries and thin archives, for which no binutil need be there."""

import os
import re
import struct
from contextlib import suppress
from typing import NamedTuple

ELF, THIN_ARCHIVE = b"\x7fELF", b"!<thin>\n"
SHARED_OBJECT = re.compile(r"\.so(\.\d+)*$")
_PROCESSORS = {
    3: "x86",
    8: "MIPS",
    20: "PowerPC",
    21: "PowerPC64",
    22: "s390",
    40: "ARM",
    62: "x86-64",
    183: "AArch64",
    190: "CUDA",
    243: "RISC-V",
    258: "LoongArch",
}
EMULATED = {"aarch64": "AArch64", "riscv64": "RISC-V"}
"""The processors that `--emulate` can name, and what `processor` calls them."""
_PT_LOAD, _PT_DYNAMIC = 1, 2
_NEEDED, _STRTAB, _SONAME, _RPATH, _RUNPATH = 1, 5, 14, 15, 29


class Dynamic(NamedTuple):
    soname: str | None = None
    needed: tuple[str, ...] = ()
    search: tuple[str, ...] = ()
    """Its run path, in which `$ORIGIN` is its own folder."""


def processor(start: bytes) -> str | None:
    """What an ELF file is built for, such as `AArch64`, from its first 20 bytes."""
    if not start.startswith(ELF) or len(start) < 20:
        return None
    number = int.from_bytes(start[18:20], "little" if start[5] == 1 else "big")
    name = _PROCESSORS.get(number, f"ELF machine {number}")
    return f"32-bit {name}" if start[4] == 1 else name


def is_whole(content: bytes) -> bool:
    """Whether a 64-bit ELF file reaches the end of its section table, which comes last."""
    with suppress(struct.error):
        start, size, count = struct.unpack_from("<Q10xHH", content, 40)
        return content.startswith(ELF) and bool(start + size * count <= len(content))
    return False


def dynamic_section(content: bytes) -> Dynamic:
    """Empty for anything but a 64-bit, little-endian ELF file."""
    if not content.startswith(ELF + b"\2\1"):
        return Dynamic()
    with suppress(struct.error, StopIteration, ValueError, OverflowError):
        start, size, count = struct.unpack_from("<Q14xHH", content, 32)
        segments = [
            struct.unpack_from("<I4xQQ8xQ", content, start + size * n) for n in range(count)
        ]
        table = next(content[at : at + n] for kind, at, _, n in segments if kind == _PT_DYNAMIC)
        entries = list(struct.iter_unpack("<qQ", table))
        address = next(value for tag, value in entries if tag == _STRTAB)
        strings = next(
            address - base + at
            for kind, at, base, n in segments
            if kind == _PT_LOAD and base <= address < base + n
        )

        def texts(wanted: int) -> list[str]:
            starts = (strings + value for tag, value in entries if tag == wanted)
            return [os.fsdecode(content[at : content.index(b"\0", at)]) for at in starts]

        search = ":".join(texts(_RUNPATH) or texts(_RPATH)).replace("${ORIGIN}", "$ORIGIN")
        folders = tuple(filter(None, search.split(":")))
        return Dynamic(next(iter(texts(_SONAME)), None), tuple(texts(_NEEDED)), folders)
    return Dynamic()


def thin_members(content: bytes) -> list[str]:
    """The files that a thin archive refers to, as paths from its folder."""
    at = len(THIN_ARCHIVE)
    with suppress(ValueError):
        while content.startswith(THIN_ARCHIVE) and at < len(content):
            name, size = content[at : at + 16].strip(), int(content[at + 48 : at + 58])
            if name == b"//":
                names = content[at + 60 : at + 60 + size].split(b"/\n")
                return [os.fsdecode(each) for each in names if each.strip()]
            at += 60 + abs(size) + size % 2
    return []
