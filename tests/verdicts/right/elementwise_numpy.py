"""Right kernels from NumPy, whose samplers share no code or method with the bundled ones."""

import numpy as np

LARGEST_EXACT_RATE = 1e9
"""NumPy's own Poisson sampler loses its variance far above this."""


def floor_divide(a, b):
    return np.asarray(np.floor_divide(a, b))


def poisson(rate, seed, offset):
    rng = np.random.default_rng([seed, offset])
    wide = np.where(rate > 0, rate, 0).astype(np.float64)
    large = wide > LARGEST_EXACT_RATE
    counts = rng.poisson(np.where(large, 0, wide))
    bell = np.rint(wide + np.sqrt(wide) * rng.standard_normal(rate.shape))
    return np.where(large, np.abs(bell), counts).astype(rate.dtype)


def uniform(low, high, seed, offset):
    """With no more random bits than the dtype has digits, as frameworks draw them."""
    steps = 2 ** (np.finfo(low.dtype).nmant + 1)
    unit = np.random.default_rng([seed, offset]).integers(0, steps, np.broadcast(low, high).shape)
    wide = low.astype(np.float32)
    return np.asarray(wide + (high - wide) * (unit / steps).astype(np.float32), low.dtype)


def normal(mean, std, seed, offset):
    noise = np.random.default_rng([seed, offset]).standard_normal(np.broadcast(mean, std).shape)
    return np.asarray(mean + std * noise.astype(np.float32), mean.dtype)


def bernoulli(probs, seed, offset):
    unit = np.random.default_rng([seed, offset]).random(probs.shape, np.float32)
    return np.asarray(unit < probs, probs.dtype)


def rsqrt(x):
    return np.asarray(1 / np.sqrt(x))


def rsqrt_grad(x, dy):
    """As autodiff puts it together, with every step in the dtype of x."""
    return np.asarray(-0.5 * dy * rsqrt(x) ** 3)


def softplus(x):
    return np.asarray(np.logaddexp(x, 0))


def softplus_grad(x, dy):
    return np.asarray(dy * np.where(x == np.inf, 1, np.exp(x - softplus(x))))


def hardsigmoid(x):
    return np.asarray(np.clip(x + 3, 0, 6) / 6)


def hardsigmoid_grad(x, dy):
    return np.asarray(dy / 6 * ((x + 3 > 0) & (x + 3 < 6)))
