"""Oclgrind, a simulator of OpenCL devices: how it is found and set up, and what its reports mean.

The driver loads this, so it leaves pyopencl out.
"""

import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from workers.backends.build.compiler import run
from workers.model.device import Emulator
from workers.model.result import CaseEnded, Check, Failed, Failure, Skipped

TOOL, PLATFORM = "oclgrind", "Oclgrind"
USERS_MODEL = "emulated OpenCL (under oclgrind)"
"""The device that a user gets by starting us under the command, with checks of their choice."""
_ATOMICS = ("global_int32", "local_int32", "int64")
EMULATOR = Emulator(
    "opencl",
    "opencl",
    "emulated OpenCL (Oclgrind)",
    frozenset(
        {"cl_khr_fp64", "cl_khr_byte_addressable_store", "cl_khr_3d_image_writes"}
        | {f"cl_khr_{each}_{part}_atomics" for each in _ATOMICS for part in ("base", "extended")}
    ),
)
_CHECKS = {
    "OCLGRIND_DATA_RACES": "1",
    "OCLGRIND_UNINITIALIZED": "1",
    "OCLGRIND_UNIFORM_WRITES": "0",  # Writes of an equal value are no race.
    "OCLGRIND_QUICK": "0",
    "OCLGRIND_INTERACTIVE": "0",
    "OCLGRIND_NUM_THREADS": "1",  # A worker has one core, and the first report is always the same.
    "OCLGRIND_LOCAL_MEM_SIZE": str(2**16),
}


def missing() -> str | None:
    if not shutil.which(TOOL):
        return "install Oclgrind (Debian: oclgrind)"
    return None if _driver() else f"`{TOOL}` has no liboclgrind-rt-icd.so beside its runtime"


@cache
def _driver() -> str | None:
    """The installable driver. It lies beside the library that the command preloads."""
    with suppress(Failed):
        preloaded = run([TOOL, "printenv", "LD_PRELOAD"])[1].strip().partition(":")[0]
        library = Path(preloaded).with_name("liboclgrind-rt-icd.so") if preloaded else None
        return str(library) if library and library.is_file() else None
    return None


def environment() -> dict[str, str]:
    """Makes Oclgrind the platform, under either of the two usual loaders, with every check on."""
    driver = _driver()
    return _CHECKS | ({"OCL_ICD_VENDORS": driver, "OCL_ICD_FILENAMES": driver} if driver else {})


def log_to(descriptor: int) -> None:
    """Takes effect for contexts that are made later. The limit of reports counts for a process."""
    os.environ["OCLGRIND_LOG"] = f"/proc/self/fd/{descriptor}"
    os.environ["OCLGRIND_MAX_ERRORS"] = str(2**31 - 1)


class StrayAccess(NamedTuple):
    tensor: str
    is_before: bool


FindTensor = Callable[[int], StrayAccess | None]
"""The tensor whose buffer an invalid global address belongs to."""

_GIVES_UP = "OCLGRIND FATAL ERROR"
"""Its title has a second line, which says what Oclgrind lacks."""
_REPORT = re.compile(rf"^(?:{_GIVES_UP}.*\n)?\S.*\n(?:(?:\t.*)?\n)*", re.MULTILINE)
_LINE = re.compile(r"At line (\d+) \(column \d+\) of (.*):$", re.MULTILINE)
_ITEM = re.compile(r"Global\((\d+,\d+,\d+)\)")
_RACE = re.compile(r"(Read-write|Write-write) data race at (\w+) memory")
_INVALID = re.compile(r"Invalid (read|write) of size (\d+) at (\w+) memory address (0x\w+)")
_ARRIVED = re.compile(r"Only (\d+) out of (\d+) work-items")
_COPIED_UNDEFINED = "Uninitialized value written to local"
_ABOUT_SYNCHRONISATION = ("Work-group divergence", "Invalid wait event", "Work-item finished")


