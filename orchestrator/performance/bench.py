"""`orchestrate bench`: check each build, then time those that passed, in several rounds."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial

from orchestrator.events import Listener, ResultsArrived, RunEnded, Timed
from orchestrator.performance.request import TimingRequest, Workload
from orchestrator.performance.timing_session import (
    ROUNDS,
    TimedCase,
    TimingState,
    skip,
    time_each,
    timeable,
    timed_cases_of,
)
from orchestrator.pools.base import Pool
from orchestrator.run.journal import RunRecord, settings_for
from orchestrator.run.selection import Build
from orchestrator.run.session import Session, open_session
from orchestrator.run.triage import TriageQueue
from orchestrator.run.tuned import Tuned
from orchestrator.store import Store
from orchestrator.suite import load_suites
from workers.model.device import Device
from workers.model.job import Reply

SECONDS_PER_ROUND = 0.3


class Bench:
    """Its constructor finds every mistake, as a `UsageError`, before anything is started."""

    def __init__(self, request: TimingRequest, tuned: Tuned | None = None) -> None:
        self._request, self._tuned = request, tuned
        kernels = load_suites(request.suites)
        if tuned:
            tuned.check(kernels)
        self._workload = Workload(kernels, request.scope, request.effort or "standard")
        self._findings = TimingState()
        self._rounds: dict[tuple[int, str], list[Timed]] = defaultdict(list)
        self._answered: set[tuple[int, str]] = set()

    def execute(
        self, pool: Pool, listeners: Sequence[Listener], interrupted: Callable[[], bool]
    ) -> RunEnded:
        request, workload = self._request, self._workload
        checks = [check for build in workload.timed for check in workload.checks(build)]
        settings = settings_for(
            workload.timed * ROUNDS + checks, request.seed or 0, workload.effort
        )
        described = request.suites, workload.kernels, settings, request.scope
        record = RunRecord.begin(Store(request.store), "bench", *described)
        diagnoses = TriageQueue(workload.effort)
        hearing = [*listeners, self._findings, diagnoses]
        with open_session(
            pool,
            request.resources,
            record,
            hearing,
            interrupted,
            split=self._split,
            selected=workload.timed,
        ) as session:
            trials = self._check(session)
            for _ in range(ROUNDS):
                left = [trial for trial in trials if trial.key not in self._answered]
                seconds = request.scope.seconds or SECONDS_PER_ROUND
                time_each(session, left, seconds, partial(self._heard, session))
            if not self._findings.timings:
                session.incomplete.append("nothing was timed")
            diagnoses.run(session)
        return session.ended

    def _split(self, build: Build, model: str) -> list[Build]:
        if self._tuned and self._workload.is_timed(build):
            return self._tuned.split(build, model, self._workload.effort)
        return [build]

    def _check(self, session: Session) -> list[TimedCase]:
        """The cases to time: those of the builds that pass the rest of their suite."""
        candidates = []
        for planned in timeable(session, self._workload.timed, self._findings):
            candidates.append((planned, checks := self._workload.checks(planned.build)))
            session.check(checks, only=planned.place)
        session.finish()
        trials: list[TimedCase] = []
        for planned, checks in candidates:
            if self._findings.has_cleared(planned.target, checks):
                trials += timed_cases_of(planned)
            else:
                skip(session, planned, "not timed: it did not pass all of its other cases")
        return trials

    def _heard(self, session: Session, trial: TimedCase, device: Device, reply: Reply) -> None:
        """A case gets its result after its last round, and keeps its times only if all passed."""
        (result,), rounds = reply.results, self._rounds[trial.key]
        if reply.timing:
            rounds.append(trial.timed(device, reply.timing))
            if len(rounds) < ROUNDS:
                return
            for timed in rounds:
                session.emit(timed)
        elif rounds and result.status == "fail":
            result.intermittent, result.note = True, "passed in an earlier round"
        self._answered.add(trial.key)
        result.index = trial.position
        session.emit(ResultsArrived(trial.planned.target, device, [result]))
