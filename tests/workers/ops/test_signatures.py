"""Dims inside expressions, and outputs with no axis."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import orchestrator
from workers.ops.signature import solve


def halves(x):
    return x[..., ::2] + x[..., 1::2]


def row_sums(x):
    return x.sum(-1, dtype=np.float64).astype(x.dtype)


def unpack(q):
    return np.repeat(q, 2, -1)


def steps(x):
    return x[..., 1:] - x[..., :-1]


@pytest.mark.parametrize(
    ("signature", "function"),
    [
        ("x[m,2*k] -> y[m,k]", halves),
        ("x[*m,2*k] -> y[*m,k]", halves),
        ("x[*m,k] -> y[*m,k/2]", halves),
        ("x[m,2*k] -> y[m]", row_sums),
        ("q[m,k/2] -> y[m,k]", unpack),
        ("x[*m,k+1] -> y[*m,k]", steps),
    ],
)
def test_generated_shapes_fit_sizes_that_are_expressions(signature, function):
    op = orchestrator.op(signature)(function)
    results = orchestrator.check(function, op=op, effort="quick", inputs=["normal"])
    assert len({result.shape for result in results if result.status == "pass"}) > 10


def test_with_a_star_a_shape_is_the_first_inputs_own():
    op = orchestrator.op("x[*m,2*k] -> y[*m,k]")(halves)
    built = orchestrator.build(halves, op=op, shape=(3, 8))
    assert (built.inputs[0].shape, built.expected.shape) == ((3, 8), (3, 4))
    assert orchestrator.build(halves, op=op, shape={"m": 3, "k": 8}).inputs[0].shape == (3, 16)
    with pytest.raises(orchestrator.UsageError, match=r"`2\*k` cannot be 7"):
        orchestrator.build(halves, op=op, shape=(3, 7))


def test_a_size_is_never_truncated():
    op = orchestrator.op("q[m,k/2] -> y[m,k]")(unpack)
    with pytest.raises(orchestrator.UsageError, match="not whole"):
        orchestrator.build(unpack, op=op, shape=(3, 7))
    assert orchestrator.build(unpack, op=op, shape=(3, 8))(np.ones((2, 5))).shape == (2, 10)


@pytest.mark.parametrize("signature", ["x[*m,k] -> y[*m,n]", "x[*m,a*b] -> y[*m,a]"])
def test_a_dim_that_no_shape_can_give_is_refused_when_declared(signature):
    with pytest.raises(ValueError, match=r"leave out the `\*`"):
        orchestrator.op(signature)(halves)


@given(st.integers(1, 9), st.integers(0, 9), st.integers(0, 10**6))
def test_a_dim_is_found_from_its_size(factor, extra, size):
    dim, rest = divmod(size - extra, factor)
    assert solve(f"{factor}*k+{extra}", "k", size, {}) == (None if rest or dim < 0 else dim)


@pytest.mark.parametrize(
    "keys",
    [{"finite": True, "subnormals": "flush"}, {"operands": "float16", "domain": [-4, 4]}],
    ids=str,
)
def test_a_scalar_output_has_a_gradient_under_any_contract(keys):
    def backward(x, dloss):
        return np.full_like(x, dloss)

    def total(x):
        return np.asarray(x.sum(dtype=np.float64), x.dtype)

    op = orchestrator.op("x[m,k] -> loss[]")(lambda x: x.sum())
    results = orchestrator.check(total, op=op, backward=backward, shapes=[[3, 5]], **keys)
    assert {result.direction for result in results if result.status == "pass"} == {
        "forward",
        "backward",
    }
