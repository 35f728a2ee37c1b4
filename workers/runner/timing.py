"""Timing a case: warm-up, then samples until their median is known well enough."""

import inspect
import math
import statistics
import time
from collections.abc import Sequence

from workers.backends.base import GpuTimer, Timer
from workers.model.case import Case
from workers.model.dtypes import DTYPES
from workers.model.expressions import parse
from workers.model.result import Timing
from workers.model.watchdog import REFERENCE_SECONDS, Phase, Watchdog
from workers.runner.runner import Runner

SAMPLE_SECONDS = 0.002
"""Short launches are timed in batches this long, far above any clock's resolution."""
MAX_BATCH = 2**20
WARM_UP_SHARE = 0.1
MIN_SHARE = 0.25
"""This share of the budget is always spent, so that samples span more than one moment."""
MIN_SAMPLES = 6
"""The fewest samples whose range is a 95% interval for the median."""
ENOUGH_SAMPLES = 20
STABLE_WIDTH = 0.02
"""Sampling stops when the interval is narrower than this share of the median."""
MISS_CHANCE = 0.05
BACKWARD_FLOPS = 2
"""A backward pass counts as this many forward ones, as is the custom."""
MIN_DEADLINE_SECONDS = 10.0
DEADLINE_FACTOR = 10


def time_case(runner: Runner, case: Case, seconds: float, judged: float, watch: Watchdog) -> Timing:
    """`judged` is how long the case took with its checks, and so sets a launch's deadline."""
    timer = runner.timer(case)
    deadline = max(runner.matrix.kernel.timeout or MIN_DEADLINE_SECONDS, DEADLINE_FACTOR * judged)

    def watched(launches: int) -> float:
        watch.enter(Phase.LAUNCH, deadline)
        return timer(launches)

    watched(1)  # The first launch on each of the two draws is judged in full, which is slow.
    samples, batch = take_samples(watched, seconds)
    watch.enter(Phase.REFERENCE, REFERENCE_SECONDS)
    low, high = median_interval(samples)
    spread = statistics.median(samples), low, high
    own = inspect.unwrap(timer)
    includes_host = isinstance(own, GpuTimer) and own.includes_host
    return Timing(*spread, len(samples) * batch, *cost(runner, case), includes_host)


def take_samples(timer: Timer, seconds: float) -> tuple[list[float], int]:
    """Seconds per launch in each sample, and how many launches a sample has."""
    timer(1)  # Cold: it may compile, and it faults pages in.
    start, batch = time.monotonic(), 1
    while True:
        before = time.monotonic()
        timer(batch)
        now = time.monotonic()
        if now - before < SAMPLE_SECONDS and batch < MAX_BATCH:
            batch *= 2
        elif now - start >= WARM_UP_SHARE * seconds:
            break
    samples: list[float] = []
    while True:
        samples.append(timer(batch) / batch)
        spent = time.monotonic() - start
        if len(samples) >= MIN_SAMPLES and spent >= seconds:
            return samples, batch
        if spent >= MIN_SHARE * seconds and len(samples) % ENOUGH_SAMPLES == 0:
            low, high = median_interval(samples)
            if high - low <= STABLE_WIDTH * statistics.median(samples):
                return samples, batch


def median_interval(samples: Sequence[float]) -> tuple[float, float]:
    """A 95% interval by order statistics, which assume nothing about how times are distributed."""
    ordered, count = sorted(samples), len(samples)
    rank, ways, below = 0, 1, 1  # `below` of the 2^count outcomes put `rank` or fewer below it.
    while True:
        ways = ways * (count - rank) // (rank + 1)
        below += ways
        if 2 * below / 2**count > MISS_CHANCE:
            return ordered[rank], ordered[-1 - rank]
        rank += 1


def cost(runner: Runner, case: Case) -> tuple[int, int]:
    """The bytes moved if each tensor is touched once, and the operations."""
    op, dtypes = runner.matrix.op, runner.matrix.variant.dtypes
    geometry = op.geometry(case.shape, case.attrs)
    read, written = op.read_and_written(case.direction)
    elements = {name: math.prod(geometry.own_shapes[name]) for name in (*read, *written)}
    moved = sum(count * DTYPES[dtypes[name]].size for name, count in elements.items())
    flops = max(elements.values())
    if op.spec:
        counted = (2 * each.products for each in op.spec.shapes if each.sizes == case.shape.sizes)
        flops = max(flops, next(counted, 0))
    if op.flops:
        flops = int(parse(op.flops)({**case.attrs, **geometry.dims}))
    return moved, flops * (BACKWARD_FLOPS if case.direction == "backward" else 1)
