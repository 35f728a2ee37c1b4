"""Placement: which devices can run a kernel, how they are grouped into slots, and why none can."""

from collections.abc import Collection
from itertools import chain
from typing import Literal, NamedTuple

from msgspec.structs import replace

from workers.backends import emulators_of, find_backend, find_kind, required_features
from workers.model.device import Device, Emulator, NodeReport
from workers.model.kernel import Kernel

Spread = Literal["model", "any", "each"]
ANY_SLOT = "any"
BUILT_ONLY = "built only"
INTERPRETED = "interpreted"
EMULATED = "emulated"


class DeviceNeeds(NamedTuple):
    """All that a kernel asks of a device before any case is looked at."""

    backend: str
    kinds: tuple[str, ...]
    features: frozenset[str] = frozenset()
    tools: tuple[str | None, ...] = (None,)
    emulator: Emulator | None = None
    """What the cores that meet these needs stand in for."""

    @property
    def probes(self) -> list[str]:
        """The names under which a node's report says what is missing or broken."""
        return [f"{self.backend}:{tool}" if tool else self.backend for tool in self.tools]


class DeviceGroup(NamedTuple):
    """The devices of one slot that meet a kernel's needs. Any of them may take any of its cases."""

    needs: DeviceNeeds
    slot: str


def device_needs(kernel: Kernel, note: str | None = None, slot: str = "") -> DeviceNeeds:
    """What a kernel needs. With a `note`, what a CPU needs to build, interpret or emulate it."""
    backend = find_backend(kernel.backend)
    if note == EMULATED:
        return emulator_needs(kernel, next(e for e in emulators_of(kernel) if e.model == slot))
    kinds = ("cpu",) if note else backend.runs_on
    required = frozenset() if note == BUILT_ONLY else required_features(kernel)
    tools = backend.tools(replace(kernel, sanitize=False) if note else kernel)
    return DeviceNeeds(kernel.backend, kinds, required, tools)


def emulator_needs(kernel: Kernel, emulator: Emulator) -> DeviceNeeds:
    plain = replace(kernel, sanitize=False, coverage=False)
    tools = find_backend(kernel.backend).emulator_tools(emulator.name, plain)
    return DeviceNeeds(kernel.backend, ("cpu",), tools=tools, emulator=emulator)


def probes_of(kernel: Kernel) -> set[str]:
    """All that the nodes must be asked about for this kernel."""
    every = [device_needs(kernel), *(emulator_needs(kernel, e) for e in emulators_of(kernel))]
    return {name for needs in every for name in needs.probes}


def why_unsanitized(kernel: Kernel, note: str | None) -> str | None:
    """Why `sanitize` has no effect on a target with this note."""
    why = find_backend(kernel.backend).cannot_sanitize(kernel)
    return why or (note and "a sanitizer needs the real device")


def device_label(device: Device) -> str:
    return f"{device.node}/{device.name}"


def same_hardware(one: Device, other: Device) -> bool:
    """Whether the two are one device. A node's cores count as one, as workers are not pinned."""
    return one == other or (one.node == other.node and one.kind == other.kind == "cpu")


