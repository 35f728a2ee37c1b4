"""Describes a failure as labelled lines of printable text, for every report format."""

import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from orchestrator.events import RunStarted
from orchestrator.reports.tally import (
    ANY_SLOT,
    Cell,
    Example,
    FailureGroup,
    Tally,
    build_label,
    labelled,
)
from orchestrator.reports.text import counted, listed, one_line, printable, settings_text
from workers.model.result import Failure, Result, Status

DEFAULT_STORE = Path(".orchestrate")
SAMPLES_SHOWN = 4
OUTPUT_LINES = 24
OUTPUT_COLUMNS = 400
LABEL_COLUMNS = 12

_BY_STATUS: dict[Status, str] = {
    "crash": "crashes",
    "timeout": "does not return in time",
    "flaky": "is wrong only some of the time",
    "xpass": "passes, but is marked as a known failure",
}
_BY_CAUSE = {
    "unwritten": "leaves output unwritten",
    "overrun": "writes out of bounds",
    "underrun": "writes out of bounds",
    "stray_write": "writes out of bounds",
    "reads_outside": "reads out of bounds",
    "overread": "reads out of bounds",
    "underread": "reads out of bounds",
    "undefined_behaviour": "has undefined behaviour",
    "reads_output": "reads its output before writing it",
    "input_changed": "changes its input",
    "patches": "tampers with the test",
    "returned": "returns other outputs",
    "fp_mode": "changes the floating-point mode",
}
_BY_PROMISE = {
    "max_ulps": "is less accurate than it promises",
    "nondeterministic": "differs between launches",
    "same_as": "differs from the kernel that it must equal",
    "same_as_fails": "cannot be compared with the kernel that it must equal",
}
_BY_CHECK = {
    "build": "does not build",
    "launch": "does not launch",
    "value": "gives wrong values",
    "memory": "misuses memory",
    "race": "has a race, or misuses a barrier",
    "gradient": "gives wrong gradients",
    "distribution": "draws from the wrong distribution",
    "golden": "misses its golden values",
    "custom": "fails a custom check",
}


class Detail(NamedTuple):
    label: str
    text: str
    verbatim: bool = False
    """Whether it must not be wrapped: an id, a command, a table, a map or a program's output."""


@dataclass(frozen=True)
class FailureReport:
    """One group of failures, ready to print."""

    group: FailureGroup
    status: Status
    kernel: str
    headline: str
    """The words after the kernel's name, such as "gives wrong values"."""
    extent: str
    only_on: str | None
    message: str
    details: list[Detail]


def command(run: RunStarted | None, *words: str) -> str:
    """A command about this run's store, ready to paste."""
    elsewhere = run is not None and Path(run.store) != DEFAULT_STORE
    store = ["--store", run.store] if run and elsewhere else []
    return one_line(shlex.join(["orchestrate", *words, *store]))


def headline(result: Result) -> str:
    check, cause = (result.failure.check, result.failure.cause) if result.failure else ("", "")
    found = (_BY_CAUSE if check in ("memory", "launch") else _BY_PROMISE).get(cause)
    words = _BY_STATUS.get(result.status) or found or _BY_CHECK.get(check or "", "fails")
    backward = result.direction == "backward" and check not in ("build", "gradient")
    return f"{words} (backward)" if backward else words


def message(result: Result) -> str:
    return result.failure.message if result.failure else result.reason or result.status


def failure_reports(tally: Tally, name_run: bool = False) -> list[FailureReport]:
    """Describes each cause of failure; in a search, only for kernels left without a winner.

    With `name_run`, commands name their run, since there may be later ones when they are read.
    """
    without_winner = {each.target.kernel for each in tally.searches.values() if each.best is None}
    by_kernel = tally.kernels
    return [
        _failure(group, by_kernel[group.example.target.kernel], tally.started, name_run)
        for group in tally.failures
        if not tally.is_search or group.example.target.kernel in without_winner
    ]


def _failure(
    group: FailureGroup, cells: list[Cell], run: RunStarted | None, name_run: bool
) -> FailureReport:
    target, _, result = group.example
    only_on = _only_on(group, cells)
    params = settings_text(target.variant.params)
    about = [("where", _where(group)), ("only on", only_on), ("tuned to", params)]
    details = [Detail(label, one_line(text)) for label, text in about if text]
    details += case_details(group.example, run, group, name_run)
    total = sum(cell.counts.total() for cell in cells)
    return FailureReport(
        group,
        result.status,
        one_line(labelled(target.kernel, target)),
        headline(result),
        f"{group.count:,} of {counted(total, 'case')}",
        only_on and one_line(only_on),
        printable(message(result)),
        details,
    )


