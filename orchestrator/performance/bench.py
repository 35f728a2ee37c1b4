"""`orchestrate bench`: check each build, then time those that passed, in several rounds."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial

from orchestrator.events import Listener, ResultsArrived, RunEnded, Timed
from orchestrator.performance.request import (
    TimingRequest,
    Workload,
    load_for_timing,
    with_references,
)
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
from orchestrator.run.selection import Build
from orchestrator.run.session import Session, open_session
from orchestrator.run.triage import TriageQueue
from orchestrator.run.tuned import Tuned
from workers.model.device import Device
from workers.model.job import Reply

SECONDS_PER_ROUND = 0.3


class Bench:
    """One benchmark. The constructor raises any `UsageError` before anything is started."""

    def __init__(self, request: TimingRequest, tuned: Tuned | None = None) -> None:
        self._request, self._tuned = request, tuned
        kernels = load_for_timing(request.suites)
        if tuned:
            tuned.check(kernels)
        self._workload = Workload(with_references(kernels), request)
        self._state = TimingState()
        self._rounds: dict[tuple[int, str], list[Timed]] = defaultdict(list)
        self._answered: set[tuple[int, str]] = set()

    def execute(
        self, pool: Pool, listeners: Sequence[Listener], interrupted: Callable[[], bool]
    ) -> RunEnded:
        request, workload = self._request, self._workload
        checks = [check for build in workload.timed for check in workload.checks(build)]
        record = workload.begin_record("bench", workload.timed * ROUNDS + checks)
        triage = TriageQueue(workload.effort)
        common = pool, request.resources, record, [*listeners, self._state, triage], interrupted
        with open_session(*common, split=self._split, selected=workload.timed) as session:
            timed_cases = self._check(session)
            for _ in range(ROUNDS):
                left = [case for case in timed_cases if case.key not in self._answered]
                seconds = request.scope.seconds or SECONDS_PER_ROUND
                on_reply = partial(self._on_reply, session)
                time_each(session, left, seconds, request.scope.cache, on_reply)
            if not self._state.timings:
                session.incomplete.append("nothing was timed")
            triage.run(session)
        return session.ended

    def _split(self, build: Build, model: str) -> list[Build]:
        if self._tuned and self._workload.is_timed(build):
            return self._tuned.split(build, model, self._workload.effort)
        return [build]

    def _check(self, session: Session) -> list[TimedCase]:
        """Runs each build's other cases, and returns the cases to time for those that pass."""
        candidates = []
        for planned in timeable(session, self._workload.timed, self._state):
            candidates.append((planned, checks := self._workload.checks(planned.build)))
            session.check(checks, only=planned.group)
        session.finish()
        timed_cases: list[TimedCase] = []
        for planned, checks in candidates:
            if self._state.passed_all(planned.target, checks):
                timed_cases += timed_cases_of(planned)
            else:
                skip(session, planned, "not timed: it did not pass all of its other cases")
        return timed_cases

    def _on_reply(self, session: Session, case: TimedCase, device: Device, reply: Reply) -> None:
        """Records a round. A case gets one result, and keeps its times only if all passed."""
        (result,), rounds = reply.results, self._rounds[case.key]
        if reply.timing:
            rounds.append(case.timed(device, reply.timing))
            if len(rounds) < ROUNDS:
                return
            for timed in rounds:
                session.emit(timed)
        elif rounds and result.status == "fail":
            result.intermittent, result.note = True, "passed in an earlier round"
        self._answered.add(case.key)
        result.index = case.position
        session.emit(ResultsArrived(case.planned.target, device, [result]))
