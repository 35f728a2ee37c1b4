"""`random=` of a user's op: reads the form that it is given in, and adds a sampler's cases."""

import inspect
import math
import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from workers.model.case import DEFAULT_PROFILE, Shape
from workers.model.dtypes import Array, round_to
from workers.model.result import Failed, Failure
from workers.ops.distributions import categorical
from workers.ops.distributions.categorical import LONG_TAIL, WEIGHTS, Categorical, draw_weights
from workers.ops.distributions.cumulative import Cumulative
from workers.ops.distributions.drawn import Drawn
from workers.ops.functions.calls import seeded
from workers.ops.op import Distribution, Domain, Draw, Op, OutputDistribution, Values
from workers.ops.user.functions import ByName, Function, UserFunction
from workers.system.tracebacks import RAISED, error_line, own_traceback

FORMS = """`random` is one of:
  True                         the reference draws: from its parameter `rng` or `generator`, by its
                               `seed` and `offset`, or from NumPy's or torch's global generator
  lambda y, rate: ...          with the output among its parameters: the CDF, P(Y <= y)
  lambda rate: poisson(rate)   a distribution of scipy.stats
  lambda logits: ...           each index's chance or weight, along one more axis than the output's
  "weights"                    the name of an input that holds those weights"""

ORDINARY = 2.0**30
"""Inputs beyond this, or below its inverse, overflow or round in ways that a reference hides."""
DRAWS, DRAWS_IF_LARGE, LARGE_FROM = 15, 5, 2**14
"""The draws of the reference for each case. The rank among five has two thirds of a CDF's power."""


def as_sampler(plain: Op, reference: Function, random: object) -> Op:
    """The op with a distribution in place of its reference."""
    inputs, outputs = plain.read_and_written("forward")
    source = _indexed_input(plain)
    distribution: Distribution
    if isinstance(random, str) and random in inputs:
        domain = plain.domains.get(random, Domain(low=0, nan=False))
        plain = replace(plain, domains={**plain.domains, random: domain})
        name, source = random, random
        distribution = partial(_of_function, plain, name, lambda known: known[name])
    elif random is True:
        distribution = _Reference(plain, reference, source).distribution
    elif callable(random) and not hasattr(random, "cdf"):
        offered = [*inputs, *outputs, *plain.parsed.dims, *plain.attrs]
        try:
            function = ByName(random, "`random`", offered)
        except ValueError as error:
            raise ValueError(f"{error}. {FORMS}") from None
        is_cdf = outputs[0] in function.names
        form: Any = partial(_of_cdf, plain) if is_cdf else partial(_of_function, plain, source)
        distribution = partial(form, function)
    else:
        raise TypeError(f"`random` cannot be {random!r}. {FORMS}")
    if random is not True and len(outputs) > 1:
        raise TypeError(f"`{plain.signature}` has several outputs, which needs `random=True`")
    return _with_cases(plain, distribution, source)


def _indexed_input(op: Op) -> str | None:
    """The first input whose last axis the output has the type and the shape to be an index of."""
    output = op.parsed.outputs[0]
    if not output.sizes or "int" not in (output.dtype or ""):
        return None
    for tensor in op.parsed.inputs:
        leading = (tensor.sizes or ())[:-1]
        fits = leading in (output.sizes, output.sizes[:-1]) and tensor.sizes != output.sizes
        if tensor.sizes and fits and "float" in (tensor.dtype or op.default_dtype):
            return tensor.name
    return None


def _with_cases(op: Op, distribution: Distribution, source: str | None) -> Op:
    op = replace(
        op,
        reference=None,
        distribution=distribution,
        bound="the draws fit the distribution, and are independent",
    )
    if source and not op.domains.get(source, Domain()).make:
        return _with_weights(op, source)
    if op.parsed.form == "elementwise":
        cases = [(Shape((2**18,)), name) for name in (DEFAULT_PROFILE, "single")]
        return replace(op, own_profiles={"single": partial(_single, op)}, extra_cases=cases)
    return replace(op, extra_cases=[(_shape(op, 2**14, 8), DEFAULT_PROFILE)])


def _with_weights(op: Op, source: str) -> Op:
    """Adds rows of weights. An input that may be negative is taken to hold logits."""
    domain = op.domains.get(source, Domain())

    def profile(name: str, draw: Draw) -> dict[str, Array]:
        weights = draw_weights(draw, source, WEIGHTS[name])
        with np.errstate(divide="ignore"):
            values = np.log(weights) if domain.low < 0 else weights
        return {source: values.clip(domain.low, domain.high)}

    own = {name: partial(profile, name) for name in ("single", "holes", LONG_TAIL)}
    cases = [(_shape(op, s.sizes[0], s.sizes[1], source), name) for s, name in categorical.CASES]
    cases.append((_shape(op, 2**14, 8, source), DEFAULT_PROFILE))
    return replace(op, own_profiles=own, extra_cases=cases, searched=(LONG_TAIL,))


