"""Workers share a node's memory, and a card's."""

from workers.model.device import Device
from workers.system.shares import with_shares

DEVICES = [
    *(Device("a", "cpu", index, "core", 0) for index in range(4)),
    Device("a", "cuda", 0, "card", 80, card="one"),
    Device("a", "cuda", 1, "card", 80, card="two"),
    Device("a", "opencl", 0, "card", 80, card="one"),
    Device("a", "opencl", 1, "cores", 80),
]


def shares(*kinds):
    shared = with_shares(DEVICES, kinds, 1500)
    return [(d.memory, d.host_share) for d in shared[3:] if d.kind in ("cpu", *kinds)]


def test_only_devices_that_will_work_take_a_share():
    assert shares() == [(300, 300)]
    assert shares("cuda") == [(150, 150), (80, 300), (80, 300)]


def test_two_workers_on_one_card_have_half_each():
    assert shares("cuda", "opencl") == [(150, 150), (40, 200), (80, 200), (40, 200), (80, 150)]
