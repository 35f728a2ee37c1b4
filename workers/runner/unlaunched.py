"""The verdict on a case whose values are right, but came from none of the wrapper's own kernels.

That is no pass. A wrapper may fall back for some shapes, which is a skip. If it does so for all
the cases of its build, the kernel is never tested, and that fails. The build's whole matrix
decides, so the verdict does not depend on which cases a run selects, nor on their order.
"""

from collections.abc import Callable, Iterator
from itertools import islice

from workers.backends.base import Launches
from workers.cases.matrix import Matrix
from workers.model.case import Case, Direction
from workers.model.result import Failed, Failure, Skipped

MAX_TRIED = 256

TryCase = Callable[[Case, bool], bool]
"""Whether a case reaches a kernel. With True, it is stopped before that kernel runs."""


class Unlaunched:
    def __init__(self, matrix: Matrix) -> None:
        self._matrix = matrix
        self._ever: dict[tuple[Direction, bool], bool] = {}

    def judge(self, case: Case, seen: Launches, try_case: TryCase) -> None:
        """Raises `Failed` or `Skipped`, unless the case has nothing to compute."""
        what = "launched none of its own kernels"
        if seen.count:
            what = "returned nothing that its kernels wrote"
        elif seen.begun:
            what = "caught an error from its kernel, and went on without it"
        # Where it can, it spares this case the crash or hang of another.
        key = case.direction, not seen.begun
        if key not in self._ever:
            reached = (try_case(other, key[1]) for other in self._others(case.direction))
            self._ever[key] = any(reached) or not any(self._others(case.direction))
        is_empty, kernel = self._is_empty(case), self._matrix.kernel
        if self._ever[key] and is_empty:
            return
        who = "the wrapper" if case.direction == "forward" else "the backward"
        is_asked = kernel.launch(case.direction) or "backward" in (kernel.axes.directions or ())
        if self._ever[key] or is_empty or not is_asked:
            raise Skipped(f"the values are right, but {who} {what}")
        message = (
            f"{who} {what}, and no other {self._matrix.variant.dtype} case tests one either: "
            "remove its fallback, or leave out what it has no kernel for"
        )
        raise Failed(Failure("launch", "never_launched", message))

    def _others(self, direction: Direction) -> Iterator[Case]:
        """One case of each shape, attrs and layout that has something to compute."""

        def distinct() -> Iterator[Case]:
            tried = set()
            for case in self._matrix:
                key = str((case.shape, case.attrs, case.layout))
                if case.direction == direction and key not in tried:
                    tried.add(key)
                    if not self._is_empty(case):
                        yield case

        return islice(distinct(), MAX_TRIED)

    def _is_empty(self, case: Case) -> bool:
        shapes = self._matrix.op.geometry(case.shape, case.attrs).shapes
        return any(0 in shape for shape in shapes.values())
