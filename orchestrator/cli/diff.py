"""`orchestrate diff`: what broke, was fixed, got slower or no longer runs, between two runs."""

from typing import Annotated

from typer import Argument, Exit, Option

from orchestrator.cli import options
from orchestrator.errors import UsageError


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
