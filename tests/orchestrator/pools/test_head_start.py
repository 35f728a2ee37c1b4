"""Local workers stand in while the private Ray starts."""

from contextlib import closing

import psutil

from orchestrator.pools import base
from orchestrator.pools.head_start import HeadStartPool
from orchestrator.suite import load_suites
from tests.orchestrator.run.running import QUIET, outcomes, running, write_gated_suite
from tests.support import environment, is_gone, wait_for, write_files
from workers.model.job import RunCases, Settings


def next_event(pool, kind):
    return wait_for(lambda: [event for event in pool.poll(0.1) if isinstance(event, kind)])[0]


def test_a_job_stays_with_the_local_worker_and_the_next_goes_to_ray(tmp_path):
    write_gated_suite(tmp_path)
    kernels = load_suites([str(tmp_path / "suite.toml")])
    ours = psutil.Process()
    earlier = set(ours.children())

    def run(*indices):
        pool.submit(core, RunCases(0, kernels[0].variants[0], list(indices), 600))

    def answer():
        return [result.index for result in next_event(pool, base.JobAnswered).reply.results]

    with closing(HeadStartPool()) as pool:
        pool.start(base.PoolSetup(kernels, Settings(), ["c"]))
        core = next_event(pool, base.NodeFound).report.devices[0]
        pool.start_worker(core)
        next_event(pool, base.WorkerReady)
        assert not pool.on_ray
        run(0, 50)  # The second waits at the gate.
        (local,) = (p for p in set(ours.children()) - earlier if "fork_server" in str(p.cmdline()))
        next_event(pool, base.WorkerReady)
        assert pool.on_ray == {core} and not is_gone(local)
        (tmp_path / "gate").unlink()
        assert answer() == [0, 50]
        wait_for(lambda: is_gone(local))
        run(51)
        assert answer() == [51]
    assert set(ours.children()) <= earlier


def test_a_run_goes_on_if_ray_does_not_start(tmp_path):
    write_gated_suite(tmp_path)
    write_files(tmp_path, {"site/ray.py": "raise ImportError"})
    with running(
        tmp_path, "-j", "1", "--effort", "quick", env=environment(tmp_path / "site")
    ) as run:
        run.wait_for(lambda: "goes on with local workers" in run.text)
        run.open_gate()
        finished = run.finish()
    assert (finished.status, outcomes(finished.results)) == (1, QUIET)
