"""`orchestrate history`: the stored runs, and when each failure began."""

from typing import Annotated

from typer import Argument, Option

from orchestrator.cli import options
from orchestrator.errors import UsageError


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

    Store(store).open()  # Says what to do if there is no run.
    runs = Store(store).runs()
    if case_id is None:
        print_tables(open_console(), [runs_table(runs, limit), streaks_table(runs)])
        return
    table = case_table(runs, case_id)
    if not table.rows:
        raise UsageError(f"no run in {store} has the case `{case_id}`")
    del table.rows[:-limit]
    print_tables(open_console(), [table])
