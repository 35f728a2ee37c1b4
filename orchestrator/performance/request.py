"""What `bench` and `tune` are asked to do, and the kernels and builds that this comes to."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from orchestrator.errors import UsageError
from orchestrator.performance.cases import edge_kernel, timed_kernel
from orchestrator.run.request import Resources
from orchestrator.run.selection import Build, Selection, select
from orchestrator.suite.mistakes import MistakeError
from orchestrator.suite.shapes import expand, fitting
from workers.cases import Effort, Scalar, Shape, Variant
from workers.kernel import Kernel
from workers.matrix import Matrix
from workers.ops import find_op


class TimingScope(Struct, frozen=True, kw_only=True):
    """The flags that decide what is measured. They are stored, so that a search can resume."""

    selection: Selection = Selection()
    shapes: tuple[str, ...] = ()
    """As they were typed."""
    seconds: float | None = None
    """For each round of a timing."""
    budget: int | None = None
    output: str | None = None


class TimingRequest(Struct, frozen=True, kw_only=True):
    suites: tuple[str, ...]
    scope: TimingScope = TimingScope()
    seed: int | None = None
    effort: Effort | None = None
    resources: Resources = Resources()
    store: Path = Path(".orchestrate")


class Workload:
    """Workers get each kernel three times: to be timed, on edge shapes, and as it is written."""

    def __init__(self, kernels: Sequence[Kernel], scope: TimingScope, effort: Effort) -> None:
        self.effort = effort
        self._count = len(kernels)
        shapes = [_shapes_for(kernel, scope.shapes) for kernel in kernels]
        _refuse_unused(scope.shapes, shapes)
        timed = [
            timed_kernel(kernel, [shape for each in own.values() for shape in each])
            for kernel, own in zip(kernels, shapes, strict=True)
        ]
        self.kernels = [*timed, *map(edge_kernel, kernels), *kernels]
        self.timed = [
            build
            for build in select(timed, scope.selection, effort)
            if shapes[build.kernel_index] or not scope.shapes
        ]
        if not self.timed:
            raise UsageError(f"--shape {scope.shapes[0]} fits none of the selected kernels")

    def is_timed(self, build: Build) -> bool:
        return build.kernel_index < self._count

    def configured(self, timed: Build, params: dict[str, Scalar]) -> Build:
        """The same cases in another configuration."""
        variant = replace(timed.variant, params=params)
        return timed._replace(variant=variant, matrix=Matrix(timed.kernel, variant, self.effort))

    def checks(self, timed: Build, edges: bool = False) -> list[Build]:
        """The rest of what the build must pass: the suite's cases, and the op's edges too."""
        seen = set(map(timed.case_id, timed.indices))
        builds = []
        for copy in (2, 1) if edges else (2,):
            build = self._without(timed.kernel_index + copy * self._count, timed.variant, seen)
            seen.update(map(build.case_id, build.indices))
            builds.append(build)
        return [build for build in builds if build.indices]

    def _without(self, kernel_index: int, variant: Variant, ids: Collection[str]) -> Build:
        matrix = Matrix(self.kernels[kernel_index], variant, self.effort)
        indices = [index for index, case in enumerate(matrix) if matrix.id(case) not in ids]
        return Build(kernel_index, matrix.kernel, variant, matrix, indices)


def _shapes_for(kernel: Kernel, texts: Sequence[str]) -> dict[str, list[Shape]]:
    """Those that fit its op, by their text."""
    op, shapes = find_op(kernel.op, kernel.files), {}
    for text in texts:
        try:
            expanded = expand(text, op)
        except MistakeError as error:
            raise UsageError(f"--shape {text}: {error}") from None
        with suppress(MistakeError):
            shapes[text] = fitting(expanded, op, [op.default_attrs])
    return shapes


def _refuse_unused(texts: Sequence[str], shapes: list[dict[str, list[Shape]]]) -> None:
    for text in texts:
        if not any(text in own for own in shapes):
            raise UsageError(
                f"--shape {text} fits no op of the suite; `orchestrate ops OP` shows an op's dims"
            )
