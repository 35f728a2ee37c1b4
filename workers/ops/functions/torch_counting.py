"""Counts the work of a user's torch code, op by op."""

import math
from itertools import cycle
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from workers.ops.functions.work import PRODUCTS_PER_ELEMENT, WorkCounter

PER_GROUP = 1000
"""A grouped convolution may run as a loop over its groups."""
PRODUCTS = ("mm", "bmm", "addmm", "baddbmm", "mv", "addmv", "dot")
RECURRENT = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)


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
        per_group, products = (groups - 1) * PER_GROUP, _products(name, args)
        self._counter.foresee(per_group + products // PRODUCTS_PER_ELEMENT)  # It may take hours.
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
        self._counter.add(name, elements, products)
        return made


class CountingRecurrences(TorchFunctionMode):  # type: ignore[misc]
    """Counts a recurrent layer step by step, as its bound is followed. Use it with `Counting`."""

    def __init__(self, counter: WorkCounter) -> None:
        super().__init__()
        self._counter = counter

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in RECURRENT or kwargs or type(args[3]) is not bool:  # Or it is packed.
            return func(*args, **(kwargs or {}))
        x, axis, counter = args[0], int(args[8]), self._counter
        if not x.is_meta or x.shape[axis] < 2:
            with torch.backends.mkldnn.flags(False, allow_tf32=None):  # It would be one op.
                return func(*args)
        # Each step on meta tensors takes milliseconds, so one stands for all.
        work, products, steps = counter.work, counter.products, x.shape[axis]
        y, *states = func(x.narrow(axis, 0, 1), *args[1:])
        counter.work += (counter.work - work) * (steps - 1)
        counter.products += (counter.products - products) * (steps - 1)
        return y.repeat_interleave(steps, axis), *states


def _is_dense(value: Any) -> bool:
    return bool(torch.is_tensor(value) and value.layout == torch.strided)


def _products(name: str, args: Any) -> int:
    """The multiplications of a matrix product, a convolution or an attention."""
    if name in PRODUCTS:
        a, b = args[1:3] if "add" in name else args[:2]
        return int(a.numel() * (b.shape[-1] if b.ndim > 1 else 1))
    if name == "convolution":
        x, weight, _, stride, padding, dilation, is_transposed = args[:7]
        if is_transposed:
            return int(x.numel() * math.prod(weight.shape[1:]))
        axes = zip(x.shape[2:], weight.shape[2:], cycle(stride), cycle(padding), cycle(dilation))
        places = (max((n + 2 * p - d * (k - 1) - 1) // s + 1, 0) for n, k, s, p, d in axes)
        return int(len(x) * math.prod(places) * weight.numel())
    if "scaled_dot_product" in name:
        return int(2 * args[0].numel() * args[1].shape[-2])
    return 0
