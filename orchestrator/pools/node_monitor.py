"""One node of a Ray cluster, as the relay sees it: its name, devices, health and workers.

Silence is counted in ticks, not by the clock, so a driver that was suspended gives up on no node.
"""

import asyncio
from collections.abc import Awaitable, Collection, Mapping
from typing import Any, NamedTuple, Protocol

from msgspec import Raw, msgpack
from msgspec.structs import replace

from orchestrator.pools import base
from workers import __version__
from workers.model.device import Device, DeviceKind, NodeReport

MODEL_LABEL = "device-model"
"""Names the model of a node's cards, or of its CPUs if it has none. `KIND-model` names one kind."""

GPU = "GPU"

RayNode = Mapping[str, Any]
"""An entry of `ray.nodes()`."""
TICK_SECONDS = 1.0
FROZEN_WORKER_TICKS = 16

Actor = Any
"""A Ray actor handle."""


class NodeDescription(NamedTuple):
    """A probe's answer. It includes the kinds of device, so the relay imports no back end."""

    report: NodeReport
    kinds: dict[str, DeviceKind]
    visible: dict[str, str]
    """For each kind, the value that its selector variable has on the node."""


def node_name(node: RayNode, taken: Collection[str]) -> str:
    """A node's `--node-name` or else its host's name, numbered if a live node has it already."""
    named = node["NodeName"] not in ("", node["NodeManagerAddress"])
    name = stem = str(node["NodeName"] if named else node["NodeManagerHostname"])
    number = 1
    while name in taken:
        number += 1
        name = f"{stem}-{number}"
    return name


def offered(node: RayNode, resource: str) -> int:
    return int(node["Resources"].get(resource, 0))


class Claim(NamedTuple):
    """The unit of a Ray resource that must be held while a device is used."""

    resource: str
    position: int


def claim_of(device: Device, report: NodeReport, kinds: Mapping[str, DeviceKind]) -> Claim | None:
    """A card of a kind with no resource is one of Ray's GPUs all the same.

    Ray counts the cards of one maker. If another kind has those, only the same card is among them.
    """
    if resource := kinds[device.kind].resource:
        return Claim(resource, device.index)
    if not device.card:
        return None
    counted = [d for d in report.devices if kinds[d.kind].resource == GPU]
    counted = counted or [d for d in report.devices if d.kind == device.kind and d.card]
    return next((Claim(GPU, at) for at, d in enumerate(counted) if d.card == device.card), None)


def as_offered(report: NodeReport, kinds: Mapping[str, DeviceKind], node: RayNode) -> NodeReport:
    """Cuts a node's devices to the resources that Ray offers there, and applies its labels."""
    labels = node.get("Labels") or {}
    cores = [device for device in report.devices if device.kind == "cpu"]
    count = offered(node, "CPU")
    memory = cores[0].memory * len(cores) // max(count, len(cores))
    devices = [replace(cores[0], index=index, memory=memory) for index in range(count)]
    others = [(d, claim_of(d, report, kinds)) for d in report.devices if d.kind != "cpu"]
    devices += [
        d for d, claim in others if claim and claim.position < offered(node, claim.resource)
    ]
    if not devices:  # A node that offers nothing, as a head often does, is to be left alone.
        return replace(report, devices=(), missing={}, broken={}, card_fault=None)
    main = next((d.kind for d in devices if kinds[d.kind].resource not in ("CPU", None)), "cpu")
    devices += [device for device, claim in others if not claim]

    def labelled(device: Device) -> Device:
        general = labels.get(MODEL_LABEL) if device.kind == main else None
        return replace(device, model=labels.get(f"{device.kind}-model") or general or device.model)

    return replace(report, devices=tuple(map(labelled, devices)))


def card_index(assigned: str, visible: str) -> int:
    """The position of the card that Ray gave an actor, among those that its node shows."""
    names = [name.strip() for name in visible.split(",")]
    return names.index(assigned) if assigned in names else int(assigned)


class Unresponsive(Exception):
    pass


async def done_within(future: asyncio.Future[Any], ticks: int) -> bool:
    for _ in range(ticks):
        await asyncio.wait([future], timeout=TICK_SECONDS)
        if future.done():
            return True
    return False