def _shape(op: Op, rows: int, length: int, source: str | None = None) -> Shape:
    """A shape with many rows of the output, each of `length` elements of the source if any."""
    if op.parsed.form != "dims":
        return Shape((rows, length))
    tensors = {tensor.name: tensor.sizes or ("",) for tensor in op.parsed.tensors}
    sizes = {tensors[op.parsed.outputs[0].name][0]: rows}
    sizes |= {tensors[source][-1]: length} if source else {}
    return Shape(tuple(sizes.get(dim, 2 if source else 3) for dim in op.parsed.dims))


def _single(op: Op, draw: Draw) -> dict[str, Array]:
    """One value for all of each input, and a larger one for a later input, as for a range."""
    values = {}
    for position, tensor in enumerate(op.parsed.inputs):
        domain, share = op.domains.get(tensor.name, Domain()), 1 - 0.7 ** (position + 1)
        width = min(domain.high - domain.low, 8)
        start = domain.low if math.isfinite(domain.low) else min(0, domain.high - width)
        value = start + share * width
        is_whole = domain.whole or draw.dtypes[tensor.name].kind != "float"
        if not domain.make:
            values[tensor.name] = np.array(
                min(math.ceil(value), domain.high) if is_whole else value
            )
    return values


def _known(v: Values) -> dict[str, Any]:
    """The case's values in float64, which is fine enough, and all that SciPy takes."""
    return {
        name: x.astype(np.float64) if isinstance(x, np.ndarray) and x.dtype.kind == "f" else x
        for name, x in vars(v).items()
    }


def _of_cdf(op: Op, function: ByName, v: Values) -> list[OutputDistribution]:
    known, name = _known(v), op.parsed.outputs[0].name
    return [_cumulative(op, v, lambda y: function(known | {name: y}))]


def _cumulative(op: Op, v: Values, cdf: Callable[[Array], Any]) -> Cumulative:
    name = op.parsed.outputs[0].name
    shape = v.shapes[name]

    def flat(y: Array) -> Array:
        # A formula that holds inside the support leaves 0 to 1 outside it.
        chances = np.asarray(cdf(y.reshape(shape)), np.float64).clip(0, 1)
        return np.broadcast_to(chances, shape).reshape(-1)

    def reporting(y: Array) -> Array:
        try:
            return flat(y)
        except MemoryError:
            raise
        except RAISED as error:
            message = f"the CDF of {op.name} failed: {error_line(error)}"
            failure = Failure(None, "reference", message, output=own_traceback(error))
            raise Failed(failure, "error") from None

    flat(np.zeros(shape))  # If it refuses the parameters, it does so here.
    return Cumulative(op, v, name, shape, reporting)


def _of_function(
    op: Op, source: str | None, function: Callable[[Mapping[str, Any]], Any], v: Values
) -> list[OutputDistribution]:
    returned, name = function(_known(v)), op.parsed.outputs[0].name
    if hasattr(returned, "cdf") and hasattr(returned, "ppf"):
        return [_cumulative(op, v, returned.cdf)]
    weights, shape = np.asarray(returned), v.shapes[name]
    if weights.dtype.kind not in "fiub":
        raise TypeError(f"`random` returns {type(returned).__name__}. {FORMS}")
    is_per_row = op.parsed.form != "elementwise" and weights.shape[:-1] == shape[:-1]
    if not weights.ndim or not (weights.shape[:-1] == shape or is_per_row):
        raise ValueError(
            f"`random` returns {list(weights.shape)} for the draws {name}{list(shape)}. {FORMS}"
        )
    if (weights < 0).any() and all(np.isfinite(getattr(v, t.name)).all() for t in op.parsed.inputs):
        raise ValueError("`random` returns a negative chance: give the op a `domain`")
    error: Any = categorical.rounding_error(v)
    rows = weights.reshape(math.prod(weights.shape[:-1]), weights.shape[-1]).astype(np.float64)
    if source and getattr(v, source).shape != weights.shape:
        source = None
    if source and op.domains.get(source, Domain()).low < 0 and rows.size:
        error = error * _sensitivity(function, _known(v), source, rows)
    return [Categorical(v, rows, error, source, output=name)]


