"""Guarded memory for a wrapper that allocates its own outputs: margins, and poison within.

A Triton kernel works on raw pointers, so it needs the checks that a native kernel gets.
"""

import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from workers.dtypes import Array
from workers.results import Failed, Failure

MARGIN_BYTES = 2**15
"""On each side of a tensor: more than a block of 4,096 float64 values overshoots by."""
FILL = 0xFF
"""Reads as NaN in every float type."""
POISONS = (FILL, 0xA5)
"""Taken in turn, so that no value of an unwritten integer is right twice."""

UNINITIALISED = {torch.empty, torch.empty_like, torch.empty_strided, torch.Tensor.new_empty}
INITIALISED = {
    *(torch.zeros, torch.zeros_like, torch.Tensor.new_zeros),
    *(torch.ones, torch.ones_like, torch.Tensor.new_ones),
    *(torch.full, torch.full_like, torch.Tensor.new_full),
    *(torch.clone, torch.Tensor.clone),
}


@dataclass(frozen=True)
class Block:
    """One tensor's memory, from `start` to `end`, with a margin on both sides."""

    storage: "weakref.ref[Any]"
    start: int
    end: int
    itemsize: int
    label: str

    def violation(self, verb: str, address: int) -> Failed:
        side = "past the end" if address >= self.end else "before the start"
        distance = address - self.end if address >= self.end else self.start - 1 - address
        message = f"it {verb} element {distance // self.itemsize + 1:,} {side} of {self.label}"
        cause = f"{'read' if verb == 'reads' else 'write'}-out-of-bounds"
        return Failed(Failure("memory", cause, message))


class Guards(TorchFunctionMode):  # type: ignore[misc]
    """While it is entered, the tensors that torch's factory functions make are guarded."""

    def __init__(self, device: Any, overread: int) -> None:
        super().__init__()
        self._device = device
        self._overread = overread
        self._blocks: list[Block] = []
        self._launches = 0

    def allocate(self, count: int, dtype: Any, label: str, fill: int = FILL) -> Any:
        size = count * dtype.itemsize
        memory = torch.full(
            (size + 2 * MARGIN_BYTES,), FILL, dtype=torch.uint8, device=self._device
        )
        inside = memory[MARGIN_BYTES : MARGIN_BYTES + size]
        if fill != FILL:
            inside.fill_(fill)
        start = memory.data_ptr() + MARGIN_BYTES
        storage = weakref.ref(memory.untyped_storage())
        self._blocks.append(Block(storage, start, start + size, dtype.itemsize, label))
        return inside.view(dtype)

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        made = function(*args, **(kwargs or {}))
        if function not in UNINITIALISED and function not in INITIALISED:
            return made
        if made.requires_grad or made.device != self._device or "out" in (kwargs or {}):
            return made
        label = f"the {list(made.shape)} tensor from `{function.__name__}`"
        count = made.untyped_storage().nbytes() // made.element_size()
        flat = self.allocate(count, made.dtype, label, POISONS[self._launches % len(POISONS)])
        # Not a view, which a custom autograd function could not return and have changed later.
        guarded = made.new_empty(0).set_(
            flat.untyped_storage(), flat.storage_offset(), made.shape, made.stride()
        )
        return guarded if function in UNINITIALISED else guarded.copy_(made)

    def check_margins(self) -> None:
        """After a launch: raises `Failed` if it wrote next to a tensor that is still alive."""
        self._launches += 1
        for block, storage in self._alive():
            memory = torch.empty(0, dtype=torch.uint8, device=self._device).set_(storage)
            for margin in (memory[-MARGIN_BYTES:], memory[:MARGIN_BYTES]):
                if int(margin.min()) != FILL:
                    address = margin.data_ptr() + int((margin != FILL).nonzero()[0])
                    margin.fill_(FILL)
                    raise block.violation("writes", address)

    def check_access(self, verb: str, addresses: Array) -> None:
        """Before a load or a store: raises `Failed` if any of these addresses is in a margin."""
        if not addresses.size:
            return
        low, high = int(addresses.min()), int(addresses.max())
        slack = self._overread if verb == "reads" else 0
        for block in self._blocks:
            first, last = block.start - MARGIN_BYTES, block.end + MARGIN_BYTES
            inside = block.start <= low and high < block.end + slack
            if inside or high < first or low >= last or block.storage() is None:
                continue
            near = addresses[(addresses >= first) & (addresses < last)]
            outside = near[(near < block.start) | (near >= block.end + slack)]
            if outside.size:
                raise block.violation(verb, int(np.min(outside)))

    def _alive(self) -> Iterator[tuple[Block, Any]]:
        alive = [(block, block.storage()) for block in self._blocks]
        self._blocks = [block for block, storage in alive if storage is not None]
        return ((block, storage) for block, storage in alive if storage is not None)
