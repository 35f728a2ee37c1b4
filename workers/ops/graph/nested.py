"""Tensors among nested arguments."""

from collections.abc import Callable
from typing import Any


def mapped(change: Callable[[Any], Any], kind: Any, value: Any) -> Any:
    """Applies `change` to each instance of `kind` in lists, tuples and dicts."""
    if isinstance(value, kind):
        return change(value)
    if isinstance(value, list):
        return [mapped(change, kind, each) for each in value]
    if isinstance(value, tuple):
        return tuple(mapped(change, kind, each) for each in value)
    if isinstance(value, dict):
        return {key: mapped(change, kind, each) for key, each in value.items()}
    return value


def found(kind: Any, value: Any) -> list[Any]:
    if isinstance(value, kind):
        return [value]
    instances: list[Any] = []
    if isinstance(value, (list, tuple, dict)):
        for each in value.values() if isinstance(value, dict) else value:
            instances += found(kind, each)
    return instances
