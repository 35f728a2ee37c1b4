"""Cases that the run did not have, on which a pattern or a hint is tried before it is printed."""

import math
from collections.abc import Iterator, Sequence
from typing import TypeVar

from msgspec.structs import replace

from workers.cases.matrix import Matrix
from workers.model.case import Case, Shape
from workers.model.kernel import Kernel
from workers.triage.trials import TrialRunner

FRESH_DRAW = 1_000_003
MAX_WORK = 2**19
MAX_MODELS = 2
SIZES = {*range(1, 10), *(size for p in range(2, 18) for size in (2**p, 2**p + 1, 3 * 2**p))}

Item = TypeVar("Item")


def spread(items: Sequence[Item], count: int) -> Sequence[Item]:
    """At most `count` items, evenly spaced."""
    if len(items) <= count:
        return items
    return [items[round(step * (len(items) - 1) / (count - 1))] for step in range(count)]


def resized(trials: TrialRunner, failed: Sequence[Case]) -> list[Case]:
    """Some failures with one size changed and with new data, the cheapest first."""
    drawn = [case for case in failed if case.values is None and not case.is_from_suite]
    drawn = [case for case in drawn if case.inputs != "every" and 0 not in case.shape.sizes]
    models = list({(repr(case.inputs), case.layout): case for case in drawn[::-1]}.values())
    models = sorted(models, key=drawn.index)[:MAX_MODELS]
    # A limit lies next to the smallest failure, or next to the largest.
    ends = (*trials.best.shape.sizes, *failed[-1].shape.sizes, math.prod(failed[-1].shape.sizes))
    sizes = sorted(SIZES | {end + step for end in ends for step in (-1, 1) if end + step > 0})
    cases = (
        replace(model, shape=shape, draw=FRESH_DRAW)
        for model in models
        for shape in _shapes(trials, model.shape, sizes)
    )
    return _affordable(trials, cases)


def _shapes(trials: TrialRunner, shape: Shape, sizes: Sequence[int]) -> Iterator[Shape]:
    if trials.op.parsed.form == "elementwise":
        ones = (1,) * (len(shape.sizes) - 1)
        yield from (Shape((*ones, size)) for size in sizes)
        return
    for at in range(len(shape.sizes)):
        for size in sizes:
            yield replace(shape, sizes=(*shape.sizes[:at], size, *shape.sizes[at + 1 :]))


def generated(trials: TrialRunner, kernel: Kernel) -> list[Case]:
    """The cases that `kernel` would get if it named no shapes, with new data."""
    unnamed = replace(kernel, axes=replace(kernel.axes, shapes=None, seeds=1))
    matrix = Matrix(unnamed, trials.matrix.variant, "standard", trials.op)
    drawn = (case for case in matrix if not case.is_from_suite and case.inputs != "every")
    return _affordable(trials, (replace(case, draw=FRESH_DRAW) for case in drawn))


def _affordable(trials: TrialRunner, cases: Iterator[Case]) -> list[Case]:
    limit = max(MAX_WORK, 2 * trials.matrix.work(trials.best))
    kept = (case for case in cases if trials.matrix.work(case) <= limit and trials.supports(case))
    return sorted(kept, key=trials.matrix.work)
