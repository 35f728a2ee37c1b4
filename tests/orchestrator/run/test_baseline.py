"""Reading, applying and rewriting a file of known failures."""

import pytest

from orchestrator.errors import UsageError
from orchestrator.run.baseline import HEADER, Baseline
from orchestrator.run.selection import Selection
from orchestrator.store import Store
from tests.orchestrator.run.scripted import ScriptedPool, drive, node
from tests.suite_files import kernel_table
from workers.model.result import Expectation

SUITE = kernel_table("k", "k.c", [1, 2, 3, 10, 11])
MODELS = [node("a"), node("b", model="Lake 9 [#2]")]


def script(device, result):
    size = result.shape[0]
    wrong = size == 10 or (size == 3 and device.node == "b")
    return "crash" if size == 2 else "fail" if wrong else "pass"


@pytest.mark.parametrize(
    ("text", "statuses"),
    [
        ("k/float32/2\r\nk/float32/10 fail # known", "pass xfail pass xfail pass"),
        ("\ufeffk/*", "pass xfail pass xfail pass"),
        ("k/float32/1?", "pass crash pass xfail pass"),
        ("k/float32/2 fail", "pass crash pass fail pass"),
        ("k/float32/1\nk/float32/11 flaky", "xpass crash pass fail pass"),
        ("k/float32/2 on Z*\nk/float32/10 fail on Lake", "pass xfail pass fail pass"),
    ],
)
def test_entries_excuse_only_what_they_name(tmp_path, text, statuses):
    (tmp_path / "known").write_text(text, encoding="utf-8")
    recorded = drive(tmp_path, SUITE, ScriptedPool(MODELS[:1], script), baseline=tmp_path / "known")
    assert [result.status for _, result in sorted(recorded.by_size.items())] == statuses.split()


def test_every_wrong_line_is_named():
    with pytest.raises(UsageError, match=r"(?s)known:2: .*known:4: "):
        Baseline("a/b/1\na/b/2 broken\n\na/b/3 fail now", "known")


def test_a_written_baseline_is_sorted_names_models_and_makes_the_run_green(tmp_path):
    path = tmp_path / "known"
    drive(tmp_path, SUITE, ScriptedPool(MODELS, script), write_baseline=path)
    lines = "k/float32/10 fail\nk/float32/2 crash\nk/float32/3 fail on Lake 9 ??2]\n"
    assert path.read_text() == HEADER + lines
    recorded = drive(
        tmp_path, SUITE, ScriptedPool(MODELS, script), baseline=path, write_baseline=path
    )
    assert (recorded.statuses, recorded.ended.status) == ({"pass": 5, "xfail": 5}, 0)
    assert path.read_text() == HEADER + lines


def test_rewriting_keeps_comments_patterns_and_cases_that_did_not_run(tmp_path):
    path = tmp_path / "known"
    path.write_text(
        "other/*  # not ours\n# Vendor bug\nk/float32/10 crash  # since 4.2\n"
        "k/float32/11 fail\nk/float32/2 crash\n# The end\n"
    )
    flags = {"write_baseline": path, "selection": Selection(patterns=("k/float32/1",))}
    drive(tmp_path, SUITE, ScriptedPool(MODELS[:1], script), **flags)
    assert path.read_text() == HEADER + (
        "# Vendor bug\nk/float32/10 fail  # since 4.2\nk/float32/2 crash\nother/*  # not ours\n"
        "# The end\n"
    )


def test_the_store_keeps_what_was_observed_under_the_baseline(tmp_path):
    (tmp_path / "known").write_text("k/float32/1\nk/float32/2  # vendor bug\n")
    drive(tmp_path, SUITE, ScriptedPool(MODELS[:1], script), baseline=tmp_path / "known")
    run = Store(tmp_path / "store").open()
    stored = [run.find(f"k/float32/{size}")[0][2] for size in (1, 2)]
    assert [(r.status, r.observed, r.expected) for r in stored] == [
        ("xpass", "pass", Expectation("baseline", "")),
        ("xfail", "crash", Expectation("baseline", "vendor bug")),
    ]