async def answers(actor: Actor, ticks: int) -> bool:
    """Whether the actor answers a ping in that time. One that is restarting is asked again."""
    ping = None
    for _ in range(ticks):
        ping = ping or asyncio.ensure_future(actor.ping.remote())
        if await done_within(ping, 1):
            if ping.exception() is None:
                return True
            ping = None
            await asyncio.sleep(TICK_SECONDS)
    return False


async def while_alive(actor: Actor, call: Awaitable[Any]) -> Any:
    """Awaits a call for as long as the actor answers pings. Ray never gives up on a frozen one."""
    future = asyncio.ensure_future(call)
    while not await done_within(future, 1):
        alive = asyncio.ensure_future(answers(actor, FROZEN_WORKER_TICKS))
        try:
            await asyncio.wait([future, alive], return_when=asyncio.FIRST_COMPLETED)
            if not future.done() and not alive.result():
                raise Unresponsive("it stopped answering")
        finally:
            alive.cancel()
    return future.result()


FROZEN_NODE_TICKS = 12
DISCOVERY_TICKS = 30
DELAYED_TICKS = 20
PENDING_TICKS = 600
START_ATTEMPTS = 3
CARD_POLL_SECONDS = 0.05


class RayClient(Protocol):
    """What a `NodeMonitor` needs from Ray. `ray_pool.Relay` provides it."""

    setup: Any
    backends: list[str]
    home: tuple[str, str] | None

    def emit(self, event: base.PoolEvent) -> None: ...
    def start_probe(self, node: RayNode) -> Actor: ...
    def start_worker(self, node: RayNode, resource: str | None) -> Actor: ...
    def start_holder(self, node: RayNode, resource: str) -> Actor: ...
    def assigned(self, actor: Actor, resource: str) -> Awaitable[list[str]]: ...
    def kill(self, actor: Actor) -> None: ...
    def explain(self, error: Exception) -> str: ...


