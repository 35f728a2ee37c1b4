"""Each form of `random=` passes a right sampler, and fails a wrong one for the right cause."""

import numpy as np
import pytest
from scipy import special, stats

import orchestrator
from tests.support import SUITES
from workers.model.case import Case, Shape

ROWS = "w[*m,k] -> y[*m]:int64"
POSITIVE = {"domain": {"rate": (1e-3, 1e3)}}
WEIGHTS = {"domain": {"w": (0, 1)}, "where": "k > 0"}


def nothing(x):
    """With a CDF or with chances, the body is never called."""


def index(w, seed=0, offset=0):
    reached = np.cumsum(w, -1, dtype=np.float64)
    goal = np.random.default_rng([seed, offset]).random(w.shape[:-1]) * reached[..., -1]
    return np.asarray((reached > goal[..., None]).argmax(-1))


def waiting(rate, seed, offset):
    uniform = np.random.default_rng([seed, offset]).random(rate.shape, np.float32)
    return -np.log1p(-uniform) / rate


def counts(rate, seed, offset):
    return np.asarray(np.random.default_rng([seed, offset]).poisson(rate), np.float32)


def gumbel(x, seed, offset, temperature=0.5):
    noise = np.random.default_rng([seed, offset]).gumbel(size=x.shape)
    return np.asarray((x / np.float32(temperature) + noise).argmax(-1))


def dropped(x, seed, offset, share=1):
    """Dropout with a residual, in which `share` neighbours have one random number."""
    uniform = np.random.default_rng([seed, offset]).random(x.shape).repeat(share, -1)
    return (uniform[..., : x.shape[-1]] > 0.25) * x * np.float32(1 / 0.75) + np.float32(1)


def shares(x, seed, offset):
    """Its elements depend on each other, as they add up to 1."""
    draws = np.random.default_rng([seed, offset]).exponential(size=x.shape)
    return (draws / draws.sum(-1, keepdims=True)).astype(np.float32)


def changed(function, before=lambda x: x, after=lambda y: y):
    return lambda x, seed, offset, **attrs: after(function(before(x), seed, offset, **attrs))


def fixed_seed(function):
    return lambda x, seed, offset, **attrs: function(x, 7, offset, **attrs)


def op(signature, reference=nothing, **keys):
    return orchestrator.op(signature, name="draw", **keys)(reference)


EXPONENTIAL = {
    "cdf": op("rate -> y", random=lambda y, rate: 1 - np.exp(-rate * y), **POSITIVE),
    "scipy": op("rate -> y", random=lambda rate: stats.expon(scale=1 / rate), **POSITIVE),
    "rng": op("rate -> y", lambda rate, rng: rng.exponential(1 / rate), **POSITIVE),
    "global": op("rate -> y", lambda r: np.random.exponential(1 / r), random=True, **POSITIVE),
}
POISSON = {
    "scipy-counts": op("rate -> y", random=lambda rate: stats.poisson(rate), **POSITIVE),
    "rng-counts": op("rate -> y", lambda rate, rng: rng.poisson(rate), **POSITIVE),
}
INDEX = {
    "name": op(ROWS, random="w", **WEIGHTS),
    "chances": op(ROWS, random=lambda w: w / w.sum(-1, keepdims=True), **WEIGHTS),
    "seed": op(ROWS, index, **WEIGHTS),
}
LOGITS = op(
    "x[*m,k] -> y[*m]:int64",
    lambda x, temperature=0.5: None,
    random=lambda x, temperature: special.softmax(x / temperature, -1),
    where="k > 0",
)
DROPOUT = op("x[*m,k] -> y[*m,k]", lambda x, rng: (rng.random(x.shape) > 0.25) * x / 0.75 + 1)
DIRICHLET = op("x[*m,k] -> y[*m,k]", lambda x, rng: rng.dirichlet(np.ones(x.shape[1]), len(x)))

RIGHT = {
    **{name: (each, waiting) for name, each in EXPONENTIAL.items()},
    **{name: (each, counts) for name, each in POISSON.items()},
    **{name: (each, index) for name, each in INDEX.items()},
    "logits": (LOGITS, gumbel),
    "dropout": (DROPOUT, dropped),
    "dirichlet": (DIRICHLET, shares),
}


@pytest.fixture
def cause(runner_for):
    def find(kernel, declared, shape, inputs="normal"):
        result = runner_for(kernel, declared).run(
            Case(Shape(shape), declared.default_attrs, inputs)
        )
        assert result.status in ("pass", "fail"), result
        return result.failure and result.failure.cause

    return find