def verdict_on(log: str, find_tensor: FindTensor) -> CaseEnded | None:
    """What the reports of one launch come to. None if none is a fault."""
    reports = list(_faults(log))
    copies = [each for each in reports if each.startswith(_COPIED_UNDEFINED)]
    # A copy of an undefined value is tracked further, and matters only if another report follows.
    if not (faults := [each for each in reports if not each.startswith(_COPIED_UNDEFINED)]):
        return None
    # What a race or a stray read gives is undefined too, so that is the last thing to blame.
    report = min(faults, key=lambda r: (_GIVES_UP in r, "ninitialized" in r.partition("\n")[0]))
    if report.startswith(_GIVES_UP):
        return Skipped(f"Oclgrind cannot run it: {report.splitlines()[1].strip()}")
    check, cause, words, tensor = _describe(report, find_tensor)
    if cause == "uninitialised" and copies and (origin := _places(copies[0])):
        words += f"; it was first stored at {origin[0]}"
    place = next(iter(_places(report)), None)
    shown = (
        line for line in report.split("\n") if line.strip() not in ("", "(source not available)")
    )
    output = "\n".join(shown).expandtabs(2)
    return Failed(Failure(check, cause, f"Oclgrind: {words}", tensor, output=output, place=place))


def _faults(log: str) -> Iterator[str]:
    for report in _REPORT.findall(log):
        is_race = report.startswith("Read-write data race")
        # The plain load that gives a compare-and-swap its first guess is how floats are added.
        is_guess = is_race and re.search(r"call .*atom(ic)?_(cmpxchg|compare_exchange)", report)
        is_api_error = report.startswith("Oclgrind")
        if not (is_guess and "= load " in report) and not is_api_error and "\n\t" in report:
            yield report


def _places(report: str) -> list[str]:
    found = _LINE.findall(report)
    return [f"{PurePosixPath(path).name}:{line}" for line, path in found if line != "0"]


def _describe(report: str, find_tensor: FindTensor) -> tuple[Check, str, str, str | None]:
    """The check, the cause, the words, and the tensor."""
    title, places = report.partition("\n")[0], _places(report)
    items = [
        f"work-item {item.removesuffix(',0').removesuffix(',0')}" for item in _ITEM.findall(report)
    ]
    at = f" at {places[0]}" if places else ""
    who = items[0] if items else "a work-group"
    if race := _RACE.match(title):
        parties = map(" at ".join, zip(items, places, strict=False))
        between = (
            " and ".join(parties) if len(items) == len(places) == 2 else f"{who}{at} and another"
        )
        words = f"a {race[1].lower()} race in {race[2]} memory, between {between}"
        return "race", "shared_race" if race[2] == "local" else "global_race", words, None
    if title.startswith(_ABOUT_SYNCHRONISATION):
        what = "barrier" if "(barrier)" in title else "asynchronous copy"
        words = f"{title[0].lower()}{title[1:]}{at}"
        if arrived := _ARRIVED.search(report):
            words = f"only {arrived[1]} of {arrived[2]} work-items reach the {what}{at}"
        elif len(places) == 2:
            words = f"{who} reaches the {what}{at}, and others of its group that at {places[1]}"
        return "race", "divergent_barrier" if what == "barrier" else "async_copy", words, None
    if invalid := _INVALID.match(title):
        verb, size, space, address = invalid.groups()
        words = f"{who} {verb}s {size} byte{'s' * (size != '1')}"
        if space == "global" and (stray := find_tensor(int(address, 16))):
            side = "before the start" if stray.is_before else "past the end"
            cause = (
                f"{'under' if stray.is_before else 'over'}{'run' if verb == 'write' else 'read'}"
            )
            return "memory", cause, f"{words} {side} of {stray.tensor}{at}", stray.tensor
        return "memory", f"{space}_out_of_bounds", f"{words} outside its {space} memory{at}", None
    words = re.sub(r" address 0x\w+$", "", f"{title[0].lower()}{title[1:]}")
    cause = "invalid_access"
    if "ninitialized" in title:
        cause = "uninitialised"
    elif "aligned" in title:
        cause = "misaligned"
    elif "static array size" in title:
        cause = "array_index"
    return "memory", cause, f"{words}, by {who}{at}", None
