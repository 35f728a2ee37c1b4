"""A real Ray cluster whose nodes differ: models, cards, versions, and one that is faulty."""

import signal
import subprocess
import sys

import pytest

from tests.orchestrator.pools.cluster import Cluster
from tests.orchestrator.run.running import QUIET, outcomes, relu6_with, running, write_gated_suite
from tests.orchestrator.two_cards import CARDS_PLUGIN
from tests.suite_files import kernel_table
from tests.support import environment, run_suite, write_files

TELL = """
    import os

    def relu6(x):
        names = "CUDA_VISIBLE_DEVICES", "RAY_AUTH_TOKEN"
        raise ValueError(f"sees {[os.environ.get(name) for name in names]}")
"""
OTHER_JOB = """
import os, sys
from orchestrator.pools.addresses import ray_environment

os.environ.update(ray_environment(sys.argv[1]))
import ray

@ray.remote(num_gpus=1, num_cpus=0)
class Holder:
    def card(self):
        return ray.get_gpu_ids()[0]

ray.init(address=sys.argv[1], log_to_driver=False)
holder = Holder.remote()
print(ray.get(holder.card.remote()), flush=True)
sys.stdin.read()
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    plugins, old = tmp_path_factory.mktemp("plugins"), tmp_path_factory.mktemp("old")
    write_files(plugins, CARDS_PLUGIN)
    write_files(old, {"workers/__init__.py": '__version__ = "0.0.0"\n'})
    cluster = Cluster()
    cluster.env["PYTHONPATH"] = with_plugin = environment(plugins)["PYTHONPATH"]
    try:
        cluster.add("head", num_cpus=0, env={"PYTHONPATH": str(old)})
        cluster.add("good", labels={"device-model": "Zen"})
        cluster.add("faulty", labels={"device-model": "Zen"})
        cluster.add(
            "other",
            num_gpus=2,
            labels={"cpu-model": "Lake"},
            env={"PYTHONPATH": with_plugin, "CUDA_VISIBLE_DEVICES": "5,3", "CC": "/bin/false"},
        )
        yield cluster
    finally:
        cluster.close()


@pytest.mark.slow
def test_every_node_gets_what_it_can_run_and_the_rest_are_named(cluster, tmp_path):
    on_faulty = 'if (!strcmp(getenv("NODE"), "faulty")) y[0] += 1;'
    suite = (
        kernel_table("c", "faulty.c", [3])
        + kernel_table("on-cpu", "tell.py", [3], 'backend = "python"')
        + kernel_table("on-card", "tell.py", [3], 'backend = "cards"')
    )
    write_files(tmp_path, {"faulty.c": relu6_with(on_faulty), "tell.py": TELL, "suite.toml": suite})
    flags = "--address", cluster.address, "--spread", "each", "--effort", "quick"
    finished = run_suite(tmp_path, "suite.toml", *flags, ray=True, env=cluster.env)

    results = {(r["kernel"], r["node"], r["device"]): r for r in finished.results}
    assert {key: result["device_model"] for key, result in results.items()} == {
        ("c", "good", "cpu:0"): "Zen",
        ("c", "faulty", "cpu:0"): "Zen",
        ("on-cpu", "good", "cpu:0"): "Zen",
        ("on-cpu", "faulty", "cpu:0"): "Zen",
        ("on-cpu", "other", "cpu:0"): "Lake",
        ("on-card", "other", "cuda:0"): "Card0",
        ("on-card", "other", "cuda:1"): "Card1",
    }, finished.text
    assert finished.status == 1
    assert "node head is left out: it has version 0.0.0" in finished.text
    assert "node other is left out of c kernels" in finished.text

    assert results["c", "good", "cpu:0"]["status"] == "pass"
    assert results["c", "faulty", "cpu:0"]["status"] == "fail"
    assert results["c", "faulty", "cpu:0"]["attempts"] == 3
    assert "faulty may be faulty" in finished.text

    assert "sees ['', None]" in results["on-cpu", "other", "cpu:0"]["message"]
    assert "sees ['5', None]" in results["on-card", "other", "cuda:0"]["message"]
    assert "sees ['3', None]" in results["on-card", "other", "cuda:1"]["message"]


@pytest.mark.slow
def test_another_jobs_card_is_left_alone_though_ray_does_not_hide_it(tmp_path):
    write_files(tmp_path / "site", CARDS_PLUGIN)
    suite = kernel_table("on-card", "tell.py", [3], 'backend = "cards"')
    write_files(tmp_path, {"tell.py": TELL, "suite.toml": suite})
    cluster = Cluster()
    cluster.env["PYTHONPATH"] = environment(tmp_path / "site")["PYTHONPATH"]
    variables = {
        "PYTHONPATH": cluster.env["PYTHONPATH"],
        "CUDA_VISIBLE_DEVICES": "5,3",
        "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1",
    }
    try:
        cluster.add("head", num_gpus=2, labels={"device-model": "Card"}, env=variables)
        command = [sys.executable, "-c", OTHER_JOB, cluster.address]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, env=cluster.env, **pipes) as other:
            assert other.stdout.readline() == "5\n"
            flags = "--address", cluster.address, "--effort", "quick"
            finished = run_suite(tmp_path, "suite.toml", *flags, ray=True, env=cluster.env)
    finally:
        cluster.close()
    (result,) = finished.results
    assert result["device"] == "cuda:1" and "sees ['3', None]" in result["message"], finished.text


@pytest.mark.slow
def test_a_lost_head_ends_the_run_as_incomplete_and_it_resumes(tmp_path):
    write_gated_suite(tmp_path)
    (tmp_path / "known").write_text("gated/float32/7\n")
    cluster = Cluster()
    try:
        head = cluster.add("head")
        flags = "--address", cluster.address, "--baseline", "known"
        with running(tmp_path, *flags, env=cluster.env) as run:
            run.wait_at_gate("head")
            head.signal(signal.SIGKILL)
            finished = run.finish()
            run.open_gate()
    finally:
        cluster.close()
    assert finished.status == 3, finished.text
    assert "--resume" in finished.text and "Traceback" not in finished.text
    finished = run_suite(tmp_path, "suite.toml", "--resume", "-j", "1")
    assert finished.status == 1
    resumed = outcomes(finished.results)
    assert resumed - QUIET == {("gated/float32/7", "xfail"): 1}
    assert resumed.total() == QUIET.total()
