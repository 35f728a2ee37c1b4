"""Runs a kernel's cases on a real worker until one of them fails."""

from collections.abc import Callable

from workers.cases.matrix import Matrix
from workers.model.job import RunCases
from workers.model.kernel import Kernel
from workers.model.result import FAILING, Result
from workers.worker import Worker

BATCH = 32


def first_failure(
    worker: Worker,
    index: int,
    kernel: Kernel,
    wanted: Callable[[Result], bool] = lambda result: True,
) -> Result | None:
    """The first failure that is `wanted`, or else the first of any kind."""
    first = None
    for variant in kernel.variants:
        count, done = len(Matrix(kernel, variant, "standard")), 0
        while done < count:
            indices = list(range(done, min(done + BATCH, count)))
            reply = worker.run(RunCases(index, variant, indices))
            assert reply.failure is None, reply.failure
            done += len(reply.results)
            for result in reply.results:
                if result.status in FAILING:
                    if wanted(result):
                        return result
                    first = first or result
    return first
