"""Timing a case: warm-up, then samples until their median is known well enough."""

import math
import statistics
import time
from collections.abc import Sequence
from contextlib import suppress

from workers.backends.base import Timer
from workers.launch.stopwatch import Stopwatch
from workers.model.case import Case
from workers.model.dtypes import DTYPES
from workers.model.expressions import parse
from workers.model.job import CacheState
from workers.model.result import Skipped, Timing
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
COPY_SHARE = 0.15
"""The copy is timed for this share of the kernel's time."""
MAX_COPY_BYTES = 2**28
"""Beyond every cache, so a longer copy has the same bandwidth."""


def time_case(
    runner: Runner,
    case: Case,
    seconds: float,
    judged: float,
    watch: Watchdog,
    cache: CacheState | None = None,
) -> Timing:
    """`judged` is how long the case took with its checks, and so sets a launch's deadline."""
    stopwatch = Stopwatch(runner.device, cache)
    timer = runner.timer(case, stopwatch)
    deadline = max(runner.matrix.kernel.timeout or MIN_DEADLINE_SECONDS, DEADLINE_FACTOR * judged)

    def watched(launches: int) -> float:
        watch.enter(Phase.LAUNCH, deadline)
        return timer(launches)

    watched(1)  # The first launch on each of the two draws is judged in full, which is slow.
    watch.enter(Phase.REFERENCE, REFERENCE_SECONDS)
    moved, flops = cost(runner, case)
    copy = copy_bandwidth(stopwatch, moved, COPY_SHARE * seconds)
    samples, batch = take_samples(watched, seconds)
    watch.enter(Phase.REFERENCE, REFERENCE_SECONDS)
    return Timing(
        statistics.median(samples),
        *median_interval(samples),
        repeats=len(samples) * batch,
        bytes_moved=moved,
        flops=flops,
        includes_host=stopwatch.includes_host,
        cold_cache=stopwatch.is_cold,
        copy_bandwidth=copy,
        after_setup=runner.kernel.setup is not None and case.direction == "forward",
    )


def copy_bandwidth(stopwatch: Stopwatch, moved: int, seconds: float) -> float | None:
    """Of a copy that moves as many bytes as the case, so that both meet the same caches."""
    nbytes = min(moved // 2, MAX_COPY_BYTES)
    with suppress(Skipped, MemoryError):
        if nbytes and (copier := stopwatch.copier(nbytes)):
            median = statistics.median(take_samples(copier, seconds)[0])
            return 2 * nbytes / median if median > 0 else None
    return None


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
