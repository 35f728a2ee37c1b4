"""The request of `bench` or `tune`, and the kernels and builds that it expands to."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from orchestrator.errors import UsageError
from orchestrator.run.journal import RunRecord, settings_for
from orchestrator.run.request import Resources
from orchestrator.run.selection import Build, Selection, select
from orchestrator.store import Store
from orchestrator.suite import load_suites
from orchestrator.suite.mistakes import MistakeError
from orchestrator.suite.shapes import expand, fitting
from workers.backends import backend_for_imports
from workers.cases.matrix import Matrix
from workers.cases.profiles import profiles_of
from workers.cases.scope import supports
from workers.model.case import DEFAULT_LAYOUT, DEFAULT_PROFILE, Case, Effort, Scalar, Shape, Variant
from workers.model.function import ITSELF
from workers.model.job import CacheState
from workers.model.kernel import Kernel, Launch, MemoryContract
from workers.ops import op_of
from workers.ops.op import Op

T = TypeVar("T")

DEFAULT_SIZES = (1024, 1024)
"""The timed shape of an op whose cases are given as a tensor's shape."""
LONGEST_SIDE = 1024
MOST_WORK = 2**26
"""The most operations in a default timed case."""


def timed_kernel(kernel: Kernel, shapes: Sequence[Shape] = ()) -> Kernel:
    """A copy of the kernel with one plain case for each shape, named attr and direction."""
    op, axes = op_of(kernel), kernel.axes
    profiles = profiles_of(op, kernel.variants[0])
    named = [shape for shape in axes.shapes or () if 0 not in shape.sizes]
    plain = replace(
        axes,
        shapes=tuple(shapes or named or _given_shapes(op)) or (_default_shape(kernel, op),),
        attrs={name: (value,) for name, value in op.default_attrs.items()} | axes.attrs,
        inputs=(_usual(axes.inputs or profiles, profiles[0] if op.spec else DEFAULT_PROFILE),),
        layouts=(_usual(axes.layouts or (DEFAULT_LAYOUT,), DEFAULT_LAYOUT),),
        seeds=1,
    )
    without_examples = tuple(replace(rule, example=None) for rule in kernel.xfail)
    return replace(kernel, axes=plain, tier="extremes", goldens=(), xfail=without_examples)


def _given_shapes(op: Op) -> list[Shape]:
    given = [each for each in op.spec.shapes if each.role == "given"] if op.spec else []
    return list({each.sizes: Shape(each.sizes, attrs=each.attrs) for each in given}.values())


def load_for_timing(suites: Sequence[str]) -> list[Kernel]:
    """The suites' kernels without `sanitize`, whose checks would be timed too."""
    return [replace(kernel, sanitize=False) for kernel in load_suites(suites)]


def with_references(kernels: Sequence[Kernel]) -> list[Kernel]:
    """Adds each `reference` as a kernel of its own, so that the others are timed against it."""
    added: dict[str, Kernel] = {}
    for kernel in kernels:
        if (spec := kernel.function) and kernel.forward.entry != ITSELF:
            own = added.get(spec.digest) or Kernel(
                name=f"{spec.name}-reference",
                op=kernel.op,
                function=spec,
                backend=backend_for_imports([spec.framework]),
                forward=Launch(ITSELF),
                variants=(),
                axes=kernel.axes,
                memory=MemoryContract(inplace=spec.changed, clobbers=spec.clobbered),
            )
            builds = (*own.variants, *(Variant(v.dtypes, v.dtype) for v in kernel.variants))
            added[spec.digest] = replace(own, variants=tuple({v.dtype: v for v in builds}.values()))
    taken = {kernel.name for kernel in kernels}
    return [*kernels, *(each for each in added.values() if each.name not in taken)]


def _usual(choices: Sequence[T], usual: T) -> T:
    return usual if usual in choices else choices[0]


def _default_shape(kernel: Kernel, op: Op) -> Shape:
    """The shape to time if none is named: a round one, so that kernels can be compared."""
    variant = kernel.variants[0]
    attrs = op.default_attrs | {name: values[0] for name, values in kernel.axes.attrs.items()}
    for shape in _round_shapes(op):
        supported = supports(kernel, variant, op, Case(shape, attrs))
        if supported and op.work(op.geometry(shape, attrs), attrs) <= MOST_WORK:
            return shape
    matrix = Matrix(kernel, variant, "standard")
    return max(matrix, key=matrix.work).shape


