"""What release 2496eb8 wrote and offered still works. Only the command and the public API."""

import hashlib
import json
import os
import re
import shutil
import sqlite3
import subprocess
import sys
from collections import Counter
from contextlib import closing
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from msgspec import msgpack

import orchestrator

HERE = Path(__file__).parent
FIXTURES, EXPECTED = HERE / "fixtures", HERE / "fixtures/expected"
FACTS = json.loads((EXPECTED / "facts.json").read_text())
RUNS = FACTS["runs"]
MODEL = "AMD EPYC"
WIDE = "relu6-c/float32/35/wide"
WIDE_MESSAGE = "y[33] is 67.97957, not 6, for x = 67.97957 (1 of 35 elements)"
FAILING = ("fail", "crash", "error", "flaky", "xpass")


def python(folder, *args, status=0):
    package_root = str(Path(orchestrator.__file__).parents[1])
    environment = os.environ | {"PYTHONPATH": package_root, "COLUMNS": "250", "NO_COLOR": "1"}
    done = subprocess.run(
        [sys.executable, *args], cwd=folder, env=environment, capture_output=True, text=True
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout


def orchestrate(folder, line, status=0):
    return python(folder, "-m", "orchestrator", *line.split(), status=status)


def records(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def released(label):
    return records(EXPECTED / f"{label}.jsonl")


def within(old, new):
    """`new` without the fields that `old` lacks, at any depth."""
    if isinstance(old, dict) and isinstance(new, dict):
        return {key: within(old[key], new[key]) for key in old if key in new}
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return [within(*pair) for pair in zip(old, new, strict=True)]
    return new


def assert_same_verdicts(old, new):
    """For cases that ran again, here. The flaky kernel is right from now on."""
    assert sorted(each["id"] for each in new) == sorted(each["id"] for each in old)
    now = {each["id"]: each for each in new}
    for each in old:
        keys = ("status", "seed", "shape", "check", "cause", "tensor", "samples")
        wanted = {key: each[key] for key in keys if each.get(key) is not None}
        if each["id"].startswith("own/"):  # Its bound was an estimate, and is now derived.
            for sample in wanted.get("samples", ()):
                del sample["allowed"]
        if each["status"] == "flaky":
            wanted = {"status": "pass"}
        assert within(wanted, now[each["id"]]) == wanted, each["id"]


def has_line(text, *words):
    """Whether one line has all these words, in any order and layout."""
    patterns = [rf"(?<![\w.-]){re.escape(word)}(?![\w.-])" for word in words]
    return any(all(re.search(each, line) for each in patterns) for line in text.splitlines())


def copy_project(folder):
    shutil.copytree(FIXTURES / "project", folder, dirs_exist_ok=True)
    shutil.copytree(FIXTURES / "store", folder / ".orchestrate")
    for name in ("known.txt", "tuned.json"):
        shutil.copy(FIXTURES / name, folder)
    return folder


@pytest.fixture
def project(tmp_path):
    return copy_project(tmp_path)


@pytest.fixture(scope="module")
def rerun(tmp_path_factory):
    """The release's last run, made again with its baseline."""
    folder = copy_project(tmp_path_factory.mktemp("rerun"))
    orchestrate(folder, "run --no-ray --seed 7 --baseline known.txt --jsonl out.jsonl", 1)
    return records(folder / "out.jsonl")


@pytest.fixture(scope="module")
def this_model(rerun):
    (model,) = {each["device_model"] for each in rerun} - {None}
    return model


def move_to_model(run_file, model):
    """Makes a run's file say that it ran on this machine's CPU."""

    def swap(value):
        if isinstance(value, dict):
            return {swap(key): swap(each) for key, each in value.items()}
        if isinstance(value, list):
            return [swap(each) for each in value]
        return model if value == MODEL else value

    with closing(sqlite3.connect(run_file)) as db, db:
        db.create_function("swap", 1, lambda body: msgpack.encode(swap(msgpack.decode(body))))
        for table in ("events", "devices"):
            db.execute(f"UPDATE {table} SET body = swap(body)")


@pytest.mark.parametrize(
    ("label", "count", "facts"),
    [
        ("tune", 5, [("tiled/float32/64", "704 ns", "TILE=2"), ("TILE=3", "wrong values")]),
        ("bench", 1, [("tiled", "707 ns", "TILE=2")]),
        ("stopped", 11, [("--fail-fast",), ("8 passed", "3 failed", "14 not run")]),
        ("first", 36, [("mended", "1 of 1"), ("24 passed", "2 failed")]),
    ],
)
def test_report_gives_every_stored_field(project, label, count, facts):
    text = orchestrate(project, f"report {RUNS[label]} --jsonl out.jsonl")
    old, new = released(label), records(project / "out.jsonl")
    assert len(old) == count
    assert within(old, new) == old
    assert [words for words in facts if not has_line(text, *words)] == []


def test_every_report_of_the_latest_run(project):
    text = orchestrate(
        project, "report --jsonl o.jsonl --junit o.xml --html o.html --markdown o.md"
    )
    old = released("second")
    counts = {"pass": 19, "fail": 7, "xfail": 3, "crash": 2, "skip": 2}
    assert Counter(each["status"] for each in old) == counts | {"error": 1, "flaky": 1, "xpass": 1}
    assert within(old, records(project / "o.jsonl")) == old

    # These are stored apart from the results, and JSONL does not have most of them.
    page = (project / "o.html").read_text()
    for report in (text, page, (project / "o.md").read_text()):
        for fact in (
            RUNS["second"],
            "shape [1], x = [7]",
            "shape [1], scale = 3.0, x = [1], w = [0]",
            "only when n mod 2 != 0",
            "overread = 16",
            "passed when repeated on vm/cpu:0",
            "#error this kernel does not build",
            "skipped by a rule",
            "known by a rule",
            "thought to be wrong",
        ):
            assert fact in report
    assert has_line(text, "19 passed", "2 crashed", "7 failed", "1 flaky", "2 skipped")

    def junit(path):
        return sorted(
            (
                *(case.get(name) for name in ("name", "classname", "time")),
                [(child.tag, child.get("type"), child.get("message")) for child in case],
            )
            for case in ElementTree.parse(path).iter("testcase")
        )

    assert len(junit(EXPECTED / "second.xml")) == 36
    assert junit(project / "o.xml") == junit(EXPECTED / "second.xml")

    (data,) = re.findall(r"<script[^>]*application/json[^>]*>(.*?)</script>", page, re.DOTALL)
    listed = [
        (group["prefix"] + case[0], case[1])
        for group in json.loads(data)["groups"]
        for case in group["cases"]
    ]
    assert sorted(listed) == sorted((each["id"], each["status"]) for each in old)
    assert RUNS["first"] in page


def test_diff(project):
    text = orchestrate(project, "diff --exit-code", 1)
    assert has_line(text, "6 broke", "1 fixed", "5 still failing")
    assert has_line(text, "relu6-c", MODEL, WIDE, WIDE_MESSAGE)
    assert has_line(text, "mended/float32/5", "x = -2.0525017")
    assert RUNS["first"] in text


def test_history(project):
    text = orchestrate(project, "history")
    for label, passed in {"tune": 4, "bench": 1, "stopped": 8, "first": 24, "second": 19}.items():
        assert has_line(text, RUNS[label], f"{passed} passed")
    assert has_line(text, "relu6-c", RUNS["second"], "1 run", RUNS["first"])
    for kernel in ("overread", "surprise", "flaky", "broken", "own"):
        assert has_line(text, kernel, RUNS["first"], "2 runs")

    text = orchestrate(project, f"history {WIDE}")
    for label, status in {"stopped": "fail", "first": "pass", "second": "fail"}.items():
        assert has_line(text, RUNS[label], status, MODEL)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (f"{WIDE} --smallest", "y[0] is 7, not 6, for x = 7"),
        ("own/float32/5/scale=3.0", "y[3] is -0.5128629, not -1.3153514"),
        ("own/float32/5/scale=3.0 --smallest", "y[0] is 2, not 3"),
        ("overread/float32/5", "read 4 bytes past the end of x"),
    ],
)
def test_repro_needs_only_the_store(tmp_path, arguments, message):
    shutil.copytree(FIXTURES / "store", tmp_path / ".orchestrate")
    text = orchestrate(tmp_path, f"repro {arguments}", 1)
    # The stored message is printed too, so look at the new verdict alone.
    (verdict,) = re.findall(r"^(?:FAIL|CRASH)\b.*", text, re.MULTILINE)
    assert message in verdict


