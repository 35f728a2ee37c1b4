"""Draws small cases, with their references, several at a time and before their launches.

Most of a small case's time is the interpreter's, which runs the same code faster twice in a row
than with a launch in between. Each case is still launched, judged and recorded before the next.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

from workers.model.case import Case
from workers.runner.runner import Drawn, Runner

MOST_CASES = 32
MOST_WORK = 2**15
"""A larger case is drawn in its turn. A batch ends once it has so much, and so stays in cache."""

Upcoming = tuple[int, Case, Drawn | None]


def upcoming_cases(
    runner: Runner, indices: Sequence[int], before_batch: Callable[[], None]
) -> Iterator[Upcoming]:
    """Each index and its case, with the case's data if that has been drawn."""
    done = 0
    while done < len(indices):
        before_batch()
        # Batches start small, since a crash ends the process and wastes the rest.
        batch = list(_batch(runner, indices[done : done + min(done + 1, MOST_CASES)]))
        done += len(batch)
        yield from batch


def _batch(runner: Runner, indices: Sequence[int]) -> Iterator[Upcoming]:
    work = 0
    for index in indices:
        case, data, started = runner.matrix[index], None, time.perf_counter()
        with suppress(Exception):  # The case's own run raises it again, and reports it.
            data = runner.early_data(case, MOST_WORK)
        yield index, case, Drawn(data, time.perf_counter() - started) if data else None
        if data is None or (work := work + data.work) >= MOST_WORK:
            return
