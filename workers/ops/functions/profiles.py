"""The inputs of a function's cases: like its example's, and other values that real models reach."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from workers.model.dtypes import Array
from workers.model.function import ValueRule
from workers.model.result import Skipped
from workers.ops.functions.reference import Reference, Variables
from workers.ops.functions.rules import conformed, draw, skip_reals, typical_size
from workers.ops.functions.tensors import to_numpy
from workers.ops.op import Draw
from workers.ops.signature import ShapeError

EXAMPLE = "example"
PARAMETERS = "parameters"
REALS = ("real", "probabilities")
TIED_VALUES = (-1.5, -0.5, 0.75, 2.0)
OTHER_SHARE = 0.6
"""How often a profile singles out any input, and not the first, away from the example's shape."""
KEY_FACTOR = 8
LARGEST_MEAN = 2048.0
NOISE_BITS = 4
"""A large mean leaves this many of a narrow dtype's bits to the variation around it."""


class _Input:
    """One real input to fill. `is_chosen` marks the one that this draw singles out."""

    def __init__(self, request: Draw, name: str, rule: ValueRule, is_chosen: bool) -> None:
        self.rng, self.shape, self.draw = request.rng, request.shapes[name], request.number
        self.dtype, self.rule, self.is_chosen = request.dtypes[name], rule, is_chosen
        self.size = typical_size(rule)

    def normal(self, size: float | None = None) -> Array:
        values = np.asarray(self.rng.standard_normal(self.shape))
        values *= size or self.size
        return values


def _zeros(each: _Input) -> Array:
    values = each.normal()
    if 0 in (each.rule.low, each.rule.high) and not each.rule.may_be_zero:
        return values  # It is a divisor.
    values[each.rng.random(each.shape) < 0.4] = 0
    if each.is_chosen and values.ndim > 1 and values.size > values.shape[-1]:
        values[tuple(each.rng.integers(each.shape[:-1]))] = 0
    return values


def _thousands(each: _Input) -> Array:
    """It stays well below float16's largest value, since overflow belongs to the extremes."""
    size = min(6000 if each.draw else 2000, each.dtype.largest / 32)
    # Larger keys take attention's scores past 10⁴, which some kernels use for minus infinity.
    other = each.size * (KEY_FACTOR if len(each.shape) > 2 else 1)
    values = each.normal(size if each.is_chosen else other)
    if each.is_chosen and values.ndim and values.size:
        # One element of a row takes all of a softmax, and faults hide at the row's ends.
        for end in (0, -1):
            row = values[(end,) * (values.ndim - 1)]
            row[[end, row.argmax()]] = row[[row.argmax(), end]]
    return values


def _mean(each: _Input) -> Array:
    if not each.is_chosen:
        return each.normal()
    mean = min(LARGEST_MEAN, 2.0 ** (each.dtype.digits - NOISE_BITS + 2))
    return each.normal(1) + (-mean if each.draw % 2 else mean)


def _masked(each: _Input) -> Array:
    values = each.normal()
    if each.is_chosen and values.ndim and each.dtype.has_infinity:
        values[..., :-1][each.rng.random(values[..., :-1].shape) < 0.6] = -np.inf
    return values


FILLS: dict[str, Callable[[_Input], Array]] = {
    "normal": _Input.normal,
    "zeros": _zeros,
    "ties": lambda each: each.rng.choice(TIED_VALUES, each.shape) * each.size,
    "positive": lambda each: each.rng.uniform(0.5, 1.5, each.shape) * each.size,
    "negative": lambda each: -np.abs(each.normal()) if each.is_chosen else np.abs(each.normal()),
    "milli": lambda each: each.normal(1e-3 if each.is_chosen or not each.draw else None),
    "tens": lambda each: each.normal(30 * each.size if each.is_chosen or each.draw == 1 else None),
    "thousands": _thousands,
    "mean": _mean,
    PARAMETERS: _Input.normal,
    "masked": _masked,
}
VARIED = (EXAMPLE, "milli", "tens", "thousands", "mean")
"""The profiles whose draws differ in more than their random numbers."""
EXTREME = ("masked", "special", "wide", "large", "small")


def _chosen(profile: str, number: int, reals: list[str]) -> str:
    """The first draws go to the first input, which is usually the activation."""
    turn = {"milli": max(number - 1, 0), "tens": max(number - 1, 0), "mean": number // 2}
    return reals[turn.get(profile, number) % len(reals)] if reals else ""


def make_inputs(reference: Reference, variables: Variables, request: Draw) -> dict[str, Array]:
    """All inputs of a case. Raises `Skipped` if its shape leaves no valid values."""
    rules, profile = reference.rules, request.profile
    values = reference.case_inputs(variables, request)
    values = values or _like_example(reference, variables, request)
    reals = [name for name, rule in rules.items() if rule.kind in REALS]
    chosen = _chosen(profile, request.number, reals)
    is_given = all(reference.variables.get(name) == size for name, size in variables.items())
    if reals and not is_given and not request.number and request.rng.random() < OTHER_SHARE:
        chosen = reals[request.rng.integers(len(reals))]  # Such a shape gets one draw only.
    for name, rule in rules.items():
        if rule.kind == "levels" and len(set(rule.values)) == 2 and values[name].ndim:
            values[name] = _other_mask(values[name], rule, request)
    for name in reals if profile in FILLS else ():
        filled = FILLS[profile](_Input(request, name, rules[name], name == chosen))
        values[name] = conformed(filled, rules[name])
    for name, rule in rules.items() if profile == PARAMETERS else ():
        if rule.kind == "parameter" and values[name].dtype.kind == "f":
            values[name] = _other_parameter(name, values[name], request.rng)
    return values


def _like_example(reference: Reference, variables: Variables, request: Draw) -> dict[str, Array]:
    made: Mapping[str, Any] | None = None
    if request.profile == EXAMPLE or reference.makes_any_size:
        made = reference.example(variables, int(request.rng.integers(2**32)), request.number == 0)
    if made is not None:
        return {name: to_numpy(made[name]) for name in reference.rules}
    own = reference.call(variables).tensors
    values = {}
    try:
        for name, rule in reference.rules.items():
            if rule.kind == "parameter":
                values[name] = to_numpy(own[name])
            elif rule.kind in REALS and request.profile in FILLS:  # The profile fills it.
                skip_reals(request.shapes[name], request.rng)
            else:
                values[name] = draw(rule, request.shapes[name], request.shapes, request.rng)
    except ShapeError as error:
        raise Skipped(f"no inputs of this shape are like the example's: {error}") from None
    return values


def _other_mask(mask: Array, rule: ValueRule, request: Draw) -> Array:
    """A padding mask with holes in it, or with a row that keeps nothing."""
    if request.profile == "ties" and rule.structure in ("ascending", "descending"):
        return request.rng.permuted(mask, axis=-1)
    if request.profile == "zeros" and rule.may_be_zero and mask.size:
        mask = np.array(mask)
        mask[tuple(request.rng.integers(size) for size in mask.shape[:-1])] = 0
    return mask


def _other_parameter(name: str, own: Array, rng: np.random.Generator) -> Array:
    """Weights of all ones and biases of all zeros hide faults."""
    if name.endswith("running_var"):
        return rng.uniform(0.5, 2, own.shape)
    spread = float(own.std()) if own.size else 0
    return np.asarray(own + rng.standard_normal(own.shape) * (spread or 0.3))
