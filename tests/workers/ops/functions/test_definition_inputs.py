"""What is found out about a definition, and the inputs that its cases get."""

import numpy as np
import pytest

from orchestrator.errors import UsageError
from orchestrator.suite import load_table
from tests.definition_files import axes, code, tensors, workload, write_json
from tests.support import need
from workers.cases.matrix import Matrix
from workers.oracle.generator import InputGenerator

pytestmark = pytest.mark.extras


def kernel_of(folder, lines=None, **definition):
    need("torch")
    definition["reference"] = code(definition["reference"])
    write_json(folder, {"d.json": {"name": "d", **definition}, "w.jsonl": lines or ""})
    keys = {"workloads": str(folder / "w.jsonl")} if lines else {}
    return load_table({"reference": str(folder / "d.json"), **keys})


def cases(folder, lines=None, **definition):
    """The dims and inputs of a case of every shape and tier."""
    kernel = kernel_of(folder, lines, **definition)
    matrix = Matrix(kernel, kernel.variants[0], "quick")
    generator = InputGenerator(kernel, kernel.variants[0], matrix.op, 0)
    once = {(case.shape.label, case.tier): case for case in reversed(list(matrix))}
    made = [generator.generate(c, matrix.op.geometry(c.shape, c.attrs)) for c in once.values()]
    return [(each.geometry.dims, each.inputs) for each in made]


def test_indices_cover_the_axis_that_they_index_and_slots_are_distinct(tmp_path):
    found = cases(
        tmp_path,
        axes=axes(n=None, rows=None, slots=None, width=8),
        inputs=tensors(
            table="float32 rows width", a="int64 n", state="float32 slots width", b="int32 n"
        ),
        outputs=tensors(new="float32 slots width"),
        reference="def run(table, a, state, b): return state.index_copy(0, b.long(), table[a])",
    )
    for dims, given in found:
        assert given["a"].min() >= 0 and given["a"].max() < dims["rows"]
        assert given["b"].max() < dims["slots"] and len(set(given["b"])) == dims["n"]
    assert any(given["a"].max() == dims["rows"] - 1 > 2 for dims, given in found)
    assert max(dims["n"] for dims, _ in found) > 256


def test_vast_constant_axes_leave_every_workload_and_some_cases_of_each_tier(tmp_path):
    kernel = kernel_of(
        tmp_path,
        [workload(f"w{m}", {"m": m}) for m in (128, 256, 512)],
        axes=axes(m=None, k=8192),
        inputs=tensors(a="float16 m k", b="float16 k k"),
        outputs=tensors(c="float16 m k"),
        reference="def run(a, b): return a @ b",
    )
    found = list(Matrix(kernel, kernel.variants[0], "quick"))
    tiers = {t: [case for case in found if case.tier == t] for t in ("example", "values", "shapes")}
    assert [case.shape.sizes for case in tiers["example"]] == [(128,), (256,), (512,)]
    assert len(tiers["values"]) >= 3
    assert len({case.shape.sizes for case in tiers["shapes"]}) >= 3
    assert len(found) < 16


def test_no_causal_sequence_has_more_queries_than_keys(tmp_path):
    found = cases(
        tmp_path,
        name="causal",
        axes=axes(q=None, kv=None, len_indptr=None),
        constraints=["q == qo_indptr[-1].item()", "kv == kv_indptr[-1].item()"],
        inputs=tensors(x="float32 q", qo_indptr="int32 len_indptr", kv_indptr="int32 len_indptr"),
        outputs=tensors(y="float32 q"),
        reference="def run(x, qo_indptr, kv_indptr): return x * kv_indptr[-1]",
    )
    assert any(dims["len_indptr"] > 3 for dims, _ in found)
    for dims, given in found:
        assert (given["qo_indptr"][-1], given["kv_indptr"][-1]) == (dims["q"], dims["kv"])
        assert (np.diff(given["kv_indptr"]) >= np.diff(given["qo_indptr"])).all()


def test_constraints_on_sizes_and_on_values_hold_in_every_case(tmp_path):
    found = cases(
        tmp_path,
        axes=axes(batch=None, seq=None, half="seq / 2"),
        constraints=["batch % 3 == 0", "(t > 2).all()", "k.max().item() <= 5"],
        inputs=tensors(
            x="float32 batch seq", lens="int32 batch", t="float32 batch", k="int8 batch"
        ),
        outputs=tensors(y="float32 batch half", count="int64 -"),
        reference="""
            def run(x, lens, t, k):
                kept = x * (torch.arange(x.shape[1]) < lens[:, None]) / (t + k)[:, None]
                return {"count": len(x), "y": kept[:, ::2] + kept[:, 1::2]}
            """,
    )
    assert len(found) > 10
    for dims, given in found:
        assert dims["batch"] % 3 == dims["seq"] % 2 == 0
        assert given["lens"].min() >= 1 and given["lens"].max() <= dims["seq"]
        assert given["t"].min() > 2 and given["k"].max() <= 5


@pytest.mark.parametrize("in_a_trace", [False, True])
def test_random_floats_are_drawn_as_each_harness_draws_them(tmp_path, in_a_trace):
    line = workload("w", {})
    (_, given), *_ = cases(
        tmp_path,
        [{"definition": "d", "workload": line} if in_a_trace else line],
        axes=axes(n=400),
        inputs=tensors(rstd="float32 n", up_proj="float32 n n", q="float8_e4m3fn n"),
        outputs=tensors(y="float32 n"),
        reference="def run(rstd, up_proj, q): return up_proj[0] * rstd + q.float()",
    )[::-1]
    assert (given["rstd"].min() > 0) != in_a_trace
    assert given["up_proj"].std() == pytest.approx(1 if in_a_trace else 0.05, rel=0.05)
    assert np.abs(given["q"].astype(float)).max() == 2


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        ("def run(x): return x[1:]", "outputs.y.shape: it is [8] at n = 8, but `run` returns [7]"),
        ("def run(x): return x, x", "`run` returns a sequence of 2 values, but the definition has"),
        ("def run(x): return torch.rand_like(x)", "two calls with the same inputs differ"),
        ("def forward(x): return x", "defines no function `run`"),
        ("def run(x): return x.nothing", "AttributeError"),
    ],
)
def test_a_reference_that_breaks_its_definition_is_refused(tmp_path, reference, message):
    declared = {"inputs": tensors(x="float32 n"), "outputs": tensors(y="float32 n")}
    with pytest.raises(UsageError) as raised:
        cases(tmp_path, axes=axes(n=None), reference=reference, **declared)
    assert message in str(raised.value)
