"""Trouble with the cache, the store or the output is status 3, and loses nothing."""

import os
import resource
import signal
import sqlite3
import subprocess
from contextlib import closing

import psutil
import pytest

import orchestrator
from orchestrator.atomic import replace_file
from orchestrator.store import Store
from tests.suite_files import FEW_CASES, write_suite
from tests.support import COMMAND, environment, orchestrate, run_suite, wait_for, write_files
from workers.system import deadlines

RELU6 = """
    void relu6(const float *x, float *y, long n) {
        for (long i = 0; i < n; i++) y[i] = x[i] < 0 ? 0 : x[i] > 6 ? 6 : x[i];
    }
"""


@pytest.fixture
def suite(tmp_path):
    write_files(tmp_path, {"k.c": RELU6})
    return write_suite(tmp_path, {"k": {"source": "k.c", **FEW_CASES}})


def test_a_cache_that_cannot_be_written_is_no_kernels_error(tmp_path, suite):
    write_files(tmp_path, {"cache/builds": "in the way", "known": "k/*\n"})
    env = environment(ORCHESTRATE_CACHE=str(tmp_path / "cache"))
    stopped = run_suite(tmp_path, suite, "--baseline", "known", env=env)
    assert (stopped.status, stopped.results) == (3, [])
    assert "cannot write to the cache" in stopped.text
    (tmp_path / "cache/builds").unlink()
    resumed = run_suite(tmp_path, suite, "--resume", env=env)
    assert (resumed.status, [each["status"] for each in resumed.results]) == (0, ["pass"] * 3)


def test_a_write_that_fails_leaves_the_old_file(tmp_path):
    (tmp_path / "real").write_text("by hand")
    (tmp_path / "real").chmod(0o640)
    (tmp_path / "link").symlink_to("real")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**26, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            replace_file(tmp_path / "link", bytes(2**26 + 1))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (tmp_path / "real").read_text() == "by hand"
    replace_file(tmp_path / "link", b"new")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["link", "real"]
    assert ((tmp_path / "real").read_text(), (tmp_path / "real").stat().st_mode & 0o777) == (
        "new",
        0o640,
    )


@pytest.mark.parametrize(("redirection", "status"), [(">/dev/full", 3), (">&- 2>&- <&-", 0)])
def test_a_run_outlives_its_output(tmp_path, suite, redirection, status):
    command = ["sh", "-c", f'"$@" {redirection}', "sh", *COMMAND, "run", "--no-ray", "--junit", "j"]
    done = subprocess.run(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True)
    assert done.returncode == status
    assert ("standard output was lost" in done.stderr) == bool(status)
    assert (tmp_path / "j").read_text().count("<testcase") == 3


def test_a_damaged_run_does_not_spoil_the_next(tmp_path, suite):
    run_suite(tmp_path, suite)
    (path,) = Store(tmp_path / ".orchestrate").paths()
    with closing(sqlite3.connect(path)) as db:
        ((page,),) = db.execute("SELECT rootpage FROM sqlite_master WHERE name = 'results'")
    with path.open("r+b") as file:
        file.seek((page - 1) * 4096)
        file.write(bytes(4096))
    assert orchestrate(tmp_path, "report").status == 3
    assert run_suite(tmp_path, suite, "--html", "page.html", "--markdown", "page.md").status == 0
    assert all("3 passed" in (tmp_path / name).read_text() for name in ("page.html", "page.md"))
    history = orchestrate(tmp_path, "history")
    assert history.status == 0 and f"Run {path.stem} is left out" in history.text


@pytest.mark.parametrize("mistake", [["gone.toml"], ["--no-such-flag"], ["--address", "x"]])
def test_a_run_that_does_not_start_leaves_no_old_report(tmp_path, mistake):
    write_files(tmp_path, {"junit.xml": "green", "page.html": "green"})
    flags = ["--no-ray", "--junit", "junit.xml", "--html=page.html"]
    assert orchestrate(tmp_path, "run", *mistake, *flags).status == 2
    assert (tmp_path / "junit.xml").read_text() == (tmp_path / "page.html").read_text() == ""


@pytest.mark.parametrize("stop", [True, False], ids=["stopped", "blocked"])
def test_a_frozen_helper_is_killed_and_a_sound_one_is_not(monkeypatch, stop):
    monkeypatch.setattr(deadlines, "TICK_SECONDS", 0.02)
    monkeypatch.setattr(deadlines, "IDLE_TICKS", 10**9 if stop else 50)
    sound = subprocess.Popen(["sh", "-c", "while sleep 0.01; do :; done"])
    frozen = subprocess.Popen(["sleep", "1000"])
    try:
        deadlines.kill_if_frozen(sound)
        deadlines.kill_if_frozen(frozen)
        if stop:
            os.kill(frozen.pid, signal.SIGSTOP)
        assert frozen.wait(60) == -signal.SIGKILL
        assert sound.poll() is None
    finally:
        for process in (sound, frozen):
            process.kill()
            process.wait()


def test_a_worker_whose_server_is_frozen_is_replaced(tmp_path, monkeypatch):
    monkeypatch.setattr(deadlines, "TICK_SECONDS", 0.02)
    source = f"""
        import numpy as np, os, pathlib, signal
        def relu6(x):
            if not (once := pathlib.Path({str(tmp_path / "once")!r})).exists():
                once.write_text(str(os.getppid()))
                os.kill(os.getppid(), signal.SIGSTOP)
            return np.clip(x, 0, 6)
    """
    write_files(tmp_path, {"k.py": source})
    suite = write_suite(tmp_path, {"k": {"source": "k.py", **FEW_CASES}})
    run = orchestrator.run_suite(suite, store=tmp_path / "store", workers=1)
    assert [result.status for result in run] == ["pass"] * 3
    wait_for(lambda: not psutil.pid_exists(int((tmp_path / "once").read_text())))
