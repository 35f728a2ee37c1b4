"""Which cases of a kernel are timed, and which ones a tuned configuration has to pass."""

from collections.abc import Iterator, Sequence
from typing import TypeVar

from msgspec.structs import replace

from workers.cases import DEFAULT_LAYOUT, DEFAULT_PROFILE, Case, Shape
from workers.inputs.profiles import profiles_of
from workers.kernel import Kernel
from workers.matrix import Matrix
from workers.ops import find_op
from workers.ops.op import Op
from workers.scope import supports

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
