"""Runs NumPy code with a small random error on every intermediate result.

How far the outputs then move shows what rounding can do to the code's own formula, which
perturbing the inputs alone does not: 1 + tanh(x) is well conditioned in x, and still cancels.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from functools import cache
from typing import Any

import numpy as np

from workers.model.dtypes import Array

Computation = Callable[[Mapping[str, Any]], Any]

TABLE = 2**16
_EXACT = {
    *("absolute", "fabs", "negative", "positive", "sign", "copysign", "heaviside", "clip"),
    *("maximum", "minimum", "fmax", "fmin", "floor", "ceil", "trunc", "rint"),
}
_ROUNDING_FUNCTIONS = {"einsum", "dot", "tensordot", "inner", "norm", "convolve", "var", "std"}


@cache
def _table() -> Array:
    """Precomputed errors, of size 0.5 to 1 so that no operation gets a negligible one."""
    rng = np.random.default_rng(0)
    errors: Array = rng.uniform(0.5, 1, 2 * TABLE) * rng.choice((-1, 1), 2 * TABLE)
    return errors


class Noise:
    """A stream of relative errors. One seed gives the same errors to the same operations."""

    def __init__(self, seed: int, size: float, floor: float = 0.0) -> None:
        """An error is up to `size` times the value, or times `floor` if that is larger."""
        self._position, self._size, self._floor = 7_919 * seed, size, floor

    def errors(self, like: Array) -> Array:
        """Returns a relative error for each element, from the next place in the table."""
        self._position = (self._position * 75 + 74) % (TABLE + 1)
        # The period, TABLE − 15, is prime, so that the rows of a large array get different errors.
        stretch = _table()[self._position :][: min(like.size, TABLE - 15)] * self._size
        if like.size == stretch.size:
            return stretch.reshape(like.shape)
        return np.resize(stretch, like.shape)

    def added_to(self, array: Array) -> Array:
        errors = self.errors(array)
        noisy: Array = array * (1 + errors.astype(array.dtype, copy=False))
        if self._floor:  # Away from zero, so that no sign changes.
            noisy += np.sign(array) * np.abs(errors) * self._floor
        return np.asarray(noisy)


class SlopeNoise(Noise):
    """Noise for a finite difference: two runs at nearby inputs, with `rewind` between them.

    Independent errors would swamp the difference. The second run therefore repeats the errors of
    the first, and adds only a relative error on how far each intermediate moved.
    """

    def __init__(self, seed: int, size: float) -> None:
        super().__init__(seed, size)
        self._first: list[tuple[Array, Array]] = []
        self._replay: Iterator[tuple[Array, Array]] | None = None

    def rewind(self) -> None:
        self._replay = iter(self._first)

    def added_to(self, array: Array) -> Array:
        if self._replay is None:
            self._first.append((array, super().added_to(array)))
            return self._first[-1][1].copy()
        exact, noisy = next(self._replay, (array, array))
        if exact.shape != array.shape:
            return array
        return np.where(array == exact, noisy, noisy + super().added_to(array - exact))


_current: ContextVar[Noise] = ContextVar("noise")


class _Noisy(np.ndarray):
    """An array that adds the current noise to the result of every operation that rounds."""

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **keywords: Any) -> Any:
        result = getattr(ufunc, method)(*_plain(inputs), **_plain(keywords))
        if "out" in keywords:
            return keywords["out"][0] if len(keywords["out"]) == 1 else keywords["out"]
        return _wrapped(result, rounds=ufunc.__name__ not in _EXACT)

    def __array_function__(self, function: Any, types: Any, arguments: Any, keywords: Any) -> Any:
        if function.__name__ in _ROUNDING_FUNCTIONS:
            return _wrapped(function(*_plain(arguments), **_plain(keywords)), rounds=True)
        result = super().__array_function__(function, types, arguments, keywords)
        return _wrapped(result, rounds=False)


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if type(value) in (tuple, list):
        return type(value)(map(_plain, value))
    return value.view(np.ndarray) if isinstance(value, _Noisy) else value


def _wrapped(result: Any, rounds: bool) -> Any:
    if not isinstance(result, np.ndarray | np.floating) or result.dtype.kind != "f":
        return result
    array = np.asarray(result)
    return (_current.get().added_to(array) if rounds else array).view(_Noisy)


def as_arrays(returned: Any) -> list[Array]:
    results = returned if isinstance(returned, tuple | list) else (returned,)
    return [np.asarray(each) for each in results]


def run_noisily(
    formula: Computation,
    known: Mapping[str, Any],
    tensors: Sequence[str],
    noise: Noise,
    inputs_too: bool,
) -> list[Array]:
    """Runs `formula` with noise on all that is computed from `tensors`, and perhaps on them."""
    token = _current.set(noise)
    try:
        noisy = {name: _wrapped(known[name], rounds=inputs_too) for name in tensors}
        try:
            return as_arrays(formula({**known, **noisy}))
        except Exception:  # Some libraries refuse a subclass. They get noise on the inputs alone.
            return as_arrays(formula({**known, **_plain(noisy)}))
    finally:
        _current.reset(token)