def _round_shapes(op: Op) -> Iterator[Shape]:
    """Candidates, largest first. An op that lists its own shapes may not take equal dims."""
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
    """The values of `--shape`, as they were typed."""
    seconds: float | None = None
    """The length of each round of a timing."""
    budget: int | None = None
    output: str | None = None
    cache: CacheState | None = None


class TimingRequest(Struct, frozen=True, kw_only=True):
    suites: tuple[str, ...]
    scope: TimingScope = TimingScope()
    seed: int | None = None
    effort: Effort | None = None
    resources: Resources = Resources()
    store: Path = Path(".orchestrate")


class Workload:
    """The builds to time, and the builds that check them.

    `kernels` holds three copies of the suite: with the timed cases, on edge shapes, and as written.
    """

    def __init__(self, kernels: Sequence[Kernel], request: TimingRequest) -> None:
        self._request, scope = request, request.scope
        self.effort: Effort = request.effort or "standard"
        self._count = len(kernels)
        shapes = [_shapes_for(kernel, scope.shapes) for kernel in kernels]
        for text in scope.shapes:
            if not any(text in own for own in shapes):
                hint = "`orchestrate ops OP` shows an op's dims"
                raise UsageError(f"--shape {text} fits no op of the suite; {hint}")
        timed = [
            timed_kernel(kernel, [shape for each in own.values() for shape in each])
            for kernel, own in zip(kernels, shapes, strict=True)
        ]
        on_edges = [replace(k, axes=replace(k.axes, shapes=None, seeds=1)) for k in kernels]
        self.kernels = [*timed, *on_edges, *kernels]
        self.timed = [
            build
            for build in select(timed, scope.selection, self.effort)
            if shapes[build.kernel_index] or not scope.shapes
        ]
        if not self.timed:
            raise UsageError(f"--shape {scope.shapes[0]} fits none of the selected kernels")

    def begin_record(self, command: Literal["bench", "tune"], builds: list[Build]) -> RunRecord:
        """Starts the stored run. `builds` are those that it expects to judge, with repeats."""
        request = self._request
        settings = settings_for(builds, request.seed or 0, self.effort)
        described = request.suites, self.kernels, settings, request.scope
        return RunRecord.begin(Store(request.store), command, *described)

    def is_timed(self, build: Build) -> bool:
        return build.kernel_index < self._count

    def configured(self, timed: Build, params: dict[str, Scalar]) -> Build:
        """The timed build with other tuning parameters."""
        variant = replace(timed.variant, params=params)
        return timed._replace(variant=variant, matrix=Matrix(timed.kernel, variant, self.effort))

    def checks(self, timed: Build, edges: bool = False) -> list[Build]:
        """The other cases that a timed build must pass: the suite's, and with `edges` the op's."""
        if timed.kernel.forward.entry == ITSELF:
            return []
        seen = set(map(timed.case_id, timed.indices))
        builds = []
        for copy in (2, 1) if edges else (2,):
            number = timed.kernel_index + copy * self._count
            matrix = Matrix(self.kernels[number], timed.variant, self.effort)
            indices = [index for index, case in enumerate(matrix) if matrix.id(case) not in seen]
            build = Build(number, matrix.kernel, timed.variant, matrix, indices)
            seen.update(map(build.case_id, build.indices))
            builds.append(build)
        return [build for build in builds if build.indices]


def _shapes_for(kernel: Kernel, texts: Sequence[str]) -> dict[str, list[Shape]]:
    """Expands each `--shape`, and leaves out those that do not fit the kernel's op."""
    op, shapes = op_of(kernel), {}
    for text in texts:
        try:
            expanded = expand(text, op)
        except MistakeError as error:
            raise UsageError(f"--shape {text}: {error}") from None
        with suppress(MistakeError):
            shapes[text] = fitting(expanded, op, [op.default_attrs])
    return shapes
