"""What must hold for every op of the catalogue."""

import re
import tomllib

import numpy as np
import pytest

from tests.support import SUITES
from tests.workers.ops.case_data import generate, small_cases
from workers.model.dtypes import round_to
from workers.model.result import Failed
from workers.ops import all_ops, op_of_build
from workers.oracle.distribution import SamplerCheck
from workers.oracle.outputs import check_values

OPS = all_ops()
STEP = 1e-6
ZERO_GRADIENTS = {"sign", "floor", "ceil", "trunc", "round", "floor_divide", "poisson"}
NO_DERIVATIVE = {"cvm", "fake_quantize"}

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def test_each_op_has_a_planted_fault():
    swept = (SUITES.parent / "benchmarks/op_faults.c").read_text()
    planted = set(re.findall(r"^(?:void faulty_|[A-Z_]+\()(\w+)", swept, re.MULTILINE))
    for path in (SUITES / "faults").glob("*.toml"):
        suite = tomllib.loads(path.read_text())
        planted |= {(suite.get("defaults", {}) | kernel)["op"] for kernel in suite["kernel"]}
    assert planted == set(OPS)


def test_each_op_is_described_and_has_a_c_kernel():
    kernels = set()
    for path in (SUITES / "c").glob("*.toml"):
        suite = tomllib.loads(path.read_text())
        kernels |= {(suite.get("defaults", {}) | kernel)["op"] for kernel in suite["kernel"]}
        assert f'"c/{path.name}"' in (SUITES / "full.toml").read_text()
    assert len(OPS) > 141
    assert kernels == set(OPS)
    assert [name for name, op in OPS.items() if not (op.summary and op.bound)] == []


def is_caught(op, direction, make_output):
    """Whether some small case fails a kernel whose outputs have the right shape and dtype."""
    read, written = op.read_and_written(direction)
    for case in small_cases(op, direction):
        case_data = generate(op, case)
        outputs = {
            name: round_to(
                make_output(case_data.inputs[read[0]], case_data.geometry.own_shapes[name]),
                case_data.dtypes[name],
            )
            for name in written
        }
        try:
            if op.distribution and direction == "forward":
                redraw = another_stream_differs(outputs)
                check = SamplerCheck(case_data.values(), case_data.distributions(), redraw)
                check.judge(outputs, 1e-10)
            else:
                if op.distribution:
                    case_data.drawn = {"y": np.ones_like(outputs[written[0]])}
                check_values(case_data, outputs)
        except Failed as failed:
            assert failed.status == "fail", failed
            return True
    return False


def another_stream_differs(outputs):
    """Keeps the checks of the seed quiet, so that the values themselves must be caught."""
    answers = iter([outputs["y"], *[np.full_like(outputs["y"], -1)] * 2])
    return lambda seed, offset: {"y": next(answers)}


@pytest.mark.parametrize("name", OPS)
def test_zeros_and_a_copy_of_the_input_fail(name):
    op = op_of_build(OPS[name], OPS[name].variant(OPS[name].default_dtype))
    assert is_caught(op, "forward", lambda first, shape: np.zeros(shape))
    if name != "cast":  # There a copy is right.
        assert is_caught(op, "forward", np.resize)
    if op.differentiable:
        assert is_caught(op, "backward", np.resize)
        if name not in ZERO_GRADIENTS:
            assert is_caught(op, "backward", lambda first, shape: np.zeros(shape))


def weighted_outputs(op, known, name, position, step):
    nudged = known[name].copy()
    nudged.flat[position] += step
    inputs = [nudged if each.name == name else known[each.name] for each in op.parsed.inputs]
    outputs = op.reference(*inputs, **{attr: known[attr] for attr in op.attrs})
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    named = dict(zip((each.name for each in op.parsed.outputs), outputs, strict=True))
    return np.concatenate([np.ravel(named[t.name] * known[f"d{t.name}"]) for t in op.upstream])


# Some gradients are declared to be no derivative, and a sampler has no reference to differentiate.
@pytest.mark.parametrize(
    "name",
    [n for n, op in OPS.items() if op.differentiable and op.reference and n not in NO_DERIVATIVE],
)
def test_the_declared_gradient_is_the_numeric_one(name):
    op, rng = OPS[name], np.random.default_rng(0)
    cases = [c for c in small_cases(op, "backward", 10**6) if c.inputs == "normal"]
    cases = [case for case in cases if not case.shape.operands]
    cases.sort(key=lambda case: abs(np.log(max(np.prod(case.shape.sizes), 1) / 60)))
    one_for_each_attr = {repr(case.attrs): case for case in reversed(cases)}
    compared = dict.fromkeys(op.differentiable, 0)
    for case in list(one_for_each_attr.values())[-10:]:
        case_data = generate(op, case)
        known = vars(case_data.values())
        for primal in op.differentiable:
            expected = case_data.expected[f"d{primal}"]
            judged = np.flatnonzero(np.isfinite(expected.allowed) & np.isfinite(expected.value))
            for position in rng.permutation(judged)[:12]:
                up, down = (weighted_outputs(op, known, primal, position, s) for s in (STEP, -STEP))
                numeric = np.nansum(up - down) / (2 * STEP)
                assert expected.value.flat[position] == pytest.approx(numeric, rel=1e-4, abs=1e-6)
                compared[primal] += 1
    assert min(compared.values()) > 0
