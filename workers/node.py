"""What a node has: its devices, and which back ends are missing or broken on it."""

import os
import platform
import signal
import subprocess
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from msgspec import DecodeError, Struct, msgpack

from workers import __version__
from workers.backends import find_backend
from workers.backends.cuda.gpus import find_gpus, may_have_gpus
from workers.model.device import Device, NodeReport
from workers.model.text import encodable
from workers.sandbox.spawning import python_command
from workers.system import hardware
from workers.system.deadlines import run_until
from workers.system.environment import ONE_BLAS_THREAD, without_secrets
from workers.system.linux import die_with_parent
from workers.system.shares import with_shares
from workers.system.tracebacks import error_line

GPUS = ""
"""Stands for a back end's name in the probe for GPUs, which belong to no one back end."""
PROBE_SECONDS = 120.0


class ProbeResult(Struct, frozen=True):
    missing: str | None = None
    broken: str | None = None
    devices: list[Device] = []
    versions: dict[str, str] = {}
    runs_on: tuple[str, ...] = ()
    unusable: dict[str, str] = {}


def describe_node(node: str, backends: Sequence[str]) -> NodeReport:
    """Lists the node's cores and GPUs, and probes these back ends for their state and devices.

    `BACKEND:TOOL` probes one of a back end's `tools`.
    """
    names = list(dict.fromkeys([*backends, *([GPUS] if may_have_gpus() else [])]))
    with ThreadPoolExecutor(len(names) or 1) as threads:
        results = threads.map(lambda name: _probe_backend(name, node), names)
    found = dict(zip(names, results, strict=True))
    devices = {device.name: device for device in cpu_devices(node)}
    versions = {"python": platform.python_version()}
    for findings in found.values():
        versions |= findings.versions
        for device in findings.devices:  # Several back ends may find one card.
            devices.setdefault(device.name, device)
    card_fault = found.pop(GPUS, ProbeResult()).broken
    missing = {name: each.missing for name, each in found.items() if each.missing}
    broken = {name: each.broken for name, each in found.items() if each.broken}
    unusable = {name: each.unusable for name, each in found.items() if each.unusable}
    kinds = {kind for each in found.values() for kind in each.runs_on}
    shared = tuple(with_shares(list(devices.values()), kinds, hardware.usable_memory()))
    return NodeReport(node, __version__, shared, missing, broken, versions, unusable, card_fault)


def cpu_devices(node: str) -> list[Device]:
    model, features = hardware.describe_cpu()
    cores = [Device(node, "cpu", at, model, 0, features) for at in range(hardware.usable_cores())]
    return with_shares(cores, (), hardware.usable_memory())


def _probe_backend(name: str, node: str) -> ProbeResult:
    if name == GPUS:
        return _probe_in_subprocess(name, node)
    name, _, tool = name.partition(":")
    try:
        backend = find_backend(name)
        missing = backend.missing_tool(tool) if tool else backend.missing()
        if tool and not missing:
            return ProbeResult(broken=backend.test_tool(tool))
    except KeyError:
        return ProbeResult(missing=f"install the package that provides the back end `{name}`")
    except Exception as error:
        return ProbeResult(broken=f"it cannot be loaded: {error!r}")
    if missing:
        return ProbeResult(missing=missing)
    return _probe_in_subprocess(name, node) if backend.loads_driver else _probe(name, node)


def _probe(name: str, node: str) -> ProbeResult:
    try:
        if name == GPUS:
            return ProbeResult(devices=find_gpus(node))
        backend = find_backend(name)
        if broken := backend.self_test():
            return ProbeResult(broken=broken)
        return ProbeResult(
            devices=backend.find_devices(node),
            versions=backend.versions(),
            runs_on=backend.runs_on,
            unusable={kind: why for kind in backend.runs_on if (why := backend.cannot_use(kind))},
        )
    except Exception as error:
        return ProbeResult(broken=encodable(error_line(error)))


def _probe_in_subprocess(name: str, node: str) -> ProbeResult:
    """Probes in a throwaway process: a driver starts threads, holds its card, and may crash."""
    try:
        command = python_command(__name__, name, node, os.getpid())
        done = run_until(command, PROBE_SECONDS, without_secrets() | ONE_BLAS_THREAD)
        return msgpack.decode(done.stdout, type=ProbeResult)
    except subprocess.TimeoutExpired:
        return ProbeResult(broken=f"looking for its devices took more than {PROBE_SECONDS:.0f} s")
    except DecodeError:
        status = done.returncode
        end = signal.strsignal(-status) if status < 0 else f"status {status}"
        said = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        return ProbeResult(broken=f"looking for its devices ended with {end}. {said}".strip())


def main(name: str, node: str, parent: str) -> None:
    die_with_parent(int(parent))
    with os.fdopen(os.dup(1), "wb") as answer:
        os.dup2(2, 1)  # Drivers print.
        answer.write(msgpack.encode(_probe(name, node)))
    os._exit(0)
