"""Expected values: in pieces, from the cache, and with bounds that tell right from wrong."""

import os

import numpy as np
import pytest

from tests.workers.ops.case_data import bare_kernel
from workers.cases.matrix import Matrix
from workers.cases.profiles import profiles_of
from workers.model.case import Case, Shape
from workers.model.device import Device
from workers.model.dtypes import DTYPES
from workers.model.job import Settings
from workers.ops import all_ops
from workers.oracle import case_data as case_data_module
from workers.oracle.generator import InputGenerator, ReferenceCache, create_reference_cache
from workers.runner.runner import Runner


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
    for direction in ("forward", "backward") if op.differentiable else ("forward",):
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
        # A weight's gradient sums over the rows, so it is computed whole.
        by_rows = direction == "forward" or op.with_rows.issuperset(op.differentiable)
        assert whole and (len(pieces) > 1) == by_rows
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


@pytest.fixture
def references():
    descriptor = create_reference_cache(Device("node", "cpu", 0, "model", memory=2**24))
    yield ReferenceCache(descriptor)
    os.close(descriptor)


def test_the_reference_cache_forgets_its_oldest_entries_and_never_mixes_them_up(references):
    for number in range(100):
        references.put(b"%d" % number, bytes([number]) * 50_000)
    kept = {n: entry for n in range(100) if (entry := references.get(b"%d" % n)) is not None}
    assert all(entry == bytes([number]) * 50_000 for number, entry in kept.items())
    assert sorted(kept) == list(range(100 - len(kept), 100)) and 15 <= len(kept) <= 20


def test_kernels_of_one_op_share_a_reference_and_get_their_own_verdicts(
    runner_for, references, monkeypatch
):
    def with_cache(function, **keys):
        plain = runner_for(function, "exp", shapes=[[100]], inputs="normal", **keys)
        runner = Runner(
            plain.kernel, plain.variant, plain.device, Settings(), references=references
        )
        return runner.run(runner.matrix[0]).status

    computed, evaluate = [], case_data_module.evaluate
    monkeypatch.setattr(
        case_data_module, "evaluate", lambda *a: computed.append(a[2].dtypes["x"]) or evaluate(*a)
    )
    assert [with_cache(np.exp), with_cache(np.exp2), with_cache(np.exp, dtypes="f64")] == [
        "pass",
        "fail",
        "pass",
    ]
    assert computed == [DTYPES["float32"], DTYPES["float64"]]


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
    overflows = 0
    for draw in range(10):
        case = Case(
            Shape((40, 3)), inputs="special", attrs={"axis": -1}, direction="backward", draw=draw
        )
        case_data = runner.case_data(case)
        x, dy = (case_data.inputs[name].astype(np.float32) for name in ("x", "dy"))
        with np.errstate(all="ignore"):
            dx = 2 * dy[:, None] * (x - x.mean(1, keepdims=True)) / 3
        assert np.isinf(case_data.expected["dx"].allowed.reshape(x.shape)[np.isinf(dx)]).all()
        overflows += np.isinf(dx).sum()
    assert overflows
