"""`orchestrate report`: replays a stored run to the terminal, or to report files."""

from typing import Annotated

from typer import Argument, Option

from orchestrator.cli import options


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
    with open_file_reports(jsonl, junit, html, markdown, previous) as files:
        for event in stored.events():
            if isinstance(event, RunStarted):  # Commands to paste name the store as it is now.
                event = replace(event, store=str(store))
            for listener in (tally, *files):
                listener.handle(event)
    print_summary(open_console(), tally, everything, name_run=run is not None)