class Hardware:
    """The nodes that are up now, and their devices."""

    def __init__(self, spread: Spread) -> None:
        self.spread = spread
        self.nodes: dict[str, NodeReport] = {}
        self._slots: dict[DeviceNeeds, dict[str, list[Device]]] = {}
        self._able: dict[DeviceNeeds, dict[str, dict[Device, None]]] = {}

    @property
    def has_devices(self) -> bool:
        return any(report.devices for report in self.nodes.values())

    def add(self, report: NodeReport) -> None:
        self.nodes[report.node] = report
        self._slots.clear()

    def remove_node(self, node: str) -> None:
        self.nodes.pop(node, None)
        self._slots.clear()

    def remove_device(self, device: Device) -> None:
        if report := self.nodes.get(device.node):
            self.add(replace(report, devices=tuple(d for d in report.devices if d != device)))

    def devices(self, needs: DeviceNeeds) -> list[Device]:
        """The devices that meet the needs, interleaved by node so few workers span a cluster."""
        able = [
            device
            for report in self.nodes.values()
            if not any(name in report.missing or name in report.broken for name in needs.probes)
            for device in report.devices
            if device.kind in needs.kinds and needs.features <= _features(device, needs)
        ]
        return sorted(able, key=lambda device: (device.index, device.node))

    def slots(self, needs: DeviceNeeds) -> dict[str, list[Device]]:
        """Those devices grouped as `--spread` says. Each case runs once in each group, or slot."""
        if needs not in self._slots:
            slots: dict[str, list[Device]] = {}
            for device in self.devices(needs):
                slot = needs.emulator.model if needs.emulator else self._slot_of(device)
                slots.setdefault(slot, []).append(device)
            self._slots[needs] = dict(sorted(slots.items()))
            self._able[needs] = {}
            for device in chain(*slots.values()):
                self._able[needs].setdefault(device.model, {})[device] = None
        return self._slots[needs]

    def able(self, needs: DeviceNeeds, model: str) -> Collection[Device]:
        """That model's devices in all those slots. It is quick to ask whether one is among them."""
        self.slots(needs)
        return self._able[needs].get(model, {})

    def at(self, group: DeviceGroup) -> list[Device]:
        return self.slots(group.needs).get(group.slot, [])

    def emulated_slots(self, kernel: Kernel) -> list[str]:
        """One for each emulator that is asked for, whatever `--spread` says."""
        every = (emulator_needs(kernel, each) for each in emulators_of(kernel))
        return [slot for needs in every for slot in self.slots(needs)]

    def absent_emulators(self, kernel: Kernel) -> list[str]:
        """For each emulator that is asked for and that no node can run, what to install."""
        reasons = []
        for emulator in emulators_of(kernel):
            if not self.slots(needs := emulator_needs(kernel, emulator)):
                nodes = self.nodes.values()
                faults = (_first(each.broken | each.missing, needs) for each in nodes)
                why = next(filter(None, faults), None) or self.why_not(needs)
                reasons.append(
                    f"{kernel.backend} kernels cannot be emulated as {emulator.name}: {why}"
                )
        return list(dict.fromkeys(reasons))

    def cpu_fallback(self, kernel: Kernel) -> str | None:
        """`BUILT_ONLY` or `INTERPRETED`, if a CPU must take over for a kind of device that is
        absent, or that the back end cannot use.
        """
        backend = find_backend(kernel.backend)
        if backend.without_device == "skip":
            return None
        slots = self.slots(DeviceNeeds(backend.name, backend.runs_on)).values()
        devices = (device for slot in slots for device in slot)
        if any(not self.nodes[d.node].cannot_use(backend.name, d.kind) for d in devices):
            return None
        return BUILT_ONLY if backend.without_device == "build" else INTERPRETED

    def why_not(self, needs: DeviceNeeds) -> str:
        """Why no device meets the needs, and what to install."""
        if others := self.devices(needs._replace(features=frozenset())):
            lacking = min((needs.features - _features(device, needs) for device in others), key=len)
            return f"requires {', '.join(sorted(lacking))}, which no device has"
        usable = False
        reasons = []
        for report in self.nodes.values():
            if fault := _first(report.broken, needs):
                return f"the {needs.backend} back end is broken on {report.node}: {fault}"
            if advice := _first(report.missing, needs):
                reasons.append(f"the {needs.backend} back end is not installed: {advice}")
            elif report.devices:
                usable = True
        if reasons and not usable:
            return reasons[0]
        return find_kind(needs.kinds[0]).advice or f"no {needs.kinds[0]} device was found"

    def _slot_of(self, device: Device) -> str:
        if self.spread == "any":
            return ANY_SLOT
        return device.model if self.spread == "model" else device_label(device)


def _first(findings: dict[str, str], needs: DeviceNeeds) -> str | None:
    return next(filter(None, map(findings.get, needs.probes)), None)


def _features(device: Device, needs: DeviceNeeds) -> set[str]:
    return {name.lower() for name in device.features} if needs.features else set()
