"""Guarded memory for a wrapper that allocates its own outputs: margins, and poison within.

A Triton kernel works on raw pointers, so it needs the checks that a native kernel gets.
"""

import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from workers.model.dtypes import Array
from workers.model.result import Failed, Failure
from workers.ptx.allocations import Allocation

MARGIN_BYTES = 2**15
"""On each side of a tensor: more than a block of 4,096 float64 values overshoots by."""
FILL = 0xFF
"""The byte that fills margins. It reads as NaN in every float type."""

UNINITIALISED = {torch.empty, torch.empty_like, torch.empty_strided, torch.Tensor.new_empty}


@dataclass(frozen=True)
class GuardedBlock:
    """One tensor's memory, from `start` to `end`, with a margin on both sides."""

    storage: "weakref.ref[Any]"
    start: int
    end: int
    itemsize: int
    label: str

    def violation(self, verb: str, address: int) -> Failed:
        cause, side, distance = "overrun", "past the end", address - self.end
        if address < self.start:
            cause, side, distance = "underrun", "before the start", self.start - 1 - address
        count = distance // self.itemsize + 1
        reach = f"{count:,} element{'s' * (count > 1)}"
        message = f"the kernel {verb} {reach} {side} of {self.label}"
        return Failed(Failure("memory", "reads_outside" if verb == "read" else cause, message))


class GuardedAllocator(TorchFunctionMode):  # type: ignore[misc]
    """While it is entered, the new tensors that torch's functions return are guarded."""

    def __init__(self, device: Any, overread: int) -> None:
        super().__init__()
        self._device = device
        self._overread = overread
        self._blocks: list[GuardedBlock] = []
        self._far: weakref.WeakKeyDictionary[Any, list[Allocation]] = weakref.WeakKeyDictionary()
        self.poison = FILL

    def shared(self, tensor: Any, parts: Iterable[tuple[int, int]], label: str) -> Any:
        """Notes an input that stays in its arena. Only these parts of its storage are its own."""
        self._far[tensor.untyped_storage()] = [
            Allocation(*part, label, self._overread, whole=tensor.data_ptr()) for part in parts
        ]
        return tensor

    def allocate(self, count: int, dtype: Any, lead: int, label: str) -> Any:
        size, before = count * dtype.itemsize, MARGIN_BYTES + lead * dtype.itemsize
        memory = torch.full(
            (before + size + MARGIN_BYTES,), FILL, dtype=torch.uint8, device=self._device
        )
        inside = memory[before : before + size].fill_(self.poison)
        start = memory.data_ptr() + before
        storage = weakref.ref(memory.untyped_storage())
        self._blocks.append(GuardedBlock(storage, start, start + size, dtype.itemsize, label))
        return inside.view(dtype)

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        made = function(*args, **(kwargs or {}))
        if function.__name__ == "__get__" or not _is_new(made, (*args, *(kwargs or {}).values())):
            return made
        if made.requires_grad or made.device != self._device:
            return made
        label = f"the {list(made.shape)} tensor from `{function.__name__}`"
        count = made.untyped_storage().nbytes() // made.element_size()
        flat = self.allocate(count, made.dtype, 0, label)
        # Not a view, which a custom autograd function could not return and have changed later.
        guarded = made.new_empty(0).set_(
            flat.untyped_storage(), flat.storage_offset(), made.shape, made.stride()
        )
        return guarded if function in UNINITIALISED else guarded.copy_(made)

    def check_margins(self) -> None:
        """After a launch: raises `Failed` if it wrote next to a tensor that is still alive."""
        for block, storage in self._alive():
            memory = torch.empty(0, dtype=torch.uint8, device=self._device).set_(storage)
            for margin in (memory[-MARGIN_BYTES:], memory[:MARGIN_BYTES]):
                if int(margin.min()) != FILL:
                    address = margin.data_ptr() + int((margin != FILL).nonzero()[-1])
                    margin.fill_(FILL)
                    raise block.violation("wrote", address)

    def check_access(self, verb: str, addresses: Array) -> None:
        """Before a load or a store: raises `Failed` if any of these addresses is in a margin."""
        if not addresses.size:
            return
        low, high = int(addresses.min()), int(addresses.max())
        slack = self._overread if verb == "read" else 0
        for block in self._blocks:
            first, last = block.start - MARGIN_BYTES, block.end + MARGIN_BYTES
            inside = block.start <= low and high < block.end + slack
            if inside or high < first or low >= last or block.storage() is None:
                continue
            near = addresses[(addresses >= first) & (addresses < last)]
            outside = near[(near < block.start) | (near >= block.end + slack)]
            if outside.size:
                raise block.violation(verb, int(outside.max()))

    def allocations(self, named: Iterable[tuple[str, Any]]) -> list[Allocation]:
        """What an emulated kernel may touch: these storages, and every guarded tensor."""
        found = {
            storage: Allocation(block.start, block.end - block.start, block.label, self._overread)
            for block, storage in self._alive()
        }
        for name, storage in named:
            size = storage.nbytes()
            whole = Allocation(storage.data_ptr(), size, "a tensor", self._overread)
            known = found.get(storage, whole)
            found[storage] = known._replace(label=name or known.label)
        parts = [part for allocations in self._far.values() for part in allocations]
        return [each for storage, each in found.items() if storage not in self._far] + parts

    def storages(self) -> list[Any]:
        return [*self._far, *(storage for _, storage in self._alive())]

    def _alive(self) -> Iterator[tuple[GuardedBlock, Any]]:
        alive = [(block, block.storage()) for block in self._blocks]
        self._blocks = [block for block, storage in alive if storage is not None]
        return ((block, storage) for block, storage in alive if storage is not None)


def _is_new(made: Any, given: Sequence[Any]) -> bool:
    """Whether it is a plain tensor whose memory is its own."""
    if type(made) is not torch.Tensor or made.layout != torch.strided or not made.numel():
        return False
    if made._base is not None or made.storage_offset():
        return False
    dense = (each for each in given if torch.is_tensor(each) and each.layout == torch.strided)
    return all(each.untyped_storage().data_ptr() != made.data_ptr() for each in dense)
