"""The relay process, and the only module that imports Ray. `relay.py` is the driver's end of it."""

import asyncio
import logging
import os
import shutil
import socket
import threading
import time
import traceback
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

import ray
from msgspec import msgpack
from ray import exceptions
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from orchestrator.pools import actors
from orchestrator.pools.addresses import why_unreachable
from orchestrator.pools.base import (
    DiscoveryDone,
    PoolCommand,
    PoolEvent,
    PoolLost,
    PoolSetup,
    StartWorker,
    Submit,
)
from orchestrator.pools.node_monitor import (
    TICK_SECONDS,
    Actor,
    NodeDescription,
    NodeMonitor,
    RayNode,
    node_name,
)
from workers.system import hardware
from workers.system.framing import frame, frames
from workers.system.linux import adopt_orphans, end_descendants, starved_seconds

CONNECT_TICKS = 11
LOCAL_TICKS = 180
SILENT_HEAD_TICKS = 15
DISCOVERY_POLL_SECONDS = 0.02
CLOSE_SECONDS = 2.0
TOKEN_ADVICE = (
    "set RAY_AUTH_TOKEN (or RAY_AUTH_TOKEN_PATH) to the token that its head was started with, "
    "and RAY_AUTH_MODE as it is there"
)
_BUILT_IN_RESOURCES = {"CPU": {"num_cpus": 1}, "GPU": {"num_gpus": 1}, None: {}}


def main(address: str) -> NoReturn:
    """Reads commands from standard input until it closes, and writes events to standard output."""
    commands = map(msgpack.Decoder(PoolCommand).decode, frames(os.fdopen(os.dup(0), "rb").read))
    relay = Relay(address)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    try:
        setup = next(commands, None)
        if isinstance(setup, PoolSetup):
            asyncio.run(relay.serve(setup, commands))
    except Exception as error:
        traceback.print_exc()
        relay.emit(PoolLost(relay.explain_failure(error)))
    relay.exit()


