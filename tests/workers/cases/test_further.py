"""The cases that any op gets from standard effort on. suites/faults/rare_paths.toml has more."""

import resource

import numpy as np
import pytest

import orchestrator
from orchestrator.api.kernels import make_kernel
from tests.workers.ops.case_data import bare_kernel, generate
from workers.cases.matrix import Matrix
from workers.model.case import GRID_LIMIT, Case, Shape
from workers.ops import all_ops


@pytest.mark.parametrize("name", [name for name, op in all_ops().items() if op.shapes])
def test_every_dim_of_an_op_with_its_own_shapes_gets_long(name):
    op = all_ops()[name]
    shapes = {(c.shape.label, *c.attrs.values()): c for c in Matrix(*bare_kernel(op), "standard")}
    dims = [op.geometry(case.shape, case.attrs).dims for case in shapes.values()]
    short = {dim for dim in op.parsed.dims if max(each[dim] for each in dims) <= GRID_LIMIT}
    assert short <= op.longest.keys()


@pytest.mark.parametrize(
    ("profile", "is_flat"),
    [
        ("zero_slices", lambda x, axis: (x == 0).all(axis)),
        ("equal_slices", lambda x, axis: np.ptp(x, axis) == 0),
        ("masked_slices=x", lambda x, axis: np.isneginf(x).all(axis)),
    ],
)
def test_flat_lines_lie_along_every_axis_among_others(profile, is_flat):
    op = orchestrator.op("x[a,b,c] -> y[a,b,c]")(lambda x: x)
    x = generate(op, Case(Shape((5, 6, 16)), {}, profile)).inputs["x"]
    assert all(0 < is_flat(x, axis).mean() < 0.8 for axis in range(3))


def test_a_number_gives_the_same_data_once_it_has_left_the_source(runner_for):
    text = "void relu(float *x, float *y, int64_t n) { while (n--) y[n] = x[n] > %s; }"
    first, second = (runner_for(text % limit, "relu", "standard") for limit in ("20.5f", "0"))
    (case,) = [case for case in first.matrix if case.inputs == "near=20.5"]
    x = first.case_data(case).inputs["x"]
    assert case not in list(second.matrix) and (x == second.case_data(case).inputs["x"]).all()
    assert 20.5 in abs(x) and ((abs(x) > 20.5) & (abs(x) < 20.501)).any()


OPS = """
import orchestrator

@orchestrator.op("x[*m,k] -> y[*m,top]", attrs={"top": [8], "kind": [1]}, where="k >= top")
def head(x, top=2, kind=0):
    assert top != 5, "not for 5"
    return x[:, :top]
"""


def test_an_attr_gets_no_guess_that_its_op_may_not_mean(runner_for, tmp_path):
    (tmp_path / "ops.py").write_text(OPS)
    source = """
        void head(float *x, float *y, int64_t m, int64_t k, int64_t top, int64_t kind) {
            for (int64_t i = 0; i < m * top; i++) y[i] = x[i / top * k + i % top];
            int64_t a = k, b = top;
            if (a == 77 || b == 5 || a > 300) return;
        }"""
    runner = runner_for(source, f"{tmp_path}/ops.py:head", "standard")
    assert {case.attrs["kind"] for case in runner.matrix} == {0, 1}
    assert {case.attrs["top"] for case in runner.matrix} == {2, 5, 8}
    refused = runner.run(next(case for case in runner.matrix if case.attrs["top"] == 5))
    assert refused.status == "skip" and "not for 5" in refused.reason


COPY = """
    void relu(const float *x, float *y, int64_t m, int64_t k, %s stride) {
        for (int64_t i = 0; i < m * k; i++) y[i] = fmaxf(x[i / k * stride + i %% k], 0);
    }"""


@pytest.mark.parametrize(
    ("declared", "given"), [("int", "int32(%s)"), ("int", "%s"), ("int64_t", "%s")]
)
def test_far_strides_fit_what_the_kernel_declares_and_take_no_memory(runner_for, declared, given):
    args = ["x", "y", "x.shape(0)", "x.shape(1)", given % "x.stride(0)"]
    runner = runner_for(COPY % declared, "relu", "standard", args=args)
    faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    results = [runner.run(case).status for case in runner.matrix if case.layout == "far"]
    assert results == ["pass"] * 3
    assert resource.getrusage(resource.RUSAGE_SELF).ru_minflt - faults < 10_000


def test_an_array_kernel_meets_offsets_and_strides_past_32_bits(runner_for):
    seen = []

    def relu(x):
        seen.append((max(x.strides) // 4, np.dot(x.strides, np.subtract(x.shape, 1)) // 4))
        return np.maximum(x, 0)

    runner = runner_for(relu, "relu", "standard")
    assert {runner.run(case).status for case in runner.matrix if case.layout == "far"} == {"pass"}
    strides, offsets = zip(*seen, strict=True)
    assert min(strides) < 2**29 and max(strides) > 2**32 and min(offsets) > 2**32


def test_a_function_gets_long_batches_large_pairs_and_the_numbers_of_its_candidate(tmp_path):
    (tmp_path / "model.py").write_text(
        "import numpy as np\n"
        "def scores(x): return x @ x.mT\n"
        "def example(): return [np.float32(np.random.default_rng(0).normal(size=(4, 6, 8)))]\n"
    )
    (tmp_path / "fast.py").write_text(
        "def scores(x):\n"
        "    if x.shape[-1] == 88 and x.shape[0] == 12 or x.shape[1] > 50_000: ...\n"
    )
    keys = {"reference": f"{tmp_path}/model.py:scores", "example": f"{tmp_path}/model.py:example"}
    kernel = make_kernel(tmp_path / "fast.py", None, keys)
    cases = list(Matrix(kernel, kernel.variants[0], "standard"))
    shapes = {case.shape.sizes for case in cases}
    assert any(b > GRID_LIMIT for b, _, _ in shapes)
    assert any(m > 1024 and k > 1024 for _, m, k in shapes)
    assert any((b, k) == (12, 88) for b, _, k in shapes)
    assert max(m for _, m, _ in shapes) < 10_000  # Its square would not fit in memory.
    assert {"zero_slices", "clustered"} <= {case.inputs for case in cases}
