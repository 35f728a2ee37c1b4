"""The statistical checks: NumPy's samplers pass, at the promised rate, and biased ones fail."""

import mpmath as mp
import numpy as np
import pytest

from tests.workers.ops.case_data import generate_flat
from workers.model.dtypes import round_to
from workers.model.result import Failed
from workers.ops import all_ops
from workers.ops.catalogue.poisson import NEARLY_NORMAL_FROM, poisson_cdf
from workers.oracle.distribution import SamplerCheck

OPS = all_ops()

RIGHT = {
    "poisson": lambda rng, v: rng.poisson(v.rate),
    "uniform": lambda rng, v: rng.uniform(v.low, v.high),
    "normal": lambda rng, v: rng.normal(v.mean, v.std),
    "bernoulli": lambda rng, v: rng.random(v.n) < v.probs,
    "dropout": lambda rng, v: (rng.random(v.n) >= v.p) * v.x / (1 - v.p),
}


def failure(name, sample, size, inputs="normal", dtype="float32", seed=0, false_alarm=1e-10):
    case_data = generate_flat(OPS[name], size, inputs, dtype, seed)
    values = case_data.values()
    narrow = type(values)(
        **{k: v.astype(float) if isinstance(v, np.ndarray) else v for k, v in vars(values).items()}
    )

    def redraw(seed, offset):
        drawn = sample(np.random.default_rng([seed, offset]), narrow)
        return {"y": round_to(np.asarray(drawn), case_data.dtypes["y"])}

    try:
        check = SamplerCheck(values, case_data.distributions(), redraw)
        check.judge(redraw(values.seed, values.offset), false_alarm)
    except Failed as failed:
        assert failed.failure.check == "distribution"
        return failed.failure
    return None


@pytest.mark.parametrize("rate", [0.3, 9.5, NEARLY_NORMAL_FROM - 1, NEARLY_NORMAL_FROM, 3e4])
def test_the_poisson_cdf_is_the_incomplete_gamma_function(rate):
    counts = np.unique(np.maximum(np.rint(rate + np.sqrt(rate) * np.linspace(-5, 5, 11)), 0))
    truths = [float(mp.gammainc(int(k) + 1, rate, regularized=True)) for k in counts]
    chances = poisson_cdf(counts, np.full(counts.size, rate))
    np.testing.assert_allclose(chances, truths, atol=3e-6)
    np.testing.assert_allclose(chances, truths, rtol=0.01)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("name", RIGHT)
def test_false_alarms_stay_within_their_budget(name, dtype):
    budget, trials = 0.1, 60
    alarms = sum(
        failure(name, RIGHT[name], size, dtype=dtype, seed=seed, false_alarm=budget) is not None
        for seed in range(trials // 3)
        for size in (3, 100, 3000)
    )
    assert alarms <= budget * trials


def test_a_rate_that_is_three_per_mille_off_fails():
    assert failure("poisson", RIGHT["poisson"], 2**20, "single") is None
    found = failure("poisson", lambda rng, v: rng.poisson(v.rate * 0.997), 2**20, "single")
    assert found.cause == "mean"
    assert "rate = 9.5 are too small" in found.message


def test_a_variance_that_is_wrong_only_at_huge_rates_fails_and_names_them():
    def too_wide(rng, v):
        variance = np.where(v.rate >= 1e16, 1.42, 1) * v.rate
        return np.rint(rng.normal(v.rate, np.sqrt(variance)))

    found = failure("poisson", too_wide, 2**15, "large", "float64")
    assert found.cause == "variance"
    assert "rate from 1e+16 to 1e+17" in found.message


def test_a_clipped_tail_fails():
    found = failure("normal", lambda rng, v: rng.normal(size=v.n).clip(max=3.2), 2**18, "single")
    assert found.cause == "shape"
    assert "highest" in found.message


@pytest.mark.parametrize("lag", [1, 777, 6000])
def test_a_correlation_at_any_lag_fails_and_names_it(lag):
    def echoing(rng, v):
        noise = rng.normal(size=v.n + lag)
        return (noise[lag:] + 0.5 * noise[:-lag]) / np.sqrt(1.25)

    found = failure("normal", echoing, 8191, "single")
    assert found.cause == "correlated"
    assert f"{lag:,} apart" in found.message


def test_a_tail_that_ignores_the_seed_fails():
    def fixed_tail(rng, v):
        return np.append(rng.random(v.n - 7), np.random.default_rng(0).random(7))

    found = failure("uniform", fixed_tail, 8191, "single")
    assert found.cause == "seed_ignored"
    assert "y[8184]" in found.message


def test_a_sampler_that_does_not_repeat_fails():
    own = np.random.default_rng(0)
    assert failure("uniform", lambda rng, v: own.random(v.n), 5, "single").cause == "unrepeatable"


@pytest.mark.parametrize(
    ("name", "sample", "inputs", "cause"),
    [
        ("poisson", lambda rng, v: -np.ones(v.n), {"rate": "-3"}, "negative"),
        ("poisson", lambda rng, v: v.rate + 0.5, {"rate": "3"}, "not_a_count"),
        ("poisson", lambda rng, v: np.ones(v.n), {"rate": "0"}, "impossible"),
        ("bernoulli", lambda rng, v: np.zeros(v.n), {"probs": "1"}, "impossible"),
        ("dropout", lambda rng, v: v.x, "normal", "impossible"),
    ],
)
def test_one_impossible_draw_is_enough(name, sample, inputs, cause):
    found = failure(name, sample, 1, inputs)
    assert (found.cause, found.samples[0].index) == (cause, (0,))
