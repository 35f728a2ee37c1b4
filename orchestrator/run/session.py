"""The engine of `run`, `bench`, `tune` and `check()`: a loop over pool and scheduler.

A command queues work with `check` and `ask`, and calls `finish`. If the run has to stop, `finish`
leaves the `with` block early, and `ended` says why.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from pathlib import Path

from orchestrator.errors import ExitStatus
from orchestrator.events import Listener, NodeJoined, Notice, RunEnded, Target
from orchestrator.pools import base
from orchestrator.run.build_inputs import InputLedger
from orchestrator.run.case_queue import PlannedTarget
from orchestrator.run.coverage import CoverageLedger
from orchestrator.run.device_use import DeviceUse
from orchestrator.run.journal import Journal, RunRecord
from orchestrator.run.placement import DeviceGroup, Hardware, device_label, device_needs, probes_of
from orchestrator.run.planner import CheckRequest, Planner, RunOrder, Split
from orchestrator.run.request import Resources
from orchestrator.run.scheduler import Scheduler
from orchestrator.run.selection import Build
from orchestrator.suite.paths import BUNDLED
from workers.model.device import NodeReport
from workers.model.job import Reply
from workers.model.kernel import Kernel

STEP_SECONDS = 0.1


class Stopped(Exception):
    """Ends the run early. The exception's text is the reason."""