@pytest.mark.slow
@pytest.mark.parametrize("name", RIGHT)
def test_a_right_sampler_passes(runner_for, name):
    declared, kernel = RIGHT[name]
    runner = runner_for(kernel, declared)
    cases = [case for case in runner.matrix if 1_000 < runner.matrix.work(case) < 10_000]
    results = [runner.run(case) for case in cases]
    assert [r for r in results if r.failure] == []
    assert sum(r.status == "pass" for r in results) >= 0.8 * len(results) > 5


@pytest.mark.parametrize("name", EXPONENTIAL)
def test_a_bias_a_cut_tail_a_nan_and_a_fixed_seed_fail(cause, name):
    declared, size = EXPONENTIAL[name], (2**14,)
    assert cause(changed(waiting, lambda rate: rate * 1.12), declared, size) == "mean"
    cut = changed(waiting, after=lambda y: np.minimum(y, np.sort(y)[-200]))
    assert cause(cut, declared, size, "single") in ("shape", "variance")
    spoilt = changed(waiting, after=lambda y: np.append(y[1:], np.float32("nan")))
    assert cause(spoilt, declared, size, "single") == "impossible"
    assert cause(fixed_seed(waiting), declared, (300,)) == "seed_ignored"


@pytest.mark.parametrize("name", POISSON)
def test_counts_held_in_floats_are_tested_as_counts(cause, name):
    assert cause(changed(counts, lambda rate: rate * 1.15), POISSON[name], (2**14,)) == "mean"


@pytest.mark.parametrize("name", INDEX)
def test_a_wrong_index_fails(cause, name):
    declared = INDEX[name]
    assert cause(changed(index, lambda w: w**1.3), declared, (2**14, 8)) == "mean"
    assert cause(changed(index, lambda w: w + 0.02), declared, (300, 8), "holes") == "impossible"
    assert cause(changed(index, after=lambda y: y + 1), declared, (300, 8), "holes")
    assert cause(fixed_seed(index), declared, (300, 8)) == "seed_ignored"


def test_a_reference_that_smooths_its_weights_may_draw_a_zero(cause):
    def smoothed(w, seed, offset):
        return index(w + 0.02, seed, offset)

    assert cause(smoothed, op(ROWS, smoothed, **WEIGHTS), (300, 8), "holes") is None


def test_neighbours_that_share_a_draw_fail(cause):
    in_pairs = lambda x, seed, offset: dropped(x, seed, offset, share=2)  # noqa: E731
    assert cause(in_pairs, DROPOUT, (2**12, 8)) == "mean"


@pytest.mark.slow
def test_a_sum_that_ends_short_three_times_in_50_000_draws_is_found(runner_for):
    source = SUITES / "faults/elementwise/token_samplers.c"
    keys = {"entry": "multinomial_short_sum"}
    runner = runner_for(source, INDEX["seed"], "standard", **keys)
    case = max((c for c in runner.matrix if c.inputs == "long_tail"), key=runner.matrix.work)
    assert "is 1023 for w[" in runner.run(case).failure.message


def test_a_gradient_follows_the_kernels_own_draw(runner_for):
    declared = op(
        "x -> y",
        lambda x, rng: (rng.random(x.shape) > 0.5) * x * 2,
        gradient=lambda y, dy: np.where(y != 0, 2 * dy, 0),
    )

    masks = []

    def forward(x, seed, offset):
        masks.append(np.random.default_rng([seed, offset]).random(x.shape) > 0.5)
        return masks[-1] * x * 2

    def status(backward):
        runner = runner_for(forward, declared, backward=backward)
        return runner.run(Case(Shape((100,)), direction="backward")).status

    assert status(lambda x, dy: masks[-1] * dy * 2) == "pass"
    assert status(lambda x, dy: masks[-1][::-1] * dy * 2) == "fail"


@pytest.mark.parametrize("random", ["categorical", 3, stats.norm(), lambda probs: probs])
def test_another_form_is_refused_with_the_forms_that_there_are(random):
    with pytest.raises((TypeError, ValueError), match="the CDF, P"):
        op(ROWS, random=random)


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"random": lambda w: w.sum()}, "returns [] for the draws y[5]"),
        ({"random": lambda w: w}, "negative chance: give the op a `domain`"),
        ({"random": True}, "returns None for y[5]"),
    ],
)
def test_a_function_that_returns_something_else_is_an_error(runner_for, keys, words):
    result = runner_for(index, op(ROWS, **keys)).run(Case(Shape((5, 3))))
    assert result.status == "error" and words in result.failure.message
