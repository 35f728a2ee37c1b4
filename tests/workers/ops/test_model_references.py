"""The references of losses, optimisers and recurrences, against SciPy and their definitions."""

import numpy as np
import pytest
from scipy import signal, special, stats
from scipy.spatial import distance

from tests.workers.ops.case_data import generate
from tests.workers.ops.test_structured_references import assert_close, normal, reference
from workers.model.case import Case, Shape
from workers.ops import find_op


def test_smoothed_and_projected_cross_entropy():
    x, weight, target = normal(4, 3), normal(5, 3), np.array([4, -100, 0, 2])
    logs = special.log_softmax(x @ weight.T, axis=1)
    plain = np.where(target < 0, 0, -logs[range(4), np.maximum(target, 0)])
    assert_close(reference("linear_cross_entropy", x, weight, target), plain)
    expected = np.where(target < 0, 0, 0.9 * plain - 0.1 * logs.mean(1))
    assert_close(reference("smoothed_cross_entropy", x @ weight.T, target), expected)


def test_only_a_row_whose_logit_overflows_may_have_any_gradient():
    op = find_op("linear_cross_entropy", {})
    given = {"x": [[2], [0]], "weight": [[2e38], [1]], "dy": [1e-3, 1e-3]}
    values = {name: np.array(each, np.float32).tobytes() for name, each in given.items()}
    values["target"] = np.ones(2, np.int64).tobytes()
    case = Case(Shape((2, 1, 2)), op.default_attrs, direction="backward", values=values)
    with np.errstate(all="ignore"):
        assert generate(op, case).expected["dx"].bound.unjudged.tolist() == [True, False]


def test_divergences_are_scipy_s():
    p, q = special.softmax(normal(2, 3, 7), axis=2)
    kl = stats.entropy(p, q, axis=1)
    assert_close(reference("kl_div", np.log(q), np.log(p), log_target=True), kl)
    assert_close(
        reference("js_div", np.log(q), np.log(p)), distance.jensenshannon(p, q, axis=1) ** 2
    )
    mix = 0.1 * p + 0.9 * q
    expected = 0.1 * stats.entropy(p, mix, axis=1) + 0.9 * stats.entropy(q, mix, axis=1)
    assert_close(reference("js_div", np.log(q), np.log(p), beta=0.1), expected)
    p[:, 2] = 0
    assert_close(reference("kl_div", np.log(q), p), special.rel_entr(p, q).sum(1))


def test_adamw_moves_by_the_learning_rate_while_the_gradient_is_constant():
    (param, grad), moments = normal(2, 5), np.zeros((2, 5))
    for step in range(1, 30):
        expected = param * (1 - 1e-3 * 0.1) - 1e-3 * grad / (np.abs(grad) + 1e-8)
        param, *moments = reference("adamw", param, grad, *moments, step=step)
        assert_close(param, expected)
        assert_close(moments, [grad * (1 - 0.9**step), grad**2 * (1 - 0.999**step)])


def test_a_causal_convolution_is_a_filter_that_can_be_resumed():
    x, weight, bias = normal(2, 3, 9), normal(3, 4), normal(3)
    y = np.stack([signal.lfilter(weight[i, ::-1], 1, x[:, i]) + bias[i] for i in range(3)], 1)
    assert_close(reference("causal_conv1d", x, weight, bias), y * special.expit(y))
    state = np.zeros((2, 3, 3))
    for part in (np.s_[..., :2], np.s_[..., 2:3], np.s_[..., 3:]):
        got, state = reference("causal_conv1d_update", x[part], state, weight, bias, silu=False)
        assert_close(got, y[part])


@pytest.mark.parametrize("length", [1, 6, 13])
def test_the_selective_scan_is_its_recurrence(length):
    (u, delta, z), (b, c) = normal(3, 2, 3, length), normal(2, 2, 4, length)
    a, (skip, bias), start = -np.abs(normal(3, 4)), normal(2, 3), normal(2, 3, 4)
    inputs, h, y = (u, delta, a, b, c, skip, z, bias), start, np.empty_like(u)
    for t in range(length):
        step = np.logaddexp(0, delta[..., t] + bias)[..., None]
        h = np.exp(step * a) * h + step * u[..., t, None] * b[:, None, :, t]
        y[..., t] = (h * c[:, None, :, t]).sum(2) + skip * u[..., t]
    got, last = reference("selective_scan_update", *inputs, start)
    assert_close(got, y * z * special.expit(z))
    assert_close(last, h)
    from_zero = reference("selective_scan_update", *inputs, 0 * start)[0]
    assert_close(reference("selective_scan", *inputs), from_zero)


@pytest.mark.parametrize("length", [1, 64, 200])
def test_the_chunked_delta_rule_is_its_recurrence(length):
    (q, k), v, start = normal(2, 2, length, 3, 4), normal(2, length, 3, 5), normal(2, 3, 4, 5)
    g, beta = special.expit(normal(2, 2, length, 3))
    got, last = reference("gated_delta_rule", q, k, v, -g / 20, beta, start, normalize=True)
    q, k = (x / np.sqrt((x * x).sum(3, keepdims=True) + 1e-6) for x in (q, k))
    for b, h in np.ndindex(2, 3):
        s = start[b, h]
        for at in ((b, t, h) for t in range(length)):
            s = s * np.exp(-g[at] / 20)
            s = s + beta[at] * np.outer(k[at], v[at] - k[at] @ s)
            assert_close(got[at], q[at] @ s / 2)
        assert_close(last[b, h], s)
