"""Counts the work of a user's torch code, op by op."""

import math
from itertools import cycle
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from workers.ops.functions.work import WorkCounter

PER_GROUP = 1000
"""A grouped convolution may run as a loop over its groups."""
PRODUCTS = ("mm", "bmm", "addmm", "baddbmm", "mv", "addmv", "dot")


class Counting(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self, counter: WorkCounter) -> None:
        super().__init__()
        self._counter = counter

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Skipping it would import it, which takes seconds.

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = op.overloadpacket.__name__
        sizes = next((each for each in args if isinstance(each, list)), None)
        if sizes and not any(map(torch.is_tensor, (*args, *sizes))):
            self._counter.foresee(math.prod(sizes))  # Before a factory allocates it.
        if "scaled_dot_product" in name and args[1].shape[:-1] != args[2].shape[:-1]:
            raise ValueError("keys and values differ in number")  # The CPU kernel does not check.
        groups = args[8] if name == "convolution" else 1
        self._counter.foresee(per_group := (groups - 1) * PER_GROUP)
        self._counter.work += per_group
        made = op(*args, **(kwargs or {}))
        if name == "slice" and len(args) > 3:
            self._counter.cut(args[0].shape[args[1]], slice(args[2], args[3]))
        elif name in ("split", "split_with_sizes"):
            axis = args[2] if len(args) > 2 else 0
            self._counter.cut(args[0].shape[axis], slice(made[0].shape[axis]))
        elif name == "native_group_norm":
            self._counter.group = min(self._counter.group, args[4] * args[5] / args[6])
        elif name == "convolution":
            for padding, size in zip(cycle(args[4]), args[1].shape[2:]):
                self._counter.filters.setdefault(padding, set()).add(size)
        tensors = [t for t in (made if isinstance(made, tuple | list) else [made]) if _is_dense(t)]
        elements = 0 if op.is_view else max((tensor.numel() for tensor in tensors), default=0)
        if "scaled_dot_product" in name:  # The bound is carried through all of the scores.
            elements = max(elements, math.prod(args[0].shape[:-1]) * args[1].shape[-2])
        self._counter.add(name, elements, _products(name, args, elements))
        return made


def _is_dense(value: Any) -> bool:
    return bool(torch.is_tensor(value) and value.layout == torch.strided)


def _products(name: str, args: Any, elements: int) -> int:
    """The multiplications of a matrix product, a convolution or an attention."""
    if name in PRODUCTS:
        return int(elements * args[1 if "add" in name else 0].shape[-1])
    if name == "convolution":
        is_transposed = args[6]
        return int((args[0].numel() if is_transposed else elements) * math.prod(args[1].shape[1:]))
    if "scaled_dot_product" in name:
        return int(2 * args[0].numel() * args[1].shape[-2])
    return 0
