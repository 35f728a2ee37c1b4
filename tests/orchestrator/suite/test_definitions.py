"""Reading definitions, workloads and solutions, which needs no framework."""

import json
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec import convert, msgpack

from orchestrator.suite.definitions import definition_source
from orchestrator.suite.mistakes import MistakeError
from tests.definition_files import NORM, PAGED_SUM, axes, tensors, workload, write_json
from workers.ops.functions.definitions.axes import Axes
from workers.ops.functions.definitions.format import PROBLEM, Definition, Problem
from workers.ops.functions.definitions.integers import stated

ONE = workload("first", {"rows": 3}, eps=1e-5)


def read(folder, definition, workloads=None):
    write_json(folder, {"d.json": definition, "w.jsonl": workloads or ""})
    return definition_source(folder / "d.json", workloads and folder / "w.jsonl")


def workloads_of(source):
    return msgpack.decode(source.files[PROBLEM], type=Problem).workloads


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"inputs": tensors(x="float4_e2m1 rows")}, "inputs.x.dtype: `float4_e2m1` is not supp"),
        ({"inputs": {"x": {"dtype": "int8"}}}, "inputs.x: it lacks the required field `shape`"),
        ({"outputs": tensors(y="int8 cols")}, "outputs.y.shape: `cols` is not among the `axes`"),
        ({"axes": axes(rows=None, hidden=-1)}, "axes.hidden.value: expected `int` >= 0"),
        ({"axes": {"rows": {"type": "free"}}}, "axes.rows.type: invalid value 'free'"),
        ({"axes": axes(rows=None, hidden="2 * k")}, "axes.hidden.expression: `k` is no axis"),
        ({"axes": axes(rows="hidden", hidden="rows")}, "axes.rows.expression: it depends on it"),
        ({"constraints": ["rows >"]}, "constraints[0]: `rows >` is not a Python expression"),
        ({"reference": "def run(:"}, "reference: it is not Python"),
        ({"reference": None}, "reference: expected `str`, got `null`"),
    ],
)
def test_a_malformed_definition_is_named_with_its_field(tmp_path, change, message):
    with pytest.raises(MistakeError) as raised:
        read(tmp_path, NORM | change)
    assert f"d.json: {message}" in str(raised.value)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (workload("a", {}), "axes: it lacks `rows`"),
        (workload("a", {"rows": "few"}), "axes.rows: expected `int`, got `str`"),
        (workload("a", {"rows": 3, "hidden": 8}), "axes.hidden: it is 8, but by the definition"),
        (workload("a", {"rows": 99}), "the constraint `rows < 50` does not hold"),
        (workload("a", {"rows": 3}, esp=1), "inputs.esp: the definition has no such input"),
        (workload("a", {"rows": 3}, x={"type": "zeros"}), "inputs.x.type: invalid value 'zeros'"),
        (workload("a", {"rows": 3}, x={"type": "custom"}), "inputs.x: the definition has no `cus"),
        (
            workload("a", {"rows": 3}, x={"type": "safetensors", "path": "no", "tensor_key": "x"}),
            "inputs.x: there is no file `no`",
        ),
        ({"name": "x"}, "this is no workload"),
    ],
)
def test_a_malformed_workload_is_named_with_its_line_and_field(tmp_path, line, message):
    with pytest.raises(MistakeError) as raised:
        read(tmp_path, NORM | {"constraints": ["rows < 50"]}, [ONE, line])
    assert f"w.jsonl:2: {message}" in str(raised.value)


@pytest.mark.extras
@pytest.mark.parametrize(
    ("stored", "message"),
    [
        ({"indptr": np.int32([0, 4])}, "it ends at 4, but a constraint says at `num_indices`"),
        ({"indptr": np.int64([0, 5])}, "is int64[2], but the definition has int32[2]"),
        ({"other": np.int32([0, 5])}, "has no tensor `indptr`, only other"),
        (b"version https://git-lfs.github.com/spec/v1", "run `git lfs pull`"),
        (b"", "is not a safetensors file"),
    ],
)
def test_a_stored_tensor_must_be_what_the_definition_says(tmp_path, stored, message):
    from safetensors.numpy import save

    (tmp_path / "a.safetensors").write_bytes(stored if isinstance(stored, bytes) else save(stored))
    indptr = {"type": "safetensors", "path": "data/moved/a.safetensors", "tensor_key": "indptr"}
    line = workload("a", {"batch_size": 1, "num_pages": 9, "num_indices": 5}, indptr=indptr)
    with pytest.raises(MistakeError, match=rf"w.jsonl:1: inputs.indptr: .*{re.escape(message)}"):
        read(tmp_path, PAGED_SUM, [line])


