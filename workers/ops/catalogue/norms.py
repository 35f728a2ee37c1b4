"""Normalisations: each scales x by the spread of a group of its elements, then by a weight."""

from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

from workers.model.bound import ErrorBound
from workers.model.case import Shape
from workers.model.dtypes import Array
from workers.ops import inputs
from workers.ops.bounds import moments
from workers.ops.bounds.inexact import AxisSet, Inexact, exact
from workers.ops.bounds.summation import terms_bound
from workers.ops.op import Attr, Op, Values

EPS = {"eps": Attr(1e-5, others=(1e-2,))}
CENTRED_BOUND = (
    "k·|weight|·(1 + |mean|/sd), which two passes and Welford meet and E[x²] − E[x]² does not; "
    "a 16-bit kernel may round before and after the weight"
)


@dataclass(frozen=True)
class Norm:
    """A normalisation, defined by the axes that share statistics and that share parameters."""

    over: AxisSet
    """The axes of x that share a mean and a variance."""
    shared: tuple[int, ...]
    """The axes of x that share a weight."""
    centres: bool = True

    def reference(self, x: Array, weight: Array, bias: Array | None = None, *, eps: float) -> Array:
        y: Array = self._normalised(x, eps)[0] * np.expand_dims(weight, self.shared)
        return y if bias is None else y + np.expand_dims(bias, self.shared)

    def gradient(self, v: Values) -> tuple[Array, ...]:
        unit, rstd = self._normalised(v.x, v.eps)
        scaled = v.dy * np.expand_dims(v.weight, self.shared)
        dx = scaled - unit * moments.mean(scaled * unit, self.over)
        dweight = (v.dy * unit).sum(self.shared)
        if not self.centres:
            return rstd * dx, dweight
        return rstd * (dx - moments.mean(scaled, self.over)), dweight, v.dy.sum(self.shared)

    def error(self, v: Values) -> ErrorBound:
        centred, rstd = self._inexact(v)
        unit, weight = (centred * rstd).stored(), exact(v, np.expand_dims(v.weight, self.shared))
        y = scaled = unit * weight
        if self.centres:
            scaled = scaled.stored()
            y = scaled + np.expand_dims(v.bias, self.shared)
        # A kernel may as well apply the weight to x, or to rstd, first.
        factor = np.maximum(centred.abs, rstd.abs * np.maximum(exact(v, v.x).abs, 1))
        early = factor * weight.abs > v.compute.largest / 2
        underflow = v.compute.tiny * (centred.abs + rstd.abs)
        y = replace(y, error=y.error + underflow).unbounded(early)
        return y.bound(v.y, certain=self._determined(v, scaled, early))

    def gradient_error(self, v: Values) -> tuple[ErrorBound, ...]:
        centred, rstd = self._inexact(v)
        if self.centres:
            centred = moments.around_stored_mean(exact(v, v.x), centred, self.over)
        rstd = rstd.stored()
        unit = (centred * rstd).stored()
        scaled = (exact(v, v.dy) * np.expand_dims(v.weight, self.shared)).stored()
        dx = scaled - unit * (scaled * unit).mean(self.over)
        dweight = (unit * v.dy).stored().sum(self.shared).bound(v.dweight)
        if not self.centres:
            return self._with_cube(v, rstd * dx, scaled, rstd).bound(v.dx), dweight
        dx = self._with_cube(v, rstd * (dx - scaled.mean(self.over)), scaled, rstd)
        terms = np.moveaxis(v.dy, self.shared, range(len(self.shared)))
        count = terms.size // max(v.bias.size, 1)
        return dx.bound(v.dx), dweight, terms_bound(v, terms.reshape(count, *v.bias.shape), 0)

    def _with_cube(self, v: Values, dx: Inexact, scaled: Inexact, rstd: Inexact) -> Inexact:
        """Allows the textbook form x·Σ(dy·weight·x)·rstd³, whose factors may leave the range."""
        reach = 2 * exact(v, v.x).abs.max(self.over, keepdims=True, initial=0)
        total = scaled.abs.sum(self.over, keepdims=True)
        overflows = total * (1 + reach) ** 2 * (1 + rstd.value) ** 3 > v.compute.largest
        underflow = np.where(overflows, np.inf, v.compute.tiny * total * reach**2)
        return Inexact(dx.value, dx.error + underflow, dx.formats)

    def _normalised(self, x: Array, eps: float) -> tuple[Array, Array]:
        if self.centres:
            x, variance = moments.centred_and_variance(x, self.over)
        else:
            variance = moments.mean(x * x, self.over)
        rstd = 1 / np.sqrt(variance + eps)
        return x * rstd, rstd

    def _inexact(self, v: Values) -> tuple[Inexact, Inexact]:
        x = exact(v, v.x)
        if self.centres:
            x, variance = moments.inexact_moments(x, self.over)
        else:
            variance = moments.inexact_squares(x, -1).over(v.k)
        return x, moments.inexact_rstd(variance, v.eps)

    def _determined(self, v: Values, scaled: Inexact, early: Array) -> Array | bool:
        """Marks where a NaN or an infinity among the inputs leaves only one right value."""
        if np.isfinite(v.y).all():
            return False
        bias = np.expand_dims(v.bias, self.shared) if self.centres else 0.0
        has_nan = np.isnan(np.expand_dims(v.weight, self.shared)) | np.isnan(bias)
        non_finite = ~np.isfinite(v.x).all(self.over, keepdims=True) & (np.isnan(v.y) | ~early)
        decided: Array = (
            non_finite | has_nan | (np.isinf(bias) & np.isfinite(scaled.error) & ~early)
        )
        return decided


