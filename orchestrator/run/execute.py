"""`orchestrate run`, from top to bottom."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain
from pathlib import Path

from msgspec.structs import replace

from orchestrator.errors import UsageError
from orchestrator.events import Listener, Notice, RunEnded
from orchestrator.pools.base import Pool
from orchestrator.reports.files import check_writable
from orchestrator.reports.text import listed
from orchestrator.reports.unlaunched import Unlaunched
from orchestrator.run.baseline import Baseline, BaselineWriter
from orchestrator.run.failed import plan_rerun
from orchestrator.run.installation import installation
from orchestrator.run.journal import RunRecord, settings_for
from orchestrator.run.placement import BUILT_ONLY, INTERPRETED
from orchestrator.run.planner import NOWHERE, RunOrder, Split, TargetTable
from orchestrator.run.request import RunRequest, RunScope
from orchestrator.run.resuming import as_resumed, find_run, last_run, refuse_if_changed
from orchestrator.run.sanitizing import report_unsanitized
from orchestrator.run.selection import Build, select
from orchestrator.run.session import Session, open_session
from orchestrator.run.triage import TriageQueue
from orchestrator.run.unchanged import unchanged_targets
from orchestrator.store import Store, StoredRun
from orchestrator.store.folder import LATEST
from orchestrator.store.previous import comparable_run, run_before
from orchestrator.suite import load_suites
from orchestrator.suite.emulation import with_emulation
from workers.backends import emulators_of, find_backend

DEFAULT_SUITE = "suite.toml"


class Run:
    """One `orchestrate run`. The constructor raises every `UsageError` before anything starts."""

    def __init__(self, request: RunRequest, files: set[Path] | None = None) -> None:
        """The files of the suites and their kernels are added to `files`."""
        if request.resume and request.failed:
            raise UsageError("--resume finishes a run and --failed starts a new one: choose one")
        self.store = Store(request.store)
        self.resumed: StoredRun | None = None
        named = None
        if request.resume:
            self.resumed = find_run(self.store, request.resume, request.suites)
            request = as_resumed(request, self.resumed)
        elif request.failed and (request.failed != LATEST or not request.suites):
            run = find_run(self.store, request.failed, (), begun=True)
            named = None if request.failed == LATEST else run
            request = replace(request, suites=request.suites or run.start.suites)
        if request.strict and request.build_only:
            raise UsageError("--strict asks for launches and --build-only forbids them: drop one")
        if request.coverage and request.build_only:
            raise UsageError("--coverage needs launches and --build-only forbids them: drop one")
        request = replace(request, suites=request.suites or (DEFAULT_SUITE,))
        self.kernels = load_suites(request.suites, files)
        self.repeated: StoredRun | None = None
        scope = self.resumed.scope(RunScope) if self.resumed else RunScope()
        self._left_out = list(scope.left_out)
        if request.failed:
            request, self._left_out, self.repeated = plan_rerun(
                self.store, named, request, self.kernels
            )
        self.request = request
        self.kernels = with_emulation(request.selection.at_tier(self.kernels), request.emulate)
        self.kernels = [
            replace(each, sanitize=each.sanitize or request.sanitize, coverage=request.coverage)
            for each in self.kernels
        ]
        self.previous = last_run(self.store, request.suites)
        if self.resumed:
            self.previous = run_before(self.store, self.resumed)
        self.effort = request.effort or "standard"
        if self.resumed:
            refuse_if_changed(self.resumed, self.kernels)
        if request.tuned:
            request.tuned.check(self.kernels, request.resources.spread)
        self.builds: list[Build] = []
        """Empty only if `--failed` finds that nothing failed."""
        if request.selection.ids != frozenset():
            self.builds = select(self.kernels, request.selection, self.effort, keep_empty=True)
        self._baseline = (
            Baseline.read(request.baseline) if request.baseline else Baseline(scope.baseline)
        )
        self._baseline_writer = None
        if request.write_baseline:
            check_writable(request.write_baseline, "--write-baseline")
            self._baseline_writer = BaselineWriter(request.write_baseline, self._baseline)

    def comparable(self) -> StoredRun | None:
        """The earlier run that reports compare this one with."""
        if self.resumed:
            return self.previous
        return comparable_run(self.store, "run", self.request.suites, self.request.selection)

    def execute(
        self,
        pool: Pool,
        listeners: Sequence[Listener] = (),
        interrupted: Callable[[], bool] = lambda: False,
    ) -> RunEnded:
        request = self.request
        diagnoses = TriageQueue(self.effort)
        unlaunched = Unlaunched()
        all_listeners: list[Listener] = [
            *listeners,
            diagnoses,
            unlaunched,
            *filter(None, [self._baseline_writer]),
        ]
        scope = self._scope()
        record = self._record(scope)
        self._name = record.started.name
        split = partial(request.tuned.split, effort=self.effort) if request.tuned else None
        how = request.build_only, split, self.builds
        with open_session(
            pool, request.resources, record, all_listeners, interrupted, *how
        ) as session:
            session.journal.expect = self._baseline.apply
            builds = (
                self._changed(session, record, scope, split) if request.changed else self.builds
            )
            session.check(builds, order=RunOrder(self.previous))
            session.finish(until=lambda: request.fail_fast and session.journal.has_failures)
            session.incomplete += [
                *self._incomplete_reasons(session, unlaunched),
                *self._left_out,
            ]
            if request.strict and unlaunched.launched_any and unlaunched.lines():
                session.incomplete.append(
                    "--strict, and some kernels, dtypes or directions were never launched or judged"
                )
            if not request.build_only:
                for text in _emulation_advice(session, unlaunched):
                    session.emit(Notice(text, closing=True))
                report_unsanitized(session, request.strict)
            if request.coverage:
                names = (build.kernel.name for build in self.builds if build.indices)
                lcov = self.store.lcov_path(record.started.name)
                session.incomplete += session.coverage.close(names, lcov, request.strict)
            for text in _not_emulated(self.builds, request.emulate):
                session.emit(Notice(text, closing=True))
            diagnoses.run(session)
        if self._baseline_writer:
            self._baseline_writer.write()
        return session.ended

    def outside_files(self) -> set[Path]:
        """After the run: what its builds read besides their own files, such as headers."""
        with suppress(UsageError):
            return {Path(p) for each in self.store.open(self._name).inputs() for p in each.files}
        return set()

    def _changed(
        self, session: Session, record: RunRecord, scope: RunScope, split: Split | None
    ) -> list[Build]:
        """A build runs if it has changed in any slot, as it has on new hardware."""
        session.wait_for_hardware()
        table = TargetTable(session.hardware, split=split)
        placed = [table.place(build) for build in self.builds]
        unchanged = unchanged_targets(self.store, record, scope, list(chain(*placed)))
        begun = {each.label for each in self.resumed.targets.values()} if self.resumed else ()
        builds = [
            build
            for build, each in zip(self.builds, placed, strict=True)
            if any(p.target.number not in unchanged or p.target.label in begun for p in each)
        ]
        session.unchanged = len(self.builds) - len(builds)
        return builds

    def _record(self, scope: RunScope) -> RunRecord:
        if self.resumed:
            return RunRecord.resume(self.resumed)
        request = self.request
        settings = settings_for(self.builds, request.seed or 0, self.effort)
        return RunRecord.begin(self.store, "run", request.suites, self.kernels, settings, scope)

    def _scope(self) -> RunScope:
        request, resources = self.request, self.request.resources
        return RunScope(
            request.selection,
            resources.spread or "model",
            request.build_only,
            self._baseline.text,
            request.tuned,
            resources.require,
            request.strict,
            tuple(self._left_out),
            request.emulate,
            request.sanitize,
            request.coverage,
            changed=request.changed,
            installation=installation(),
        )

    def _incomplete_reasons(self, session: Session, unlaunched: Unlaunched) -> list[str]:
        counts = session.journal.counts
        planned = sum(each.target.cases for each in session.planned.values())
        if counts.total() < planned:
            return [] if session.incomplete else ["--fail-fast stopped it at the first failure"]
        if session.journal.has_failures or unlaunched.launched_any:
            return []
        if session.unchanged and not planned:
            return []
        if unlaunched.has_unjudged:
            return ["nothing was judged: no case could tell a right kernel from a wrong one"]
        if self.request.build_only:
            return (
                []
                if counts["built"] + counts["xfail"]
                else ["nothing was built: every case was skipped"]
            )
        what = "was skipped, or only built" if counts["built"] else "was skipped"
        what += ", or is known not to build" if counts["xfail"] else ""
        return [f"nothing ran: every case {what}"]


def _emulation_advice(session: Session, unlaunched: Unlaunched) -> Iterator[str]:
    """Names each emulator that would launch cases which were only built, or not interpreted."""
    backends: dict[str, set[str]] = {}
    for target, build, _ in session.planned.values():
        is_skipped = target.note == INTERPRETED and target.number in unlaunched.with_skips
        lacks_features = target.slot == NOWHERE and build.kernel.requires
        if target.cases and (target.note == BUILT_ONLY or is_skipped or lacks_features):
            offered = tuple(set(find_backend(target.backend).emulates) - {*build.kernel.emulate})
            for emulator in emulators_of(replace(build.kernel, emulate=offered)):
                backends.setdefault(emulator.name, set()).add(target.backend)
    for name, found in sorted(backends.items()):
        yield f"`--emulate {name}` launches {' and '.join(sorted(found))} kernels without a device"


def _not_emulated(builds: Sequence[Build], names: Sequence[str]) -> Iterator[str]:
    """Names the kernels that ran on none of their emulators, and each flag that had no use."""
    kernels = {build.kernel_index: build.kernel for build in builds}.values()
    offered = {kernel.name: emulators_of(kernel) for kernel in kernels if kernel.emulate}
    used = {emulator.name for emulators in offered.values() for emulator in emulators}
    for name in sorted(set(names) - used):
        yield f"`--emulate {name}` did nothing: no kernel of this run is for that device"
    if used and (left := [name for name, emulators in offered.items() if not emulators]):
        yield f"not emulated, being written for other hardware: {listed(left)}"
