"""A kernel as workers receive it: validated, with defaults applied and its files attached."""

from typing import Any, Literal

from msgspec import Struct

from workers.formats.elements import Ties
from workers.model.case import Direction, Inputs, Layout, Scalar, Shape, Tier, Variant
from workers.model.function import FunctionSpec, Solution
from workers.model.result import Check

Step = Literal["forward", "backward", "setup"]
"""What an entry of a kernel is for: a direction, or preparing the forward one."""


class Launch(Struct, frozen=True, omit_defaults=True):
    """How to call one direction. All but `entry` are expressions; None is the default."""

    entry: str
    args: tuple[str, ...] | None = None
    grid: tuple[str, ...] | None = None
    """Blocks (work-groups) along each axis."""
    block: tuple[str, ...] | None = None
    shared_memory: str | None = None
    returns: str | None = None
    """The output of one element that the entry returns by value."""


class Buffer(Struct, frozen=True, omit_defaults=True):
    """Scratch, or a value that the forward launch saves for the backward one."""

    shape: tuple[str, ...]
    dtype: str | None = None
    """None is the first input's dtype."""
    init: Literal["poison", "zero"] = "poison"


class MemoryContract(Struct, frozen=True, omit_defaults=True):
    inplace: dict[str, str] = {}
    """Output name to the input whose memory it shares."""
    clobbers: tuple[str, ...] = ()
    accumulates: tuple[str, ...] = ()
    overread: int = 0
    """Bytes that may be read past the end of a tensor."""
    align: int = 1
    """Bytes that the start of every tensor must be a multiple of."""


class Tolerance(Struct, frozen=True):
    rtol: float = 0.0
    atol: float = 0.0


class Numerics(Struct, frozen=True, omit_defaults=True):
    compute: str | None = None
    """The type that the kernel computes in. None is float32, or float64 if any tensor is."""
    operands: str | None = None
    ulps: float = 0.0
    """Further error allowed, in units in the last place of the output."""
    subnormals: Literal["keep", "flush"] = "keep"
    finite: bool = False
    rounding: Literal["nearest", "toward_zero", "any"] = "nearest"
    saturate: bool = False
    domain: dict[str, tuple[float, float]] = {}
    """The closed range of each input that the kernel supports."""
    tolerance: Tolerance | None = None
    max_ulps: float | None = None
    """The most that a forward output may be off, besides being within the op's bound."""
    ties: Ties | None = None
    """How a quantiser rounds a value halfway between two codes. None is as its format says."""
    min_scale: float | None = None
    """A quantiser may raise a smaller scale up to this."""


class GoldenValues(Struct, frozen=True):
    """Consecutive elements of an output, in row-major order from the index `start`."""

    tensor: str
    values: tuple[int | float, ...]
    start: tuple[int, ...] = ()


class Golden(Struct, frozen=True, omit_defaults=True):
    """One more case, whose expected values the suite gives."""

    shape: Shape
    inputs: dict[str, tuple[int | float, ...]]
    """Each input's elements in row-major order, or one element that fills it."""
    expect: tuple[GoldenValues, ...]
    attrs: dict[str, Scalar] = {}
    dtype: str | None = None
    """The `Variant.dtype` that it applies to. None is all of them."""
    direction: Direction = "forward"
    seed: int = 0
    offset: int = 0


class Rule(Struct, frozen=True):
    """An `xfail` or `skip` rule."""

    reason: str
    when: str = "true"
    strict: bool = True
    """Whether a pass under an `xfail` rule is an `xpass`. A pass of its example always is."""
    checks: tuple[Check, ...] = ()
    """The checks whose failures the rule covers. If empty, it covers all."""
    elements: str | None = None
    """The condition under which an element of an output is known to be wrong."""
    example: Golden | None = None
    """One more case, which shows the fault. It is held to the op's reference."""

    def expects(self, check: Check | None) -> bool:
        return not self.checks or check in self.checks


class Axes(Struct, frozen=True, omit_defaults=True):
    """The axes that the suite names. For one that is None, edge cases are generated."""

    shapes: tuple[Shape, ...] | None = None
    attrs: dict[str, tuple[Scalar, ...]] = {}
    inputs: tuple[Inputs, ...] | None = None
    layouts: tuple[Layout, ...] | None = None
    directions: tuple[Direction, ...] | None = None
    seeds: int = 1


class Kernel(Struct, frozen=True, omit_defaults=True, kw_only=True):
    """A [[kernel]] table. Every path is a key of `files`, so no file system need be shared."""

    name: str
    op: str
    """A name in the catalogue, or `PATH:NAME` for a user's op or a `reference`."""
    function: FunctionSpec | None = None
    """Set for a `reference`."""
    solution: Solution | None = None
    backend: str
    forward: Launch
    backward: Launch | None = None
    setup: Launch | None = None
    """What comes before each forward launch, and is not timed."""
    variants: tuple[Variant, ...]
    axes: Axes = Axes()
    where: tuple[str, ...] = ()
    tier: Tier = "extremes"
    """The last tier that it has cases of."""

    files: dict[str, bytes] = {}
    """Contents by relative POSIX path, none of which leaves the root."""
    folders: dict[str, str] = {}
    """The real path of each folder that a build needs and `files` does not imply, or is a link."""
    root: str = ""
    """The folder on the driver's machine where those paths start; for messages only."""
    sources: tuple[str, ...] = ()
    include_dirs: tuple[str, ...] = ()
    """Relative ones are folders of `files`; absolute ones must exist on the worker."""
    libraries: tuple[str, ...] = ()
    compiler: str | None = None
    flags: tuple[str, ...] = ()
    source_flags: dict[str, tuple[str, ...]] = {}
    """The flags of single C and C++ sources, from `compile_commands`. `flags` come after them."""
    defines: dict[str, Scalar] = {}
    kwargs: dict[str, Any] = {}
    tune: dict[str, tuple[Scalar, ...]] = {}
    restrictions: tuple[str, ...] = ()
    """Expressions that a configuration of `tune` must satisfy."""

    buffers: dict[str, Buffer] = {}
    memory: MemoryContract = MemoryContract()
    numerics: Numerics = Numerics()
    broadcast: bool = True
    """False if its inputs always have equal shapes."""
    deterministic: bool = False
    same_as: "Kernel | None" = None
    """The kernel whose outputs it must equal bit for bit."""
    goldens: tuple[Golden, ...] = ()
    checks: tuple[str, ...] = ()
    """Custom checks, each as `PATH:FUNCTION`."""

    timeout: float | None = None
    """Seconds per launch. None scales with the size of the case."""
    requires: tuple[str, ...] = ()
    emulate: tuple[str, ...] = ()
    """Those of its back end's emulators that the suite or the flag asks for."""
    sanitize: bool = False
    coverage: bool = False
    """Set by `--coverage`."""
    xfail: tuple[Rule, ...] = ()
    skip: tuple[Rule, ...] = ()

    def launch(self, step: Step) -> Launch | None:
        if step == "setup":
            return self.setup
        return self.forward if step == "forward" else self.backward

    def params(self, variant: Variant) -> dict[str, Scalar]:
        """The value of every tuning parameter in this build."""
        return {name: values[0] for name, values in self.tune.items()} | variant.params

    def constants(self, variant: Variant) -> dict[str, Scalar]:
        """Defines and tuning parameters: a native build's macros, and names in expressions."""
        return self.defines | self.params(variant)
