"""`orchestrate tune`: screen and time configurations, check the fastest in full, and choose.

Each step asks only for what is not yet known, so a resumed search runs the same steps again.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from orchestrator.errors import OrchestrateError, UsageError
from orchestrator.events import Listener, Notice, RunEnded
from orchestrator.performance.request import TimingRequest, TimingScope, Workload, load_for_timing
from orchestrator.performance.search import SearchOrder, Space, TuningSearch
from orchestrator.performance.timing_session import (
    ROUNDS,
    TimedCase,
    TimingState,
    time_each,
    timeable,
)
from orchestrator.pools.base import Pool
from orchestrator.reports.details import message
from orchestrator.reports.files import check_writable
from orchestrator.reports.text import settings_text
from orchestrator.run.journal import RunRecord
from orchestrator.run.resuming import refuse_if_changed
from orchestrator.run.selection import Build
from orchestrator.run.session import Session, open_session
from orchestrator.run.tuned import Tuned
from orchestrator.store import Store, StoredRun
from orchestrator.store.folder import LATEST
from workers.model.device import Device
from workers.model.job import Reply

SECONDS_PER_ROUND = 0.15
DEFAULT_OUTPUT = "tuned.json"


def find_search(store: Store, name: str) -> StoredRun:
    searches = (run for run in store.newest_first() if run.command == "tune")
    run = (next(searches, None) if name == LATEST else None) or store.open(name)
    if run.command != "tune":
        raise UsageError(f"{run.name} was made by `orchestrate {run.command}`, not by `tune`")
    return run


def as_resumed(request: TimingRequest, run: StoredRun) -> TimingRequest:
    """Restores a stored search's request. Only `--output` may differ from what it was."""
    scope, settings = run.scope(TimingScope), run.settings
    given = [(request.seed, settings.seed, None), (request.effort, settings.effort, None)]
    for name in set(TimingScope.__struct_fields__) - {"output"}:
        now, then, unset = (getattr(each, name) for each in (request.scope, scope, TimingScope()))
        given.append((now, then, unset))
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


class Tune:
    """One search. The constructor raises any `UsageError` before anything is started."""

    def __init__(self, request: TimingRequest, resume: str | None = None) -> None:
        self._resumed = find_search(Store(request.store), resume) if resume else None
        if self._resumed:
            request = as_resumed(request, self._resumed)
        self._request, scope = request, request.scope
        tunable = [kernel for kernel in load_for_timing(request.suites) if kernel.tune]
        if not tunable:
            raise UsageError(
                "no kernel of the suite has parameters to search: give one a key such as "
                "`tune = { BLOCK = [64, 128] }`"
            )
        self._workload = Workload(tunable, request)
        if self._resumed:
            refuse_if_changed(self._resumed, tunable)
        self._state = TimingState()
        self._searches = []
        for build in self._workload.timed:
            order = SearchOrder(Space(build.kernel), scope.budget, request.seed or 0)
            self._searches.append(TuningSearch(build, order, self._state))
        self.output = Path(scope.output or DEFAULT_OUTPUT)
        check_writable(self.output, "--output")
        self._earlier_winners()

    def execute(
        self, pool: Pool, listeners: Sequence[Listener], interrupted: Callable[[], bool]
    ) -> RunEnded:
        resources, listeners = self._request.resources, [*listeners, self._state]
        with open_session(
            pool, resources, self._record(), listeners, interrupted, selected=self._workload.timed
        ) as session:
            session.failed = False
            while self._screen(session):
                self._time(session, [t for search in self._searches for t in search.untimed()])
            self._choose(session, self._final(session))
        return session.ended

    def _record(self) -> RunRecord:
        if self._resumed:
            return RunRecord.resume(self._resumed)
        workload = self._workload
        checks = [check for build in workload.timed for check in workload.checks(build, edges=True)]
        return workload.begin_record("tune", checks * ROUNDS)

    def _screen(self, session: Session) -> bool:
        """Judges the next configurations on the timed cases. Returns whether there were any."""
        proposed = False
        for search in self._searches:
            for point in search.order.propose(search.fastest()):
                proposed = True
                build = self._workload.configured(search.build, search.order.space.params(point))
                places = timeable(session, [build], self._state)
                for planned in places:
                    search.add(point, planned)
                    session.check([build], only=planned.group, repeats=False)
                if not places:
                    search.order.stop()
                    break
        session.finish()
        return proposed

    def _final(self, session: Session) -> set[int]:
        """Checks and times the finalists, and returns the targets that passed everything.

        A finalist that fails makes room for the next fastest.
        """
        state = self._state
        checks: dict[int, list[Build]] = {}
        asked: Counter[tuple[int, str]] = Counter()
        while True:
            finalists = [case for search in self._searches for case in search.finalists()]
            builds = {case.planned.target.number: case.planned for case in finalists}
            short = [
                case
                for case in finalists
                if max(len(state.timings.rounds(*case.key)), asked[case.key]) < ROUNDS
            ]
            if unchecked := [number for number in builds if number not in checks]:
                for number in unchecked:
                    checks[number] = self._workload.checks(builds[number].build, edges=True)
                    session.check(checks[number], only=builds[number].group, repeats=False)
                session.finish()
            elif short:
                asked.update(case.key for case in short)
                self._time(session, short)
            else:
                return {n for n in builds if state.passed_all(builds[n].target, checks[n])}

    def _time(self, session: Session, timed_cases: list[TimedCase]) -> None:
        scope, on_reply = self._request.scope, partial(self._on_reply, session)
        time_each(session, timed_cases, scope.seconds or SECONDS_PER_ROUND, scope.cache, on_reply)

    def _on_reply(self, session: Session, case: TimedCase, device: Device, reply: Reply) -> None:
        target = case.planned.target
        if reply.timing:
            session.emit(case.timed(device, reply.timing))
        else:
            self._state.reject(target)
            params, why = settings_text(target.variant.params), message(reply.results[0])
            what = f"{case.case_id} passed once and not when it was timed"
            session.emit(Notice(f"{params} is passed over: {what}. {why}"))

    def _choose(self, session: Session, verified: set[int]) -> None:
        if session.incomplete:  # With a device gone, the fastest so far is not the fastest.
            return
        searches = [each for search in self._searches for each in search.outcomes(verified)]
        if not searches:
            session.incomplete.append("nothing was timed")
            return
        try:
            self._earlier_winners().updated(searches).write(self.output)
        except OrchestrateError as error:
            session.incomplete.append(str(error))
            return
        for search in searches:
            session.emit(replace(search, file=str(self.output)))
        session.failed = any(search.best is None for search in searches)

    def _earlier_winners(self) -> Tuned:
        """Reads the output file. Raises if it is no tuning file, so that it is not overwritten."""
        has_content = self.output.exists() and self.output.stat().st_size
        return Tuned.read(self.output) if has_content else Tuned.of()
