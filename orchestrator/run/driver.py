"""One step of a run: news from the pool goes to the scheduler, and its jobs go to the pool."""

from collections.abc import Callable

from orchestrator.events import Event, NodeJoined, Notice
from orchestrator.pools.base import (
    DiscoveryDone,
    JobAnswered,
    NodeFound,
    NodeLost,
    Pool,
    PoolEvent,
    PoolLost,
    PoolNotice,
    WorkerDelayed,
    WorkerGone,
    WorkerReady,
    WorkerReplaced,
)
from orchestrator.run.placement import Hardware, device_label
from orchestrator.run.scheduler import Scheduler
from workers.devices import NodeReport


class Driver:
    def __init__(
        self,
        pool: Pool,
        hardware: Hardware,
        scheduler: Scheduler,
        emit: Callable[[Event], None],
    ) -> None:
        self.surveyed = False
        self.lost: str | None = None
        """Why nothing more will run."""
        self._lost_nodes: set[str] = set()
        self._pool, self._hardware, self._scheduler, self._emit = pool, hardware, scheduler, emit

    def hear(self, arrived: list[PoolEvent]) -> bool:
        """Returns whether a node has joined."""
        for news in arrived:
            self._hear(news)
        return any(isinstance(news, NodeFound) for news in arrived)

    def act(self) -> None:
        """Jobs go out before results are stored and shown, so that no worker waits for that."""
        for device in self._scheduler.workers_to_start():
            self._pool.start_worker(device)
        for device, job in self._scheduler.dispatch():
            self._pool.submit(device, job)
        self.publish()

    def publish(self) -> None:
        for event in self._scheduler.events():
            self._emit(event)

    def _hear(self, news: PoolEvent) -> None:
        scheduler = self._scheduler
        match news:
            case JobAnswered(device, reply):
                scheduler.answered(device, reply)
            case WorkerReady(device):
                scheduler.ready(device)
            case WorkerDelayed(device):
                scheduler.delayed(device)
                self._emit(Notice(f"waiting for a worker on {device.node}: other jobs may hold it"))
            case WorkerReplaced(device, why):
                scheduler.replaced(device, why)
                self._emit(Notice(f"worker {device_label(device)} was replaced: {why}"))
            case WorkerGone(device, why):
                self._hardware.remove_device(device)
                scheduler.gone(device, why)
                self._emit(Notice(f"{device_label(device)} is left out: {why}"))
            case NodeFound(report):
                self._add_node(report)
            case NodeLost(node, why):
                self._remove_node(node, why)
            case DiscoveryDone():
                self.surveyed = True
            case PoolNotice(text):
                self._emit(Notice(text))
            case PoolLost(why):
                self.lost = self.lost or why

    def _add_node(self, report: NodeReport) -> None:
        self._hardware.add(report)
        self._scheduler.hardware_changed()
        self._emit(NodeJoined(report))
        if report.node in self._lost_nodes:
            self._lost_nodes.remove(report.node)
            self._emit(Notice(f"node {report.node} is back"))
        for backend, problem in report.broken.items():
            self._emit(Notice(f"node {report.node} is left out of {backend} kernels: {problem}"))

    def _remove_node(self, node: str, why: str) -> None:
        report = self._hardware.nodes.get(node)
        self._hardware.remove_node(node)
        self._lost_nodes.add(node)
        for device in report.devices if report else ():
            self._scheduler.gone(device, f"node {node} was lost: {why}")
        self._emit(Notice(f"node {node} was lost, and its work goes to others: {why}"))
