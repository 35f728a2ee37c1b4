"""The commands that work on stored runs: `report`, `diff`, `history`, `repro` and `prune`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from orchestrator.cli import options
from orchestrator.cli.options import time_option
from orchestrator.errors import UsageError


def report(
    run: Annotated[
        str | None,
        Argument(metavar="RUN", help="Its name, or the end of it. The default is the latest."),
    ] = None,
    everything: Annotated[
        bool, Option("--all", help="Every cause of failure in full, however many there are.")
    ] = False,
    jsonl: options.Jsonl = None,
    junit: options.Junit = None,
    html: options.Html = None,
    markdown: options.Markdown = None,
    lcov: options.Lcov = None,
    since: Annotated[
        str | None,
        Option("--since", metavar="RUN", help="The run that HTML and Markdown show changes from."),
    ] = None,
    store: options.StoreOption = options.DEFAULT_STORE,
) -> None:
    """Show a stored run again, or write its reports."""
    from msgspec.structs import replace

    from orchestrator.events import RunStarted
    from orchestrator.reports.console import open_console
    from orchestrator.reports.files import open_file_reports
    from orchestrator.reports.tally import Tally
    from orchestrator.reports.terminal import print_summary
    from orchestrator.store import Store
    from orchestrator.store.previous import run_before

    runs, tally = Store(store), Tally()
    stored = runs.open(run)
    previous = runs.open(since) if since else run_before(runs, stored)
    if lcov and not any(kernel.coverage for kernel in stored.kernels()):
        raise UsageError(f"--lcov: run {stored.name} was made without --coverage")
    with open_file_reports(jsonl, junit, html, markdown, previous, lcov) as files:
        for event in stored.events():
            if isinstance(event, RunStarted):  # Commands to paste name the store as it is now.
                event = replace(event, store=str(store))
            for listener in (tally, *files):
                listener.handle(event)
    print_summary(open_console(), tally, everything, name_run=run is not None)


def diff(
    before: Annotated[
        str | None,
        Argument(metavar="RUN", help="The earlier run. The default is the one before the other."),
    ] = None,
    after: Annotated[
        str | None, Argument(metavar="RUN", help="The later run. The default is the latest.")
    ] = None,
    exit_code: Annotated[
        bool,
        Option("--exit-code", help="Exit 1 if a case broke or got slower, 3 if coverage was lost."),
    ] = False,
    store: options.StoreOption = options.DEFAULT_STORE,
) -> None:
    """What broke, what was fixed, what got slower, and what no longer runs."""
    from orchestrator.reports.changes import Outcomes, RunDiff, print_comparison
    from orchestrator.reports.console import open_console
    from orchestrator.store import Store
    from orchestrator.store.previous import run_before

    runs = Store(store)
    later = runs.open(after)
    earlier = runs.open(before) if before else None
    if earlier is None or (after is None and earlier.name == later.name):
        earlier = run_before(runs, later, any_suite=True)
    if earlier is None:
        raise UsageError(
            f"{later.name} is the first `{later.command}` in {store}, so there is nothing to "
            "compare it with. `orchestrate history` lists the runs"
        )
    comparison = RunDiff(Outcomes.of(earlier), Outcomes.of(later))
    print_comparison(open_console(), comparison)
    if exit_code:
        raise Exit(comparison.status)


def history(
    case_id: Annotated[
        str | None, Argument(metavar="CASE_ID", help="Only this case, in every run that has it.")
    ] = None,
    limit: Annotated[int, Option("-n", metavar="N", min=1, help="List the latest N runs.")] = 20,
    store: options.StoreOption = options.DEFAULT_STORE,
) -> None:
    """The stored runs, and when each failure began."""
    from orchestrator.reports.console import open_console, print_tables
    from orchestrator.reports.history import case_table, runs_table, streaks_table
    from orchestrator.store import Store

    runs = Store(store).runs() or [Store(store).open()]  # Which says why there is none.
    for name in sorted({path.stem for path in Store(store).paths()} - {run.name for run in runs}):
        print(f"Run {name} is left out: its file is empty or cannot be read.")
    if case_id is None:
        print_tables(open_console(), [runs_table(runs, limit), streaks_table(runs)])
        return
    table = case_table(runs, case_id)
    if not table.rows:
        raise UsageError(f"no run in {store} has the case `{case_id}`")
    del table.rows[:-limit]
    print_tables(open_console(), [table])


def repro(
    case_id: Annotated[str, Argument(metavar="CASE_ID", help="As a report gives it.")],
    smallest: Annotated[
        bool, Option("--smallest", help="The smallest case that fails in the same way.")
    ] = False,
    current: Annotated[
        bool, Option("--current", help="The suite and sources as they are now, not as stored.")
    ] = False,
    save: Annotated[
        Path | None,
        Option(
            "--save", metavar="DIR", help="Write the arrays, and a script that needs only them."
        ),
    ] = None,
    run: Annotated[
        str | None,
        Option("--run", metavar="RUN", help="The default is the latest run that has the case."),
    ] = None,
    device: Annotated[
        str | None,
        Option("--device", metavar="DEVICE", help="Such as cuda:1. The default is like the run's."),
    ] = None,
    emulate: options.Emulate = None,
    sanitize: options.Sanitize = False,
    deadline: Annotated[
        bool, Option("--deadline/--no-deadline", help="End a launch that outlasts its timeout.")
    ] = True,
    store: options.StoreOption = options.DEFAULT_STORE,
) -> None:
    """Run one case again in this process, where a debugger can see it."""
    from orchestrator.repro.replay import adopt_environment, replay
    from orchestrator.repro.stored_case import choose_case, find_stored_case
    from orchestrator.store import Store
    from orchestrator.suite.emulation import parse_emulate

    how = device, parse_emulate(emulate), sanitize
    stored_case = find_stored_case(Store(store), case_id, run, *how)
    adopt_environment(stored_case)
    replay(stored_case, choose_case(stored_case, smallest, current), save, deadline)


def prune(
    keep: Annotated[
        int | None, Option(metavar="N", min=0, help="Never delete the latest N runs.")
    ] = None,
    older_than: Annotated[
        float | None, time_option("--older-than", "TIME", "Only runs this old, such as 30d.")
    ] = None,
    store: options.StoreOption = options.DEFAULT_STORE,
) -> None:
    """Delete old runs. One that is still going is left alone."""
    from orchestrator.reports.text import counted
    from orchestrator.store import Store

    if keep is None and older_than is None:
        raise UsageError("say which runs to delete: --keep N, --older-than TIME, or both")
    deleted = Store(store).prune(keep or 0, older_than or 0.0)
    print(f"Deleted {counted(len(deleted), 'run')}; {len(Store(store).paths()):,} left in {store}.")
