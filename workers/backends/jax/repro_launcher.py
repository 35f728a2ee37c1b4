"""Calls a function of JAX arrays."""

from functools import partial
from typing import Any

import jax
import numpy as np


def to_device(case: Any, array: Any) -> Any:
    jax.config.update("jax_enable_x64", case["has_64_bit_tensors"])
    return jax.device_put(array.copy())


def to_host(array: Any) -> Any:
    return np.asarray(array)


def bind(case: Any, function: Any, keywords: dict[str, Any]) -> Any:
    jax.config.update("jax_enable_x64", case["has_64_bit_tensors"])
    if case["takes_key"]:
        words = np.array(divmod(case["framework_seed"], 2**32), np.uint32)
        keywords = keywords | {"key": jax.random.wrap_key_data(words, impl="threefry2x32")}
    return partial(function, **keywords)


def run(case: Any, function: Any, arguments: list[Any]) -> Any:
    return (jax.jit(function) if case["mode"] == "jit" else function)(*arguments)


def call(case: Any, function: Any, arguments: list[Any], keywords: dict[str, Any]) -> Any:
    return run(case, bind(case, function, keywords), arguments)


def differentiate(
    case: Any, function: Any, inputs: Any, upstream: Any, wanted: Any, keywords: Any
) -> Any:
    def pull_back(inputs: Any, upstream: Any) -> Any:
        def forward(*varied: Any) -> list[Any]:
            chosen = dict(enumerate(inputs)) | dict(zip(wanted, varied, strict=True))
            returned = bind(case, function, keywords)(*chosen.values())
            outputs = returned if isinstance(returned, tuple | list) else [returned]
            return [y for y, dy in zip(outputs, upstream, strict=False) if dy is not None]

        _, transposed = jax.vjp(forward, *(inputs[at] for at in wanted))
        return transposed([dy for dy in upstream if dy is not None])

    return run(case, pull_back, [inputs, upstream])
