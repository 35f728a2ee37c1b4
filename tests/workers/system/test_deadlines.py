"""Waiting for a command ends, whatever the command does."""

import os
import signal
import subprocess

import pytest

from workers.system import deadlines


def test_a_process_that_no_signal_ends_is_left_behind(monkeypatch):
    stuck = []
    monkeypatch.setattr(subprocess.Popen, "kill", lambda process: stuck.append(process))
    monkeypatch.setattr(deadlines, "KILL_SECONDS", 0.05)
    with pytest.raises(subprocess.TimeoutExpired):
        deadlines.run_until(["sleep", "600"], 0.05)
    (process,) = stuck
    assert process.poll() is None
    process.terminate()


def test_a_slow_process_is_killed():
    with pytest.raises(subprocess.TimeoutExpired):
        deadlines.run_until(["sleep", "600"], 0.05)


def test_a_daemon_that_keeps_the_output_open_is_not_waited_for():
    done = deadlines.run_until(["sh", "-c", "sleep 600 & echo $!; echo said >&2; exit 4"], 300)
    os.kill(int(done.stdout), signal.SIGKILL)
    assert (done.returncode, done.stderr) == (4, b"said\n")
