"""Calls a function of NumPy arrays."""

from typing import Any

import numpy as np


def to_device(case: Any, array: Any) -> Any:
    return array


def to_host(array: Any) -> Any:
    return np.asarray(array)


def call(case: Any, function: Any, arguments: list[Any], keywords: dict[str, Any]) -> Any:
    return function(*arguments, **keywords)
