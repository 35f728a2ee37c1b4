"""`tune --resume`: finding the earlier search, and the request that it was started with."""

from msgspec.structs import replace

from orchestrator.errors import UsageError
from orchestrator.performance.request import TimingRequest, TimingScope
from orchestrator.store import Store, StoredRun
from orchestrator.store.folder import LATEST


def find_search(store: Store, name: str) -> StoredRun:
    searches = (run for run in store.newest_first() if run.command == "tune")
    run = (next(searches, None) if name == LATEST else None) or store.open(name)
    if run.command != "tune":
        raise UsageError(f"{run.name} was made by `orchestrate {run.command}`, not by `tune`")
    return run


def as_resumed(request: TimingRequest, run: StoredRun) -> TimingRequest:
    """The request as it was first made. Only where its winners go can be changed."""
    scope, settings = run.scope(TimingScope), run.settings
    given = [(request.seed, settings.seed, None), (request.effort, settings.effort, None)]
    for name in set(TimingScope.__struct_fields__) - {"output"}:
        given.append(
            (getattr(request.scope, name), getattr(scope, name), getattr(TimingScope(), name))
        )
    if any(now not in (then, unset) for now, then, unset in given):
        raise UsageError(
            f"cannot resume {run.name} with other flags than it had: leave them out, or start a "
            "new search"
        )
    return replace(
        request,
        suites=request.suites or run.start.suites,
        scope=replace(scope, output=request.scope.output or scope.output),
        seed=settings.seed,
        effort=settings.effort,
    )
