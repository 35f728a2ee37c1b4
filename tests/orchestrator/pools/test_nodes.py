"""A node's name and devices, from what Ray says of it."""

from orchestrator.pools.node_monitor import as_offered, card_index, node_name
from tests.orchestrator.run.scripted import node
from workers.backends import find_kind


def test_a_node_offers_what_ray_was_told_under_its_label():
    report = node("a", cores=8, cards=["NVIDIA H100"] * 4)
    kinds = {device.kind: find_kind(device.kind) for device in report.devices}
    told = {"Resources": {"CPU": 2.0, "GPU": 1.0}, "Labels": {"device-model": "H100-sxm"}}
    offered = [(device.name, device.model) for device in as_offered(report, kinds, told).devices]
    assert offered == [("cpu:0", "Zen"), ("cpu:1", "Zen"), ("cuda:0", "H100-sxm")]
    assert as_offered(report, kinds, {"Resources": {}}).devices == ()
    assert (card_index("3", "5,3"), card_index("1", "")) == (1, 1)


def test_nodes_of_one_host_get_different_names():
    entry = {"NodeName": "10.0.0.1", "NodeManagerAddress": "10.0.0.1", "NodeManagerHostname": "box"}
    assert [node_name(entry, taken) for taken in ([], ["box"])] == ["box", "box-2"]
