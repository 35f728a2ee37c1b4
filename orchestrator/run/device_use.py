"""Which devices a run launched on: it names the idle cards, and holds the run to `--require`."""

from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from orchestrator.events import Event, ResultsArrived
from orchestrator.run.placement import Hardware
from orchestrator.run.request import Requirement
from workers.backends import find_backend
from workers.model.device import Device
from workers.model.result import Result


class Use(NamedTuple):
    backend: str
    kind: str
    model: str


class DeviceUse:
    """A listener. It goes by device model, since by default a case runs once on each."""

    def __init__(self, hardware: Hardware) -> None:
        self.backends: Collection[str] = ()
        """Those of the run's kernels."""
        self._hardware = hardware
        self._launched: set[Use] = set()
        self._skipped: dict[Use, str] = {}
        """The reason for the first skip."""

    def handle(self, event: Event) -> None:
        if isinstance(event, ResultsArrived) and event.device and not event.device.emulator:
            use = Use(event.target.backend, event.device.kind, event.device.model)
            if use in self._launched:
                return
            if any(map(_was_launched, event.results)):
                self._launched.add(use)
                self._skipped.pop(use, None)
            elif note := next((r.note for r in event.results if r.observed == "skip"), None):
                self._skipped.setdefault(use, note)

    def notices(self) -> Iterator[str]:
        """One for each model of card that stood idle, or that a back end could not use."""
        nodes = self._hardware.nodes.values()
        for node in nodes:
            if node.card_fault:
                yield f"no GPU of {node.node} could be used: {node.card_fault}"
        cards = [device for node in nodes for device in node.devices if device.card]
        used = {(use.kind, use.model) for use in self._launched}
        for model in dict.fromkeys(card.model for card in cards):
            alike = [card for card in cards if card.model == model]
            why = "; ".join(dict.fromkeys(r for card in alike for r in self._obstacles(card)))
            places = {(card.node, card.card) for card in alike}
            # Another back end may know the same card as another kind, and by another name.
            if any((c.kind, c.model) in used and (c.node, c.card) in places for c in cards):
                if why:
                    yield f"some kernels did not run on the GPU ({model}): {why}"
            elif why or self._launched:
                on_cpu = " while the CPU ran the cases" if self._launched else ""
                why = why or "no case of this run was for it"
                yield f"the GPU ({model}) stood idle{on_cpu}: {why}"

    def unmet(self, requirements: Iterable[Requirement]) -> Iterator[str]:
        """For each required device that is there and yet was not tested, why."""
        for each in requirements:
            if each.shortfall(self._hardware, self.backends):
                continue
            if not any(each.covers(use.kind, use.model) for use in self._launched):
                yield f"{each} is not met: nothing was launched on such a device"
            elif idle := {
                use.backend
                for use in self._skipped
                if each.covers(use.kind, use.model) and each.backend in (use.backend, use.kind)
            }:
                names = " and ".join(sorted(idle))
                yield f"{each} is not met: every {names} case on such a device was skipped"

    def _obstacles(self, card: Device) -> Iterator[str]:
        """What kept each back end of the run from launching on this model of card."""
        node = self._hardware.nodes[card.node]
        for name in sorted(self.backends):
            use = Use(name, card.kind, card.model)
            if use in self._launched or card.kind not in find_backend(name).runs_on:
                continue
            if name in node.missing:
                yield f"the {name} back end is not installed: {node.missing[name]}"
            elif name in node.broken:
                yield f"the {name} back end is broken"
            elif why := node.cannot_use(name, card.kind) or self._skipped.get(use):
                yield why


def _was_launched(result: Result) -> bool:
    did_not_build = result.failure is not None and result.failure.check == "build"
    return result.held or (result.observed not in ("skip", "built") and not did_not_build)