def test_repro_uses_the_sources_of_the_run_that_is_named(project):
    orchestrate(project, f"repro {WIDE} --run {RUNS['first']}", 0)


@pytest.mark.parametrize("case", FACTS["x.npy"])
def test_a_stored_case_has_the_same_input(project, case):
    text = orchestrate(project, f"repro {case} --save saved", 1)
    (stored,) = (each for each in released("second") if each["id"] == case)
    assert has_line(text, "FAIL", stored["message"])
    digest = hashlib.sha256((project / "saved/x.npy").read_bytes()).hexdigest()
    assert digest == FACTS["x.npy"][case]


def test_the_suite_and_baseline_give_the_same_verdicts(rerun):
    assert_same_verdicts(released("second"), rerun)
    excused = [each["status"] for each in rerun if each["kernel"] == "excused"]
    assert excused == ["xfail", "xfail"]


def test_failed_runs_what_failed_with_its_seed(project):
    orchestrate(project, "run --no-ray --failed --jsonl out.jsonl", 1)
    failed = [each for each in released("second") if each["status"] in FAILING]
    assert len(failed) == 12
    assert_same_verdicts(failed, records(project / "out.jsonl"))


def test_resume_finishes_the_stopped_run(project, this_model):
    runs = project / ".orchestrate/runs"
    move_to_model(runs / f"{RUNS['stopped']}.sqlite", this_model)
    orchestrate(project, f"run --no-ray --resume {RUNS['stopped']} --jsonl out.jsonl", 1)
    new = records(project / "out.jsonl")
    chosen = [
        each for each in released("second") if each["kernel"] in ("relu6-c", "mended", "ruled")
    ]
    assert len(chosen) == 25
    assert_same_verdicts(chosen, new)
    kept = {(each["id"], each["seconds"]) for each in released("stopped")}
    assert kept <= {(each["id"], each["seconds"]) for each in new}
    assert len(list(runs.glob("*.sqlite"))) == 5


