"""`check`: one kernel's whole matrix, from inside a test."""

import time
from collections.abc import Hashable, Iterator
from contextlib import closing
from io import StringIO
from typing import Any, get_args

from rich.console import Console

from orchestrator.api.kernels import KernelSource, find_device, is_live, make_kernel
from orchestrator.api.results import CaseResult, ResultReader
from orchestrator.errors import UsageError
from orchestrator.events import Diagnosed, Event, ResultsArrived, RunStarted, Target, TargetsAdded
from orchestrator.reports.console import print_lines
from orchestrator.reports.details import failure_reports
from orchestrator.reports.summary import failure_lines
from orchestrator.reports.tally import Tally, group_key
from orchestrator.run.triage import SECONDS_PER_GROUP
from workers.cases.matrix import Matrix
from workers.model.case import Effort
from workers.model.device import Device
from workers.model.job import Diagnose, RunCases, Settings
from workers.model.kernel import Kernel
from workers.model.result import Result
from workers.ops.op import Op
from workers.worker import InProcessWorker, Worker

REPORT_COLUMNS = 100


class CheckFailed(AssertionError):
    """Its text is the report that `orchestrate run` would end on."""

    def __init__(self, report: str, results: list[CaseResult]) -> None:
        super().__init__(report)
        self.results = results


def check(
    kernel: KernelSource,
    op: str | Op,
    *,
    effort: Effort = "standard",
    seed: int = 0,
    device: str | None = None,
    **keys: Any,
) -> list[CaseResult]:
    """Runs all cases of a function or a source file, and raises `CheckFailed` unless it is right.

    `keys` are those of a suite's [[kernel]] table. A function is called in this process.
    """
    __tracebackhide__ = True  # So that pytest shows the test's own line.
    if effort not in get_args(Effort):
        raise UsageError(f"`effort` is one of {', '.join(get_args(Effort))}, not {effort!r}")
    described = make_kernel(kernel, op, keys)
    results: list[CaseResult] = []
    tally, reader = Tally(), ResultReader(results.extend)
    for event in _events(described, find_device(described.backend, device), Settings(seed, effort)):
        tally.handle(event)
        reader.handle(event)
    if any(result.failed for result in results):
        raise CheckFailed(_report(tally), results)
    if not tally.counts["pass"] and not tally.counts["xfail"]:
        reasons = dict.fromkeys(result.message for result in results)
        raise CheckFailed(f"nothing ran: {'; '.join(map(str, list(reasons)[:3]))}", results)
    return results


def _events(kernel: Kernel, device: Device, settings: Settings) -> Iterator[Event]:
    yield RunStarted("", "run", time.time(), (), settings, "")
    diagnosed: set[Hashable] = set()
    worker = (InProcessWorker if is_live(kernel) else Worker)(device, [kernel], settings)
    with closing(worker):
        for number, variant in enumerate(kernel.variants):
            matrix = Matrix(kernel, variant, settings.effort)
            about = (kernel.name, matrix.op.name, kernel.backend, variant, device.model)
            target = Target(number, 0, *about, len(matrix))
            yield TargetsAdded((target,))
            results = _run_all(worker, matrix)
            yield ResultsArrived(target, device, results)
            groups: dict[Hashable, list[Result]] = {}
            for result in results:
                if result.failure and result.status in ("fail", "crash", "error"):
                    groups.setdefault(group_key(target, result), []).append(result)
            for key, group in groups.items():
                seconds = SECONDS_PER_GROUP[settings.effort]
                job = Diagnose(0, variant, [result.index for result in group], seconds)
                if key not in diagnosed and (diagnosis := worker.run(job).diagnosis):
                    diagnosed.add(key)
                    yield Diagnosed(target, group[0].id, diagnosis)


def _run_all(worker: Worker, matrix: Matrix) -> list[Result]:
    """A test should not sit through one hang after another, so the first ends the build."""
    results: list[Result] = []
    while rest := list(range(len(results), len(matrix))):
        if results and results[-1].status == "timeout":
            reason = "an earlier case of this dtype did not return"
            return results + [matrix.result(index, "skip", reason=reason) for index in rest]
        results += worker.run(RunCases(0, matrix.variant, rest)).results
    return results


def _report(tally: Tally) -> str:
    found = failure_reports(tally)
    for entry in found:  # There is no stored run for `orchestrate repro` to read.
        entry.details[:] = [detail for detail in entry.details if detail.label != "next"]
    text = StringIO()
    console = Console(file=text, width=REPORT_COLUMNS, color_system=None, highlight=False)
    print_lines(console, failure_lines(console, found))
    return text.getvalue().rstrip()
