"""`--changed` and `--watch` run what differs from its last complete pass, and nothing else."""

import signal
import subprocess

import psutil
import pytest

from tests.suite_files import FEW_CASES, write_suite
from tests.support import COMMAND, PATIENCE, is_gone, run_suite, wait_for

SOURCE = """#include <stdint.h>
#include "{header}"
void neg(const float *x, float *y, int64_t n) {{ while (n--) y[n] = {sign} x[n]; }}
"""


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "project").mkdir()
    (folder / "sign.h").write_text("#define SIGN -\n")
    (tmp_path / "outside.h").write_text("\n")
    (folder / "a.c").write_text(SOURCE.format(header="sign.h", sign="SIGN"))
    (folder / "b.c").write_text(SOURCE.format(header=tmp_path / "outside.h", sign="-"))
    write_suite(folder, {name: {"source": f"{name}.c"} for name in "ab"}, op="neg", **FEW_CASES)
    return folder


def changed(folder, *flags):
    finished = run_suite(folder, "suite.toml", "--changed", "-j", "1", *flags)
    return finished.status, "".join(sorted({r["kernel"] for r in finished.results})), finished.text


def test_only_a_complete_pass_of_the_same_build_counts(folder):
    assert changed(folder, "-k", "a/", "-k", "b/float32/17")[:2] == (0, "ab")
    assert changed(folder)[:2] == (0, "b")
    status, ran, text = changed(folder)
    assert (status, ran) == (0, "") and "OK" not in text
    assert text.splitlines()[-1].startswith("UNCHANGED") and "2 builds unchanged" in text

    (folder / "sign.h").write_text("#define SIGN +\n")
    assert [changed(folder)[:2] for _ in range(2)] == [(1, "a")] * 2
    (folder / "sign.h").write_text("#define SIGN -\n")
    (folder.parent / "outside.h").write_text("#define UNUSED\n")
    assert changed(folder)[:2] == (0, "ab")
    assert changed(folder, "--seed", "1")[:2] == (0, "ab")


def test_watch_runs_on_each_save_and_waits_out_a_broken_suite(folder):
    log, suite = folder / "log", (folder / "suite.toml").read_text()
    with log.open("w") as output:
        command = [*COMMAND, "run", "--watch", "-j", "1"]
        process = subprocess.Popen(command, cwd=folder, stdout=output, stderr=output)

    def run_number(count):
        wait_for(lambda: log.read_text().count("Watching") >= count)
        return log.read_text().split("Watching")[count - 1]

    try:
        assert "2 kernels" in run_number(1)
        servers = psutil.Process(process.pid).children()
        (folder / "sign.h").write_text("#define SIGN +\n")
        assert "FAIL a " in run_number(2) and "1 build unchanged" in run_number(2)
        (folder / "suite.toml").write_text("[[")
        assert "error: " in run_number(3)
        (folder / "sign.h").write_text("#define SIGN - \n")
        assert "error: " in run_number(4)
        (folder / "suite.toml").write_text(suite)
        assert "OK: 3 passed" in run_number(5) and "1 build unchanged" in run_number(5)
        assert servers and not any(map(is_gone, servers))
        process.send_signal(signal.SIGINT)
        assert process.wait(PATIENCE) == 0
    finally:
        process.kill()