class NodeMonitor:
    def __init__(self, cluster: RayClient, node: RayNode, name: str, private: bool = False) -> None:
        """No other job competes on a `private` node, so all its devices are used, unclaimed. Ray
        may count fewer cards there than their driver does.
        """
        self.name, self._private = name, private
        self.discovered = False
        """Whether the node has been found or left out, or has been waited for long enough."""
        self.workers: dict[Device, Actor] = {}
        self._cluster, self._node = cluster, node
        self._up = False
        self._jobs: dict[Device, asyncio.Queue[bytes]] = {}
        self._worker_tasks: list[asyncio.Task[None]] = []
        self._cards: dict[Claim, Actor] = {}
        """Actors that hold a card in Ray's accounts, for all the workers that use it."""
        self._choosing_card = asyncio.Lock()

    def found(self, description: NodeDescription) -> None:
        self._up = self.discovered = True
        self._description = report, kinds, _ = description
        report = report if self._private else as_offered(report, kinds, self._node)
        self._cluster.emit(base.NodeFound(report))

    def lost(self, why: str) -> None:
        self.discovered = True
        if self._up:
            self._up = False
            self._cluster.emit(base.NodeLost(self.name, why))
        for task in self._worker_tasks:
            task.cancel()
        for actor in (*self.workers.values(), *self._cards.values()):
            self._cluster.kill(actor)
        self._worker_tasks, self._jobs, self.workers, self._cards = [], {}, {}, {}

    def start_worker(self, device: Device) -> None:
        if device in self.workers:
            self._cluster.emit(base.WorkerReady(device))
        elif self._up and device not in self._jobs:
            self._jobs[device] = asyncio.Queue()
            self._worker_tasks.append(asyncio.create_task(self._serve(device, self._jobs[device])))

    def submit(self, device: Device, job: bytes) -> None:
        if device in self._jobs:  # Otherwise the driver is about to learn that it is lost.
            self._jobs[device].put_nowait(job)

    async def run(self) -> None:
        """Probes the node, then pings it until cancelled. A node that recovers is found again."""
        probe = self._cluster.start_probe(self._node)
        if not await answers(probe, DISCOVERY_TICKS):
            self._leave_out("it does not answer")
            while not await answers(probe, DISCOVERY_TICKS):
                pass
        description = await self._describe(probe)
        while description:
            self.found(description)
            while await answers(probe, FROZEN_NODE_TICKS):
                await asyncio.sleep(TICK_SECONDS)
            self.lost(f"it has not answered for {FROZEN_NODE_TICKS * TICK_SECONDS:.0f} s")
            while not await answers(probe, FROZEN_NODE_TICKS):
                pass

    async def _describe(self, probe: Actor) -> NodeDescription | None:
        for attempts_left in reversed(range(START_ATTEMPTS)):
            try:
                version = await while_alive(probe, probe.version.remote())
                if version != __version__:
                    has = f"version {version} of" if version else "no"
                    self._leave_out(f"it has {has} kernel-orchestrate; install {__version__} there")
                    return None
                asked = probe.describe.remote(self.name, self._cluster.backends)
                return msgpack.decode(await while_alive(probe, asked), type=NodeDescription)
            except Exception as error:
                if not attempts_left or not await answers(probe, FROZEN_NODE_TICKS):
                    self._leave_out(f"it cannot be surveyed: {self._cluster.explain(error)}")
                    break
        return None

    def _leave_out(self, why: str) -> None:
        self.discovered = True
        self._cluster.emit(base.PoolNotice(f"node {self.name} is left out: {why}"))

    async def _serve(self, device: Device, jobs: asyncio.Queue[bytes]) -> None:
        emit = self._cluster.emit
        ready: base.PoolEvent = base.WorkerReady(device)
        while actor := await self._start(device):
            self.workers[device] = actor
            emit(ready)
            try:
                while True:
                    reply = await while_alive(actor, actor.run.remote(await jobs.get()))
                    emit(base.JobAnswered(device, Raw(reply)))  # type: ignore[arg-type]
            except Exception as error:
                ready = base.WorkerReplaced(device, self._cluster.explain(error))
            self._cluster.kill(self.workers.pop(device))

    async def _start(self, device: Device) -> Actor | None:
        cluster, why = self._cluster, ""
        for _ in range(START_ATTEMPTS):
            actor = None
            try:
                actor = await self._actor_for(device)
                opened = actor.open.remote(msgpack.encode(device), cluster.setup, cluster.home)
                await while_alive(actor, opened)
                return actor
            except TimeoutError:
                why = f"other jobs have held it for {PENDING_TICKS * TICK_SECONDS:.0f} s"
                break
            except Exception as error:
                why = f"its worker does not start: {cluster.explain(error)}"
            except asyncio.CancelledError:
                cluster.kill(actor)
                raise
            cluster.kill(actor)
            await asyncio.sleep(TICK_SECONDS)
        cluster.emit(base.WorkerGone(device, why))
        return None

    async def _scheduled(self, actor: Actor, device: Device) -> Actor:
        """The new actor, once it runs. Raises `TimeoutError` if its resource stays taken."""
        ping = asyncio.ensure_future(actor.ping.remote())
        try:
            if not await done_within(ping, DELAYED_TICKS):
                self._cluster.emit(base.WorkerDelayed(device))
                if not await done_within(ping, PENDING_TICKS):
                    raise TimeoutError
            ping.result()
        except BaseException:
            self._cluster.kill(actor)
            raise
        return actor

    async def _actor_for(self, device: Device) -> Actor:
        report, kinds, _ = self._description
        claim = None if self._private else claim_of(device, report, kinds)
        if claim and (claim.resource == GPU or kinds[device.kind].selector):
            await self._hold(claim, device)
            claim = None
        worker = self._cluster.start_worker(self._node, claim.resource if claim else None)
        return await self._scheduled(worker, device)

    async def _hold(self, claim: Claim, device: Device) -> None:
        """Returns once an actor holds this very card.

        Ray picks the card, so an actor that got another one is kept for that one. Ray is asked
        which it picked, since it can be told not to set the selector variable.
        """
        cluster, (_, kinds, visible) = self._cluster, self._description
        shown = next((visible[k] for k in kinds if kinds[k].resource == claim.resource), "")
        while claim not in self._cards:
            # No queue for the lock: its owner may get this card, then wait long for its own.
            if self._choosing_card.locked():
                await asyncio.sleep(CARD_POLL_SECONDS)
                continue
            async with self._choosing_card:
                holder = cluster.start_holder(self._node, claim.resource)
                await self._scheduled(holder, device)
                ids = await while_alive(holder, cluster.assigned(holder, claim.resource))
                position = card_index(ids[0], shown) if ids else claim.position
                self._cards[Claim(claim.resource, position)] = holder
