"""The distributions that a suite can write for an input, such as `normal(1, 0.3)`."""

import re
from collections.abc import Callable
from functools import lru_cache, partial

import numpy as np

from workers.model.dtypes import Array

Sampler = Callable[[np.random.Generator, tuple[int, ...]], Array]

_DISTRIBUTIONS: dict[str, tuple[str, Callable[..., Array]]] = {
    "normal": ("mean, sd", lambda mean, sd, rng, shape: rng.normal(mean, sd, shape)),
    "uniform": ("low, high", lambda low, high, rng, shape: rng.uniform(low, high, shape)),
    "loguniform": (
        "low, high",
        lambda low, high, rng, shape: np.exp(rng.uniform(np.log(low), np.log(high), shape)),
    ),
    "lognormal": ("mean, sd", lambda mean, sd, rng, shape: rng.lognormal(mean, sd, shape)),
    "exponential": ("scale", lambda scale, rng, shape: rng.exponential(scale, shape)),
    "bernoulli": ("p", lambda p, rng, shape: rng.binomial(1, p, shape)),
    "integers": (
        "low, high",
        lambda low, high, rng, shape: rng.integers(low, high, shape, endpoint=True),
    ),
    "constant": ("value", lambda value, rng, shape: np.full(shape, value)),
}
_CALL = re.compile(r"\s*([A-Za-z]\w*)\s*\((.*)\)\s*")


@lru_cache(maxsize=256)
def parse_distribution(text: str) -> Sampler:
    """A bare number is a constant. Raises `ValueError`."""
    found = _CALL.fullmatch(text)
    name, written = (found[1].lower(), found[2]) if found else ("constant", text)
    try:
        parameters, sample = _DISTRIBUTIONS[name]
        numbers = [_number(part) for part in written.split(",")]
    except (KeyError, ValueError):
        known = ", ".join(f"{each}({takes})" for each, (takes, _) in _DISTRIBUTIONS.items())
        raise ValueError(f"`{text}` is not a distribution; there are {known}") from None
    if len(numbers) != len(parameters.split(",")):
        raise ValueError(f"`{text}` should be {name}({parameters})")
    sampler = partial(sample, *numbers)
    try:
        with np.errstate(all="ignore"):
            sampler(np.random.default_rng(0), (1,))
    except (ValueError, OverflowError) as error:
        raise ValueError(f"`{text}` cannot be drawn from: {error}") from None
    return sampler


def _number(text: str) -> int | float:
    """Integers stay integers, since a float cannot hold every int64."""
    if re.fullmatch(r"\s*[+-]?\d+\s*", text) and abs(int(text)) < 2**63:
        return int(text)
    return float(text)
