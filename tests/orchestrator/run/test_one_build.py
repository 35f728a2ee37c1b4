"""A run's results all come from one version of what its builds read."""

import signal

import pytest

from tests.orchestrator.run.running import QUIET, outcomes, running, write_gated_suite
from tests.suite_files import kernel_table
from tests.support import environment, run_suite, write_files

WRAPPER = '#!/bin/sh\nexec cc "$@"\n'


@pytest.fixture
def env(tmp_path):
    """The gated kernel reads a header, and has a compiler, of which no worker is sent either."""
    write_gated_suite(tmp_path)
    source = f"#include <outside.h>\n{(tmp_path / 'gated.c').read_text()}"
    write_files(tmp_path, {"gated.c": source, "b/outside.h": "", "mycc": WRAPPER})
    (tmp_path / "mycc").chmod(0o755)
    return environment(CPATH=f"{tmp_path}/a:{tmp_path}/b", CC=f"{tmp_path}/mycc")


def test_resuming_refuses_until_a_change_outside_the_suite_is_undone(tmp_path, env):
    with running(tmp_path, "--no-ray", "-j1", "--effort", "quick", env=env) as run:
        run.wait_at_gate()
        run.process.send_signal(signal.SIGINT)
        assert run.finish().status == 130
        run.open_gate()

    def refusal(**variables):
        finished = run_suite(tmp_path, "suite.toml", "--resume", env=env | variables)
        assert finished.status == 2, finished.text
        return finished.text

    write_files(tmp_path, {"b/outside.h": "#define NEW\n"})
    assert f"{tmp_path}/b/outside.h differs" in refusal()
    write_files(tmp_path, {"b/outside.h": "", "mycc": WRAPPER.replace("cc", "cc -DNEW")})
    assert "the compiler of gated" in refusal()
    write_files(tmp_path, {"mycc": WRAPPER})
    assert "the compiler of gated" in refusal(CC="cc")
    assert outcomes(run_suite(tmp_path, "suite.toml", "--resume", env=env).results) == QUIET


def test_a_header_that_changes_between_two_builds_stops_the_run(tmp_path, env):
    with (tmp_path / "suite.toml").open("a") as suite:
        suite.write(kernel_table("later", "gated.c", [1], 'flags = ["-O1"]'))
    with running(tmp_path, "--no-ray", "-j1", "--effort", "quick", env=env) as run:
        run.wait_at_gate()
        write_files(tmp_path, {"b/outside.h": "#define NEW\n"})
        run.open_gate()
        finished = run.finish()
    assert f"{tmp_path}/b/outside.h changed on" in finished.text
    assert "later" not in {result["kernel"] for result in finished.results}
