"""A Ray node's name and devices: what it has, cut to what Ray offers, under its labels' names."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from msgspec.structs import replace

from workers.model.device import Device, DeviceKind, NodeReport

MODEL_LABEL = "device-model"
"""Names the model of a node's cards, or of its CPUs if it has none. `KIND-model` names one kind."""

RayNode = Mapping[str, Any]
"""An entry of `ray.nodes()`."""


class NodeDescription(NamedTuple):
    """A probe's answer. It includes the kinds of device, so the relay imports no back end."""

    report: NodeReport
    kinds: dict[str, DeviceKind]
    visible: dict[str, str]
    """For each kind, the value that its selector variable has on the node."""


def node_name(node: RayNode, taken: Collection[str]) -> str:
    """Its `--node-name` or else its host's name, numbered if a living node has that already."""
    named = node["NodeName"] not in ("", node["NodeManagerAddress"])
    name = base = str(node["NodeName"] if named else node["NodeManagerHostname"])
    number = 1
    while name in taken:
        number += 1
        name = f"{base}-{number}"
    return name


def offered(node: RayNode, resource: str) -> int:
    return int(node["Resources"].get(resource, 0))


def as_offered(report: NodeReport, kinds: Mapping[str, DeviceKind], node: RayNode) -> NodeReport:
    """Cuts a node's devices to the resources that Ray offers there, and applies its labels."""
    labels = node.get("Labels") or {}
    cores = [device for device in report.devices if device.kind == "cpu"]
    count = offered(node, "CPU")
    memory = cores[0].memory * len(cores) // max(count, len(cores))
    devices = [replace(cores[0], index=index, memory=memory) for index in range(count)]
    others = [(d, kinds[d.kind].resource) for d in report.devices if d.kind != "cpu"]
    devices += [d for d, resource in others if resource and d.index < offered(node, resource)]
    if not devices:  # A node that offers nothing, as a head often does, is to be left alone.
        return replace(report, devices=(), missing={}, broken={})
    main = next((d.kind for d in devices if kinds[d.kind].resource != "CPU"), "cpu")
    devices += [device for device, resource in others if not resource]

    def labelled(device: Device) -> Device:
        general = labels.get(MODEL_LABEL) if device.kind == main else None
        return replace(device, model=labels.get(f"{device.kind}-model") or general or device.model)

    return replace(report, devices=tuple(map(labelled, devices)))


def card_index(assigned: str, visible: str) -> int:
    """The position of the card that Ray gave an actor, among those that its node shows."""
    names = [name.strip() for name in visible.split(",")]
    return names.index(assigned) if assigned in names else int(assigned)
