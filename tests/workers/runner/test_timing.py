"""Timing a case. Nothing here depends on how fast the machine is."""

from itertools import pairwise

import numpy as np
import pytest
from scipy.stats import binom

import orchestrator
from tests.suite_files import FEW_CASES
from tests.workers.real_worker import from_file, worker_for
from workers.model.job import TimeCase
from workers.runner.timing import MIN_SAMPLES, median_interval, take_samples


@pytest.mark.parametrize("count", [MIN_SAMPLES, 9, 20, 101, 2000])
def test_the_interval_is_the_narrowest_that_holds_the_median_19_times_in_20(count):
    low, high = median_interval(np.random.default_rng(0).permutation(count).tolist())
    assert low + high == count - 1
    assert 2 * binom.cdf(low, count, 0.5) <= 0.05 < 2 * binom.cdf(low + 1, count, 0.5)


def test_the_cold_launch_is_no_sample_and_short_launches_are_batched():
    batches = []

    def timer(launches):
        batches.append(launches)
        return launches * (100.0 if len(batches) == 1 else 1.0)

    samples, batch = take_samples(timer, 0.01)
    assert set(samples) == {1.0}
    assert len(samples) >= MIN_SAMPLES
    assert batch == batches[-1] > 1


def test_only_a_case_that_passes_is_timed(tmp_path):
    names = ("right", "aborts", "prints_environment")
    kernels = {name: from_file("misbehaving.c", name, **FEW_CASES) for name in names}
    with worker_for(tmp_path, kernels) as worker:
        right, crashed, wrong = (
            worker.submit(TimeCase(*worker.build(name), worker.matrix(name)[1], 0.05))
            for name in names
        )
    timing = right.timing
    assert 0 < timing.low <= timing.median <= timing.high
    assert (timing.bytes_moved, timing.flops) == (2 * 17 * 4, 17)
    assert (crashed.results[0].status, crashed.timing) == ("crash", None)
    assert (wrong.results[0].status, wrong.timing) == ("fail", None)


def remembering(key):
    kept = {}
    return lambda x: kept[key(x)] if key(x) in kept else kept.setdefault(key(x), np.tanh(x))


@pytest.mark.parametrize("key", [np.shape, lambda x: x.ctypes.data])
def test_a_kernel_that_keeps_its_result_is_not_timed(key):
    built = orchestrator.build(remembering(key), op="tanh", shape=(100,))
    with pytest.raises(orchestrator.CheckFailed, match="a timed launch"):
        built.time(0.01)


def test_no_timed_launch_gets_the_array_or_the_values_of_the_last():
    seen = []

    def tanh(x):
        seen.append((x, x.copy()))
        return np.tanh(x)

    built = orchestrator.build(tanh, op="tanh", shape=(100,))
    built.time(0.01)
    timed = seen[-MIN_SAMPLES:]
    for (first, before), (second, after) in pairwise(timed):
        assert first is not second and (before != after).any()
    assert len(seen) > MIN_SAMPLES


def test_a_native_kernel_that_stops_working_once_it_is_timed_fails(tmp_path):
    (tmp_path / "k.c").write_text("""#include <stdint.h>
        void neg(const float *x, float *y, int64_t n) {
            static int calls;
            if (calls++ < 8) while (n--) y[n] = -x[n];
        }""")
    with pytest.raises(orchestrator.CheckFailed, match="a timed launch"):
        orchestrator.build(tmp_path / "k.c", op="neg", shape=(100,)).time(0.01)


def test_an_output_that_is_returned_by_value_is_timed(tmp_path):
    (tmp_path / "k.c").write_text("""#include <stdint.h>
        float dot(const float *a, const float *b, int64_t n) {
            double sum = 0;
            while (n--) sum += a[n] * b[n];
            return sum;
        }""")
    assert orchestrator.build(tmp_path / "k.c", "dot", shape=(100,), returns="y").time(0.01).median


def test_every_timed_launch_of_a_kernel_that_works_in_place_is_judged(tmp_path):
    (tmp_path / "k.c").write_text("""#include <stdint.h>
        void neg(float *x, int64_t n) {
            static int calls;
            if (calls++ != 15) while (n--) x[n] = -x[n];
        }""")
    keys = {"args": ["x", "n"], "inplace": {"y": "x"}}
    with pytest.raises(orchestrator.CheckFailed, match="a timed launch"):
        orchestrator.build(tmp_path / "k.c", op="neg", shape=(100,), **keys).time(0.2)