def test_files_as_windows_saves_them_read_like_clean_ones(tmp_path):
    lines = [ONE, workload("second", {"rows": 5})]
    clean = read(tmp_path, NORM, lines)
    for encoding in ("utf-8-sig", "utf-16"):
        (tmp_path / "d.json").write_text(json.dumps(NORM, indent=2), encoding, newline="\r\n")
        text = "\n" + "\n \n".join(map(json.dumps, lines)) + "\n\n"
        (tmp_path / "w.jsonl").write_text(text, encoding, newline="\r\n")
        assert definition_source(tmp_path / "d.json", tmp_path / "w.jsonl") == clean


def test_what_the_harnesses_read_leniently_reads_alike(tmp_path):
    clean = read(tmp_path, NORM, [ONE])
    loose = {
        "axes": {"rows": {}, "hidden": {"value": 32.0}},
        "inputs": dict(sorted(NORM["inputs"].items())),
    }
    line = workload("first", {"rows": "3"}, eps={"value": 1e-5})
    assert read(tmp_path, NORM | loose, json.dumps([line], indent=1)) == clean


def test_traces_give_each_workload_of_the_definition_once_under_a_name_of_its_own(tmp_path):
    uuid = "6120f144-b973-4bd9-b884-77ecb132914e"
    lines = [workload(uuid, {"rows": 1}), workload(uuid, {"rows": 2}), {"axes": {"rows": 3}}]
    traces = [{"definition": NORM["name"], "workload": line} for line in [*lines, lines[0]]]
    traces.append({"definition": "another", "workload": workload("x", {"m": 1})})
    assert [(w.profile, w.axes["rows"]) for w in workloads_of(read(tmp_path, NORM, traces))] == [
        ("workload=6120f144", 1),
        ("workload=6120f144-line2", 2),
        ("workload=line3", 3),
    ]


def test_constraints_become_formulas_conditions_and_facts_about_values():
    more = [
        "cache.shape[0] >= 2 * width",
        "0 <= pages.min() and (pages < num_pages).all()",
        "z > 1",
    ]
    written = PAGED_SUM | {"constraints": PAGED_SUM["constraints"] + more}
    found = Axes(convert(written, Definition))
    assert list(found.dims) == ["batch_size", "num_pages", "num_indices"]
    assert found.sizes["len_indptr"] == "batch_size+1"
    assert found.where == ("num_pages >= 2 * 4",)
    assert found.ignored == ["z > 1"]
    assert list(stated(found, "indptr")) == [("[-1]", "==", "num_indices")]
    assert list(stated(found, "pages")) == [("", ">=", "0"), ("", "<", "num_pages")]


WORDS = st.sampled_from(["rows", "hidden", "x", "x.shape[1]", "x[-1]", "0", "2", "1.5", "len(x)"])
SIGNS = st.sampled_from(["+", "-", "*", "/", "//", "%", "**", "==", "<", "and", ",", "if", "."])
EXPRESSIONS = st.recursive(WORDS, lambda e: st.tuples(e, SIGNS, e).map(" ".join), max_leaves=4)


@given(EXPRESSIONS, EXPRESSIONS)
def test_any_expression_is_read_or_refused_with_a_message(tmp_path, formula, constraint):
    written = NORM | {"axes": axes(rows=None, hidden=32, more=formula), "constraints": [constraint]}
    try:
        assert workloads_of(read(tmp_path, written, [ONE]))[0].axes["rows"] == 3
    except MistakeError as mistake:
        assert "d.json: " in str(mistake) or "w.jsonl:1: " in str(mistake)
