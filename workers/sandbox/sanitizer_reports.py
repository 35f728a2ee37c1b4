"""Reads a report of ASan, UBSan or TSan from what a process printed before it ended.

The runtimes print bare addresses, since their own symbolizers would read all of Python's libraries
at every report. Only the kernel's frames are looked up here, and the others are left out.
"""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from workers.backends.build.symbols import Owner, source_line
from workers.model.result import Failure
from workers.model.watchdog import TensorSpan
from workers.system.files import cache_dir

MAX_REPORT_BYTES = 2**16
MAX_FRAMES = 4
"""Of each stack."""
NEAR_BYTES = 2**13

_START = re.compile(
    r"(?:==\d+==ERROR|WARNING): (?P<tool>\w+Sanitizer): (?P<error>.*)"
    r"|^(?P<location>.*): runtime error: (?P<undefined>.*)",
    re.MULTILINE,
)
_SUMMARY = re.compile(r"^SUMMARY: \w+Sanitizer: ([\w-]+)", re.MULTILINE)
_FRAME = re.compile(r" +#\d+ .*?\((/.*)\+0x([0-9a-f]+)\)")
_ACCESS = re.compile(r"^ *(read|write) of size (\d+) at (0x\w+)", re.MULTILINE | re.IGNORECASE)
_VARIABLE = re.compile(r"^ +\[(\d+), (\d+)\) '(.*?)'.* <== Memory access", re.MULTILINE)
_LOCATED = re.compile(r" is located (\d+ bytes .*?(?:-byte region|global variable '.*?'))")
_NOISE = re.compile(r" +#\d+ |HINT: |\s+\(longjmp|Address \w+ is a wild pointer|.*\(<unknown mod")
_UNDEFINED_CAUSES = {
    "misaligned address": "misaligned",
    "out of bounds": "array_index",
    "insufficient space": "array_index",
}


class SanitizerReport(NamedTuple):
    failure: Failure
    is_kernels: bool
    """Whether the kernel's code is on one of its stacks."""


def find_report(output: bytes) -> str:
    """The first report in a process's output, up to its summary. Empty if there is none."""
    text = output.decode(errors="replace")
    if (summary := _SUMMARY.search(text)) and (start := _START.search(text, 0, summary.end())):
        return text[start.start() : summary.end()][:MAX_REPORT_BYTES]
    return ""


def read_report(text: str, tensors: Sequence[TensorSpan]) -> SanitizerReport:
    """`text` is from `find_report`."""
    start = _START.match(text)
    assert start
    stacks = [list(_own_lines(part)) for part in text.split("\n\n")]
    place = next(iter(stacks[0]), None)
    tensor = None
    if undefined := start["undefined"]:
        tool, words = "UndefinedBehaviorSanitizer", undefined
        causes = (cause for part, cause in _UNDEFINED_CAUSES.items() if part in undefined)
        cause = next(causes, "undefined_behaviour")
        # The compiler wrote this location, so it holds even where optimisation merged lines.
        if found := re.fullmatch(r"(?!/usr/)(?:.*/)?([^/]+?:\d+)(?::\d+)?", start["location"]):
            place = found[1]
    elif (tool := start["tool"]) == "ThreadSanitizer":
        words = start["error"].partition(" (pid")[0]
        cause = words.replace(" ", "_")
    else:
        cause, words, tensor = _bad_access(text, tensors)
    message = f"{tool}: {words}{f', at {place}' if place else ''}"
    failure = Failure(
        "race" if tool == "ThreadSanitizer" else "memory",
        cause,
        message,
        tensor,
        output=_shortened(text),
        place=place,
    )
    return SanitizerReport(failure, any(map(_own_frame, text.split("\n"))))


def _bad_access(text: str, tensors: Sequence[TensorSpan]) -> tuple[str, str, str | None]:
    """The cause, its description, and the tensor that it is about."""
    summary, access = _SUMMARY.search(text), _ACCESS.search(text)
    kind = summary[1] if summary else "error"
    if not access:
        return kind, kind, None
    verb, size, address = access[1].lower(), int(access[2]), int(access[3], 16)
    what = f"a {verb} of {size:,} byte{'s' * (size != 1)}"
    for tensor in tensors:
        is_before = tensor.address - NEAR_BYTES < address < tensor.address
        if is_before or tensor.address <= address < tensor.address + tensor.nbytes + NEAR_BYTES:
            cause = f"{'under' if is_before else 'over'}{'run' if verb == 'write' else 'read'}"
            side = "before the start" if is_before else "past the end"
            return cause, f"{what} reaches {side} of {tensor.name}", tensor.name
    if variable := _VARIABLE.search(text):
        where = "in" if "use-after" in kind else "outside"
        what += f" {where} the {int(variable[2]) - int(variable[1]):,} bytes of `{variable[3]}`"
    elif located := _LOCATED.search(text):
        what += f", {located[1]}"
    return kind, f"{kind}: {what}", None


def _own_frame(line: str) -> Owner | None:
    frame = _FRAME.match(line)
    is_own = frame and frame[1].startswith(str(cache_dir()))
    return Owner(frame[1], int(frame[2], 16)) if frame and is_own else None


def _own_lines(text: str) -> Iterator[str]:
    frames = list(filter(None, map(_own_frame, text.split("\n"))))
    return filter(None, map(source_line, frames[:MAX_FRAMES]))


def _shortened(text: str) -> str:
    """The report, with source lines for the kernel's frames and without any other frames."""
    lines, shown = [], 0
    for line in re.sub(r"^==\d+==", "", text).split("\n"):
        if frame := _own_frame(line):
            if (shown := shown + 1) <= MAX_FRAMES:
                library = f"{frame.library.rpartition('/')[2]}+{frame.offset:#x}"
                lines.append(f"    at {source_line(frame) or library}")
        elif line.strip() and not _NOISE.match(line) and not _SUMMARY.match(line):
            lines.append(line)
            shown = 0
    return "\n".join(lines)
