"""Which cases there are, and the data that they get."""

import os
import shlex

import numpy as np
import pytest

from workers.cases.matrix import Matrix
from workers.cases.profiles import profiles_of
from workers.model.case import Case, Shape
from workers.model.device import Device
from workers.model.dtypes import DTYPES
from workers.model.job import Settings
from workers.model.kernel import Kernel, Launch
from workers.ops import all_ops
from workers.oracle import case_data as case_data_module
from workers.oracle.generator import InputGenerator, ReferenceCache, create_reference_cache
from workers.runner.runner import Runner


def bare_kernel(op):
    variant = op.variant(op.default_dtype)
    launches = {"forward": Launch("f"), "backward": Launch("b") if op.differentiable else None}
    return Kernel(name="k", op=op.name, backend="python", variants=(variant,), **launches), variant


@pytest.mark.parametrize("name", ["relu6", "add", "sum", "layer_norm", "matmul", "cvm", "poisson"])
def test_ids_are_distinct_and_need_no_quoting_and_more_effort_only_adds(name):
    ids = {}
    for effort in ("quick", "standard", "thorough"):
        matrix = Matrix(*bare_kernel(all_ops()[name]), effort)
        ids[effort] = [matrix.id(case) for case in matrix]
        assert len(set(ids[effort])) == len(matrix)
        assert all(shlex.quote(each) == each for each in ids[effort])
    assert set(ids["quick"]) <= set(ids["standard"]) <= set(ids["thorough"])


def test_named_axes_multiply_in_full(runner_for):
    keys = {"shapes": [[2, 3], [4, 5]], "inputs": ["normal", "wide"], "seeds": 3}
    runner = runner_for(np.exp, "exp", layouts=["contiguous", "stepped"], **keys)
    assert len(runner.matrix) == 2 * 2 * 3 * 2


def test_generation_stays_inside_where_and_still_hunts(runner_for):
    runner = runner_for(np.exp, "softmax", where=["k % 8 == 0", "k > 0"], effort="standard")
    lengths = {case.shape.sizes[-1] for case in runner.matrix}
    assert all(k and k % 8 == 0 for k in lengths)
    assert {8, 24, 72, 264} <= lengths and max(lengths) > 2**16


def test_data_follows_from_the_seed_and_not_from_the_kernel(runner_for):
    def data(function, seed):
        runner = runner_for(function, "exp", seed=seed, shapes=[[50]], seeds=2, inputs="normal")
        return [runner.case_data(case).inputs["x"].tobytes() for case in list(runner.matrix)[:2]]

    first, second = data(np.exp, 0)
    assert first != second and data(np.log, 0) == [first, second] != data(np.exp, 1)


def test_every_sixteen_bit_value_is_tried(runner_for):
    runner = runner_for(np.exp, "exp", dtypes="float16")
    (case,) = [case for case in runner.matrix if case.inputs == "every"]
    x = runner.case_data(case).inputs["x"]
    patterns = np.arange(2**16, dtype=np.uint16)
    assert set(x.view(np.uint16)) >= set(patterns[~np.isnan(patterns.view(np.float16))])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_every_profile_stays_in_the_declared_domain(runner_for, dtype):
    runner = runner_for(np.exp, "exp", dtypes=dtype, domain={"x": [0.1, 3.3]}, shapes=[[500]])
    for case in runner.matrix:
        x = runner.case_data(case).inputs["x"].astype(np.float64)
        assert x.min() >= 0.1 and x.max() <= 3.3


def test_finite_and_flush_leave_out_what_they_name(runner_for):
    runner = runner_for(np.exp, "exp", finite=True, subnormals="flush", shapes=[[2000]])
    x = np.abs(np.concatenate([runner.case_data(case).inputs["x"] for case in runner.matrix]))
    assert np.isfinite(x).all() and x.max() == np.finfo(np.float32).max
    assert x[x > 0].min() == np.finfo(np.float32).tiny


@pytest.mark.parametrize(
    "op",
    [op for op in all_ops().values() if op.with_rows and not op.distribution],
    ids=lambda op: op.name,
)
def test_a_reference_in_pieces_equals_the_whole(op, monkeypatch):
    kernel, variant = bare_kernel(op)
    generator = InputGenerator(kernel, variant, op, seed=0)
    profile = profiles_of(op, variant)[0]
    cases = [
        c for c in Matrix(kernel, variant, "quick") if c.inputs == profile and not c.shape.operands
    ]
    for direction in {case.direction for case in cases}:
        case = next(
            case
            for case in cases
            if case.direction == direction
            and (geometry := op.geometry(case.shape, case.attrs)).dims[op.parsed.dims[0]] > 4
            and geometry.largest > 16
        )
        with np.errstate(all="ignore"):
            case_data = generator.generate(case, op.geometry(case.shape, case.attrs))
            whole = case_data.expected
            with monkeypatch.context() as patch:
                patch.setattr(case_data_module, "PIECE", 8)
                pieces = list(case_data.pieces())
        for name, expected in whole.items():
            joined = np.concatenate([piece[name].value.reshape(-1) for piece in pieces])
            np.testing.assert_allclose(joined, expected.value.reshape(-1), rtol=1e-12)