def case_details(
    example: Example,
    run: RunStarted | None,
    group: FailureGroup | None = None,
    name_run: bool = False,
) -> list[Detail]:
    found = _case_details(example, run, group, name_run)
    return [Detail(d.label, printable(d.text), d.verbatim) for d in found if d.text]


def in_plain_text(details: list[Detail]) -> str:
    indent = "\n" + " " * LABEL_COLUMNS
    return "\n".join(d.label.ljust(LABEL_COLUMNS) + d.text.replace("\n", indent) for d in details)


def _case_details(
    example: Example, run: RunStarted | None, group: FailureGroup | None, name_run: bool
) -> Iterator[Detail]:
    result, diagnosis = example.result, group.diagnosis if group else None
    failure = result.failure
    yield Detail("case", result.id, verbatim=True)
    if failure is None:
        if result.status == "xpass":
            yield Detail("hint", "Remove or narrow its `xfail` rule, or its line in the baseline.")
    else:
        yield Detail("values", _samples(failure), verbatim=True)
        yield Detail("pattern", _patterns(failure, group))
        yield Detail("map", "\n".join(failure.map), verbatim=True)
        yield Detail("note", result.reason or "")
    if diagnosis:
        yield Detail("smallest", diagnosis.label)
        if diagnosis.failure != failure:
            smallest = _samples(diagnosis.failure)
            yield Detail("", smallest or diagnosis.failure.message, verbatim=bool(smallest))
        yield Detail("hint", diagnosis.hint or "")
        if diagnosis.hint and group and len(set(map(build_label, group.targets))) > 1:
            yield Detail("", f"It was tried on {build_label(group.example.target)} only.")
    building = failure is not None and failure.check == "build"
    if failure is not None:
        yield Detail("output", _excerpt(failure.output, building), verbatim=True)
        yield Detail("build", failure.build_dir or "", verbatim=True)
    if run is not None and not building:
        yield Detail("seed", str(run.settings.seed))
    named = ("--run", run.name) if run and name_run else ()
    yield Detail("next", command(run, "repro", result.id, *named), verbatim=True)


def _patterns(failure: Failure, group: FailureGroup | None) -> str:
    """The group's pattern, and then the example's own, which may be chance."""
    shared = group.diagnosis.pattern if group and group.diagnosis else None
    own = failure.pattern if failure.pattern != shared else None
    if own and group and group.count > 1:
        own = f"in this case: {own}"
    return "\n".join(filter(None, (shared, own)))


def _where(group: FailureGroup) -> str:
    builds = listed(map(build_label, group.targets))
    if not group.devices:
        return builds
    devices = sorted(group.devices, key=lambda device: (device.node, device.kind, device.index))
    models, nodes = listed(d.model for d in devices), listed((d.node for d in devices), 3)
    return f"{builds} on {models} ({nodes})"


def _only_on(group: FailureGroup, cells: list[Cell]) -> str | None:
    """Names the hardware, if the same builds ran to their end elsewhere without failing so."""
    hit = {target.slot for target in group.targets}
    builds = {build_label(target) for target in group.targets}
    unaffected = [
        cell
        for cell in cells
        if cell.target.slot not in (*hit, ANY_SLOT)
        and build_label(cell.target) in builds
        and cell.counts["pass"]
        and cell.is_complete
    ]
    if not unaffected:
        return None
    models = sorted({device.model for device in group.devices})
    if any(cell.model in models for cell in unaffected):
        return f"{listed(sorted(hit))}; not on {listed(cell.target.slot for cell in unaffected)}"
    return f"{listed(models)}; not on {listed(cell.model for cell in unaffected)}"


def _samples(failure: Failure) -> str:
    samples = failure.samples[:SAMPLES_SHOWN]
    if not samples:
        return ""
    rows = [["element", "got", "expected", "allowed error", "inputs" if samples[0].inputs else ""]]
    for sample in samples:
        element = f"{failure.tensor or ''}{list(sample.index) or ''}"
        inputs = ", ".join(f"{name} = {value}" for name, value in sample.inputs.items())
        rows.append([element, sample.got, sample.expected, sample.allowed, inputs])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _excerpt(output: str, from_start: bool) -> str:
    """Shortens output to its start, for a compiler, or to its end, for a kernel."""
    lines = output.strip("\n").rstrip().split("\n")
    if (extra := len(lines) - OUTPUT_LINES) > 1:
        cut = f"({extra:,} more lines)"
        lines = [*lines[:OUTPUT_LINES], cut] if from_start else [cut, *lines[-OUTPUT_LINES:]]
    half = OUTPUT_COLUMNS // 2
    return "\n".join(
        line if len(line) <= OUTPUT_COLUMNS else f"{line[:half]} (...) {line[-half:]}"
        for line in lines
    )
