"""A node's name and devices, from what Ray says of it."""

import pytest
from msgspec.structs import replace

from orchestrator.errors import UsageError
from orchestrator.pools.addresses import ray_environment
from orchestrator.pools.node_monitor import as_offered, card_index, claim_of, node_name
from tests.orchestrator.run.scripted import node
from workers.backends import find_kind
from workers.model.device import Device


def test_a_node_offers_what_ray_was_told_under_its_label():
    report = node("a", cores=8, cards=["NVIDIA H100"] * 4)
    kinds = {device.kind: find_kind(device.kind) for device in report.devices}
    told = {"Resources": {"CPU": 2.0, "GPU": 1.0}, "Labels": {"device-model": "H100-sxm"}}
    offered = [(device.name, device.model) for device in as_offered(report, kinds, told).devices]
    assert offered == [("cpu:0", "Zen"), ("cpu:1", "Zen"), ("cuda:0", "H100-sxm")]
    assert as_offered(report, kinds, {"Resources": {}}).devices == ()
    assert (card_index("3", "5,3"), card_index("1", "")) == (1, 1)


def _with_cards(**cards):
    """A node with a core and, for each kind, a device on each of these cards."""
    report = node("a")
    more = (
        Device("a", kind, index, "model", 1, card=card)
        for kind, names in cards.items()
        for index, card in enumerate(names)
    )
    report = replace(report, devices=(*report.devices, *more))
    return report, {device.kind: find_kind(device.kind) for device in report.devices}


@pytest.mark.parametrize(
    ("cards", "positions", "with_one_gpu"),
    [
        ({"cuda": ["a", "b"], "opencl": ["", "b", "a", "built-in"]}, [None, 1, 0, None], [0, 2, 3]),
        ({"opencl": ["", "a", "b"]}, [None, 0, 1], [0, 1]),
    ],
)
def test_an_opencl_card_is_one_of_rays_gpus(cards, positions, with_one_gpu):
    report, kinds = _with_cards(**cards)
    claims = [claim_of(d, report, kinds) for d in report.devices if d.kind == "opencl"]
    assert claims == [None if at is None else ("GPU", at) for at in positions]
    offered = as_offered(report, kinds, {"Resources": {"CPU": 1, "GPU": 1}}).devices
    assert sorted(device.index for device in offered if device.kind == "opencl") == with_one_gpu


def test_a_ray_client_address_is_refused_with_what_to_use():
    with pytest.raises(UsageError, match=r"Ray Client address.*HOST:6379"):
        ray_environment("ray://127.0.0.1:10001")


def test_nodes_of_one_host_get_different_names():
    entry = {"NodeName": "10.0.0.1", "NodeManagerAddress": "10.0.0.1", "NodeManagerHostname": "box"}
    assert [node_name(entry, taken) for taken in ([], ["box"])] == ["box", "box-2"]
