"""The values and bounds of a user's op, from following its reference step by step."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from workers.model.bound import ErrorBound
from workers.model.case import Direction
from workers.model.dtypes import Array
from workers.ops.graph import Opaque, follow
from workers.ops.op import Op, Values
from workers.ops.user.functions import UserFunction
from workers.system.fusion import fused

AGREEMENT = 2.0**-30
"""How far, relatively, a plain run may be from the followed one beyond that one's bound."""

Analysed = list[tuple[Array, ErrorBound]]


def _listed(returned: Any) -> list[Any]:
    return list(returned) if isinstance(returned, tuple | list) else [returned]


@dataclass(frozen=True)
class Analysis:
    """An `Op.analyse`. It returns None where the op's declared or estimated parts must serve."""

    op: Op
    reference: UserFunction
    has_declared_error: bool
    gradient: UserFunction | None
    gradient_takes: Sequence[str]

    def __call__(self, values: Values, direction: Direction) -> Analysed | None:
        if direction == "forward" and self.has_declared_error:
            return None
        with suppress(Opaque):
            if direction == "forward":
                return self._forward(values)
            return self._declared_gradient(values) if self.gradient else self._autograd(values)
        return None

    def _names(self, direction: Direction = "forward") -> list[str]:
        return self.op.read_and_written(direction)[0]

    def _attrs(self, values: Values) -> dict[str, Any]:
        return {name: getattr(values, name) for name in self.op.attrs}

    def _plainly(self, values: Values) -> list[Any]:
        inputs = [getattr(values, name) for name in self._names()]
        return _listed(self.reference(*inputs, **self._attrs(values)))

    def _follow(self, function: Any, names: Sequence[str], values: Values, **rest: Any) -> Analysed:
        if self.reference.framework is None:
            self._plainly(values)
        framework = self.reference.framework or "numpy"
        inputs, dtypes = [getattr(values, n) for n in names], [values.dtypes[n] for n in names]
        untyped = framework == "numpy"
        with self.reference.scope:  # Its modules are searched for what they import from SciPy.
            return follow(function, framework, inputs, dtypes, values, untyped=untyped, **rest)

    def _outputs(self, values: Values) -> Any:
        return lambda *inputs: self._as_declared(
            self.reference.as_written(*inputs, **self._attrs(values)), values
        )

    def _as_declared(self, returned: Any, values: Values) -> list[Any]:
        """Converts floats that are returned for an integer output, as from `np.rint`."""
        results = _listed(returned)
        for position, out in enumerate(self.op.parsed.outputs[: len(results)]):
            x = results[position]
            if values.dtypes[out.name].kind == "int" and "float" in str(getattr(x, "dtype", "")):
                results[position] = x.long() if hasattr(x, "long") else x.astype(np.int64)
        return results

    def _forward(self, values: Values) -> Analysed:
        if self.reference.framework == "torch":
            return self._follow(self._outputs(values), self._names(), values)
        plain = self._as_declared(self._plainly(values), values)
        is_reusable = self.reference.framework == "numpy" and values.compute.size < 8
        whole = plain if is_reusable else None
        found = self._follow(self._outputs(values), self._names(), values, whole=whole)
        # A stand-in for an array can mislead code that asks for its type.
        is_misled = len(plain) != len(found) or not all(
            _agree(np.asarray(theirs), *ours, values)
            for theirs, ours in zip(plain, found, strict=True)
        )
        if is_misled and self.reference.framework == "numpy":
            raise Opaque
        return found

    def _autograd(self, values: Values) -> Analysed:
        upstream = [getattr(values, f"d{out.name}", None) for out in self.op.parsed.outputs]
        wanted = [self._names().index(name) for name in self.op.differentiable]
        return self._follow(
            self._outputs(values), self._names(), values, upstream=upstream, wanted=wanted
        )

    def _declared_gradient(self, values: Values) -> Analysed:
        names, outputs = self._names("backward"), self.op.read_and_written("forward")[1]
        known, gradient = vars(values), self.gradient
        assert gradient is not None
        if gradient.framework is None:
            given = known | dict(zip(outputs, self._plainly(values), strict=True))
            gradient(**{name: given[name] for name in self.gradient_takes})
        if not self.gradient_takes or gradient.framework == "torch" != self.reference.framework:
            raise Opaque

        def both(*tensors: Any) -> list[Any]:
            results = self._outputs(values)(*tensors[: len(self._names())])
            given = known | dict(zip([*names, *outputs], [*tensors, *results], strict=True))
            try:
                return _listed(gradient.as_written(**{n: given[n] for n in self.gradient_takes}))
            except TypeError as error:  # It is in NumPy, and the reference in torch.
                raise Opaque from error

        return self._follow(both, names, values)


def _agree(plain: Array, value: Array, bound: ErrorBound, values: Values) -> bool:
    if plain.shape != value.shape or plain.dtype.kind not in "fiub":
        return False
    if bound.also_right or bound.between:
        return True
    if (plain == value).all():
        return True
    about = bound.scale, values.compute.unit, values.compute.tiny
    is_apart = _excess(plain if plain.dtype.kind == "f" else plain * 1.0, value, *about) > 0
    return not (is_apart & np.logical_not(bound.unjudged)).any()


@fused
def _excess(plain: Array, value: Array, scale: Any, unit: float, tiny: float) -> Any:
    return np.abs(plain - value) - (unit * scale + AGREEMENT * np.abs(value * 1.0) + tiny)