def test_a_fault_in_a_late_piece_is_placed(runner_for, monkeypatch):
    def exp(x):
        y = np.exp(x)
        y[7, 3] = -1
        return y

    monkeypatch.setattr(case_data_module, "PIECE", 16)
    runner = runner_for(exp, "exp", shapes=[[9, 10]])
    assert runner.run(runner.matrix[0]).failure.message.startswith("y[7, 3] is -1, not ")


def test_a_case_too_large_for_its_device_is_a_skip_with_the_size(runner_for):
    runner = runner_for(np.exp, "exp")
    result = runner.run(Case(Shape((2**40,))))
    assert result.status == "skip" and "8,192.0 GiB" in result.reason


def test_a_case_with_nothing_to_judge_is_no_pass(runner_for):
    runner = runner_for(np.zeros_like, "softmax", shapes=[[2, 3]], inputs=[{"x": "constant(-inf)"}])
    result = runner.run(runner.matrix[0])
    assert result.status == "skip" and "leaves every value" in result.reason


@pytest.fixture
def references():
    descriptor = create_reference_cache(Device("node", "cpu", 0, "model", memory=2**24))
    yield ReferenceCache(descriptor)
    os.close(descriptor)


def test_a_shelf_forgets_its_oldest_entries_and_never_mixes_them_up(references):
    for number in range(100):
        references.put(b"%d" % number, bytes([number]) * 50_000)
    kept = {n: entry for n in range(100) if (entry := references.get(b"%d" % n)) is not None}
    assert all(entry == bytes([number]) * 50_000 for number, entry in kept.items())
    assert sorted(kept) == list(range(100 - len(kept), 100)) and 15 <= len(kept) <= 20


def test_kernels_of_one_op_share_a_reference_and_get_their_own_verdicts(
    runner_for, references, monkeypatch
):
    def on_shelf(function, **keys):
        plain = runner_for(function, "exp", shapes=[[100]], inputs="normal", **keys)
        runner = Runner(
            plain.kernel, plain.variant, plain.device, Settings(), references=references
        )
        return runner.run(runner.matrix[0]).status

    computed, evaluate = [], case_data_module.evaluate
    monkeypatch.setattr(
        case_data_module, "evaluate", lambda *a: computed.append(a[2].dtypes["x"]) or evaluate(*a)
    )
    assert [on_shelf(np.exp), on_shelf(np.exp2), on_shelf(np.exp, dtypes="f64")] == [
        "pass",
        "fail",
        "pass",
    ]
    assert computed == [DTYPES["float32"], DTYPES["float64"]]


@pytest.mark.parametrize(
    "takes_other_path",
    [lambda x: x.size > 2**16, lambda x: not x.flags.c_contiguous],
    ids=["large", "strided"],
)
def test_a_nan_that_only_one_path_loses_is_found(causes, takes_other_path):
    def relu6(x):
        return np.clip(np.fmax(x, 0) if takes_other_path(x) else x, 0, 6)

    assert {check for check, _ in causes(relu6, "relu6", effort="standard")} == {"value"}


@pytest.mark.parametrize("name", ["relu6", "var", "softmax", "matmul"])
def test_a_shape_of_whole_tiles_gets_every_profile(name):
    op = all_ops()[name]
    kernel, variant = bare_kernel(op)
    cases = Matrix(kernel, variant, "standard")
    tried = {case.inputs for case in cases if case.shape.sizes in ((1024,), (16, 128), (32,) * 3)}
    assert tried >= set(profiles_of(op, variant))


@pytest.mark.parametrize("accumulator", [np.float16, np.float32])
def test_a_weight_gradient_summed_in_sixteen_bits_is_found(runner_for, accumulator):
    runner = runner_for(np.exp, "layer_norm", dtypes="float16")
    case = Case(Shape((4_099, 8)), inputs="alike", attrs={"eps": 1e-5}, direction="backward")
    case_data = runner.case_data(case)
    x, dy = (case_data.inputs[name].astype(np.float32) for name in ("x", "dy"))
    unit = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5)
    got = np.cumsum((dy * unit).astype(accumulator), axis=0)[-1]
    expected = case_data.expected["dweight"]
    assert (np.abs(got - expected.value) <= expected.allowed).all() == (accumulator is np.float32)


def test_special_values_leave_a_gradient_something_to_judge(runner_for):
    runner = runner_for(np.exp, "rms_norm")
    for k in range(20, 40):
        case = Case(Shape((3, k)), inputs="special", attrs={"eps": 1e-5}, direction="backward")
        assert not runner.case_data(case).has_nothing_to_judge


def test_a_variance_gradient_may_overflow_before_it_is_divided(runner_for):
    runner = runner_for(np.exp, "var", dtypes="bfloat16")
    for draw in range(10):
        case = Case(
            Shape((40, 3)), inputs="special", attrs={"axis": -1}, direction="backward", draw=draw
        )
        case_data = runner.case_data(case)
        x, dy = (case_data.inputs[name].astype(np.float32) for name in ("x", "dy"))
        with np.errstate(all="ignore"):
            dx = 2 * dy[:, None] * (x - x.mean(1, keepdims=True)) / 3
        assert np.isinf(case_data.expected["dx"].allowed.reshape(x.shape)[np.isinf(dx)]).all()