def _sensitivity(
    function: Callable[[Mapping[str, Any]], Any], known: dict[str, Any], source: str, rows: Array
) -> Array:
    """How many roundings a row's chances lose if its logits are scaled, then shifted."""
    logits = known[source].reshape(rows.shape)
    top = np.abs(np.take_along_axis(logits, rows.argmax(1)[:, None], 1))[:, 0]
    # Two logits a unit apart show the scale, which is the inverse of the temperature.
    probe = np.where(np.arange(rows.shape[1]) == 0, 2.0**-6, np.zeros(rows.shape))
    chances = np.asarray(function(known | {source: probe.reshape(known[source].shape)}), np.float64)
    chances = chances.reshape(rows.shape)
    scale = np.abs(np.log(chances[:, 0] / chances[:, -1])) * 2.0**6
    return np.asarray(1 + top * np.where(np.isfinite(scale), scale, 1))


class _Reference:
    """A reference that draws."""

    def __init__(self, op: Op, function: Function, source: str | None) -> None:
        self._op, self._source = op, source
        self._function = UserFunction(function)
        self._parameters = inspect.signature(function).parameters

    def distribution(self, v: Values) -> list[OutputDistribution]:
        op, known = self._op, _known(v)
        inputs, outputs = op.read_and_written("forward")
        ordinary = {name: self._is_ordinary(known[name]) for name in inputs}
        for name, mask in ordinary.items():
            domain = op.domains.get(name, Domain())
            if not mask.all():
                known[name] = np.where(mask, known[name], np.clip(1.0, domain.low, domain.high))
        largest = max(math.prod(shape) for shape in v.shapes.values())
        count = DRAWS if largest <= LARGE_FROM else DRAWS_IF_LARGE
        # Never the kernel's own seed: it may be this very function.
        seeds = np.random.default_rng([v.seed, DRAWS]).integers(2**31, size=count).tolist()
        draws = [self._draw(known, v, seed) for seed in seeds]

        def redraw(changed: Mapping[str, Array], seed: int) -> Array:
            try:
                return self._draw(known | dict(changed), v, seed)[0]
            except Exception:  # It refuses the probe, as when chances must add up to 1.
                return np.full(draws[0][0].shape, -1.0)

        return [
            Drawn(
                *(op, v, name, v.shapes[name]),
                np.stack([each[position] for each in draws]),
                self._valid(name, ordinary, v),
                redraw,
                self._source if position == 0 else None,
            )
            for position, name in enumerate(outputs)
        ]

    def _is_ordinary(self, array: Array) -> Array:
        size = np.abs(array * 1.0)
        is_mask = (array == -math.inf) & (self._op.parsed.form != "elementwise")
        found: Array = (size == 0) | is_mask | ((size > 1 / ORDINARY) & (size < ORDINARY))
        return found | (array.dtype.kind != "f")

    def _valid(self, output: str, ordinary: Mapping[str, Array], v: Values) -> Array:
        """Marks the flat elements of an output that depend on ordinary inputs alone."""
        shape, with_rows = v.shapes[output], self._op.with_rows
        valid = np.ones(shape, bool)
        for name, mask in ordinary.items():
            if {name, output} <= with_rows:
                valid[~mask.all(tuple(range(1, mask.ndim)))] = False
            else:
                valid &= mask.all()
        return valid.reshape(-1)

    def _draw(self, known: Mapping[str, Any], v: Values, seed: int) -> list[Array]:
        """The flat outputs of one call, as a kernel would store them."""
        op = self._op
        inputs, outputs = op.read_and_written("forward")
        streams: dict[str, Callable[[], Any]] = {
            "seed": lambda: seed,
            "offset": lambda: 0,
            "rng": lambda: np.random.default_rng(seed),
            "generator": lambda: _generator(seed),
        }
        keywords = {name: make() for name, make in streams.items() if name in self._parameters}
        keywords |= {name: known[name] for name in op.attrs}
        with seeded(seed):
            returned = self._function(*(known[name] for name in inputs), **keywords)
        arrays = returned if isinstance(returned, tuple | list) else (returned,)
        if len(arrays) != len(outputs):
            raise ValueError(f"it returns {len(arrays)} arrays for {', '.join(outputs)}")
        flat = []
        for name, array in zip(outputs, map(np.asarray, arrays), strict=True):
            if array.dtype.kind not in "fiub" or array.size != math.prod(v.shapes[name]):
                found = list(array.shape) if array.dtype.kind in "fiub" else repr(returned)[:40]
                raise ValueError(f"it returns {found} for {name}{list(v.shapes[name])}. {FORMS}")
            flat.append(_as_stored(array.reshape(-1).astype(np.float64), v, name))
        return flat


def _as_stored(draws: Array, v: Values, name: str) -> Array:
    """Overflow and wrapping happen to a right kernel's draws too."""
    stored = round_to(draws, v.dtypes[name]).astype(np.float64)
    return (
        np.where(np.isfinite(stored), draws, stored) if v.dtypes[name].kind == "float" else stored
    )


def _generator(seed: int) -> Any:
    torch = sys.modules.get("torch")
    return torch.Generator().manual_seed(seed) if torch else np.random.default_rng(seed)
