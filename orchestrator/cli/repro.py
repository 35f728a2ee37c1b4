"""`orchestrate repro`: runs one case of a stored run again, in this process."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from orchestrator.cli import options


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
    deadline: Annotated[
        bool, Option("--deadline/--no-deadline", help="End a launch that outlasts its timeout.")
    ] = True,
    store: options.StoreOption = options.DEFAULT_STORE,
) -> None:
    """Run one case again in this process, where a debugger can see it."""
    from orchestrator.repro.replay import adopt_environment, replay
    from orchestrator.repro.stored_case import choose_case, find_stored_case
    from orchestrator.store import Store

    subject = find_stored_case(Store(store), case_id, run, device)
    adopt_environment(subject)
    replay(subject, choose_case(subject, smallest, current), save, deadline)
