"""`run_suite`: what `orchestrate run` does, as an iterator of results."""

import os
import queue
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path

from orchestrator.api.kernels import documented_errors
from orchestrator.api.results import CaseResult, ResultReader
from orchestrator.events import RunEnded
from orchestrator.pools.opening import open_pool
from orchestrator.run.execute import Run
from orchestrator.run.request import Resources, RunRequest
from orchestrator.run.selection import Selection
from orchestrator.suite.emulation import parse_emulate
from workers.model.case import Effort, Tier

Names = str | Sequence[str]


class SuiteRun:
    """A run that starts when it is iterated, once, and stops if the loop is left early."""

    def __init__(self, run: Run, address: str | None, ray: bool) -> None:
        self._run: Run | None = run
        self._address, self._ray = address, ray
        self.exit_status: int | None = None
        """The command's exit status, once the iteration has ended."""
        self.incomplete: tuple[str, ...] = ()
        """Each reason why not everything ran."""

    def __iter__(self) -> Iterator[CaseResult]:
        run, self._run = self._run, None
        if run is None:
            raise RuntimeError("this run has been iterated already; call `run_suite` again")
        news: queue.SimpleQueue[list[CaseResult] | RunEnded | BaseException] = queue.SimpleQueue()
        stop = threading.Event()

        def execute() -> None:
            try:
                opened = open_pool(self._address, no_ray=not self._ray, head_start=True)
                with documented_errors(), opened as pool:
                    ended = run.execute(pool, [ResultReader(news.put)], stop.is_set)
                self.exit_status, self.incomplete = int(ended.status), ended.incomplete
                news.put(ended)
            except BaseException as error:
                news.put(error)

        thread = threading.Thread(target=execute, name="orchestrate", daemon=True)
        thread.start()
        try:
            while isinstance(item := news.get(), list):
                yield from item
            if isinstance(item, BaseException):
                raise item
        finally:
            stop.set()
            thread.join()


def run_suite(
    *suites: str | os.PathLike[str],
    k: Names = (),
    op: Names = (),
    backend: Names = (),
    dtype: Names = (),
    effort: Effort = "standard",
    seed: int = 0,
    workers: int | None = None,
    store: str | os.PathLike[str] = ".orchestrate",
    ray: bool = False,
    address: str | None = None,
    strict: bool = False,
    tier: Tier | None = None,
    emulate: Names = (),
    sanitize: bool = False,
    coverage: bool = False,
) -> SuiteRun:
    """The keywords are the flags of `orchestrate run`. Raises `UsageError` for a wrong suite.

    It uses local worker processes, unless `ray` or `address` is given.
    """
    filters = ([names] if isinstance(names, str) else names for names in (k, op, backend, dtype))
    patterns, ops, backends, dtypes = filters
    request = RunRequest(
        suites=tuple(os.fspath(suite) for suite in suites),
        selection=Selection.parse(patterns, ops, backends, dtypes, tier=tier),
        seed=seed,
        effort=effort,
        resources=Resources(workers),
        store=Path(store),
        strict=strict,
        emulate=parse_emulate([emulate] if isinstance(emulate, str) else emulate),
        sanitize=sanitize,
        coverage=coverage,
    )
    with documented_errors():
        return SuiteRun(Run(request), address, ray or address is not None)
