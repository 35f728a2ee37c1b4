"""A pool's nodes with their devices and back ends, for `orchestrate devices`."""

import sys
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

import msgspec

from orchestrator.errors import OrchestrateError
from orchestrator.pools.base import DiscoveryDone, NodeFound, Pool, PoolLost, PoolNotice, PoolSetup
from orchestrator.reports.console import open_console, print_tables
from orchestrator.reports.text import Field, Table, one_line
from orchestrator.run.placement import DeviceNeeds, Hardware
from workers.backends import all_backends, backend_names, find_backend, find_kind
from workers.model.device import Device, NodeReport
from workers.model.job import Settings

_CPU_FALLBACKS = {"build": "kernels are built only; ", "interpret": "kernels are interpreted; "}


class Inventory(NamedTuple):
    nodes: list[NodeReport]
    remarks: list[str]


def take_inventory(pool: Pool) -> Inventory:
    found = Inventory([], [])
    tools = [name for needs in _emulator_needs().values() for name in needs.probes]
    tools += _optional_tools().values()
    pool.start(PoolSetup([], Settings(), list(dict.fromkeys([*backend_names(), *tools]))))
    while True:
        for event in pool.poll(1.0):
            match event:
                case NodeFound(report):
                    found.nodes.append(report)
                case PoolNotice(text):
                    found.remarks.append(text)
                case PoolLost(why):
                    raise OrchestrateError(why)
                case DiscoveryDone():
                    found.nodes.sort(key=attrgetter("node"))
                    return found


def print_inventory(inventory: Inventory, as_json: bool) -> None:
    if as_json:
        for node in inventory.nodes:
            print(msgspec.json.encode(node, order="deterministic").decode())
    else:
        nodes = [node for node in inventory.nodes if node.devices]
        parts = _devices, _backends, _emulators, _checking_tools
        tables = [table(node) for node in nodes for table in parts]
        print_tables(open_console(), tables)
    empty = [f"node {node.node} offers no device" for node in inventory.nodes if not node.devices]
    faults = [f"node {n.node}: {n.card_fault}" for n in inventory.nodes if n.card_fault]
    for remark in (*inventory.remarks, *faults, *empty):
        print(one_line(remark), file=sys.stderr)


def _devices(node: NodeReport) -> Table:
    rows = []
    for _, group in groupby(node.devices, attrgetter("kind", "model", "memory", "features")):
        alike = list(group)
        first = alike[0]
        prefixes = find_kind(first.kind).listed_features
        features = sorted(name for name in first.features if name.startswith(prefixes))
        if first.flushes:
            features.append(f"(flushes subnormals of {', '.join(sorted(first.flushes))})")
        texts = _span(alike), first.model, f"{first.memory / 2**30:.1f} GiB", " ".join(features)
        rows.append([Field(one_line(text)) for text in texts])
    versions = ", ".join(f"{name} {version}" for name, version in node.versions.items())
    header = ["device", "model", "memory each", "features"]
    return Table(f"Devices of {one_line(node.node)}", header, rows, one_line(versions))


def _span(devices: list[Device]) -> str:
    return devices[0].name + (f"-{devices[-1].index}" if len(devices) > 1 else "")


def _backends(node: NodeReport) -> Table:
    rows = [[Field(one_line(name)), *_state(node, name)] for name in backend_names()]
    return Table(f"Back ends of {one_line(node.node)}", ["back end", "state", ""], rows)


def _emulator_needs() -> dict[tuple[str, str], DeviceNeeds]:
    return {
        (name, backend): DeviceNeeds(backend, ("cpu",), tools=each.emulator_tools(name, None))
        for backend, each in all_backends().items()
        for name in each.emulates
    }


def _emulators(node: NodeReport) -> Table:
    rows = []
    for (name, backend), needs in sorted(_emulator_needs().items()):
        broken = [node.broken[probe] for probe in needs.probes if probe in node.broken]
        missing = [node.missing[probe] for probe in needs.probes if probe in node.missing]
        state = Field("broken", "error") if broken else Field("ready", "pass")
        if missing and not broken:
            is_partial = needs.probes[0] not in node.missing
            state = Field("partly installed" if is_partial else "not installed", "skip")
        advice = Field(one_line("; ".join(dict.fromkeys([*broken, *missing]))))
        rows.append([Field(one_line(name)), Field(one_line(backend)), state, advice])
    return Table(
        f"Emulators of {one_line(node.node)}", ["--emulate", "back end", "state", ""], rows
    )


def _optional_tools() -> dict[tuple[str, str], str]:
    """The probe for each flag and back end."""
    return {
        (flag, backend): f"{backend}:{tool}"
        for backend, each in all_backends().items()
        for flag, tool in each.optional_tools.items()
    }


def _checking_tools(node: NodeReport) -> Table:
    rows = []
    for (flag, backend), probe in sorted(_optional_tools().items()):
        # Such a tool is probed only where it is asked for, so its absence counts as broken.
        faults = node.missing | node.broken
        advice = faults.get(probe) or faults.get(backend) or ""
        state = Field("not installed", "skip") if advice else Field("ready", "pass")
        rows.append([Field(flag), Field(one_line(backend)), state, Field(one_line(advice))])
    return Table(
        f"Checking tools of {one_line(node.node)}", ["flag", "back end", "state", ""], rows
    )


def _state(node: NodeReport, name: str) -> tuple[Field, Field]:
    if name in node.broken:
        return Field("broken", "error"), Field(one_line(node.broken[name]))
    if name in node.missing:
        return Field("not installed", "skip"), Field(one_line(node.missing[name]))
    hardware, backend = Hardware("model"), find_backend(name)
    hardware.add(node)
    needs = DeviceNeeds(name, backend.runs_on)
    devices = hardware.devices(needs)
    obstacles = dict.fromkeys(filter(None, (node.cannot_use(name, d.kind) for d in devices)))
    if models := sorted({d.model for d in devices if not node.cannot_use(name, d.kind)}):
        return Field("ready", "pass"), Field(one_line("; ".join([", ".join(models), *obstacles])))
    fallback = _CPU_FALLBACKS.get(backend.without_device, "")
    why = "; ".join(obstacles) or hardware.why_not(needs)
    return Field("no device", "skip"), Field(one_line(fallback + why))