@dataclass(frozen=True)
class GroupNorm(Norm):
    """A `Norm` that views x[n,c,l] as [n,groups,c/groups,l]."""

    over: AxisSet = (2, 3)
    shared: tuple[int, ...] = (0, 3)

    def reference(self, x: Array, weight: Array, bias: Array | None = None, **attrs: Any) -> Array:
        v = _grouped(Values(x=x, weight=weight, bias=bias, **attrs))
        return super().reference(v.x, v.weight, v.bias, eps=v.eps).reshape(x.shape)

    def gradient(self, v: Values) -> tuple[Array, ...]:
        dx, dweight, dbias = super().gradient(_grouped(v))
        return dx.reshape(v.x.shape), dweight.ravel(), dbias.ravel()

    def error(self, v: Values) -> ErrorBound:
        return _ungrouped(super().error(_grouped(v)), v.y)

    def gradient_error(self, v: Values) -> tuple[ErrorBound, ...]:
        return tuple(map(_ungrouped, super().gradient_error(_grouped(v)), (v.x, v.weight, v.bias)))


def _grouped(v: Values) -> Values:
    n, c, length = v.x.shape
    shapes = {1: (v.groups, c // v.groups), 3: (n, v.groups, c // v.groups, length)}
    arrays = {name: x for name, x in vars(v).items() if isinstance(x, np.ndarray)}
    return Values(**vars(v) | {name: x.reshape(shapes[x.ndim]) for name, x in arrays.items()})


def _ungrouped(bound: ErrorBound, like: Array) -> ErrorBound:
    parts = {f.name: getattr(bound, f.name) for f in fields(bound)}
    arrays = {name: x for name, x in parts.items() if isinstance(x, np.ndarray) and x.ndim}
    shaped: dict[str, Any] = {name: x.reshape(like.shape) for name, x in arrays.items()}
    return replace(bound, **shaped)


def _channel_cases(c: int) -> dict[str, Any]:
    """The shapes and extra cases of a norm over x[n,c,l], as `Op` fields."""
    base = (3, c, 5)
    return {
        "shapes": [Shape((2, 2 * c, 3)), Shape((5, c, 37))],
        "timed_sizes": (16, 64, 1024),
        "extra_cases": [
            *inputs.varied(
                base, (0, 1, 2, 7, 8, 9, 31, 32, 33, 65, 129, 257), ("normal", "special")
            ),
            *inputs.varied((2, c, 2), (8_195,), ("normal", "ones")),
            *inputs.varied((1, c, 1), (33_001,), ("positive",), positions=(0, 2)),
        ],
    }


def _norm(name: str, signature: str, summary: str, norm: Norm, **more: Any) -> Op:
    rounded = "k·|y|; a 16-bit kernel may round x·rstd"
    return Op(
        name=name,
        signature=signature,
        summary=summary,
        attrs=EPS | more.pop("attrs", {}),
        reference=norm.reference,
        error=norm.error,
        bound=CENTRED_BOUND if norm.centres else rounded,
        differentiable=("x", "weight", "bias") if norm.centres else ("x", "weight"),
        without=inputs.NO_MASKS,
        gradient=norm.gradient,
        gradient_error=norm.gradient_error,
        **more,
    )


OPS = [
    _norm(
        "layer_norm",
        "x[*m,k], weight[k], bias[k] -> y[*m,k]",
        "(x − mean) / √(var + eps) · weight + bias along the last axis; var divides by k",
        Norm(over=1, shared=(0,)),
        own_profiles=inputs.SPIKES | inputs.FLAT | inputs.ALIKE,
        extra_cases=inputs.long_rows("spikes")
        + inputs.split_rows("shifted", "small")
        + inputs.MANY_ALIKE_ROWS,
    ),
    _norm(
        "rms_norm",
        "x[*m,k], weight[k] -> y[*m,k]",
        "x / √(mean(x²) + eps) · weight along the last axis",
        Norm(over=1, shared=(0,), centres=False),
        own_profiles=inputs.SPIKES | inputs.SPARSE | inputs.ALIKE,
        extra_cases=inputs.long_rows("sparse")
        + inputs.split_rows("large", "small")
        + inputs.MANY_ALIKE_ROWS,
    ),
    _norm(
        "batch_norm",
        "x[n,c,l], weight[c], bias[c] -> y[n,c,l]",
        "as layer_norm, over all elements of a channel: the training form",
        Norm(over=(0, 2), shared=(0, 2)),
        **_channel_cases(3),
    ),
    _norm(
        "group_norm",
        "x[n,c,l], weight[c], bias[c] -> y[n,c,l]",
        "as layer_norm, over each sample's groups of c/groups neighbouring channels",
        GroupNorm(),
        attrs={"groups": Attr(2, others=(1, 3))},
        where=("groups > 0", "c % groups == 0"),
        **_channel_cases(6),
    ),
]
