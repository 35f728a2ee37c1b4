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
from orchestrator.performance.request import TimingRequest, TimingScope, Workload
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
from orchestrator.run.journal import RunRecord, settings_for
from orchestrator.run.resuming import refuse_if_changed
from orchestrator.run.selection import Build
from orchestrator.run.session import Session, open_session
from orchestrator.run.tuned import Tuned
from orchestrator.store import Store, StoredRun
from orchestrator.store.folder import LATEST
from orchestrator.suite import load_suites
from workers.model.device import Device
from workers.model.job import Reply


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


SECONDS_PER_ROUND = 0.15
DEFAULT_OUTPUT = "tuned.json"


class Tune:
    """Its constructor finds every mistake, as a `UsageError`, before anything is started."""

    def __init__(self, request: TimingRequest, resume: str | None = None) -> None:
        self._resumed = find_search(Store(request.store), resume) if resume else None
        if self._resumed:
            request = as_resumed(request, self._resumed)
        self._request, scope = request, request.scope
        kernels = load_suites(request.suites)
        if not any(kernel.tune for kernel in kernels):
            raise UsageError(
                "no kernel of the suite has parameters to search: give one a key such as "
                "`tune = { BLOCK = [64, 128] }`"
            )
        tunable = [kernel for kernel in kernels if kernel.tune]
        self._workload = Workload(tunable, scope, request.effort or "standard")
        if self._resumed:
            refuse_if_changed(self._resumed, tunable)
        self._findings = TimingState()
        self._searches = [
            TuningSearch(
                build,
                SearchOrder(Space(build.kernel), scope.budget, request.seed or 0),
                self._findings,
            )
            for build in self._workload.timed
        ]
        self.output = Path(scope.output or DEFAULT_OUTPUT)
        check_writable(self.output, "--output")
        self._earlier_winners()

    def execute(
        self, pool: Pool, listeners: Sequence[Listener], interrupted: Callable[[], bool]
    ) -> RunEnded:
        resources, hearing = self._request.resources, [*listeners, self._findings]
        with open_session(
            pool, resources, self._record(), hearing, interrupted, selected=self._workload.timed
        ) as session:
            session.failed = False
            while self._screen(session):
                self._time(session, [t for contest in self._searches for t in contest.untimed()])
            self._choose(session, self._final(session))
        return session.ended

    def _record(self) -> RunRecord:
        if self._resumed:
            return RunRecord.resume(self._resumed)
        request, workload = self._request, self._workload
        checks = [check for build in workload.timed for check in workload.checks(build, edges=True)]
        settings = settings_for(checks * ROUNDS, request.seed or 0, workload.effort)
        described = request.suites, workload.kernels, settings, request.scope
        return RunRecord.begin(Store(request.store), "tune", *described)

    def _screen(self, session: Session) -> bool:
        """Build the next configurations and judge them on the timed cases, on all workers."""
        proposed = False
        for contest in self._searches:
            for point in contest.search.propose(contest.leaders()):
                proposed = True
                build = self._workload.configured(contest.build, contest.search.space.params(point))
                places = timeable(session, [build], self._findings)
                for planned in places:
                    contest.enter(point, planned)
                    session.check([build], only=planned.place, repeats=False)
                if not places:
                    contest.search.stop()
                    break
        session.finish()
        return proposed

    def _final(self, session: Session) -> set[int]:
        """Check and time the finalists, and return the targets that passed everything.

        One that fails makes room for the next fastest.
        """
        findings = self._findings
        checks: dict[int, list[Build]] = {}
        asked: Counter[tuple[int, str]] = Counter()
        while True:
            finalists = [trial for contest in self._searches for trial in contest.finalists()]
            builds = {trial.planned.target.number: trial.planned for trial in finalists}
            short = [
                trial
                for trial in finalists
                if max(len(findings.timings.rounds(*trial.key)), asked[trial.key]) < ROUNDS
            ]
            if unchecked := [number for number in builds if number not in checks]:
                for number in unchecked:
                    checks[number] = self._workload.checks(builds[number].build, edges=True)
                    session.check(checks[number], only=builds[number].place, repeats=False)
                session.finish()
            elif short:
                asked.update(trial.key for trial in short)
                self._time(session, short)
            else:
                return {n for n in builds if findings.has_cleared(builds[n].target, checks[n])}

    def _time(self, session: Session, trials: list[TimedCase]) -> None:
        seconds = self._request.scope.seconds or SECONDS_PER_ROUND
        time_each(session, trials, seconds, partial(self._heard, session))

    def _heard(self, session: Session, trial: TimedCase, device: Device, reply: Reply) -> None:
        target = trial.planned.target
        if reply.timing:
            session.emit(trial.timed(device, reply.timing))
        else:
            self._findings.reject(target)
            session.emit(
                Notice(
                    f"{settings_text(target.variant.params)} is passed over: {trial.case_id} "
                    f"passed once and not when it was timed. {message(reply.results[0])}"
                )
            )

    def _choose(self, session: Session, verified: set[int]) -> None:
        if session.incomplete:  # With a device gone, the fastest so far is not the fastest.
            return
        searches = [each for contest in self._searches for each in contest.outcomes(verified)]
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
        """Also keeps a file that is not ours from being overwritten."""
        has_content = self.output.exists() and self.output.stat().st_size
        return Tuned.read(self.output) if has_content else Tuned.of()
