"""What a node says about itself."""

import os

from tests.support import environment, plugin_files, write_files
from workers.node import describe_node

PLUGIN = """
    import os
    from workers.backends.base import Backend
    from workers.model.device import Device

    class Cards(Backend):
        def build(self, request): ...
        def find_devices(self, node):
            print("a driver's chatter")
            return [Device(node, "cuda", 0, f"found by {os.getpid()}", 1)]

    class Crashes(Cards):
        def find_devices(self, node):
            os.abort()

    CARDS, CRASHES = Cards(), Crashes()
"""


def test_a_node_has_a_device_for_each_usable_core():
    report = describe_node("here", ["c", "python"])
    assert 1 <= len(report.devices) <= len(os.sched_getaffinity(0))
    assert all(os.uname().machine in device.features for device in report.devices)
    assert (report.missing, report.broken) == ({}, {})
    assert {"python", "cc", "numpy"} <= report.versions.keys()


def test_a_missing_compiler_differs_from_a_broken_one(monkeypatch):
    monkeypatch.setenv("CC", "no-such-cc")
    assert "no-such-cc" in describe_node("here", ["c"]).broken["c"]
    assert describe_node("here", ["python"]).missing == {}
    monkeypatch.setenv("CC", "false")
    assert "`false`" in describe_node("here", ["c"]).broken["c"]
    monkeypatch.delenv("CC")
    monkeypatch.setenv("PATH", "")
    assert "no C compiler" in describe_node("here", ["c"]).missing["c"]


def test_devices_are_found_in_a_process_that_may_crash(tmp_path, monkeypatch):
    metadata = plugin_files("cards", a="cards:CARDS", b="cards:CARDS", bad="cards:CRASHES")
    write_files(tmp_path, {"cards.py": PLUGIN} | metadata)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", environment(tmp_path)["PYTHONPATH"])
    report = describe_node("here", ["a", "b", "bad", "absent"])
    (card,) = (device for device in report.devices if device.kind == "cuda")
    assert card.model != f"found by {os.getpid()}"
    assert "Aborted" in report.broken["bad"]
    assert list(report.missing) == ["absent"]