class Session:
    def __init__(
        self,
        pool: base.Pool,
        resources: Resources,
        record: RunRecord,
        listeners: Sequence[Listener],
        interrupted: Callable[[], bool],
        build_only: bool,
        split: Split | None,
    ) -> None:
        self.hardware = Hardware(resources.spread or "model")
        self._use = DeviceUse(self.hardware)
        self._build_only = build_only
        self.coverage = CoverageLedger(record.kernels, lambda event: self.emit(event))
        self.journal = Journal(record, [*listeners, self._use, self.coverage])
        self.emit = self.journal.emit
        self.failed: bool | None = None
        """Overrides whether the run failed. With None, the results decide."""
        self.incomplete: list[str] = []
        self.unchanged = 0
        self.ended = RunEnded(ExitStatus.INCOMPLETE, 0.0)
        self._pool, self._resources, self._interrupted = pool, resources, interrupted
        self._began = time.monotonic()
        self._scheduler = Scheduler(self.hardware, resources.workers, build_only)
        self.ask = self._scheduler.ask
        self._is_discovered = False
        self._pool_lost: str | None = None
        self._troubles: list[str] = []
        self._lost_nodes: set[str] = set()
        stored = record.earlier.targets.values() if record.earlier else ()
        self._planner = Planner(self.hardware, stored, split, self.emit)
        self.planned = self._planner.planned
        self._record = record
        self._inputs = InputLedger(
            record.kernels, record.earlier.inputs() if record.earlier else ()
        )

    def begin(self, kernels: Sequence[Kernel]) -> None:
        """Nodes are asked only about the back ends of these kernels, since asking takes time."""
        self._use.backends = frozenset(each.backend for each in kernels)
        backends = {name for each in kernels for name in probes_of(each)}
        backends.update(requirement.backend for requirement in self._resources.require)
        record = self._record
        self._pool.start(base.PoolSetup(record.kernels, record.started.settings, sorted(backends)))
        self.journal.replay(self._planner.progress)

    def wait_for_hardware(self) -> None:
        """Wait until the hardware is known, and for required devices as long as is allowed."""
        if self._is_discovered:
            return
        while not self._is_discovered:
            self._step(STEP_SECONDS)
        grace = 0.0 if self.hardware.has_devices else self._pool.rejoin_seconds
        deadline = time.monotonic() + max(self._resources.wait, grace)
        while (self._unmet() or not self.hardware.has_devices) and time.monotonic() < deadline:
            self._step(STEP_SECONDS)
        if not self.hardware.has_devices:
            raise Stopped("no node of the cluster has a device that can be used")

    def place(self, builds: Sequence[Build]) -> list[PlannedTarget]:
        """The builds' targets, with no case queued."""
        self.wait_for_hardware()
        return self._planner.place(builds, None)

    def check(
        self,
        builds: Sequence[Build],
        only: DeviceGroup | None = None,
        order: RunOrder | None = None,
        repeats: bool = True,
    ) -> None:
        """Queues the builds' cases in every slot, or `only` in one."""
        self.wait_for_hardware()
        order = order or RunOrder()
        ordered = list(order.ordered(builds))
        check = CheckRequest(ordered, only, order, repeats)
        self._planner.checks.append(check)
        self._scheduler.add(self._planner.queues(check))

    def why_not(self, planned: PlannedTarget) -> str:
        """Why no device can run a target whose slot is empty."""
        return self.hardware.why_not(planned.group.needs)

    def finish(self, until: Callable[[], bool] = lambda: False) -> None:
        """Does all the queued work, or drops what is left as soon as `until` holds."""
        self._work(until)
        skips = [] if until() else self._planner.close()
        broken = {backend for node in self.hardware.nodes.values() for backend in node.broken}
        for skip in skips:
            kernel = self._record.kernels[skip.target.kernel_index]
            # The tools of a bundled suite are none that the user named.
            is_bundled = Path(kernel.root).is_relative_to(BUNDLED)
            if broken.intersection([kernel.backend] if is_bundled else device_needs(kernel).probes):
                self.incomplete.append(skip.skip_reason or "")
        kernels = {each.target.kernel_index: each.build.kernel for each in self.planned.values()}
        absent = (why for each in kernels.values() for why in self.hardware.absent_emulators(each))
        self.incomplete += [why for why in dict.fromkeys(absent) if why not in self.incomplete]
        self._scheduler.add(skips)
        self._work(until)
        self._abandon()

    def end(self, stopped: str | None) -> None:
        self._abandon()
        if self.planned and not (stopped or self._build_only or self.unchanged):
            self.incomplete += self._use.unmet(self._resources.require)
            for text in self._use.notices():
                self.emit(Notice(text, closing=True))
        self.journal.flush()
        unmet = self._unmet() if self._is_discovered else []
        reasons = [*self.incomplete, stopped, self.journal.error, *unmet]
        incomplete = tuple(dict.fromkeys(filter(None, reasons)))
        if stopped and self._interrupted():
            status = ExitStatus.INTERRUPTED
        elif self.journal.has_failures if self.failed is None else self.failed:
            status = ExitStatus.FAILED
        else:
            status = ExitStatus.INCOMPLETE if incomplete else ExitStatus.OK
        self.ended = RunEnded(status, time.monotonic() - self._began, incomplete, self.unchanged)
        self.emit(self.ended)

    def _work(self, until: Callable[[], bool]) -> None:
        scheduler = self._scheduler
        stranded_since, patience = None, self._pool.rejoin_seconds
        while not (scheduler.finished or until()):
            self._step(0.0 if scheduler.has_pending_decisions else STEP_SECONDS)
            stranded = scheduler.stranded()
            stranded_since = (stranded_since or time.monotonic()) if stranded else None
            if stranded_since and time.monotonic() - stranded_since >= patience:
                self.incomplete += [*self._troubles[:1], _no_device_left(stranded)]
                scheduler.abandon()

    def _step(self, seconds: float) -> None:
        limit = self._resources.max_time
        if limit is not None and time.monotonic() - self._began >= limit:
            raise Stopped(f"--max-time ran out after {limit:g} s")
        if reason := self._pool_lost or self.journal.error:
            raise Stopped(reason)
        arrived = self._pool.poll(seconds)
        if self._interrupted():  # The signal may have reached workers too, so drop their replies.
            raise Stopped("the run was interrupted")
        for event in arrived:
            self._handle(event)
        if any(isinstance(event, base.NodeFound) for event in arrived):
            for check in self._planner.checks:
                self._scheduler.add(self._planner.queues(check))
        # Jobs go out before results are stored and shown, so that no worker waits for that.
        for device in self._scheduler.workers_to_start():
            self._pool.start_worker(device)
        for device, job in self._scheduler.dispatch():
            self._pool.submit(device, job)
        self._publish()
        self.journal.flush_if_due(self._scheduler.overdue)

    def _publish(self) -> None:
        for event in self._scheduler.events():
            self.emit(event)

    def _handle(self, event: base.PoolEvent) -> None:
        scheduler = self._scheduler
        match event:
            case base.JobAnswered(device, reply) if reply.trouble:
                self.hardware.remove_device(device)
                scheduler.refused(device, reply.trouble)
                if (text := f"on {device.node}: {reply.trouble}") not in self._troubles:
                    self._troubles.append(text)
                    self.emit(Notice(f"workers are left out {text}"))
            case base.JobAnswered(device, reply):
                if (reply := self._vetted(device.node, reply)).coverage:
                    self.coverage.add(reply.coverage)
                scheduler.answered(device, reply)
            case base.WorkerReady(device):
                scheduler.ready(device)
            case base.WorkerDelayed(device):
                scheduler.delayed(device)
                self.emit(Notice(f"waiting for a worker on {device.node}: other jobs may hold it"))
            case base.WorkerReplaced(device, why):
                scheduler.replaced(device, why)
                self.emit(Notice(f"worker {device_label(device)} was replaced: {why}"))
            case base.WorkerGone(device, why):
                self.hardware.remove_device(device)
                scheduler.gone(device, why)
                self.emit(Notice(f"{device_label(device)} is left out: {why}"))
            case base.NodeFound(report):
                self._add_node(report)
            case base.NodeLost(node, why):
                self._remove_node(node, why)
            case base.DiscoveryDone():
                self._is_discovered = True
            case base.PoolNotice(text):
                self.emit(Notice(text))
            case base.PoolLost(why):
                self._pool_lost = self._pool_lost or why

    def _vetted(self, node: str, reply: Reply) -> Reply:
        """A reply counts only if its build is the one that the run is about."""
        if reply.build is None:
            return reply
        if changed := self._inputs.change(node, reply.build):
            raise Stopped(f"{changed} changed on {node} since the run began: start a new run")
        if new := self._inputs.add(node, reply.build):
            self.journal.store_inputs(new)
        failure = self._inputs.unsent(reply.build)
        return Reply(failure=failure) if failure else reply

    def _add_node(self, report: NodeReport) -> None:
        self.hardware.add(report)
        self._scheduler.hardware_changed()
        self.emit(NodeJoined(report))
        if report.node in self._lost_nodes:
            self._lost_nodes.remove(report.node)
            self.emit(Notice(f"node {report.node} is back"))
        for probe, problem in report.broken.items():
            kernels = f"some {probe.partition(':')[0]}" if ":" in probe else probe
            self.emit(Notice(f"node {report.node} is left out of {kernels} kernels: {problem}"))

    def _remove_node(self, node: str, why: str) -> None:
        report = self.hardware.nodes.get(node)
        self.hardware.remove_node(node)
        self._lost_nodes.add(node)
        for device in report.devices if report else ():
            self._scheduler.gone(device, f"node {node} was lost: {why}")
        self.emit(Notice(f"node {node} was lost, and its work goes to others: {why}"))

    def _unmet(self) -> list[str]:
        found = (r.shortfall(self.hardware, self._use.backends) for r in self._resources.require)
        return list(filter(None, found))

    def _abandon(self) -> None:
        self._planner.checks.clear()
        self._scheduler.abandon()
        self._publish()


@contextmanager
def open_session(
    pool: base.Pool,
    resources: Resources,
    record: RunRecord,
    listeners: Sequence[Listener],
    interrupted: Callable[[], bool] = lambda: False,
    build_only: bool = False,
    split: Split | None = None,
    selected: Sequence[Build] = (),
) -> Iterator[Session]:
    """Nodes are probed for the back ends of the `selected` builds, or else of all kernels."""
    with closing(record.writer) if record.writer else nullcontext():
        session = Session(pool, resources, record, listeners, interrupted, build_only, split)
        session.begin([build.kernel for build in selected] or record.kernels)
        try:
            yield session
        except Stopped as stopped:
            session.end(str(stopped))
        else:
            session.end(None)
        finally:
            session.journal.flush()


def _no_device_left(stranded: list[Target]) -> str:
    places = sorted({f"{target.backend} on {target.slot}" for target in stranded})
    return f"no device is left to run {', '.join(places)}"
