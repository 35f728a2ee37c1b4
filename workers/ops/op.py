"""The declaration of an op: signature, reference, domain, error bound and gradient."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from types import MappingProxyType, SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np

from workers.formats.built_in import DECLARATIONS, built_in
from workers.formats.declaration import Format
from workers.model.bound import EXACT, ErrorBound
from workers.model.case import Direction, Inputs, Scalar, Shape, Variant
from workers.model.dtypes import Array, Dtype, Kind
from workers.model.expressions import parse
from workers.model.function import FunctionSpec
from workers.ops.signature import Geometry, ShapeError, Signature, Tensor

if TYPE_CHECKING:
    from workers.formats.tensor import Quantised

Storage = str | Format
"""A dtype's canonical name, or a format, or the name of a built-in one."""


class DtypeRefused(Exception):
    """An op's reference does not run in some dtypes. The text is its error."""


class Values(SimpleNamespace):
    """The data of one case, as passed to an op's bound and gradient functions (as `v`).

    Its attributes are the inputs, the reference outputs, the dims and the attrs, by name. A
    backward case adds the upstream gradients (`dy`) and, for `gradient_error`, the reference
    gradients (`dx`). Tensors have the signature's shapes. Floats are float64, or long double for a
    float64 kernel; integers are int64, and bools are bool.
    """

    compute: Dtype
    """The type that the kernel computes in."""
    operands: Dtype | None
    """The narrower type that the kernel declares for the operands of its products."""
    dtypes: Mapping[str, Dtype]
    shapes: Mapping[str, tuple[int, ...]]
    """Set for a random op only, whose outputs are not among the values."""
    saturates: bool
    """Whether the kernel declares that overflow gives the nearest end of the output's range."""
    flushes: bool
    """Whether the kernel declares that subnormal numbers count as zero."""
    independent: bool
    """Whether the inputs are so random that the rounding errors of elements are independent."""
    decoded_from: Mapping[str, "Quantised"] = MappingProxyType({})
    """The fields of each quantised input."""


BoundFunction = Callable[
    [Values], ErrorBound | Array | float | tuple[ErrorBound | Array | float, ...]
]
"""Returns one bound per output, or one for all. A bare array is `ErrorBound(scale=...)`."""


@dataclass(frozen=True, slots=True)
class Draw:
    """The argument of a function that generates inputs: a seeded generator and the case's facts."""

    rng: np.random.Generator
    dims: Mapping[str, int]
    attrs: Mapping[str, Scalar]
    shapes: Mapping[str, tuple[int, ...]]
    dtypes: Mapping[str, Dtype]
    profile: str
    number: int = 0
    """Counts the cases that differ only in their random data."""
    formats: Mapping[str, Format] = field(default_factory=dict)


ProfileFunction = Callable[[Draw], Mapping[str, Array]]


@dataclass(frozen=True, slots=True)
class Domain:
    """The valid values of an input. Every profile is folded into `low` to `high`, inclusive."""

    low: float = -math.inf
    high: float = math.inf
    points: tuple[float, ...] = ()
    """Kinks, edges and thresholds: tried exactly, and densely on both sides."""
    nan: bool = True
    whole: bool = False
    """Whole numbers only, even in a float tensor."""
    make: Callable[[Draw], Array] | None = None
    """Generates the whole tensor, whatever the profile: for indices, offsets and masks."""
    divisor: bool = False
    """Never zero in an integer tensor, nor in whole slices of a float one."""
    ordered: bool = False
    """What `make` gives is right only as a whole, as offsets are, so no element may be moved."""


@dataclass(frozen=True, slots=True)
class Attr:
    """A scalar parameter of an op, such as `eps`. Its type is that of its default."""

    default: Scalar
    others: tuple[Scalar, ...] = ()
    """Further values to try when the suite names none."""


RESOLUTION = 2.0**-20
"""By how much any probability may be off: samplers start from uniform numbers of about 24 bits."""


