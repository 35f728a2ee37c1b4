"""`check`: one kernel's whole matrix, from inside a test."""

import warnings
from contextlib import closing
from io import StringIO
from typing import Any, get_args

from rich.console import Console

from orchestrator.api.kernels import (
    KernelSource,
    device_for,
    documented_errors,
    function_keys,
    is_live,
    make_kernel,
)
from orchestrator.api.results import CaseResult, ResultReader
from orchestrator.errors import OrchestrateError, UsageError
from orchestrator.events import Listener
from orchestrator.pools.single import SingleWorkerPool
from orchestrator.reports.console import print_lines
from orchestrator.reports.details import failure_reports
from orchestrator.reports.tally import Tally
from orchestrator.reports.terminal import failure_lines
from orchestrator.run.journal import RunRecord, settings_for
from orchestrator.run.request import Resources
from orchestrator.run.selection import Selection, select
from orchestrator.run.session import open_session
from orchestrator.run.triage import TriageQueue
from workers.model.case import Effort
from workers.ops.op import Op

REPORT_COLUMNS = 100


class CheckFailed(AssertionError):
    """The kernel is not right. The text is the report that `orchestrate run` would end on."""

    def __init__(self, report: str, results: list[CaseResult]) -> None:
        super().__init__(report)
        self.results = results


def check(
    kernel: KernelSource,
    op: str | Op | None = None,
    *,
    reference: KernelSource | None = None,
    example: Any = None,
    effort: Effort = "standard",
    seed: int = 0,
    device: str | None = None,
    strict: bool = False,
    **keys: Any,
) -> list[CaseResult]:
    """Runs all cases of a function or a source file, and raises `CheckFailed` unless it is right.

    It needs an `op`, or a `reference` with an `example`: its arguments, or a function that returns
    them. `keys` are those of a suite's [[kernel]] table. A function is called in this process.
    """
    __tracebackhide__ = True  # So that pytest shows the test's own line.
    if effort not in get_args(Effort):
        raise UsageError(f"`effort` is one of {', '.join(get_args(Effort))}, not {effort!r}")
    described = make_kernel(kernel, op, keys | function_keys(reference, example))
    results: list[CaseResult] = []
    tally, triage = Tally(), TriageQueue(effort)
    listeners: list[Listener] = [tally, triage, ResultReader(results.extend)]
    pool = SingleWorkerPool(device_for(described, device), is_live(described))
    builds = select([described], Selection(), effort, keep_empty=True)
    record = RunRecord.unstored([described], settings_for(builds, seed, effort))
    with (
        documented_errors(),
        closing(pool),
        open_session(pool, Resources(), record, listeners) as session,
    ):
        session.check(builds)
        session.finish()
        triage.run(session)
    if any(result.failed for result in results):
        raise CheckFailed(_report(tally), results)
    if incomplete := session.ended.incomplete:
        raise OrchestrateError(f"not every case ran: {'; '.join(incomplete)}")
    if not tally.unlaunched.launched_any:
        reasons = dict.fromkeys(result.message for result in results if result.message)
        what = "nothing was judged" if tally.unlaunched.has_unjudged else "nothing ran"
        raise CheckFailed(f"{what}: {'; '.join(map(str, list(reasons)[:3]))}", results)
    if unlaunched := "\n".join(tally.unlaunched.lines()):
        if strict:
            raise CheckFailed(unlaunched, results)
        warnings.warn(unlaunched, stacklevel=2)
    return results


def _report(tally: Tally) -> str:
    found = failure_reports(tally)
    for entry in found:  # There is no stored run for `orchestrate repro` to read.
        entry.details[:] = [detail for detail in entry.details if detail.label != "next"]
    text = StringIO()
    console = Console(file=text, width=REPORT_COLUMNS, color_system=None, highlight=False)
    print_lines(console, failure_lines(console, found))
    return text.getvalue().rstrip()
