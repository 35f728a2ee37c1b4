"""Chooses which shapes, attrs, profiles and layouts are tried together.

The full product would be too large, so each kind of shape gets only the data that exposes its kind
of fault (docs/verdicts.md has the table). Three things must hold:

- The plan is the same in every process, since jobs name cases by index: no randomness, no `hash`.
- What a shape is crossed with depends on that shape alone, so a new shape changes no other case,
  and the ids in baselines and stored runs stay valid. Only `further.py` works within budgets.
- Generated shapes that `where` moves to the same sizes share one group, so no id occurs twice.
"""

import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import TypeVar

from msgspec.structs import replace

from workers.backends import find_backend
from workers.backends.arguments import takes_strides
from workers.cases.edge_shapes import LONG_SIZES, EdgeShapes, broadcast_shapes, edge_shapes
from workers.cases.fitting import Attrs, ShapeFitter
from workers.cases.profiles import UPSTREAM_EXPONENTS, profiles_of
from workers.model.case import (
    DEFAULT_LAYOUT,
    DEFAULT_PROFILE,
    Effort,
    Inputs,
    Layout,
    Shape,
    Variant,
)
from workers.model.dtypes import DTYPES
from workers.model.kernel import Kernel
from workers.ops.op import Op
from workers.ops.signature import ShapeError

T = TypeVar("T")

MAX_WORK = {"quick": 2**20, "standard": 2**22, "thorough": 2**25}
"""The most operations in a generated case, but for probes, huge shapes and `extra_cases`."""
HEAVY_WORK = 2**18
"""A probe or a named shape with more operations gets only the profiles of a long shape."""
COMPILED_PROBES = 4
"""The most probe shapes for a mode that compiles once for each shape."""
EXHAUSTIVE_CHUNK = 2**22


@dataclass(slots=True)
class CaseGroup:
    """One shape with its attrs, and the data that it is tried with."""

    shape: Shape
    attrs: Attrs
    data: Sequence[tuple[Inputs, Layout]]
    draws: int = 1
    is_given: bool = False
    """Whether the suite names the shape. If it names none, the probes stand in."""
    only_forward: bool = False


def estimate_work(op: Op, shape: Shape, attrs: Attrs) -> int:
    """Roughly the operations of a case; 0 if the shape does not fit the op."""
    try:
        return op.work(op.parsed.geometry(shape, attrs), attrs)
    except ShapeError:
        return 0


def pick(options: Sequence[T], *key: object) -> list[T]:
    """Picks one option by a hash of `key` that is the same on every machine."""
    return [options[zlib.crc32(repr(key).encode()) % len(options)]] if options else []


