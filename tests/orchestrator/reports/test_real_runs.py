"""The reports of real runs: in a pipe, on a terminal, and again from the store."""

import fcntl
import os
import pty
import re
import struct
import subprocess
import termios
from contextlib import suppress

import pytest

from orchestrator.store import Store
from tests.support import COMMAND, orchestrate, output_of, write_files

RELU6 = """
    #include <stdint.h>
    void relu6(const float *x, float *y, int64_t n) {
        for (int64_t i = 0; i < n; i++) y[i] = x[i] < 0 ? 0 : x[i] > 6 ? UPPER : x[i];
    }
"""
SUITE = '[[kernel]]\nop = "relu6"\nsource = "relu6.c"\nshapes = [[5], [33]]\n'
RUN = "run", "suite.toml", "--no-ray", "-j", "1", "--effort", "quick"
FILES = {"--jsonl": "r.jsonl", "--junit": "r.xml", "--html": "r.html", "--markdown": "r.md"}


def write_kernel(folder, upper):
    write_files(folder, {"relu6.c": RELU6.replace("UPPER", upper), "suite.toml": SUITE})


def files(prefix):
    return [word for flag, name in FILES.items() for word in (flag, f"{prefix}-{name}")]


@pytest.fixture(scope="module")
def two_nights(tmp_path_factory):
    """The kernel loses its upper clamp in between. Gives the folder, and the second run."""
    folder = tmp_path_factory.mktemp("nights")
    write_kernel(folder, "6")
    assert orchestrate(folder, *RUN).status == 0
    write_kernel(folder, "x[i]")
    return folder, orchestrate(folder, *RUN, *files("live"))


def test_a_piped_run_is_plain_and_its_next_command_replays_the_failure(two_nights):
    folder, finished = two_nights
    assert finished.status == 1 and "\x1b" not in finished.text and "\r" not in finished.text
    assert "1. FAIL relu6-c gives wrong values" in finished.text
    typed = re.search(r"next +orchestrate (.*)", finished.text)[1]
    replayed = orchestrate(folder, *typed.split())
    assert replayed.status == 1 and "not 6" in replayed.text


def test_a_stored_run_gives_the_reports_that_it_gave_live(two_nights):
    folder, finished = two_nights
    again = orchestrate(folder, "report", *files("stored"))
    assert again.status == 0 and finished.text.endswith(again.text)
    assert "1. FAIL relu6-c gives wrong values" in again.text
    for name in FILES.values():
        assert (folder / f"stored-{name}").read_text() == (folder / f"live-{name}").read_text()
    assert "broke" in (folder / "live-r.md").read_text()


def test_diff_and_history_say_when_it_broke(two_nights):
    folder, _ = two_nights
    good, bad = (run.name for run in Store(folder / ".orchestrate").runs())
    assert re.search(r"Broke\n.*\n  relu6-c ", output_of(folder, "diff"))
    assert re.search(r"Fixed\n.*\n  relu6-c ", output_of(folder, "diff", bad, good))
    assert re.search(f"relu6-c .* {bad}.*last passed in {good}", output_of(folder, "history"))
    case = output_of(folder, "history", "relu6-c/float32/33/special")
    assert re.search(f"{good} .* pass .*\n  {bad} .* fail ", case)


def test_a_report_that_cannot_be_written_is_refused_before_the_run(tmp_path):
    write_kernel(tmp_path, "6")
    finished = orchestrate(tmp_path, *RUN, "--html", "missing/r.html")
    assert finished.status == 2 and "the folder missing does not exist" in finished.text
    assert not Store(tmp_path / ".orchestrate").runs()


def on_a_terminal(folder, **variables):
    screen, program = pty.openpty()
    fcntl.ioctl(program, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    usual = {k: v for k, v in os.environ.items() if k not in ("CI", "NO_COLOR", "COLUMNS")}
    env = usual | {"TERM": "xterm-256color"} | variables
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), program)
    with subprocess.Popen([*COMMAND, *RUN], cwd=folder, env=env, **streams) as process:
        os.close(program)
        shown = b""
        with suppress(OSError):  # How a terminal says that its program has gone.
            while more := os.read(screen, 65536):
                shown += more
    os.close(screen)
    assert process.returncode == 1
    return shown.decode()


@pytest.mark.parametrize("no_colour", ["", "1"])
def test_a_terminal_gets_the_dashboard_and_is_left_with_the_summary(tmp_path, no_colour):
    write_kernel(tmp_path, "x[i]")
    shown = on_a_terminal(tmp_path, NO_COLOR=no_colour)
    dashboard, left_the_screen, summary = shown.partition("\x1b[?1049l")
    assert left_the_screen and "Workers" in dashboard and "\x1b[?25h" in shown
    assert "rectifiers" in dashboard and "1 of 1 kernel FAILING" in dashboard
    assert "gives wrong values" in summary and "Workers" not in summary
    assert bool(re.search(r"\x1b\[[0-9;]*3[0-8][;m]", shown)) != bool(no_colour)