class Relay:
    def __init__(self, address: str) -> None:
        self.setup: Any = None
        self.backends: list[str] = []
        self.home = None if address else (str(Path.cwd()), str(Path(__file__).parents[2]))
        self._address = address
        self._events = os.fdopen(os.dup(1), "wb")
        self._emitting, self._exiting = threading.Lock(), threading.Lock()
        self._folder = ""
        self._connected = False
        self._silent_ticks = 0
        self._starved = starved_seconds(os.getpid())
        self._monitors: dict[str, NodeMonitor] = {}
        self._monitor_tasks: dict[str, tuple[NodeMonitor, asyncio.Task[None]]] = {}

    async def serve(self, setup: PoolSetup, commands: Iterator[PoolCommand]) -> None:
        loop, self._folder = asyncio.get_running_loop(), setup.folder
        threading.Thread(target=self._read_commands, args=(commands, loop), daemon=True).start()
        threading.Thread(target=self._monitor_head, daemon=True).start()
        self.backends = setup.backends
        os.chdir("/")  # Ray puts this folder on every worker's `sys.path`.
        local = None
        if self._address:
            self._connect()
        else:  # This machine is probed while Ray starts.
            local = ThreadPoolExecutor(1).submit(_this_machine, setup)
            self._start_private_ray()
        self._connected, self._silent_ticks = True, 0
        ray.cloudpickle.register_pickle_by_value(actors)
        self._probe, self._worker = ray.remote(actors.NodeProbe), ray.remote(actors.WorkerActor)
        self.setup = ray.put(msgpack.encode((setup.kernels, setup.settings, setup.early_server)))
        await self._follow_nodes(local)

    def emit(self, event: PoolEvent) -> None:
        with self._emitting, suppress(BrokenPipeError):
            self._events.write(frame(event))
            self._events.flush()

    def start_probe(self, node: RayNode) -> Actor:
        return self._probe.options(**_on(node), max_restarts=-1).remote()

    def start_worker(self, node: RayNode, resource: str | None) -> Actor:
        return self._worker.options(**_on(node, resource)).remote()

    def start_holder(self, node: RayNode, resource: str) -> Actor:
        return self._probe.options(**_on(node, resource)).remote()

    def assigned(self, actor: Actor, resource: str) -> Any:
        """The ids of the cards that an actor holds; none if Ray knows no ids of that resource."""
        return actor.__ray_call__.remote(
            lambda _: ray.get_runtime_context().get_accelerator_ids().get(resource, [])
        )

    def kill(self, actor: Actor | None) -> None:
        if actor is not None:
            with suppress(Exception):
                ray.kill(actor)

    def explain(self, error: Exception) -> str:
        """One line about an actor's error, since Ray's own messages run to pages."""
        if isinstance(error, exceptions.RayTaskError):
            return _first_line(error.cause)
        if isinstance(error, exceptions.OutOfMemoryError):
            return "Ray killed it because its node ran short of memory"
        if isinstance(error, exceptions.RayError):
            return "its process died"
        return _first_line(error)

    def explain_failure(self, error: Exception) -> str:
        if self._connected:
            return f"the cluster was lost ({type(error).__name__})"
        if not self._address:
            return f"a local Ray does not start: {_first_line(error)}. --no-ray works without it"
        causes = (error, error.__cause__, error.__context__)
        if any(isinstance(cause, exceptions.AuthenticationError) for cause in causes):
            return f"the cluster at {self._address} needs another token: {TOKEN_ADVICE}"
        return self._unreachable(_first_line(error))

    def exit(self) -> NoReturn:
        """Ends the relay, from any thread. Ray's own shutdown is slow, and waits for dead nodes."""
        with self._exiting:
            try:
                if self._connected:
                    closing = threading.Thread(target=self._close_workers, daemon=True)
                    closing.start()
                    closing.join(CLOSE_SECONDS)
                if self._folder:
                    end_descendants()
                    shutil.rmtree(self._folder, ignore_errors=True)
            finally:
                os._exit(0)

    def _close_workers(self) -> None:
        monitors = list(self._monitors.values())
        closing = [actor.close.remote() for m in monitors for actor in list(m.workers.values())]
        ray.wait(closing, num_returns=len(closing), timeout=CLOSE_SECONDS)

    def _connect(self) -> None:
        if why := why_unreachable(self._address):
            raise ConnectionError(why)
        ray.init(address=self._address, log_to_driver=False, logging_level=logging.WARNING)

    def _start_private_ray(self) -> None:
        node = ray._private.node.Node
        if not hasattr(node, "start_api_server"):
            raise RuntimeError(f"Ray {ray.__version__} cannot be kept on loopback; install 2.61")
        # Even with no dashboard, that server probes cloud metadata addresses. The monitors serve
        # autoscaling and workers' logs, and would only compete with our start.
        for unwanted in ("start_api_server", "start_monitor", "start_log_monitor"):
            setattr(node, unwanted, lambda *_, **__: None)
        self._agents_port = _leave_out_agents()
        adopt_orphans()
        ray.init(
            address="local",
            include_dashboard=False,
            num_cpus=hardware.usable_cores(),
            resources={"TPU": 0},  # Looking for TPUs asks a metadata server too.
            log_to_driver=False,
            logging_level=logging.WARNING,
            _temp_dir=self._folder,
        )

    async def _follow_nodes(self, local: Future[NodeDescription] | None) -> None:
        if local:
            self._add_private_node(await asyncio.wrap_future(local))
        else:
            self._update(ray.nodes())
        discovery = asyncio.create_task(self._announce_discovery())
        while True:
            await asyncio.sleep(TICK_SECONDS)
            nodes = await asyncio.to_thread(ray.nodes)
            self._silent_ticks = 0
            if not local:
                self._update(nodes)
            for task in (discovery, *(task for _, task in self._monitor_tasks.values())):
                if task.done():
                    task.result()  # Raises what it raised.

    def _add_private_node(self, description: NodeDescription) -> None:
        (node,) = ray.nodes()
        name = description.report.node
        self._monitors[name] = NodeMonitor(self, node, name, private=True)
        self._monitors[name].found(description)

    def _update(self, nodes: list[RayNode]) -> None:
        alive = {node["NodeID"]: node for node in nodes if node["Alive"]}
        for gone in self._monitor_tasks.keys() - alive.keys():
            monitor, task = self._monitor_tasks.pop(gone)
            task.cancel()
            monitor.lost("it left the cluster")
            del self._monitors[monitor.name]
        # Nodes of one host get the same numbers in every run, for as long as they live.
        for key in sorted(alive.keys() - self._monitor_tasks.keys()):
            name = node_name(alive[key], taken=self._monitors)
            self._monitors[name] = monitor = NodeMonitor(self, alive[key], name)
            self._monitor_tasks[key] = monitor, asyncio.create_task(monitor.run())

    async def _announce_discovery(self) -> None:
        first = list(self._monitors.values())
        while not all(monitor.discovered for monitor in first):
            await asyncio.sleep(DISCOVERY_POLL_SECONDS)
        self.emit(DiscoveryDone())

    def _read_commands(
        self, commands: Iterator[PoolCommand], loop: asyncio.AbstractEventLoop
    ) -> None:
        try:
            for command in commands:
                loop.call_soon_threadsafe(self._dispatch, command)
        finally:
            self.exit()  # The run is over, or the driver has died.

    def _dispatch(self, command: PoolCommand) -> None:
        if not isinstance(command, PoolSetup) and (
            monitor := self._monitors.get(command.device.node)
        ):
            match command:
                case StartWorker(device):
                    monitor.start_worker(device)
                case Submit(device, job):
                    monitor.submit(device, bytes(job))

    def _monitor_head(self) -> None:
        """Gives up on a silent head. It has its own thread, since calls to such a head block."""
        while self._silent_ticks < self._allowed_silence():
            time.sleep(TICK_SECONDS)
            self._silent_ticks += 1
        silence = f"no answer for {self._silent_ticks * TICK_SECONDS:.0f} s"
        if self._connected:
            self.emit(PoolLost(f"the cluster's head was lost: {silence}"))
        else:
            self.emit(PoolLost(self.explain_failure(TimeoutError(silence))))
        self.exit()

    def _allowed_silence(self) -> float:
        if not self._address:
            return LOCAL_TICKS
        if self._connected:
            return SILENT_HEAD_TICKS
        # Time that other processes took from us is not the cluster's delay.
        return CONNECT_TICKS + (starved_seconds(os.getpid()) - self._starved) / TICK_SECONDS

    def _unreachable(self, why: str) -> str:
        return (
            f"cannot join the Ray cluster at {self._address}: {why}. Check that the head is up at "
            "that address and port, and that this machine is one of its nodes. Without --address "
            "and RAY_ADDRESS, the run stays on this machine"
        )


