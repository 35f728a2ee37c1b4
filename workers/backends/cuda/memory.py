"""A GPU's copies of the tensors, between unreadable addresses if the GPU can map its memory.

A mapping is the device's twin of the host's arena: memory in the middle of a larger reservation.
An image lies against the same end of it as on the host, so a stray read stops the kernel.
"""

import mmap
import weakref
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

from cuda.bindings import driver as api

from workers.backends.base import BuildRequest, GuardSide, NativeCall, Region
from workers.backends.cuda.driver import attribute, call
from workers.backends.device.program import (
    Allocation,
    DeviceFunction,
    DeviceProgram,
    without_canaries,
)
from workers.model.kernel import Step
from workers.model.result import DeviceLost, Failed, Failure

ALLOCATION_ALIGNMENT = 256
"""What `cuMemAlloc` guarantees."""
GUARD_GRANULES = 8
"""Unmapped on each side of a mapping. A granule, the unit of mapping, is usually 2 MiB."""
ILLEGAL_ADDRESS = api.CUresult.CUDA_ERROR_ILLEGAL_ADDRESS.name


class GpuCopy(Allocation):
    def __init__(self, region: Region, address: int, cleanup: ExitStack) -> None:
        self._image, self._address, self._cleanup = region.image, address, cleanup
        self.pointer = address + region.start

    def upload(self) -> None:
        call("cuMemcpyHtoD", self._address, self._image.ctypes.data, self._image.nbytes)
        # The copy may return before it ends, and a host entry may use a stream that does not wait.
        call("cuCtxSynchronize")

    def download(self) -> None:
        call("cuMemcpyDtoH", self._image.ctypes.data, self._address, self._image.nbytes)

    def free(self) -> None:
        self._cleanup.close()


def plain_copy(region: Region, _: GuardSide) -> GpuCopy:
    """As misaligned as the host's image, so `align` and the `offset` layout still apply."""
    shift = (region.address - region.start) % ALLOCATION_ALIGNMENT
    block, cleanup = call("cuMemAlloc", max(shift + region.image.nbytes, 1)), ExitStack()
    cleanup.callback(api.cuMemFree, block)
    return GpuCopy(region, int(block) + shift, cleanup)


class MappedMemory:
    """Makes copies between unmapped addresses. Raises `Failed` if the driver refuses to map."""

    def __init__(self, gpu: Any) -> None:
        self._kind, self._access = api.CUmemAllocationProp(), api.CUmemAccessDesc()
        self._kind.type = api.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        self._access.flags = api.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        for location in (self._kind.location, self._access.location):
            location.type, location.id = api.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE, int(gpu)
        minimum = api.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
        self._granule = int(call("cuMemGetAllocationGranularity", self._kind, minimum))
        self._kept = ExitStack()
        weakref.finalize(self, self._kept.close).atexit = False
        self._spare = [self._map(self._granule, self._kept)]
        """Free mappings of one granule. They are kept, since mapping costs more than a launch."""

    def copy(self, region: Region, guard_side: GuardSide) -> GpuCopy:
        # The host's image starts on a page boundary, and with the side "end" also ends on one.
        used = -(-region.image.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
        size = -(-max(used, 1) // self._granule) * self._granule
        with ExitStack() as cleanup:
            if size > self._granule:
                start = self._map(size, cleanup)
            else:
                start = self._spare.pop() if self._spare else self._map(size, self._kept)
                cleanup.callback(self._spare.append, start)
            address = start + (size - used if guard_side == "end" else 0)
            return GpuCopy(region, address, cleanup.pop_all())

    def _map(self, size: int, cleanup: ExitStack) -> int:
        guard = GUARD_GRANULES * self._granule
        reserved = call("cuMemAddressReserve", size + 2 * guard, self._granule, 0, 0)
        cleanup.callback(api.cuMemAddressFree, reserved, size + 2 * guard)
        memory, start = call("cuMemCreate", size, self._kind, 0), int(reserved) + guard
        cleanup.callback(api.cuMemRelease, memory)
        call("cuMemMap", start, size, 0, memory, 0)
        cleanup.callback(api.cuMemUnmap, start, size)
        call("cuMemSetAccess", start, size, [self._access], 1)
        return start


def _mapped_memory(gpu: Any) -> MappedMemory | None:
    try:
        return MappedMemory(gpu) if attribute(gpu, "VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED") else None
    except DeviceLost:
        raise
    except Failed:  # Canaries still work.
        return None


class GpuProgram(DeviceProgram):
    def __init__(
        self,
        request: BuildRequest,
        entries: Mapping[Step, DeviceFunction],
        gpu: Any,
        build_dir: str,
    ) -> None:
        mapped = _mapped_memory(gpu)
        allocate = mapped.copy if mapped else plain_copy
        super().__init__(request, entries, allocate, build_dir, copies=not mapped)
        self._is_exact = False

    def use_exact_memory(self) -> None:
        self._allocate, self.copies, self._is_exact = plain_copy, True, True

    def launch(self, call: NativeCall) -> None:
        try:
            super().launch(without_canaries(call)[0] if self._is_exact else call)
        except DeviceLost as lost:
            if call.guard_side == "padded" or lost.failure.cause != ILLEGAL_ADDRESS:
                raise
            raise DeviceLost(_stray_access(call.guard_side, lost.failure)) from None


def _stray_access(guard_side: GuardSide, failure: Failure) -> Failure:
    """The driver gives no address. A write would have shown in the canaries of the first launch."""
    cause, place, side = "overread", "past the end", "after"
    if guard_side == "start":
        cause, place, side = "underread", "before the start", "before"
    message = (
        f"the kernel seems to read {place} of a tensor: with unreadable memory right {side} each, "
        f"{failure.message}"
    )
    return Failure("memory", cause, message)