class GroupPlanner:
    def __init__(self, kernel: Kernel, variant: Variant, op: Op, effort: Effort) -> None:
        self.kernel, self.variant, self.op, self.effort = kernel, variant, op, effort
        self.axes = kernel.axes
        self.backend = find_backend(kernel.backend)
        self.strided = self.backend.convention == "array" or takes_strides(kernel)
        self.profiles = profiles_of(op, variant)
        self.usual = self._among(DEFAULT_PROFILE)
        self.fitter = ShapeFitter(kernel, variant, op)
        self.other_attrs: list[Attrs] = [
            {name: value}
            for name, attr in op.attrs.items()
            if name not in self.axes.attrs
            for value in attr.others
        ]
        self.groups: dict[str, CaseGroup] = {}

    def plan(self) -> list[CaseGroup]:
        return self.named() if self.axes.shapes is not None else self.generated()

    def named(self) -> list[CaseGroup]:
        """Plans the shapes that the suite names. They are neither moved nor capped."""
        groups = []
        light = self.data_for([*self.profiles, *self._scaled_upstream()])
        heavy = self.data_for(self._long_profiles())
        light += self.data_for([DEFAULT_PROFILE], self._other_layouts(), beyond=light)
        for shape in self.axes.shapes or ():
            for attrs in self.attrs_for(shape, [{}, *self.other_attrs], self._every_axis(shape)):
                is_light = light == heavy or estimate_work(self.op, shape, attrs) <= HEAVY_WORK
                groups.append(CaseGroup(shape, attrs, light if is_light else heavy, is_given=True))
        return groups

    def generated(self) -> list[CaseGroup]:
        """Plans the op's edge shapes."""
        shapes = edge_shapes(self.op, self.effort)
        broadcasts = self._broadcasts()
        if self.backend.compiles_per_shape(self.variant.mode) and self.effort != "thorough":
            probes = shapes.probes[:: -(-len(shapes.probes) // COMPILED_PROBES)]
            shapes = EdgeShapes(shapes.essential, probes, shapes.long[:1], [], shapes.strided[1:2])
            broadcasts = broadcasts[-1:]
        # Probes come first, so that the cold first launch is not spent on an empty shape.
        for shape in shapes.probes:
            heavy = estimate_work(self.op, shape, self.op.default_attrs | shape.attrs) > HEAVY_WORK
            profiles = self._long_profiles() if heavy else self.profiles
            self._add(shape, profiles, choices=[{}, *self.other_attrs], capped=False)
        for group in self.groups.values():
            group.is_given = True
        for shape in (*shapes.edges, *broadcasts):
            self._add(shape, self._edge_profiles(shape))
            self._add(shape, [DEFAULT_PROFILE], choices=pick(self.other_attrs, shape.sizes))
        for shape in shapes.strided:
            self._add(shape, [DEFAULT_PROFILE], self._other_layouts())
        for shape in shapes.long:
            self._add(shape, self._long_profiles())
        if self.effort != "quick":
            self._add_other_paths(shapes)
        for shape in shapes.huge:
            self._add(shape, [DEFAULT_PROFILE], capped=False)
        for shape, inputs in self.op.extra_cases:
            self._add(shape, [inputs], capped=False)
        exhaustive = self._exhaustive()
        if self.axes.inputs == ("every",) and exhaustive:
            return exhaustive
        groups = [group for group in self.groups.values() if group.data] + exhaustive
        return groups or [self._unsupported(shapes.probes[0])]

    def _add_other_paths(self, shapes: EdgeShapes) -> None:
        """Tries hard values on a kernel's own paths for whole tiles, views and large tensors."""
        for shape in shapes.tiled:
            self._add(shape, self.profiles)
        self._add(shapes.probes[0], self._scaled_upstream())
        for shape in shapes.strided:
            self._add(shape, self._among("special"), self._other_layouts())
        if self.op.parsed.form == "elementwise" and not self.op.distribution:
            for shape in shapes.long[: len(LONG_SIZES)][-1:]:
                self._add(shape, self._among("special", "wide"))

    def _add(
        self,
        shape: Shape,
        profiles: Sequence[Inputs],
        layouts: Sequence[Layout] = (DEFAULT_LAYOUT,),
        choices: Iterable[Attrs] = ({},),
        capped: bool = True,
    ) -> None:
        if "axis" in self.axes.attrs and self.op.parsed.form == "axis":
            shape = replace(shape, attrs={})
        for attrs in self.attrs_for(shape, choices, [{}]):
            fitted = self.fitter.fit(shape, attrs)
            if fitted is None or (
                capped and self.fitter.work(fitted, attrs) > MAX_WORK[self.effort]
            ):
                continue
            group = self.groups.setdefault(f"{fitted.label} {attrs}", CaseGroup(fitted, attrs, []))
            group.data = [*group.data, *self.data_for(profiles, layouts, beyond=group.data)]

    def attrs_for(
        self, shape: Shape, choices: Iterable[Attrs], axes: list[Attrs]
    ) -> Iterator[Attrs]:
        """Crosses `choices` with the suite's attrs, which override all but a shape's own axis."""
        seen = []
        pinned = {"axis": shape.attrs["axis"]} if "axis" in shape.attrs else {}
        for choice, axis, values in product(choices, axes, product(*self.axes.attrs.values())):
            named = dict(zip(self.axes.attrs, values, strict=True))
            attrs = self.op.default_attrs | choice | axis | shape.attrs | named | pinned
            if attrs not in seen:
                seen.append(attrs)
                yield attrs

    def _every_axis(self, shape: Shape) -> list[Attrs]:
        if self.op.parsed.form != "axis":
            return [{}]
        inner: list[Attrs] = [{"axis": axis} for axis in range(len(shape.sizes) - 1)]
        return [{}, *inner]

    def data_for(
        self,
        profiles: Sequence[Inputs],
        layouts: Sequence[Layout] = (DEFAULT_LAYOUT,),
        beyond: Sequence[tuple[Inputs, Layout]] = (),
    ) -> list[tuple[Inputs, Layout]]:
        """Pairs profiles with layouts, less those in `beyond`. The suite's lists override both."""
        pairs = product(self.axes.inputs or profiles, self.axes.layouts or layouts)
        return [pair for pair in pairs if pair not in beyond]

    def _edge_profiles(self, shape: Shape) -> list[str]:
        """An edge shape's profiles. Many faults need a value and a place, as a NaN in the tail."""
        if self.effort == "thorough":
            return list(self.profiles)
        always = self._among(DEFAULT_PROFILE, "special", "masked")
        others = [profile for profile in self.profiles if profile not in (*always, "saturating")]
        return always + pick(others, shape.sizes)

    def _long_profiles(self) -> list[str]:
        if self.op.parsed.form == "elementwise":
            return self._among(DEFAULT_PROFILE)
        return self._among(DEFAULT_PROFILE, "whole", "ones", "saturating")

    def _scaled_upstream(self) -> list[str]:
        """The profiles that scale the upstream gradient, which `Matrix` tries only backward."""
        return list(UPSTREAM_EXPONENTS) if DEFAULT_PROFILE in self.profiles else []

    def _among(self, *wanted: str) -> list[str]:
        """The wanted profiles that the op has, or else its first."""
        return [name for name in wanted if name in self.profiles] or [self.profiles[0]]

    def _other_layouts(self) -> list[Layout]:
        takes_offset = self.kernel.memory.align <= 1
        others = (each for each in self.backend.layouts if each not in (DEFAULT_LAYOUT, "far"))
        return [each for each in others if (takes_offset if each == "offset" else self.strided)]

    def _broadcasts(self) -> list[Shape]:
        if not self.strided or self.kernel.memory.inplace or not self.kernel.broadcast:
            return []
        return broadcast_shapes(self.op)

    def _exhaustive(self) -> list[CaseGroup]:
        """Plans every value of a unary op's input: by default up to 16 bits, on request for 32."""
        inputs = self.op.parsed.inputs
        asked = "every" in (self.axes.inputs or ())
        if self.op.parsed.form != "elementwise" or len(inputs) != 1 or self.op.distribution:
            return []
        count = 256 ** DTYPES[self.variant.dtypes[inputs[0].name]].size
        if asked and self.effort == "thorough" and count == 2**32:
            size, draws = EXHAUSTIVE_CHUNK, count // EXHAUSTIVE_CHUNK
        elif count <= 2**16 and self.axes.inputs in (None, ("every",)):
            size, draws = count, 1
        else:
            return []
        data = [("every", layout) for layout in self.axes.layouts or (DEFAULT_LAYOUT,)]
        return [
            CaseGroup(fitted, attrs, data, draws)
            for attrs in self.attrs_for(Shape((size,)), [{}], [{}])
            if (fitted := self.fitter.fit(Shape((size,)), attrs))
        ]

    def _unsupported(self, shape: Shape) -> CaseGroup:
        """Plans a case to be reported as a skip, for when no shape meets `where`."""
        attrs = next(self.attrs_for(shape, [{}], [{}]))
        return CaseGroup(shape, attrs, self.data_for(self.profiles[:1]), is_given=True)
