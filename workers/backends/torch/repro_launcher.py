"""Calls a function of torch tensors, which may launch Triton kernels."""

import importlib
from typing import Any

import numpy as np
import torch


def to_device(case: Any, array: Any) -> Any:
    if any(stride < 0 for stride in array.strides):
        array = array.copy()
    tensor = torch.from_numpy(array.view(f"i{array.itemsize}"))
    return tensor.view(getattr(torch, array.dtype.name)).to(case["device"]["kind"])


def to_host(tensor: Any) -> Any:
    name = str(tensor.dtype).removeprefix("torch.")
    bits = tensor.detach().resolve_neg().cpu().view(getattr(torch, f"int{8 * tensor.itemsize}"))
    dtype = getattr(np, name, None) or getattr(importlib.import_module("ml_dtypes"), name)
    return bits.numpy().view(dtype)


def call(case: Any, function: Any, arguments: list[Any], keywords: dict[str, Any]) -> Any:
    if case["framework_seed"] is not None:
        torch.manual_seed(case["framework_seed"])
    if case["mode"] == "compiled":
        function = torch.compile(function, dynamic=False)
    return function(*arguments, **keywords)


def differentiate(
    case: Any, function: Any, inputs: Any, upstream: Any, wanted: Any, keywords: Any
) -> Any:
    leaves = [tensor.detach().requires_grad_(at in wanted) for at, tensor in enumerate(inputs)]
    given = [leaf.clone() for leaf in leaves] if case["writable"] else leaves
    returned = call(case, function, given, keywords)
    outputs = returned if isinstance(returned, tuple | list) else [returned]
    pairs = [(y, dy) for y, dy in zip(outputs, upstream, strict=False) if dy is not None]
    ys, dys = zip(*pairs, strict=True)
    return torch.autograd.grad(ys, [leaves[at] for at in wanted], dys, materialize_grads=True)