def test_tuned_gives_the_winner(project, this_model):
    tuned = project / "tuned.json"
    tuned.write_text(tuned.read_text().replace(json.dumps(MODEL), json.dumps(this_model)))
    orchestrate(project, "run tune.toml --no-ray --tuned tuned.json --jsonl out.jsonl")
    (result,) = records(project / "out.jsonl")
    assert (result["id"], result["params"]) == ("tiled/float32/64", {"TILE": 2})


def test_run_suite_gives_the_same_results_in_that_store(project, monkeypatch):
    monkeypatch.chdir(project)
    run = orchestrator.run_suite("suite.toml", k="relu6-c/float32", seed=7, workers=1)
    results = list(run)
    assert (run.exit_status, run.incomplete) == (1, ())
    old = [each for each in released("second") if each["id"].startswith("relu6-c/float32")]
    assert len(old) == 11
    assert {each.id: (each.status, each.message) for each in results} == {
        each["id"]: (each["status"], each.get("message")) for each in old
    }


def test_members_that_only_instances_have():
    built = orchestrator.build(lambda x: np.maximum(x, 0), op="relu", shape=(5,), backend="python")
    for name in ("inputs", "attrs", "expected", "allowed", "build_dir"):
        assert hasattr(built, name)
    with pytest.raises(orchestrator.CheckFailed) as caught:
        orchestrator.check(
            lambda x: x * 0 - 1,
            op="relu",
            backend="python",
            shapes=[[5]],
            inputs=["normal"],
            layouts=["contiguous"],
        )
    assert [each.status for each in caught.value.results] == ["fail"]
    assert issubclass(orchestrator.CheckFailed, AssertionError)
    assert issubclass(orchestrator.UsageError, orchestrator.OrchestrateError)


def test_ids_are_still_listed(tmp_path):
    sample = set((EXPECTED / "ids.txt").read_text().split())
    assert len(sample) == 556
    listed = orchestrate(tmp_path, "list full --backend c --effort quick").split()
    assert sample - set(listed) == set()


def test_names_flags_and_keys_are_still_there(tmp_path):
    old = json.loads((EXPECTED / "surface.json").read_text())
    new = json.loads(python(tmp_path, str(HERE / "surface.py")))
    assert len(old) == 60
    assert old.keys() - new.keys() == set()
    assert [(name, each) for name in old for each in old[name] if each not in new[name]] == []
