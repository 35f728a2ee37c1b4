"""Nodes that see neither the driver's files nor its cache, nor each other's."""

import pytest

from tests.native_trees import STAYING, TRAVELLING, mount_namespace, statuses_of, write_trees
from tests.orchestrator.pools.cluster import Cluster
from tests.support import run_suite

NODES = ("one", "two")


@pytest.fixture
def cluster(tmp_path):
    cluster = Cluster(mount_namespace())
    cluster.env["ORCHESTRATE_CACHE"] = cache = str(tmp_path / "cache")
    try:
        for name in NODES:
            env, labels = {"ORCHESTRATE_CACHE": cache}, {"device-model": name}
            cluster.add(name, hidden=str(tmp_path), env=env, labels=labels)
        yield cluster
    finally:
        cluster.close()


@pytest.mark.slow
def test_every_node_builds_what_the_driver_would(cluster, tmp_path):
    # A kernel fails only if its latest files arrive.
    write_trees(tmp_path, TRAVELLING | {"absolute": STAYING["same_size_and_time"]}, 6)
    write_trees(tmp_path, TRAVELLING | {"absolute": STAYING["same_size_and_time"]}, 7)
    flags = ("--address", cluster.address, "--require", "c:2", "--spread", "model")
    finished = run_suite(tmp_path, "suite.toml", *flags, ray=True, env=cluster.env)

    assert "top.h: No such file" in statuses_of(finished)["absolute"]
    sent = [each for each in finished.results if each["kernel"] != "absolute"]
    found = {(each["kernel"], each["node"], each["status"]) for each in sent}
    assert found == {(name, node, "fail") for name in TRAVELLING for node in NODES}
    assert not (tmp_path / "cache/builds").exists()
