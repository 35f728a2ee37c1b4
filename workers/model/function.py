"""A function as an op: where it is, and what the driver found out by running it.

The findings travel with the kernel, so that every process plans the same cases without importing
the function or its framework.
"""

import math
from typing import Literal, get_args

from msgspec import Struct

from workers.model.case import Scalar

ITSELF = "<reference>"
"""The entry of a kernel that is its own reference."""
WORKLOAD = "workload="
"""Starts the name of the profile that is one workload of a definition."""

Framework = Literal["torch", "numpy"]
FRAMEWORKS: tuple[Framework, ...] = get_args(Framework)
Axis = tuple[str, int]
"""A tensor's name, and a position in its shape."""
Structure = Literal["lower", "upper", "symmetric", "halves", "pairs", "ascending", "descending"]


class FunctionSource(Struct, frozen=True):
    """It has files of its own, so that all candidates of one problem have equal sources."""

    kind: Literal["function", "kernelbench", "definition"]
    reference: str
    """`PATH:NAME` or `MODULE:NAME`."""
    example: str
    files: dict[str, bytes]


class ValueRule(Struct, frozen=True, omit_defaults=True):
    """The values that an input may hold."""

    kind: Literal[
        "real", "scalar", "levels", "probabilities", "integers", "offsets", "counts", "parameter"
    ]
    values: tuple[float, ...] = ()
    """Evenly spaced quantiles of the example."""
    low: int | float = -math.inf
    high: int | float = math.inf
    axes: tuple[Axis, ...] = ()
    """In place of `high`: integers stay below the least of these sizes, or add up to it."""
    areas: tuple[tuple[Axis, Axis], ...] = ()
    """Products of two sizes that limit them too, as a block table does a sequence's length."""
    most: int | None = None
    """A limit at every shape, as an argument `max_len` sets; for offsets, on their steps."""
    reaches_size: bool = False
    """Whether that size is itself a valid value."""
    structure: Structure | None = None
    fill: float | None = None
    """The value outside a triangle, or the one that marks an index as unused."""
    in_every_row: tuple[float, ...] = ()
    may_be_zero: bool = False
    """Whether the reference has an answer for a zero in a positive input, or a mask's empty row."""
    distinct: Literal["all", "row"] | None = None
    limit: str = ""
    """As `axes`, but an expression of the dims."""


class PlannedShape(Struct, frozen=True, array_like=True):
    """Values of the dims that the reference accepts."""

    sizes: tuple[int, ...]
    role: Literal["given", "probe", "quick", "edge", "empty", "large"]
    """A probe gets every profile. Quick effort leaves out the edges and the large ones."""
    work: int
    peak: int
    """The elements of the largest tensor, intermediates included."""
    products: int
    """The multiplications in its matrix products and convolutions."""
    derived: tuple[int, ...]
    """The value of each of `FunctionSpec.derived`."""
    attrs: dict[str, Scalar] = {}
    profile: str = ""
    """For a workload, the profile that has its data. It takes the place of `example`."""


class FunctionSpec(Struct, frozen=True, kw_only=True):
    source: FunctionSource
    digest: str
    """Equal for equal sources."""
    name: str
    framework: Framework
    signature: str
    dims: tuple[str, ...]
    derived: tuple[str, ...]
    """Names in the signature for sizes that no simple expression of the dims gives."""
    variables: dict[str, str]
    """Each size that the reference lets vary, as an expression of the dims."""
    where: tuple[str, ...]
    attrs: dict[str, Scalar]
    rules: dict[str, ValueRule]
    outputs: dict[str, str]
    """The name of each returned tensor, by its place in what is returned."""
    changed: dict[str, str]
    """Each further output, with the input that the reference changes into it."""
    clobbered: tuple[str, ...] = ()
    """The inputs that the reference changes, although they are no outputs."""
    differentiable: tuple[str, ...]
    """The inputs and the outputs that autograd connects."""
    wants_gradient: bool
    """Whether a tensor of the example has `requires_grad`."""
    dtypes: dict[str, dict[str, str] | str]
    """Every tensor's dtype under each usual cast, or why that fails. The key "" is no cast."""
    shapes: tuple[PlannedShape, ...]
    """The most telling first."""
    notes: tuple[str, ...] = ()


class Extension(Struct, frozen=True):
    """How a solution in C++ or CUDA is built."""

    binding: Literal["torch", "tvm-ffi"]
    cflags: tuple[str, ...]
    cuda_cflags: tuple[str, ...]
    ld_flags: tuple[str, ...]
    dependencies: tuple[str, ...]


class Solution(Struct, frozen=True, omit_defaults=True):
    """What the JSON of a definition's solution says, beside its files and its entry."""

    passes_outputs: bool = True
    """Whether the entry gets its outputs after its inputs, and returns nothing."""
    gpu_language: str | None = None
    """Its language, if that cannot run on a CPU."""
    extension: Extension | None = None
    mistake: str | None = None
    """Why the file cannot be used, which is the kernel's build error."""
