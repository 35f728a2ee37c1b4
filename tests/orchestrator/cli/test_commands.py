"""`list`, `ops` and `init`, as a user types them."""

import json
import subprocess

import pytest

from tests.support import COMMAND, orchestrate, output_of, run_suite, write_files
from workers.ops import all_ops

SUITE = """
    [[kernel]]
    op = "softmax"
    source = "k.c"
    dtypes = ["f16", "f32"]
    shapes = ["2x3", "4x5"]
    inputs = "normal"
    layouts = "contiguous"
"""


@pytest.fixture
def folder(tmp_path):
    write_files(tmp_path, {"suite.toml": SUITE, "k.c": ""})
    return tmp_path


def test_list_prints_the_selected_ids_and_nothing_else(folder):
    listed = output_of(folder, "list", "--dtype", "half")
    assert listed == "softmax-c/float16/2x3\nsoftmax-c/float16/4x5\n"
    assert output_of(folder, "list", "--count").endswith("\n4 cases of 1 kernel\n")
    (line,) = output_of(folder, "list", "--json", "-k", "32/4x5").splitlines()
    assert json.loads(line)["shape"] == [4, 5]


def test_a_filter_that_matches_nothing_is_a_usage_error(folder):
    listed = orchestrate(folder, "list", "--op", "sofmax")
    assert listed.status == 2
    assert "did you mean softmax?" in listed.text


def test_list_streams_and_stops_quietly_when_its_reader_does(folder):
    write_files(folder, {"suite.toml": SUITE + "    seeds = 20_000_000"})
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*COMMAND, "list"], cwd=folder, **pipes) as listing:
        assert listing.stdout.readline() == b"softmax-c/float16/2x3\n"
        listing.stdout.close()
        assert listing.stderr.read() == b""


def test_ops_lists_the_catalogue(folder):
    lines = output_of(folder, "ops").splitlines()
    assert {line.split()[0] for line in lines if line.startswith("  ")} == set(all_ops())


def test_ops_shows_one_op_in_full(folder):
    text = output_of(folder, "ops", "bernoulli_log_prob")
    assert (
        "void bernoulli_log_prob(const DTYPE *x, const DTYPE *probs, DTYPE *y, int64_t n);" in text
    )
    assert "probs in [0, 1]" in text
    assert all_ops()["bernoulli_log_prob"].bound in text


def test_the_starter_passes_and_fails_as_its_comment_says(tmp_path):
    assert orchestrate(tmp_path, "init", "a b/é").status == 0
    folder = tmp_path / "a b/é"
    finished = run_suite(folder, "suite.toml", "-j", "1", "--effort", "quick")
    assert (finished.status, finished.statuses) == (0, {"pass"})
    assert {result["direction"] for result in finished.results} == {"forward", "backward"}

    source = folder / "relu6.c"
    source.write_text(source.read_text().replace("> 6", "> 7"))
    edited = run_suite(folder, "suite.toml", "-j", "1", "--effort", "quick")
    assert (edited.status, edited.statuses) == (1, {"pass", "fail"})


def test_init_overwrites_nothing(tmp_path):
    write_files(tmp_path, {"relu6.c": "mine"})
    finished = orchestrate(tmp_path, "init")
    assert finished.status == 2
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"relu6.c": "mine"}
    on_a_file = orchestrate(tmp_path, "init", "relu6.c")
    assert on_a_file.status == 2 and "it is a file" in on_a_file.text
