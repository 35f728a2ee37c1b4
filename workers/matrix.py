"""The cases of one build of a kernel, by index. The driver and the workers expand it alike."""

from bisect import bisect_right
from collections.abc import Iterator
from itertools import accumulate

from workers.backends import find_backend
from workers.calls.views import can_broadcast
from workers.cases import Case, Direction, Effort, Variant, case_label, variant_label
from workers.dtypes import DTYPES
from workers.hunting.plan import Hunt, plan_hunts
from workers.kernel import Kernel
from workers.ops import find_op
from workers.ops.signature import ShapeError
from workers.results import Failure, Result, Status


class Matrix:
    def __init__(self, kernel: Kernel, variant: Variant, effort: Effort) -> None:
        self.kernel, self.variant = kernel, variant
        self.op = find_op(kernel.op, kernel.files)
        self._prefix = variant_label(kernel.name, variant)
        self._backend = find_backend(kernel.backend)
        self._directions = kernel.axes.directions or self._possible_directions()
        self._hunts = plan_hunts(kernel, variant, self.op, effort)
        self._goldens = [
            Case(
                golden.shape,
                self.op.default_attrs | golden.shape.attrs | golden.attrs,
                direction=golden.direction,
                golden=number,
            )
            for number, golden in enumerate(kernel.goldens)
            if golden.dtype in (None, variant.dtype) and golden.direction in self._directions
        ]
        counts = (
            len(hunt.data) * len(self._directions_of(hunt)) * hunt.draws * kernel.axes.seeds
            for hunt in self._hunts
        )
        self._starts = [0, *accumulate(counts)]

    def _possible_directions(self) -> tuple[Direction, ...]:
        dtypes = [DTYPES[self.variant.dtypes[name]] for name in self.op.primal_of]
        has_gradient = bool(dtypes) and all(dtype.kind == "float" for dtype in dtypes)
        if has_gradient and (self.kernel.backward or self._backend.autodiff):
            return ("forward", "backward")
        return ("forward",)

    def _directions_of(self, hunt: Hunt) -> tuple[Direction, ...]:
        """A generated broadcast goes only to launches that take the strides for it."""
        named = self.kernel.axes.shapes is not None
        if named or hunt.shape.operands is None or self._backend.convention == "array":
            return self._directions
        return tuple(
            direction
            for direction in self._directions
            if can_broadcast(self.kernel, self.op, direction, hunt.shape)
        )

    def __len__(self) -> int:
        return self._starts[-1] + len(self._goldens)

    def __getitem__(self, index: int) -> Case:
        if index >= self._starts[-1]:
            return self._goldens[index - self._starts[-1]]
        position = bisect_right(self._starts, index) - 1
        hunt = self._hunts[position]
        directions = self._directions_of(hunt)
        rest, draw = divmod(index - self._starts[position], hunt.draws * self.kernel.axes.seeds)
        data, direction = divmod(rest, len(directions))
        inputs, layout = hunt.data[data]
        return Case(hunt.shape, hunt.attrs, inputs, layout, directions[direction], draw)

    def __iter__(self) -> Iterator[Case]:
        return map(self.__getitem__, range(len(self)))

    def id(self, case: Case) -> str:
        return f"{self._prefix}/{case_label(case, self.op.default_attrs)}"

    def work(self, case: Case) -> int:
        try:
            return self.op.work(self.op.parsed.geometry(case.shape, case.attrs), case.attrs)
        except ShapeError:
            return 0

    def result(
        self,
        index: int,
        status: Status,
        seconds: float = 0.0,
        failure: Failure | None = None,
        reason: str | None = None,
    ) -> Result:
        """For a case that did not report its own."""
        case = self[index]
        described = (index, self.id(case), case.direction, case.shape.sizes)
        return Result(*described, status, seconds, failure=failure, reason=reason)
