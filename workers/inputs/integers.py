"""The input profiles for integer and boolean tensors."""

import numpy as np

from workers.dtypes import Array
from workers.inputs.profiles import PROFILES, FillRequest, every_value

MODEST = 100
BEYOND_FLOATS = (2**24 + 1, 2**31, 2**32 + 1, 2**53 + 1, 2**62 + 1)
"""The first values that a detour through a narrower type would spoil."""


def draw_integers(profile: str, request: FillRequest) -> Array:
    """As int64, and inside the dtype's range."""
    rng, shape = request.rng, request.shape
    if profile == "every":
        return every_value(request).astype(np.int64)
    if request.dtype.kind == "bool":
        return np.ones(shape, np.int64) if profile == "ones" else rng.integers(0, 2, shape)
    limits = np.iinfo(request.dtype.numpy)
    low, high = int(limits.min), int(limits.max)
    modest = rng.integers(max(low, -MODEST), MODEST, shape, endpoint=True)
    match profile:
        case "wide":
            anywhere = rng.integers(low, high, shape, endpoint=True)
            return anywhere >> rng.integers(0, limits.bits, shape) * rng.integers(0, 2, shape)
        case "large":
            return rng.integers(low, high, shape, endpoint=True)
        case "special" | "edges":
            points = [int(point) for point in request.domain.points if np.isfinite(point)]
            ends = [low, low + 1, high, high - 1, 0, 1, -1, 2, *points]
            ends += [sign * value for value in BEYOND_FLOATS for sign in (1, -1)]
            pool = np.array([value for value in ends if low <= value <= high])
            return np.where(rng.random(shape) < 0.6, rng.choice(pool, shape), modest)
        case "positive":
            return rng.integers(1, min(high, 127), shape, endpoint=True)
        case "negative" if low < 0:
            return -np.abs(modest) - 1
        case "whole" | "ones" | "ties":
            few = np.trunc(PROFILES[profile](request)).astype(np.int64)
            return few if low < 0 else np.abs(few)
    return modest
