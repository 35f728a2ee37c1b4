"""`list`, `ops`, `init` and `schema`, as a user types them."""

import json
import subprocess
import tomllib

import jsonschema
import pytest

from orchestrator.reports.catalogue import c_prototype
from orchestrator.suite.format import KernelTable
from orchestrator.suite.schema import schema_text
from tests.support import COMMAND, REPOSITORY, orchestrate, run_suite, write_files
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


def test_list_prints_the_selected_ids_and_nothing_else(folder):
    write_files(folder, {"suite.toml": SUITE})
    listed = orchestrate(folder, "list", "--dtype", "half")
    assert listed.text == "softmax-c/float16/2x3\nsoftmax-c/float16/4x5\n"
    assert orchestrate(folder, "list", "--count").text.endswith("\n4 cases of 1 kernel\n")
    (line,) = orchestrate(folder, "list", "--json", "-k", "32/4x5").text.splitlines()
    assert json.loads(line)["shape"] == [4, 5]


def test_a_filter_that_matches_nothing_is_a_usage_error(folder):
    write_files(folder, {"suite.toml": SUITE})
    listed = orchestrate(folder, "list", "--op", "sofmax")
    assert listed.status == 2
    assert "did you mean softmax?" in listed.text


def test_list_streams_and_stops_quietly_when_its_reader_does(folder):
    write_files(folder, {"suite.toml": SUITE + "    seeds = 20_000_000"})
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*COMMAND, "list"], **pipes) as listing:
        assert listing.stdout.readline() == b"softmax-c/float16/2x3\n"
        listing.stdout.close()
        assert listing.stderr.read() == b""


def test_ops_lists_the_catalogue(folder):
    lines = orchestrate(folder, "ops").text.splitlines()
    assert {line.split()[0] for line in lines if line.startswith("  ")} == set(all_ops())


def test_ops_shows_one_op_in_full(folder):
    text = orchestrate(folder, "ops", "bernoulli_log_prob").text
    assert (
        "void bernoulli_log_prob(const DTYPE *x, const DTYPE *probs, DTYPE *y, int64_t n);" in text
    )
    assert "probs in [0, 1]" in text
    assert all_ops()["bernoulli_log_prob"].bound in text


@pytest.mark.parametrize(
    ("op", "direction", "parameters"),
    [
        ("argmax", "forward", "const DTYPE *x, int64_t *y, int64_t m, int64_t k, int64_t n"),
        ("poisson", "forward", "DTYPE *y, int64_t n, uint64_t seed, uint64_t offset"),
        ("rms_norm", "backward", "DTYPE *dx, DTYPE *dweight, int64_t m, int64_t k, double eps"),
        ("cvm", "forward", "int64_t m, int64_t k, int64_t s, int64_t use_cvm"),
    ],
)
def test_c_prototypes_follow_the_calling_convention(op, direction, parameters):
    assert c_prototype(all_ops()[op], direction).endswith(f"{parameters});")


def test_the_starter_passes_and_fails_as_its_comment_says(tmp_path):
    assert orchestrate(tmp_path, "init", "a b/é").status == 0
    folder = tmp_path / "a b/é"
    finished = run_suite(folder, "suite.toml", "-j", "1", "--effort", "quick")
    assert (finished.status, finished.statuses) == (0, {"pass"})
    assert {result["direction"] for result in finished.results} == {"forward", "backward"}

    source = folder / "relu6.c"
    source.write_text(source.read_text().replace("> 6", "> 7"))
    assert run_suite(folder, "suite.toml", "-j", "1", "--effort", "quick").status == 1


def test_init_overwrites_nothing(tmp_path):
    write_files(tmp_path, {"relu6.c": "mine"})
    finished = orchestrate(tmp_path, "init")
    assert finished.status == 2
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"relu6.c": "mine"}
    assert "it is a file" in orchestrate(tmp_path, "init", "relu6.c").text


@pytest.fixture(scope="module")
def validator():
    schema = json.loads(schema_text())
    jsonschema.Draft7Validator.check_schema(schema)
    return jsonschema.Draft7Validator(schema)


def test_the_schema_accepts_every_suite_that_we_ship(validator):
    patterns = ("suites/*.toml", "examples/*/suite.toml", "orchestrator/starter/suite.toml")
    for path in (path for pattern in patterns for path in REPOSITORY.glob(pattern)):
        validator.validate(tomllib.loads(path.read_text()))


def test_the_schema_accepts_single_values_and_any_letter_case(validator):
    validator.validate({"include": "a", "kernel": {"dtypes": "FP16", "shapes": "2x3"}})


@pytest.mark.parametrize(
    "keys", [{"dtype": "f32"}, {"dtypes": ["f33"]}, {"seeds": 0}, {"xfail": [{"when": "k"}]}]
)
def test_the_schema_refuses_mistakes(validator, keys):
    assert not validator.is_valid({"kernel": [keys]})


def test_the_schema_describes_every_key(validator):
    keys = validator.schema["definitions"]["KernelTable"]["properties"]
    assert set(keys) == set(KernelTable.__struct_fields__)
    assert [key for key, value in keys.items() if "description" not in value] == []