@dataclass
class Ranks:
    """Each draw's place in its own CDF: the probability integral transform.

    The ranks of a right sampler are uniform, so one set of tests serves every distribution.
    """

    below: Array
    """P(Y < y) for each draw y."""
    upto: Array
    """P(Y ≤ y) for each draw y."""
    rounded: Array | bool = False
    """Marks rounded draws, whose rank is somewhere in that interval but not uniform in it."""
    blur: Array | float = 0.0
    """How far that interval may be off either way, as when the chances themselves are rounded."""

    def unjudged_at(self, mask: Array) -> "Ranks":
        """Gives the masked elements a uniform rank, which biases no test."""
        if not mask.any():
            return self
        below, upto = np.where(mask, 0, self.below), np.where(mask, 1, self.upto)
        return Ranks(below, upto, self.rounded & ~mask, np.where(mask, 0, self.blur))

    @cached_property
    def chance(self) -> Array:
        """An upper bound on the probability that a second draw has the same value."""
        chance: Array = np.minimum(self.upto - self.below + 2 * self.blur + RESOLUTION, 1)
        return chance


Violation = tuple[str, Array, str]
"""A failure's cause, a mask of the impossible draws, and what they should have been."""


@dataclass(frozen=True)
class Series:
    """Ranks that are independent and uniform if the sampler is right."""

    ranks: Ranks
    name: str
    parameter: Array
    """For each rank, a number by which implementations may choose their algorithm."""
    what: str = "draws"
    places: Array | None = None
    """The flat index of each draw in the output. None is all of them, in order."""


class OutputDistribution(ABC):
    """How one output of one case is distributed. Methods get that output flat, as float64."""

    output: str

    @abstractmethod
    def violations(self, y: Array) -> Iterable[Violation]: ...

    @abstractmethod
    def series(self, y: Array) -> Iterable[Series]:
        """The first ranks the draws by value, so it also bounds the chance that they repeat."""

    @abstractmethod
    def parameters(self, at: int, drawn: float) -> dict[str, float]:
        """The inputs that explain one draw, each by its tensor's name and perhaps an index."""

    @property
    def is_defined(self) -> bool:
        """Whether all parameters are valid. If not, a function may raise."""
        return True

    def judged(self, size: int) -> int:
        """How many of the `size` draws have valid parameters."""
        return size


Distribution = Callable[[Values], Sequence[OutputDistribution]]


