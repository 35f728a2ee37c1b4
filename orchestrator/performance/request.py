"""What `bench` and `tune` are asked to do, and the kernels and builds that this comes to."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from msgspec import Struct
from msgspec.structs import replace

from orchestrator.errors import UsageError
from orchestrator.run.request import Resources
from orchestrator.run.selection import Build, Selection, select
from orchestrator.suite.mistakes import MistakeError
from orchestrator.suite.shapes import expand, fitting
from workers.cases.matrix import Matrix
from workers.cases.profiles import profiles_of
from workers.cases.scope import supports
from workers.model.case import DEFAULT_LAYOUT, DEFAULT_PROFILE, Case, Effort, Scalar, Shape, Variant
from workers.model.kernel import Kernel
from workers.ops import find_op
from workers.ops.op import Op

T = TypeVar("T")

DEFAULT_SIZES = (1024, 1024)
"""For an op that takes a tensor's own shape."""
LONGEST_SIDE = 1024
MOST_WORK = 2**26
"""Operations in a default case of an op that has dims of its own."""


def timed_kernel(kernel: Kernel, shapes: Sequence[Shape] = ()) -> Kernel:
    """The kernel with one plain case for each shape, named attr and direction."""
    op, axes = find_op(kernel.op, kernel.files), kernel.axes
    profiles = profiles_of(op, kernel.variants[0])
    named = [shape for shape in axes.shapes or () if 0 not in shape.sizes]
    plain = replace(
        axes,
        shapes=tuple(shapes or named) or (_default_shape(kernel, op),),
        attrs={name: (value,) for name, value in op.default_attrs.items()} | axes.attrs,
        inputs=(_usual(axes.inputs or profiles, DEFAULT_PROFILE),),
        layouts=(_usual(axes.layouts or (DEFAULT_LAYOUT,), DEFAULT_LAYOUT),),
        seeds=1,
    )
    without_examples = tuple(replace(rule, example=None) for rule in kernel.xfail)
    return replace(kernel, axes=plain, goldens=(), xfail=without_examples)


def edge_kernel(kernel: Kernel) -> Kernel:
    """The kernel on the op's own edge shapes, as if the suite had named none."""
    return replace(kernel, axes=replace(kernel.axes, shapes=None, seeds=1))


def _usual(choices: Sequence[T], usual: T) -> T:
    return usual if usual in choices else choices[0]


def _default_shape(kernel: Kernel, op: Op) -> Shape:
    """The same for all kernels of an op that support it, so that they can be compared."""
    variant = kernel.variants[0]
    attrs = op.default_attrs | {name: values[0] for name, values in kernel.axes.attrs.items()}
    for shape in _round_shapes(op):
        supported = supports(kernel, variant, op, Case(shape, attrs))
        if supported and op.work(op.geometry(shape, attrs), attrs) <= MOST_WORK:
            return shape
    matrix = Matrix(kernel, variant, "standard")
    return max(matrix, key=matrix.work).shape


def _round_shapes(op: Op) -> Iterator[Shape]:
    """Largest first. An op that lists its own shapes has dims that are not all alike."""
    if op.timed_sizes:
        yield Shape(op.timed_sizes)
    elif op.parsed.form != "dims":
        yield Shape(DEFAULT_SIZES)
    elif op.shapes is None:
        for shift in range(LONGEST_SIDE.bit_length()):
            yield Shape((LONGEST_SIDE >> shift,) * len(op.parsed.dims))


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
