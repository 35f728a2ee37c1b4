"""Calls a function of Paddle tensors, in the dynamic graph and on dense tensors."""

import importlib
from typing import Any

import numpy as np
import paddle


def to_device(case: Any, array: Any) -> Any:
    paddle.set_device("gpu" if case["device"]["kind"] == "cuda" else "cpu")
    if hasattr(np, array.dtype.name):
        return paddle.to_tensor(array.copy())
    return paddle.to_tensor(array.copy().view(f"i{array.itemsize}")).view(array.dtype.name)


def to_host(tensor: Any) -> Any:
    name = tensor.dtype.name.lower()
    dtype = getattr(np, name, None) or getattr(importlib.import_module("ml_dtypes"), name)
    return tensor.numpy().view(dtype)


def call(case: Any, function: Any, arguments: list[Any], keywords: dict[str, Any]) -> Any:
    if case["framework_seed"] is not None:
        paddle.seed(case["framework_seed"])
    return function(*arguments, **keywords)


def differentiate(
    case: Any, function: Any, inputs: Any, upstream: Any, wanted: Any, keywords: Any
) -> Any:
    sources = [inputs[at] for at in wanted]
    for tensor in sources:
        tensor.stop_gradient = False
    returned = call(case, function, inputs, keywords)
    outputs = returned if isinstance(returned, tuple | list) else [returned]
    pairs = [(y, dy) for y, dy in zip(outputs, upstream, strict=False) if dy is not None]
    ys, dys = map(list, zip(*pairs, strict=True))
    gradients = paddle.grad(ys, sources, dys, allow_unused=True)
    both = zip(sources, gradients, strict=True)
    return [paddle.zeros_like(x) if dx is None else dx for x, dx in both]
