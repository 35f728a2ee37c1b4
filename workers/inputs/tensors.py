"""Makes the input tensors of a case. The kernel's name has no part in it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from workers.cases import DEFAULT_PROFILE, Case
from workers.dtypes import Array, Dtype
from workers.inputs.distributions import parse_distribution
from workers.inputs.domains import fold, narrowed, representable, store
from workers.inputs.integers import draw_integers
from workers.inputs.profiles import PROFILES, UPSTREAM_EXPONENTS, FillRequest, Role
from workers.kernel import Numerics
from workers.ops.op import Domain, Draw, Op
from workers.ops.signature import Geometry

ANY_VALUE = Domain()
TILED_FROM = 2**24
TILE = 1_048_583
"""Larger tensors repeat a block. Its length is prime, so a wrapped index reads another value."""

_UPSTREAM_PROFILES = {"whole": "whole", "ones": "whole", "positive": "positive"}


@dataclass(slots=True)
class TensorMaker:
    op: Op
    case: Case
    geometry: Geometry
    dtypes: Mapping[str, Dtype]
    numerics: Numerics
    rng: np.random.Generator
    spares_a_row: bool = False

    def make(self, names: Sequence[str]) -> dict[str, Array]:
        """Each in its dtype and its own shape."""
        inputs = self.case.inputs
        profile = inputs if isinstance(inputs, str) else DEFAULT_PROFILE
        if profile in UPSTREAM_EXPONENTS:
            profile = DEFAULT_PROFILE
        recipe = self.op.recipes.get(profile)
        prepared = recipe(self._draw(profile)) if recipe else {}
        tensors = {}
        for name in names:
            dtype = self.dtypes[name]
            if isinstance(inputs, str):
                chosen = inputs if name in self.op.primal_of else profile
            else:
                chosen = inputs.get(name, profile)
            values = self._make(name, chosen, prepared.get(name))
            values = representable(values, dtype, self.numerics)
            tensors[name] = values.reshape(self.geometry.own_shapes[name])
        if self.case.layout == "broadcast":
            self._repeat_one_row(tensors)
        return tensors

    def _repeat_one_row(self, tensors: dict[str, Array]) -> None:
        """Makes one tensor fit for a stride of 0: for a backward case, an upstream gradient."""
        free = [name for name in tensors if not self.op.domains.get(name, ANY_VALUE).make]
        free = [name for name in free if tensors[name].ndim and tensors[name].size]
        free = [name for name in free if name in self.op.primal_of] or free
        if free:
            chosen = tensors[free[self.rng.integers(len(free))]]
            chosen[1:] = chosen[0]

    def _make(self, name: str, profile: str, prepared: Array | None) -> Array:
        dtype, shape = self.dtypes[name], self._shape(name)
        domain = self.op.domains.get(name, ANY_VALUE)
        if profile not in PROFILES and profile not in self.op.recipes:
            return store(parse_distribution(profile)(self.rng, shape), dtype)
        if prepared is None and domain.make:
            prepared = domain.make(self._draw(profile))
        if prepared is not None:
            # The op knows its own domain, so only the kernel's contract is left to apply.
            values = np.array(np.broadcast_to(prepared, shape), order="C")
            return fold(values, narrowed(ANY_VALUE, name, self.numerics, dtype), dtype)
        if profile in self.op.recipes:
            profile = DEFAULT_PROFILE
        domain = narrowed(domain, name, self.numerics, dtype)
        if math.prod(shape) <= TILED_FROM:
            return fold(self._fill(name, profile, shape, domain), domain, dtype)
        return np.resize(fold(self._fill(name, profile, (TILE,), domain), domain, dtype), shape)

    def _shape(self, name: str) -> tuple[int, ...]:
        if self.op.parsed.form == "elementwise":
            return (math.prod(self.geometry.own_shapes[name]),)
        return self.geometry.shapes[name]

    def _draw(self, profile: str) -> Draw:
        shapes = {name: self._shape(name) for name in self.geometry.shapes}
        return Draw(self.rng, self.geometry.dims, self.case.attrs, shapes, self.dtypes, profile)

    def _fill(self, name: str, profile: str, shape: tuple[int, ...], domain: Domain) -> Array:
        dtype, size = self.dtypes[name], math.prod(shape)
        if size == 0:
            return np.zeros(shape, np.float64 if dtype.kind == "float" else np.int64)
        if name in self.op.primal_of and isinstance(self.case.inputs, str):
            if profile in ("special", "edges") and self.op.parsed.form == "elementwise":
                # Few distinct values, so that equal inputs meet equal upstream gradients.
                return self.rng.choice(self.rng.uniform(0.5, 2, 2) * (1, -1), shape)
            if exponent := UPSTREAM_EXPONENTS.get(profile):
                gradients = (self.dtypes[each] for each in self.op.primal_of)
                narrowest = min(gradients, key=lambda each: each.largest)
                return np.ldexp(self.rng.standard_normal(shape), exponent(narrowest))
            profile = _UPSTREAM_PROFILES.get(profile, DEFAULT_PROFILE)
        along_middle = self.op.parsed.form == "axis" and len(shape) == 3
        length = shape[1] if along_middle else (shape or (1,))[-1]
        matrix = (size // length, length)
        role = self._role(name)
        request = FillRequest(
            self.rng, matrix, dtype, domain, role, self.case.draw, self.spares_a_row
        )
        values = PROFILES[profile](request) if dtype.kind == "float" else None
        if values is None:
            values = draw_integers(profile, request)
        if along_middle:
            return np.ascontiguousarray(values.reshape(shape[0], shape[2], length).swapaxes(1, 2))
        return values.reshape(shape)

    def _role(self, name: str) -> Role:
        signature = self.op.parsed
        if signature.form == "elementwise":
            return "elements"
        is_first = name == signature.inputs[0].name
        return "rows" if is_first and signature.form != "dims" else "operand"
