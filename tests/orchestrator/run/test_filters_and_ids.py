"""Every value of a filter must match, and a kernel's name in any script gives a readable id."""

import sqlite3
from contextlib import closing

import pytest

from orchestrator.errors import UsageError
from orchestrator.run.baseline import HEADER
from orchestrator.run.selection import Selection, select
from orchestrator.store import Store
from orchestrator.suite import load_suites
from tests.suite_files import FEW_CASES, write_suite
from tests.support import orchestrate, output_of, run_suite, write_files
from workers.model.case import kernel_label


@pytest.fixture
def kernels(tmp_path):
    write_files(tmp_path, {"k.c": ""})
    tables = {"first": {"dtypes": ["f32", "f16"]}, "second": {"op": "exp"}}
    return load_suites([write_suite(tmp_path, tables, source="k.c", **FEW_CASES)])


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"patterns": ["first", "secnod/float"]}, "did you mean second/float?"),
        ({"patterns": ["first", "second/float16"]}, "no case matches -k second/float16"),
        ({"ops": ["exp,rleu6"]}, "did you mean relu6?"),
        ({"backends": ["c", "cuda"]}, "--backend cuda"),
        ({"dtypes": ["f32,f64"]}, "--dtype float64"),
    ],
)
def test_one_value_that_matches_nothing_is_a_mistake(kernels, flags, words):
    with pytest.raises(UsageError) as raised:
        select(kernels, Selection.parse(**flags), "quick")
    assert words in str(raised.value)


def test_a_value_that_only_another_flag_rules_out_is_none(kernels):
    selection = Selection.parse(["first", "second/float32/17"], ["exp,relu6,"], None, ["f16"])
    assert [build.label for build in select(kernels, selection, "quick")] == ["first/float16"]


@pytest.mark.parametrize("name", ["ядро", "归一化-c", "कर्नेल", "größe_2"])
def test_letters_of_any_script_stay(name):
    assert kernel_label(name) == name
    assert kernel_label(f"{name} $(x)").startswith(f"{name}_x_")


def test_ids_as_the_release_spelled_them_keep_matching(tmp_path):
    old = "_f48e1fe3"
    write_files(
        tmp_path,
        {"k.py": "def relu6(x): return x\n", "known": f"{old}/float32/5 fail\n{old[:5]}*/*/17\n"},
    )
    suite = write_suite(tmp_path, {"ядро": {"source": "k.py", **FEW_CASES}})
    first = run_suite(tmp_path, suite, "--baseline", "known", "--write-baseline", "known")
    statuses = {each["id"]: each["status"] for each in first.results}
    assert statuses == {
        "ядро/float32/5": "xfail",
        "ядро/float32/17": "xfail",
        "ядро/float32/33": "fail",
    }
    lines = (tmp_path / "known").read_text().removeprefix(HEADER).splitlines()
    assert f"{old}/float32/5 fail" in lines and "ядро/float32/5 fail" not in lines
    with closing(sqlite3.connect(Store(tmp_path / ".orchestrate").paths()[0])) as db, db:
        db.execute("UPDATE results SET id = replace(id, 'ядро', ?)", (old,))
    assert output_of(tmp_path, "list", suite, "-k", f"{old}/float32/5") == "ядро/float32/5\n"
    for label in (old, "ядро"):
        assert orchestrate(tmp_path, "repro", f"{label}/float32/33").status == 1
    assert [each["id"] for each in run_suite(tmp_path, suite, "--failed").results] == [
        "ядро/float32/33"
    ]
    assert "1 still failing" in output_of(tmp_path, "diff")
