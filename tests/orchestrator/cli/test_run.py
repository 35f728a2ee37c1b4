"""`orchestrate run` as a user types it: triage flags, refusals and exit statuses."""

import json
import sys

import pytest

from tests.orchestrator.run.running import outcomes, relu6_with
from tests.suite_files import kernel_table
from tests.support import environment, orchestrate, output_of, run_suite, write_files

BROKEN = "if (n == 2 || n == 4) y[0] += 1;"
QUICK = "-j", "1", "--effort", "quick"


@pytest.fixture
def folder(tmp_path):
    suite = kernel_table("k", "k.c", range(1, 6))
    write_files(tmp_path, {"k.c": relu6_with(BROKEN), "suite.toml": suite})
    return tmp_path


def test_failed_runs_again_what_failed_with_its_seed(folder):
    first = run_suite(folder, "suite.toml", *QUICK, "--seed", "5")
    assert first.status == 1 and first.statuses == {"pass", "fail"}
    write_files(folder, {"k.c": relu6_with()})
    again = run_suite(folder, "suite.toml", "--failed", "-j", "1")
    assert again.status == 0
    assert outcomes(again.results) == {("k/float32/2", "pass"): 1, ("k/float32/4", "pass"): 1}
    assert {result["seed"] for result in again.results} == {5}
    nothing = orchestrate(folder, "run", "--failed", "suite.toml", "--no-ray")
    assert nothing.status == 0 and "Nothing failed" in nothing.text


def test_a_written_baseline_excuses_its_failures_until_they_pass(folder):
    assert run_suite(folder, "suite.toml", *QUICK, "--write-baseline", "known").status == 1
    known = run_suite(folder, "suite.toml", *QUICK, "--baseline", "known")
    assert (known.status, len(known.with_status("xfail"))) == (0, 2)
    write_files(folder, {"k.c": relu6_with()})
    mended = run_suite(folder, "suite.toml", *QUICK, "--baseline", "known")
    assert (mended.status, len(mended.with_status("xpass"))) == (1, 2)


def test_a_compile_error_is_one_failure_and_every_case_has_a_result(folder):
    write_files(folder, {"k.c": relu6_with("no_such_variable = 1;")})
    finished = run_suite(folder, "suite.toml", *QUICK)
    assert finished.status == 1 and "(1 cause)" in finished.text
    assert [(r["status"], r["check"]) for r in finished.results] == [("error", "build")] * 5


def test_build_only_launches_nothing(folder):
    finished = run_suite(folder, "suite.toml", *QUICK, "--build-only")
    assert (finished.status, finished.statuses) == (0, {"built"})


def test_a_kernel_that_always_hangs_costs_three_timeouts(folder):
    suite = kernel_table("k", "k.c", range(1, 31), "timeout = 0.1")
    write_files(folder, {"k.c": relu6_with("for (;;) pause();"), "suite.toml": suite})
    finished = run_suite(folder, "suite.toml", "--effort", "quick")
    assert finished.status == 1
    assert [result["status"] for result in finished.results] == ["timeout"] * 3 + ["skip"] * 27


def test_without_a_compiler_nothing_runs_and_it_says_what_to_do(folder):
    finished = run_suite(folder, "suite.toml", env=environment(CC="/no/such/cc"))
    assert finished.status == 3 and "CC" in finished.results[0]["message"]


def test_no_ray_works_where_ray_is_not_installed(folder):
    write_files(folder, {"site/sitecustomize.py": "import sys\nsys.modules['ray'] = None\n"})
    env = environment(folder / "site")
    assert run_suite(folder, "suite.toml", *QUICK, "-k", "/3", env=env).status == 0
    refused = run_suite(folder, "suite.toml", ray=True, env=env)
    assert refused.status == 2 and "--no-ray" in refused.text


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["-k", "nothing"], "no case matches -k nothing"),
        (["--op", "relu"], "did you mean relu6?"),
        (["--shard", "3/2"], "write I/N"),
        (["--max-time", "soon"], "'soon' is not a time"),
        (["--require", "cudaa"], "did you mean cuda?"),
        (["--address", "127.0.0.1:1"], "--no-ray rules Ray out"),
        (["--baseline", "absent"], "cannot read the baseline absent"),
        (["--write-baseline", "no/folder"], "the folder no does not exist"),
        (["--store", "k.c"], "cannot keep runs in k.c"),
        (["--resume"], "there are no runs"),
    ],
)
def test_a_wrong_command_line_is_refused_in_one_message(folder, flags, words):
    finished = run_suite(folder, "suite.toml", *flags)
    assert finished.status == 2
    assert words in finished.text and "Traceback" not in finished.text


def test_a_run_over_the_limit_is_refused_with_its_size(folder):
    write_files(folder, {"suite.toml": kernel_table("k", "k.c", range(1, 1002), "seeds = 100000")})
    finished = run_suite(folder, "suite.toml")
    assert finished.status == 2
    assert "100,100,000" in finished.text and "100,000,000" in finished.text


def test_devices_lists_this_machine_and_what_to_install(tmp_path):
    absent = ("torch", "triton", "jax", "paddle", "tvm", "pyopencl")
    hiding = f"import sys\nsys.modules.update(dict.fromkeys({absent}))\n"
    write_files(tmp_path, {"site/sitecustomize.py": hiding})
    env = environment(tmp_path / "site")
    table = orchestrate(tmp_path, "devices", env=env)
    assert table.status == 0 and "cpu:0" in table.text and "pip install" in table.text
    node = json.loads(output_of(tmp_path, "devices", "--json", env=env))
    assert node["versions"]["python"] == sys.version.split()[0] and "jax" in node["missing"]
