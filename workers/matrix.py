"""The cases of one build of a kernel, by index. The driver and the workers expand it alike."""

from bisect import bisect_right
from collections.abc import Hashable, Iterator
from itertools import accumulate

from workers.backends import find_backend
from workers.calls.views import can_broadcast
from workers.cases import (
    Case,
    Direction,
    Effort,
    Inputs,
    Layout,
    Variant,
    case_label,
    variant_label,
)
from workers.dtypes import DTYPES
from workers.hunting.plan import Hunt, plan_hunts
from workers.kernel import Kernel
from workers.ops import find_op
from workers.ops.signature import ShapeError
from workers.results import Failure, Result, Status

_Crossed = tuple[Inputs, Layout, Direction]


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
        self._crossings: dict[Hashable, list[_Crossed]] = {}
        self._crossed = [self._cross(hunt) for hunt in self._hunts]
        counts = (
            len(crossed) * hunt.draws * kernel.axes.seeds
            for hunt, crossed in zip(self._hunts, self._crossed, strict=True)
        )
        self._starts = [0, *accumulate(counts)]

    def _cross(self, hunt: Hunt) -> list[_Crossed]:
        """Named shapes share their data, and there may be a million of them."""
        directions = self._directions_of(hunt)
        key = (id(hunt.data), directions)
        if key not in self._crossings:
            judged = None if self.kernel.axes.inputs else self.op.gradient_profiles
            self._crossings[key] = [
                (inputs, layout, direction)
                for inputs, layout in hunt.data
                for direction in directions
                if direction == "forward" or judged is None or inputs in judged
            ]
        return self._crossings[key]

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
        rest, draw = divmod(index - self._starts[position], hunt.draws * self.kernel.axes.seeds)
        return Case(hunt.shape, hunt.attrs, *self._crossed[position][rest], draw)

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
