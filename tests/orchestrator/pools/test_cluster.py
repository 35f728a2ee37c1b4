"""Faults on a real Ray cluster of three nodes. Each run must end as a quiet one does."""

import itertools
import signal

import pytest

from orchestrator.store import Store
from tests.orchestrator.pools.cluster import Cluster
from tests.orchestrator.run.running import GATED_FROM, QUIET, outcomes, running, write_gated_suite
from tests.support import is_gone, run_suite, wait_for

NAMES = (f"node{number}" for number in itertools.count(1))


@pytest.fixture(scope="module")
def shared_cluster():
    cluster = Cluster()
    try:
        cluster.add("head")
        yield cluster
    finally:
        cluster.close()


@pytest.fixture
def cluster(shared_cluster, tmp_path):
    """With three living nodes, whatever the last test did."""
    while len(shared_cluster.nodes) < 3:
        shared_cluster.add(next(NAMES))
    write_gated_suite(tmp_path)
    return shared_cluster


def run_on(cluster, folder, *flags):
    flags = ("--address", cluster.address, "--effort", "quick", *flags)
    return running(folder, *flags, env=cluster.env)


def assert_as_if_quiet(finished):
    assert outcomes(finished.results) == QUIET, finished.text
    assert finished.status == 1
    for noise in ("raylet", "Traceback", "ActorDiedError", "ActorUnavailableError", "gcs"):
        assert noise not in finished.text


def last_node(cluster):
    return cluster.nodes.popitem()[1]


def test_a_killed_worker_and_an_added_node_change_no_result(cluster, tmp_path):
    with run_on(cluster, tmp_path) as run:
        run.wait_at_gate(*cluster.nodes)
        (worker,) = cluster.nodes["head"].workers()
        worker.kill()
        run.wait_for(lambda: "worker head/cpu:0 was replaced" in run.text)
        added = cluster.add(next(NAMES))
        run.wait_at_gate(added.name)
        run.open_gate()
        finished = run.finish()
    assert_as_if_quiet(finished)
    assert {result["node"] for result in finished.results} == set(cluster.nodes)


@pytest.mark.slow
def test_a_killed_node_and_a_frozen_node_change_no_result(cluster, tmp_path):
    with run_on(cluster, tmp_path) as run:
        run.wait_at_gate(*cluster.nodes)
        killed, frozen = last_node(cluster), last_node(cluster)
        killed.kill()
        frozen.signal(signal.SIGSTOP)
        try:
            run.open_gate()
            finished = run.finish()
        finally:
            frozen.kill()
    assert_as_if_quiet(finished)
    assert f"node {killed.name} was lost" in finished.text
    assert f"node {frozen.name} was lost" in finished.text


@pytest.mark.slow
def test_a_killed_driver_leaves_no_worker_and_resumes(cluster, tmp_path):
    with run_on(cluster, tmp_path) as run:
        run.wait_at_gate(*cluster.nodes)
        run.wait_for(lambda: Store(tmp_path / ".orchestrate").open().counts().total())
        workers = [worker for node in cluster.nodes.values() for worker in node.workers()]
        assert len(workers) == len(cluster.nodes)
        left = [*run.descendants(), *workers]
        left += [child for worker in workers for child in worker.children(recursive=True)]
        run.process.kill()
        wait_for(lambda: all(map(is_gone, left)))
        run.open_gate()
    stored = Store(tmp_path / ".orchestrate").open().counts().total()
    assert 0 < stored < GATED_FROM
    flags = "--resume", "--address", cluster.address, "-j", "1"
    assert_as_if_quiet(run_suite(tmp_path, "suite.toml", *flags, ray=True, env=cluster.env))


def test_a_wrong_token_says_what_to_set(cluster, tmp_path):
    env = cluster.env | {"RAY_AUTH_TOKEN": "not-the-token", "RAY_ADDRESS": cluster.address}
    finished = run_suite(tmp_path, "suite.toml", ray=True, env=env)
    assert finished.status == 3
    assert "needs another token" in finished.text and "RAY_AUTH_TOKEN" in finished.text
    assert "not-the-token" not in finished.text and "Traceback" not in finished.text
