"""`orchestrate prune`: delete old runs from the store."""

from typing import Annotated

from typer import Option

from orchestrator.cli import options
from orchestrator.cli.options import time_option
from orchestrator.errors import UsageError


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
    print(f"Deleted {counted(len(deleted), 'run')}; {len(Store(store).runs()):,} left in {store}.")
