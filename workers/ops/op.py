"""The declaration of an op: signature, reference, domain, error scale and gradient."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import numpy as np

from workers.model.bound import ErrorBound
from workers.model.case import Direction, Inputs, Scalar, Shape, Variant
from workers.model.dtypes import Array, Dtype, Kind
from workers.model.expressions import parse
from workers.ops.ranks import Ranks
from workers.ops.signature import Geometry, ShapeError, Signature, Tensor


class Values(SimpleNamespace):
    """A case, as an op's error scale and gradient see it.

    Its attributes are the inputs, the reference outputs, the dims and the attrs, by name. A
    backward case adds the upstream gradients (`dy`) and, for `gradient_error`, the reference
    gradients (`dx`). Tensors have the signature's shapes. Floats are float64, or long double
    for a float64 kernel; integers are int64, and bools are bool.
    """

    compute: Dtype
    """The type that the kernel computes in."""
    operands: Dtype | None
    """The narrower type that it declares for the operands of its products."""
    dtypes: Mapping[str, Dtype]
    saturates: bool
    """Whether it declares that overflow gives the nearest end of the output's range."""
    flushes: bool
    """Whether it declares that subnormal numbers count as zero."""


ErrorScale = Callable[[Values], ErrorBound | Array | float | tuple[ErrorBound | Array | float, ...]]
"""Returns one entry per output, or one for all. A bare array is `ErrorBound(scale=...)`."""


@dataclass(frozen=True, slots=True)
class Draw:
    """What a function that makes inputs is given."""

    rng: np.random.Generator
    dims: Mapping[str, int]
    attrs: Mapping[str, Scalar]
    shapes: Mapping[str, tuple[int, ...]]
    dtypes: Mapping[str, Dtype]
    profile: str


@dataclass(frozen=True, slots=True)
class Domain:
    """The values of one input. Every profile is folded into `low` to `high`, ends included."""

    low: float = -math.inf
    high: float = math.inf
    points: tuple[float, ...] = ()
    """Kinks, edges and thresholds: tried exactly, and densely on both sides."""
    nan: bool = True
    whole: bool = False
    """Whole numbers only, even in a float tensor."""
    make: Callable[[Draw], Array] | None = None
    """Makes the whole tensor under every profile: for indices, offsets and masks."""
    divisor: bool = False
    """Never zero in an integer tensor."""


@dataclass(frozen=True, slots=True)
class Attr:
    default: Scalar
    """Its type is the attr's type."""
    others: tuple[Scalar, ...] = ()
    """Tried as well when the suite names no values."""


Violation = tuple[str, Array, str]
"""A cause, a mask of the draws that are impossible, and what they should have been."""


@dataclass(frozen=True)
class Distribution:
    """What an elementwise sampler with the one output `y` draws. Functions get `y` as float64."""

    inputs: tuple[str, ...]
    """The last one is the parameter that implementations choose their algorithm by."""
    violations: Callable[[Values, Array], Iterable[Violation]]
    ranks: Callable[[Values, Array], Ranks]


@dataclass(frozen=True, kw_only=True, eq=False)
class Op:
    name: str
    signature: str
    """See `workers.ops.signature`."""
    reference: Callable[..., Any] | None
    """Takes the inputs in order and the attrs but `axis` by keyword. None for a random op."""
    error: ErrorScale
    summary: str = ""
    """Its definition in one line."""
    bound: str = ""
    """Its error scale in words."""
    attrs: Mapping[str, Attr] = field(default_factory=dict)
    dims: tuple[str, ...] = ()
    """Their order, if it is not the order in which they appear."""
    where: tuple[str, ...] = ()
    """Conditions on dims and attrs without which the op means nothing."""
    domains: Mapping[str, Domain] = field(default_factory=dict)
    kinds: tuple[Kind, ...] = ("float",)
    """What the dtype of a case may be."""
    default_dtype: str | Mapping[str, str] = "float32"

    differentiable: tuple[str, ...] = ()
    gradient: Callable[[Values], Any] | None = None
    """Returns the gradient of each differentiable input."""
    gradient_error: ErrorScale | None = None
    shares_ties: bool = False
    """Whether the gradients of its two inputs add up to `dy` where those inputs are equal."""
    gradient_profiles: tuple[str, ...] | None = None
    """The only profiles that backward cases hunt with, if the gradient cannot judge them all."""
    distribution: Distribution | None = None

    profiles: tuple[str, ...] | None = None
    """The input profiles to hunt with, own `recipes` included. None is those of its form."""
    without: tuple[str, ...] = ()
    """Profiles of its form that would tell little, such as rows of −inf for a variance."""
    recipes: Mapping[str, Callable[[Draw], Mapping[str, Array]]] = field(default_factory=dict)
    """Profiles of its own. An input that one leaves out is drawn as under `normal`."""
    refusable: tuple[str, ...] = ()
    """Profiles with values on which a function may raise, such as a negative rate."""
    shapes: Sequence[Shape] | None = None
    """Edge shapes to use in place of generated ones, each crossed with the profiles."""
    extra_cases: Sequence[tuple[Shape, Inputs]] = ()
    """Pairs of a shape and a profile that are always tried."""
    timed_sizes: tuple[int, ...] | None = None
    """The shape that `bench` times by default, if its dims are not usually alike."""
    flops: str | None = None
    """An expression over dims and attrs. None is one per element of the largest tensor."""
    mixes_rows: bool = False
    """Whether an output with `*m` rows depends on other rows than its own, or on their number."""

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
        """The outputs that have a gradient: all but indices and masks."""
        outputs = self.parsed.outputs if self.differentiable else ()
        return tuple(out for out in outputs if out.dtype is None or "float" in out.dtype)

    @cached_property
    def primal_of(self) -> dict[str, str]:
        """For each gradient's name, the tensor that it is the gradient of."""
        names = (*(tensor.name for tensor in self.upstream), *self.differentiable)
        return {f"d{name}": name for name in names}

    @cached_property
    def with_rows(self) -> frozenset[str]:
        """The tensors whose first axis counts rows, or elements, that the op keeps apart."""
        if self.parsed.form == "dims" or self.mixes_rows:
            return frozenset()
        rows = (f"*{self.parsed.dims[0]}",)
        named = {t.name for t in self.parsed.tensors if t.sizes is None or t.sizes[:1] == rows}
        return frozenset(named | {d for d, primal in self.primal_of.items() if primal in named})

    def read_and_written(self, direction: Direction) -> tuple[list[str], list[str]]:
        """The tensors that a launch is given, and those that it must produce."""
        inputs = [tensor.name for tensor in self.parsed.inputs]
        if direction == "forward":
            return inputs, [tensor.name for tensor in self.parsed.outputs]
        upstream = [f"d{tensor.name}" for tensor in self.upstream]
        return inputs + upstream, [f"d{name}" for name in self.differentiable]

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

    def variant(self, dtype: str | Mapping[str, str], mode: str | None = None) -> Variant:
        """The build for one entry of a suite's `dtypes`, given in canonical names.

        In a table, a tensor that is left out follows the first free tensor that is named.
        """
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
