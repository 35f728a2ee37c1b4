"""Divides a node's memory, and each card's, among the workers that use it."""

from collections.abc import Collection, Sequence

from msgspec.structs import replace

from workers.model.device import CPU, Device

MEMORY_SHARE = 0.8
"""The part of a node's memory that is divided among its workers."""


def with_shares(devices: Sequence[Device], kinds: Collection[str], memory: int) -> list[Device]:
    """The devices with their shares. Only cores, and devices of these `kinds`, will have workers.

    The workers of cards get half of the node's `memory` between them: they are few beside the
    cores, and hold the references of the largest cases.
    """
    working = [device for device in devices if device.kind in (CPU.name, *kinds)]
    cards = sum(bool(device.card) for device in working)
    part = memory * MEMORY_SHARE / (2 if cards else 1)
    cores = sum(device.kind == CPU.name for device in devices)  # Other devices run on them too.

    def shared(device: Device) -> Device:
        host = int(part / max(cards if device.card else cores, 1))
        if device.kind == CPU.name:
            return replace(device, memory=host)
        users = {other.kind for other in working if device.card and other.card == device.card}
        return replace(device, memory=device.memory // max(len(users), 1), host_memory=host)

    return list(map(shared, devices))