@dataclass(frozen=True, kw_only=True, eq=False)
class Op:
    name: str
    signature: str
    """See `workers.ops.signature`."""
    reference: Callable[..., Any] | None
    """Takes the inputs in order and the attrs but `axis` by keyword. None for a random op."""
    error: BoundFunction = lambda values: EXACT
    analyse: Callable[[Values, Direction], list[tuple[Array, ErrorBound]] | None] | None = None
    """Gives each output or gradient with its bound. If it returns None, the other fields do."""
    summary: str = ""
    """The definition in one line."""
    bound: str = "exact"
    """The error bound in words."""
    attrs: Mapping[str, Attr] = field(default_factory=dict)
    dims: tuple[str, ...] = ()
    """The order of the dims, if not that of their first appearance in the signature."""
    where: tuple[str, ...] = ()
    """Conditions on dims and attrs that every case must meet."""
    domains: Mapping[str, Domain] = field(default_factory=dict)
    kinds: tuple[Kind, ...] = ("float",)
    """The kinds of dtype that the op is defined for."""
    default_dtype: str | Mapping[str, str] = "float32"
    decodes: tuple[str, ...] = ()
    """The inputs that may be quantised, because the bound allows for decoding them."""
    formats: Mapping[str, Format] = field(default_factory=dict)
    """The formats of tensors whose signature names none. In a build's op, of all that have one."""
    logical: "Op | None" = None
    """Set in the op of a build with formats, to the op as declared: see `workers.ops.stored`."""

    statistics: tuple[str, ...] = ()
    """The last outputs, if they have no gradient and a kernel may leave them out, as an `lse`."""
    differentiable: tuple[str, ...] = ()
    gradient: Callable[[Values], Any] | None = None
    """Returns the gradient of each differentiable input."""
    gradient_error: BoundFunction | None = None
    """The bound of the gradients. None means exact."""
    shares_ties: bool = False
    """Whether the gradients of the two inputs must add up to `dy` where the inputs are equal."""
    gradient_profiles: tuple[str, ...] | None = None
    """Limits backward cases to these profiles, if the gradient is unreliable on others."""
    distribution: Distribution | None = None
    searched: tuple[str, ...] = ()
    """Profiles whose large cases are launched with many seeds, to find a rare impossible draw."""

    profiles: tuple[str, ...] | None = None
    """The input profiles to try. None is those of the signature's form, plus `own_profiles`."""
    without: tuple[str, ...] = ()
    """Default profiles to leave out, such as rows with −inf for a variance."""
    own_profiles: Mapping[str, ProfileFunction] = field(default_factory=dict)
    """Profiles that the op defines or overrides. An input left out is drawn as under `normal`."""
    ordinary_profiles: tuple[str, ...] = ()
    """The profiles of the `values` tier, if not the usual ones."""
    refusable: tuple[str, ...] = ()
    """Profiles with values on which a function may raise, such as a negative rate."""
    shapes: Sequence[Shape] | None = None
    """Edge shapes to use in place of generated ones, each crossed with the profiles."""
    extra_cases: Sequence[tuple[Shape, Inputs]] = ()
    """Pairs of a shape and a profile that are always tried."""
    longest: Mapping[str, int] = field(default_factory=dict)
    """The most that is generated for a dim beside `shapes`, as for one that the reference loops
    over in Python. Every other dim gets past 65,535.
    """
    is_costly: bool = False
    """Whether a case takes ten times the usual, so that standard effort adds fewer large ones."""
    timed_sizes: tuple[int, ...] | None = None
    """The shape that `bench` times by default, for an op whose dims usually differ in size."""
    spec: FunctionSpec | None = None
    """Set if the op is a function with an example."""
    flops: str | None = None
    """An expression over dims and attrs. None is one per element of the largest tensor."""

    @cached_property
    def parsed(self) -> Signature:
        return Signature(self.signature, self.attrs, self.dims)

    @cached_property
    def all_attrs(self) -> dict[str, Attr]:
        axis = {"axis": Attr(-1)} if self.parsed.form == "axis" else {}
        return {**axis, **self.attrs}

    @cached_property
    def default_attrs(self) -> dict[str, Scalar]:
        return {name: attr.default for name, attr in self.all_attrs.items()}

    @cached_property
    def upstream(self) -> tuple[Tensor, ...]:
        """The outputs that have a gradient: all but indices, masks and statistics."""
        outputs = self.parsed.outputs if self.differentiable else ()
        outputs = tuple(out for out in outputs if out.name not in self.statistics)
        return tuple(out for out in outputs if out.dtype is None or "float" in out.dtype)

    @cached_property
    def primal_of(self) -> dict[str, str]:
        """For each gradient's name, the tensor that it is the gradient of."""
        names = (*(tensor.name for tensor in self.upstream), *self.differentiable)
        return {f"d{name}": name for name in names}

    @cached_property
    def with_rows(self) -> frozenset[str]:
        """The tensors whose first axis indexes rows, or elements, that are independent."""
        if self.parsed.form == "dims":
            return frozenset()
        rows = (f"*{self.parsed.dims[0]}",)
        named = {t.name for t in self.parsed.tensors if t.sizes is None or t.sizes[:1] == rows}
        return frozenset(named | {d for d, primal in self.primal_of.items() if primal in named})

    def read_and_written(self, direction: Direction) -> tuple[list[str], list[str]]:
        """The names of the tensors that a launch reads, and of the tensors that it writes."""
        read, written = self._forward_names if direction == "forward" else self._backward_names
        return read.copy(), written.copy()

    @cached_property
    def _forward_names(self) -> tuple[list[str], list[str]]:
        return [t.name for t in self.parsed.inputs], [t.name for t in self.parsed.outputs]

    @cached_property
    def _backward_names(self) -> tuple[list[str], list[str]]:
        upstream = [f"d{tensor.name}" for tensor in self.upstream]
        return self._forward_names[0] + upstream, [f"d{name}" for name in self.differentiable]

    def geometry(self, shape: Shape, attrs: Mapping[str, Scalar]) -> Geometry:
        """The shapes of all tensors, gradients included. Raises `ShapeError`."""
        geometry = self.parsed.geometry(shape, attrs)
        for condition in self.where:
            if not parse(condition)({**attrs, **geometry.dims}):
                raise ShapeError(
                    f"{self.name} needs {condition}, and {list(shape.sizes)} is not so"
                )
        for gradient, primal in self.primal_of.items():
            geometry.shapes[gradient] = geometry.shapes[primal]
            geometry.own_shapes[gradient] = geometry.own_shapes[primal]
        return geometry

    def work(self, geometry: Geometry, attrs: Mapping[str, Scalar]) -> int:
        """Roughly how many operations a case takes."""
        if self.flops is None:
            return geometry.largest
        return max(geometry.largest, int(parse(self.flops)({**attrs, **geometry.dims})))

    def peak(self, geometry: Geometry) -> int:
        """The elements of the largest intermediate, if the op knows of one beside its tensors."""
        return 0

    def call_keywords(self, dims: Mapping[str, int]) -> dict[str, Any]:
        """What an array kernel's entry gets besides the attrs."""
        return {}

    @cached_property
    def usual_formats(self) -> dict[str, Format]:
        named = {t.name: t.dtype for t in self.parsed.tensors if t.dtype in DECLARATIONS}
        return {name: built_in(str(format)) for name, format in named.items()} | {**self.formats}

    def variant(self, dtype: Storage | Mapping[str, Storage], mode: str | None = None) -> Variant:
        """The build for one entry of a suite's `dtypes`, given in canonical names.

        In a table, a tensor that is left out follows the first free tensor that is named. A format
        alone is for all the tensors that usually have one.
        """
        if isinstance(dtype, Mapping):
            named = {n: built_in(d) if d in DECLARATIONS else d for n, d in dtype.items()}
        elif isinstance(dtype, Format) or dtype in DECLARATIONS:
            return self.variant(dict.fromkeys(self.usual_formats, dtype), mode)
        else:
            named = {}
        formats = {n: f for n, f in (self.usual_formats | named).items() if isinstance(f, Format)}
        plain = {name: each for name, each in named.items() if isinstance(each, str)}
        build = self.plain_variant(dtype if isinstance(dtype, str) else plain, mode)
        return self._with_formats(build, formats, plain) if formats else build

    def _with_formats(
        self, build: Variant, formats: dict[str, Format], named: Mapping[str, str]
    ) -> Variant:
        """`named` may give a field another type, as `w_scale` does. Raises `ValueError`."""
        dtypes, label, chosen = {}, {}, {}
        for name in (tensor.name for tensor in self.parsed.tensors):
            if name not in formats:
                dtypes[name] = label[name] = build.dtypes[name]
                continue
            keys = {each.name: f"{name}_{each.name}" for each in formats[name].fields}
            retyped = {own: named[key] for own, key in keys.items() if key in named}
            chosen[name] = formats[name].retyped(retyped)
            label |= {name: formats[name].name} | {keys[own]: to for own, to in retyped.items()}
            dtypes |= {name + part.suffix: part.dtype for part in chosen[name].parts}
        text = ",".join(f"{name}={each}" for name, each in label.items())
        return Variant(dtypes, text, build.mode, formats=chosen)

    def plain_variant(self, dtype: str | Mapping[str, str], mode: str | None) -> Variant:
        tensors = self.parsed.tensors
        if isinstance(dtype, str):
            named, main = {}, dtype
        else:
            named = dict(dtype)
            free = [named[t.name] for t in tensors if t.dtype is None and t.name in named]
            main = free[0] if free else "float32"
        plain = {tensor.name: tensor.dtype or main for tensor in tensors}
        dtypes = {name: named.get(name, default) for name, default in plain.items()}
        label = dict(dtypes)
        for gradient, primal in self.primal_of.items():
            dtypes[gradient] = named.get(gradient, dtypes[primal])
            if dtypes[gradient] != dtypes[primal]:
                label[gradient] = dtypes[gradient]
        mixed = ",".join(f"{name}={chosen}" for name, chosen in label.items())
        return Variant(dtypes, main if label == plain else mixed, mode)
