"""`--resume`: finding the earlier run, and what this one takes over from it."""

from collections.abc import Iterator, Sequence

from msgspec import msgpack
from msgspec.structs import replace

from orchestrator.errors import UsageError
from orchestrator.run.build_inputs import changed_here
from orchestrator.run.request import RunRequest, RunScope
from orchestrator.run.selection import Selection
from orchestrator.store import Store, StoredRun
from orchestrator.store.folder import LATEST
from orchestrator.store.previous import previous_run
from workers import __version__
from workers.model.kernel import Kernel

CHANGES_NAMED = 5


def last_run(store: Store, suites: Sequence[str], begun: bool = True) -> StoredRun | None:
    """The latest `run` of these suites, or of any if none is named.

    With `begun`, not one that never got to a case, as when its cluster was down.
    """
    run = previous_run(store, "run", suites)
    while begun and run and not _has_begun(run):
        run = previous_run(store, "run", suites, before=run.name)
    return run


def _has_begun(run: StoredRun) -> bool:
    try:
        return bool(run.targets)
    except UsageError:  # A damaged file must not stand in the way of new runs.
        return False


def find_run(store: Store, name: str, suites: Sequence[str], begun: bool = False) -> StoredRun:
    found = None
    if name == LATEST:
        found = last_run(store, suites, begun) or last_run(store, (), begun)
    run = store.as_latest(found) if found else store.open(name)
    if run.command != "run":
        raise UsageError(f"{run.name} was made by `orchestrate {run.command}`, not by `run`")
    return run


def as_resumed(request: RunRequest, run: StoredRun) -> RunRequest:
    """The request as it was first made. Raises `UsageError` if a flag now says otherwise."""
    scope, settings = run.scope(RunScope), run.settings
    resources = request.resources
    given = None if request.selection == Selection() else request.selection
    comparisons = {
        f"--seed {settings.seed}": (request.seed, settings.seed),
        f"--effort {settings.effort}": (request.effort, settings.effort),
        f"--spread {scope.spread}": (resources.spread, scope.spread),
        str(scope.selection) or "every case": (
            given,
            _as_typed(scope.selection, request.selection),
        ),
        " ".join(f"--emulate {name}" for name in scope.emulate) or "no --emulate": (
            request.emulate or None,
            scope.emulate,
        ),
        "no --sanitize": (request.sanitize or None, scope.sanitize),
        "no --coverage": (request.coverage or None, scope.coverage),
        "no --build-only": (request.build_only or None, scope.build_only),
        "other --tuned winners, or none": (request.tuned, scope.tuned),
    }
    for had, (now, then) in comparisons.items():
        if now is not None and now != then:
            raise UsageError(
                f"cannot resume {run.name} with other flags: it had {had}. Leave the flag out, "
                "or start a new run"
            )
    return replace(
        request,
        suites=request.suites or run.start.suites,
        selection=scope.selection,
        seed=settings.seed,
        effort=settings.effort,
        build_only=scope.build_only,
        strict=request.strict or scope.strict,
        tuned=scope.tuned,
        changed=scope.changed,
        emulate=scope.emulate,
        sanitize=scope.sanitize,
        coverage=scope.coverage,
        resources=replace(
            resources, spread=scope.spread, require=resources.require or scope.require
        ),
    )


def _as_typed(stored: Selection, typed: Selection) -> Selection:
    """The stored selection, less what `--failed` added to it."""
    return stored if stored.ids is None else replace(stored, ids=None, tier=typed.tier)


def refuse_if_changed(run: StoredRun, kernels: Sequence[Kernel]) -> None:
    """Results of two different suites must never be mixed in one run."""
    changes = list(dict.fromkeys(_changes(run.kernels(), kernels)))
    if not changes:
        changes = [f"{what} differs" for what in changed_here(run.inputs(), kernels)]
    if run.start.version != __version__:
        changes.insert(0, f"it was made by orchestrate {run.start.version}, not {__version__}")
    if changes:
        more = ["and more"] if len(changes) > CHANGES_NAMED else []
        raise UsageError(
            f"cannot resume {run.name}, because the suite or its sources changed: "
            f"{'; '.join(changes[:CHANGES_NAMED] + more)}. Undo that, or start a new run"
        )


def _changes(before: Sequence[Kernel], after: Sequence[Kernel]) -> Iterator[str]:
    old, new = ({kernel.name: kernel for kernel in kernels} for kernels in (before, after))
    yield from (f"kernel {name} is gone" for name in old if name not in new)
    for name, kernel in new.items():
        if name not in old:
            yield f"kernel {name} is new"
            continue
        files = old[name].files
        edited = [path for path in kernel.files if files.get(path) != kernel.files[path]]
        yield from (f"{path} differs" for path in edited)
        # The release stored no folders.
        now = kernel if old[name].folders else replace(kernel, folders={})
        if not edited and comparable_kernel(now) != comparable_kernel(old[name]):
            yield f"the keys of kernel {name} differ"
    if old.keys() == new.keys() and list(old) != list(new):
        yield "the kernels are in another order"


def comparable_kernel(kernel: Kernel) -> bytes:
    """The kernel as bytes, since NaN does not equal itself, less its folder, which may move."""
    return msgpack.encode(replace(kernel, root=""), order="deterministic")
