"""NVIDIA's compute-sanitizer: its commands, and what its logs mean.

The logs' format is taken from its manual. It has not been run on a card.
"""

import re
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

from workers.backends.base import CheckingTool
from workers.backends.build.compiler import run
from workers.backends.cuda.nvcc import find_nvcc
from workers.model.result import CaseEnded, Check, Failed, Failure, Skipped

PROGRAM = "compute-sanitizer"
TOOLS = ("memcheck", "racecheck", "synccheck", "initcheck")
"""The others assume that memcheck has found nothing."""
PADDING_BYTES = 4096
"""Unusable bytes after each allocation, so that an overrun does not land in the next."""
MAX_LINES = 16

_PREFIX = "========="
_SUMMARY = re.compile(r"(?:ERROR|RACECHECK) SUMMARY: (\d+)")
_PLACE = re.compile(r"0x[0-9a-f]+ in (.+?):(\d+)(?: \[.*\])?$", re.MULTILINE)
_TOOLKIT_HEADER = re.compile(r"/cuda[^/]*/(?:.*/)?include/|/nvidia/.*/include/|_intrinsics\.hpp$")
_THREAD = re.compile(r"by (thread \([\d,]+\) in block \([\d,]+\))")
_SEVERITY = re.compile(r"^(?:error|warning): ", re.IGNORECASE)
_NOT_WATCHED = re.compile(
    r"Internal Sanitizer Error|Detected overflow of tracked|not supported|Failed to init"
)
"""The tool says that it may have missed faults."""
_NOT_A_FAULT = re.compile(
    r"COMPUTE-SANITIZER|.* SUMMARY: |Program hit |Leaked |.*process didn't|.*Target application"
)


def tools() -> list[CheckingTool]:
    return [
        CheckingTool(f"{PROGRAM}'s {t}", partial(_command, t), partial(read_log, t)) for t in TOOLS
    ]


def _command(tool: str, log: Path) -> list[str]:
    program = find_nvcc(PROGRAM) or PROGRAM
    command = [program, "--tool", tool, "--log-file", str(log).replace("%", "%%")]
    command += ["--show-backtrace", "device"]  # The host's frames are Python's.
    if tool == "memcheck":
        command += ["--padding", str(PADDING_BYTES), "--report-api-errors", "no"]
    if tool == "initcheck" and _checks_shared_memory(program):
        command += ["--initcheck-address-space", "all"]
    return command


@cache
def _checks_shared_memory(program: str) -> bool:
    with suppress(Failed):
        return "--initcheck-address-space" in run([program, "--help"])[1]
    return False


def read_log(tool: str, log: str) -> CaseEnded | None:
    """`Failed` for the first fault in a whole log, `Skipped` if the log does not rule one out."""
    lines = [line.strip().removeprefix(_PREFIX) for line in log.split("\n") if _PREFIX in line]
    records = [each.strip() for each in re.split(r"\n(?= {1,2}\S)", "\n".join(lines))]
    doubts = [each for each in records if _NOT_WATCHED.search(each.partition("\n")[0])]
    others = [each for each in records if each and not _NOT_A_FAULT.match(each)]
    # A fault is at an instruction. Anything else is the tool's own trouble.
    if faults := [each for each in others if each not in doubts and re.search(r"\bat .*0x", each)]:
        return Failed(_failure(tool, faults[0]))
    summary = _SUMMARY.search(log)
    if summary and summary[1] == "0" and not doubts:
        return None
    said = next(iter(doubts or others or records[-1:]), "").partition("\n")[0]
    return Skipped(f"{PROGRAM}'s {tool} could not check it: {said or 'it wrote no log'}")


def _failure(tool: str, record: str) -> Failure:
    title = _SEVERITY.sub("", record.partition("\n")[0]).rstrip(" :.")
    found = [
        (path, line) for path, line in _PLACE.findall(record) if not _TOOLKIT_HEADER.search(path)
    ]
    places = [f"{path.rpartition('/')[2]}:{line}" for path, line in found]
    check: Check = "race" if tool in ("racecheck", "synccheck") else "memory"
    cause = {"racecheck": "shared_race", "synccheck": "divergent_barrier"}.get(
        tool, "invalid_access"
    )
    where = f", at {places[0]}" if places else ""
    if kinds := re.findall(r"(Read|Write) access at", record):
        parties = [f"a {kind.lower()}" for kind in kinds[:2]]
        if len(places) >= len(parties):
            parties, where = list(map(" at ".join, zip(parties, places, strict=False))), ""
        title = f"a race in shared memory, between {' and '.join(parties)}"
    elif title.startswith("Uninitialized"):
        cause = "uninitialised"
    elif wrong := re.search(r"Address 0x\w+ is (misaligned|out of bounds)", record):
        cause, title = wrong[1].replace(" ", "_"), f"{title}, which is {wrong[1]}"
    if thread := _THREAD.search(record):
        title += f", by {thread[1]}"
    output = "\n".join(record.split("\n")[:MAX_LINES])
    message = f"{PROGRAM}'s {tool}: {title}{where}"
    return Failure(check, cause, message, output=output, place=next(iter(places), None))
