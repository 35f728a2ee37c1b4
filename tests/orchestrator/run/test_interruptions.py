"""However a run ends, what it stored opens, no process is left, and `--resume` does the rest."""

import os
import resource
import signal
import socket

import pytest

from orchestrator.store import Store
from tests.orchestrator.pools.cluster import title
from tests.orchestrator.run.running import (
    CASES,
    GATED_FROM,
    QUIET,
    outcomes,
    relu6_with,
    running,
    write_gated_suite,
)
from tests.suite_files import kernel_table
from tests.support import (
    PATIENCE,
    environment,
    is_gone,
    orchestrate,
    output_of,
    run_suite,
    wait_for,
    write_files,
)

LOCAL = "--no-ray", "-j", "1", "--effort", "quick"


def stored_sizes(folder):
    events = Store(folder / ".orchestrate").open().events()
    return {result.shape[0] for event in events for result in getattr(event, "results", ())}


@pytest.mark.parametrize(
    ("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 130), (signal.SIGKILL, -9)]
)
def test_a_signal_loses_nothing_and_resume_runs_only_the_rest(tmp_path, number, status):
    write_gated_suite(tmp_path)
    with running(tmp_path, *LOCAL, process_group=0) as run:
        run.wait_at_gate()
        run.wait_for(lambda: stored_sizes(tmp_path))
        left = run.descendants()
        assert left
        os.killpg(run.process.pid, number)  # As a terminal does.
        assert run.finish().status == status
        wait_for(lambda: all(map(is_gone, left)))
        run.open_gate()
    done = stored_sizes(tmp_path)
    assert max(done) < GATED_FROM
    (tmp_path / "launches").unlink()
    resumed = run_suite(tmp_path, "suite.toml", "--resume", "-j", "1")
    assert (outcomes(resumed.results), resumed.status) == (QUIET, 1)
    launched = set(map(int, (tmp_path / "launches").read_text().split()))
    assert launched >= set(range(1, CASES + 1)) - done
    assert len(launched & done) < len(done)  # Shrinking the failures launches a few again.
    assert len(Store(tmp_path / ".orchestrate").runs()) == 1


def test_a_live_run_is_not_disturbed_by_another_by_resume_or_by_prune(tmp_path):
    write_gated_suite(tmp_path)
    write_files(tmp_path, {"k.c": relu6_with(), "other.toml": kernel_table("k", "k.c", [3])})
    with running(tmp_path, *LOCAL) as run:
        run.wait_at_gate()
        refused = orchestrate(tmp_path, "run", "suite.toml", "--resume", "--no-ray")
        assert refused.status == 2 and "still going" in refused.text
        assert orchestrate(tmp_path, "run", "other.toml", *LOCAL).status == 0
        assert "Deleted 1 run; 1 left" in output_of(tmp_path, "prune", "--keep", "0")
        run.open_gate()
        finished = run.finish()
        assert (outcomes(finished.results), finished.status) == (QUIET, 1)
    assert len(stored_sizes(tmp_path)) == CASES


def test_running_out_of_time_is_incomplete_and_resume_refuses_changes(tmp_path):
    write_gated_suite(tmp_path)
    finished = run_suite(tmp_path, "suite.toml", "-k", "/100", "--max-time", "0.5s")
    assert finished.status == 3 and "--max-time" in finished.text
    unfinished = run_suite(tmp_path, "suite.toml", "--failed")
    assert unfinished.status == 3 and "--resume" in unfinished.text
    reseeded = run_suite(tmp_path, "suite.toml", "--resume", "--seed", "1")
    assert reseeded.status == 2 and "it had --seed 0" in reseeded.text
    with (tmp_path / "gated.c").open("a") as source:
        source.write("/* edited */")
    edited = run_suite(tmp_path, "suite.toml", "--resume")
    assert edited.status == 2 and "gated.c differs" in edited.text


def test_a_store_that_cannot_grow_ends_the_run_and_it_resumes(tmp_path):
    write_gated_suite(tmp_path)
    (tmp_path / "known").write_text("gated/*")
    with running(tmp_path, *LOCAL, "--jsonl", os.devnull, "--baseline", "known") as run:
        run.wait_at_gate()
        resource.prlimit(run.process.pid, resource.RLIMIT_FSIZE, (4096, resource.RLIM_INFINITY))
        run.open_gate()
        assert run.process.wait(PATIENCE) == 3, run.text
        assert "cannot write to" in run.text and "Traceback" not in run.text
    assert len(stored_sizes(tmp_path)) < GATED_FROM
    resumed = run_suite(tmp_path, "suite.toml", "--resume")
    excused = {(case, status.replace("fail", "xfail")): 1 for case, status in QUIET}
    assert (resumed.status, outcomes(resumed.results)) == (0, excused)


def test_a_private_ray_works_in_odd_folders_and_dies_with_its_driver(tmp_path):
    write_gated_suite(tmp_path)
    long = tmp_path / ("très long " * 15)
    write_files(tmp_path, {"workers.py": "raise SystemExit('shadowed')", f"{long}/.keep": ""})
    with running(tmp_path, "-j", "1", env=environment(TMPDIR=str(long))) as run:
        run.wait_at_gate()
        run.wait_for(lambda: any("ray::WorkerActor" in title(each) for each in run.descendants()))
        left = run.descendants()
        assert {"raylet", "gcs_server"} <= {process.name() for process in left}
        links = [link for process in left for link in process.net_connections("inet")]
        hosts = {end.ip for link in links for end in (link.laddr, link.raddr) if end}
        assert hosts and all(host.endswith(("127.0.0.1", "::1")) for host in hosts), hosts
        run.process.kill()
        wait_for(lambda: all(map(is_gone, left)))


def test_a_closed_port_says_what_to_check(tmp_path):
    write_gated_suite(tmp_path)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        finished = run_suite(tmp_path, "suite.toml", "--address", address, ray=True)
    assert finished.status == 3
    assert f"cannot join the Ray cluster at {address}: Connection refused" in finished.text