def _this_machine(setup: PoolSetup) -> NodeDescription:
    if setup.node:  # Kinds of device matter only where their resources are claimed.
        return NodeDescription(setup.node, {}, {})
    answer = actors.NodeProbe().describe(socket.gethostname(), setup.backends)
    return msgpack.decode(answer, type=NodeDescription)


def _leave_out_agents() -> socket.socket:
    """The raylet's two agents serve metrics and runtime environments, which a private Ray lacks.

    They are a third of its start. It insists on processes, so it gets ones that end when it does.
    Returns the socket that holds the absent agent's port.
    """
    services, held = ray._private.services, socket.socket()
    held.bind(("127.0.0.1", 0))
    flags = {"--runtime_env_agent_port": held.getsockname()[1]}
    flags |= dict.fromkeys(("--dashboard_agent_command", "--runtime_env_agent_command"), "cat")
    unused = "--metrics-agent-port", "--metrics_export_port", "--dashboard_agent_listen_port"
    flags |= dict.fromkeys(unused, -1)
    start = services.start_ray_process

    def without_agents(command: list[str], process_type: str, **options: Any) -> Any:
        if process_type == "raylet":  # Of a flag that is given twice, the last counts.
            command = [*command, *(f"{flag}={value}" for flag, value in flags.items())]
        return start(command, process_type, **options)

    services.start_ray_process = without_agents
    return held


def _on(node: RayNode, resource: str | None = None) -> dict[str, Any]:
    placement = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
    held = _BUILT_IN_RESOURCES.get(resource, {"resources": {resource: 1}})
    # A second thread answers pings while the first is in a call.
    return {"scheduling_strategy": placement, "num_cpus": 0, "max_concurrency": 2} | held


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
