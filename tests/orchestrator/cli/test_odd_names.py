"""A name that is not UTF-8 works, or gets one message that shows it."""

import os

import pytest

from tests.suite_files import kernel_table
from tests.support import environment, orchestrate, run_suite, write_files

ODD = os.fsdecode(b"caf\xe9")
FILES = {
    "k.py": "def relu6(x): return x * 0 + 1",
    "k.c": "void relu6(const float *x, float *y, long n) { while (n--) y[n] = 1; }",
    "suite.toml": kernel_table("p", "k.py", [3]) + kernel_table("c", "k.c", [3]),
}


@pytest.mark.parametrize("ray", [False, True], ids=["local", "ray"])
def test_the_working_folder_may_have_any_name(tmp_path, ray):
    write_files(folder := tmp_path / ODD, FILES)
    finished = run_suite(folder, "suite.toml", "-j", 1, ray=ray)
    assert (finished.status, finished.statuses) == (1, {"fail"}), finished.text
    if not ray:
        assert len(run_suite(folder, "suite.toml", "-j", 1, "--failed").results) == 2
        write_files(folder, {"k.py": "def relu6(x): return x"})
        again = orchestrate(folder, "repro", "p/float32/3", "--save", "out")
        assert again.status == 1 and "k.py" in again.text, again.text


@pytest.mark.parametrize(
    "arguments", [[f"{ODD}/suite.toml"], ["suite.toml", "--store", ODD], ["globs.toml"]]
)
def test_a_name_that_must_be_recorded_is_refused(tmp_path, arguments):
    write_files(tmp_path / ODD, FILES)
    write_files(
        tmp_path, FILES | {"globs.toml": kernel_table("p", "k.py", [3], 'files = ["c*/*"]')}
    )
    finished = orchestrate(tmp_path, "run", *arguments, "--no-ray", "-j", 1)
    assert finished.status == 2, finished.text
    assert r"`caf\xe9" in finished.text and "is not UTF-8" in finished.text
    assert not list(tmp_path.rglob("*.sqlite"))


def test_a_cache_with_such_a_name_is_no_kernels_error(tmp_path):
    write_files(tmp_path, FILES)
    finished = run_suite(tmp_path, "suite.toml", "-j", 1, env=environment(ORCHESTRATE_CACHE=ODD))
    assert (finished.status, finished.results) == (3, []), finished.text
    assert "not named in UTF-8; ORCHESTRATE_CACHE moves it" in finished.text
