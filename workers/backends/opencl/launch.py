"""Allocate, copy and launch on an OpenCL device."""

import ctypes
import math
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import pyopencl as cl

from workers.backends.base import Region
from workers.backends.device.errors import launch_error
from workers.backends.device.extent import Extent, LaunchLimits
from workers.backends.device.parameters import Parameter
from workers.backends.device.program import Allocation, DeviceFunction
from workers.backends.opencl.session import OpenclContext, status_name
from workers.model.result import DeviceLost, Failure, Skipped
from workers.model.watchdog import BUILD_SECONDS, Watchdog

COPY_VARIABLE = "ORCHESTRATE_OPENCL_COPY"
POLL_SECONDS = 0.002
NO_GRID_LIMIT = 2**63 - 1
DRIVERS_LOCAL_BYTES = 8
"""What a kernel declares may include a little that the driver needs for itself."""
EXACT_BLOCKS = (256, 128, 64, 32, 16, 8, 4, 2, 1)
POCL_EXACT_BLOCKS = (64, 1)
"""Few, because PoCL compiles a kernel again for each."""


def works_in_place(session: OpenclContext) -> bool:
    """Other drivers may quietly copy a host pointer, which would leave the canaries behind."""
    is_cpu = bool(session.device.type & cl.device_type.CPU)
    return session.is_pocl and is_cpu and os.environ.get(COPY_VARIABLE) != "1"


class HostAllocation(Allocation):
    """The host's image itself, so that its guard pages catch reads out of bounds too."""

    def __init__(self, session: OpenclContext, region: Region) -> None:
        memory: Any = region.image[region.start :]
        if not memory.size:  # A buffer cannot be empty, so it takes a byte of the guard page.
            memory = (ctypes.c_char * 1).from_address(region.address)
        with _allocating():
            self.pointer = cl.Buffer(session.context, cl.mem_flags.USE_HOST_PTR, hostbuf=memory)

    def upload(self) -> None:
        pass

    def download(self) -> None:
        pass

    def free(self) -> None:
        self.pointer.release()


class CopiedAllocation(Allocation):
    """A copy of the image, shifted so that the tensor starts where a sub-buffer may."""

    def __init__(self, session: OpenclContext, region: Region) -> None:
        self._queue, self._image = session.queue, region.image
        self._shift = -region.start % (session.device.mem_base_addr_align // 8)
        size = max(region.image.nbytes - region.start, 1)
        origin = self._shift + region.start
        with _allocating():
            self._whole = cl.Buffer(session.context, cl.mem_flags.READ_WRITE, origin + size)
            self.pointer = self._whole.get_sub_region(origin, size)

    def upload(self) -> None:
        if self._image.nbytes:
            with _allocating():  # Drivers allocate at a buffer's first use.
                cl.enqueue_copy(self._queue, self._whole, self._image, dst_offset=self._shift)

    def download(self) -> None:
        if self._image.nbytes:
            with _executing():
                cl.enqueue_copy(self._queue, self._image, self._whole, src_offset=self._shift)

    def free(self) -> None:
        self.pointer.release()
        self._whole.release()


@contextmanager
def _allocating() -> Iterator[None]:
    try:
        yield
    except cl.Error as error:
        name = status_name(error)
        if isinstance(error, cl.MemoryError) or error.code == cl.status_code.INVALID_BUFFER_SIZE:
            raise Skipped(f"the device cannot hold this case's tensors ({name})") from None
        raise launch_error(name, f"{error.routine} failed with {name}") from None


@contextmanager
def _executing() -> Iterator[None]:
    """OpenCL does not say that a context still works after a command in it has failed."""
    try:
        yield
    except cl.Error as error:
        name = status_name(error)
        failure = Failure("launch", name, f"the device stopped the kernel with {name}")
        raise DeviceLost(failure) from None


class OpenclKernel(DeviceFunction):
    def __init__(
        self,
        session: OpenclContext,
        name: str,
        kernel: Any,
        parameters: Sequence[Parameter],
        local_items: Mapping[int, int],
        watch: Watchdog,
    ) -> None:
        """`local_items` has the position and the element size of each `__local` parameter."""
        self.name, self.parameters = name, parameters
        self._session, self._kernel, self._watch = session, kernel, watch
        self._local_items = local_items
        self._compiled: set[tuple[tuple[int, ...], int]] = set()
        device, keys = session.device, cl.kernel_work_group_info
        required = tuple(kernel.get_work_group_info(keys.COMPILE_WORK_GROUP_SIZE, device))
        declared = kernel.get_work_group_info(keys.LOCAL_MEM_SIZE, device)
        self.limits = LaunchLimits(
            threads=kernel.get_work_group_info(keys.WORK_GROUP_SIZE, device),
            block=tuple(device.max_work_item_sizes),
            grid=(NO_GRID_LIMIT,) * len(device.max_work_item_sizes),
            shared_memory=max(device.local_mem_size - declared, 0) // max(len(local_items), 1),
            declares_shared_memory=declared > DRIVERS_LOCAL_BYTES or bool(local_items),
            required_block=required if any(required) else None,
            exact_blocks=POCL_EXACT_BLOCKS if session.is_pocl else EXACT_BLOCKS,
        )

    def run(self, arguments: Sequence[Any], extent: Extent) -> None:
        self._enqueue(arguments, extent, 1)

    def time(self, arguments: Sequence[Any], extent: Extent, launches: int) -> float:
        events = self._enqueue(arguments, extent, launches)
        return float(sum(event.profile.end - event.profile.start for event in events)) / 1e9

    def _enqueue(self, arguments: Sequence[Any], extent: Extent, launches: int) -> list[Any]:
        """Returns their events once all launches have ended."""
        arguments = list(arguments)
        for position, itemsize in sorted(self._local_items.items()):
            size = extent.shared_memory or itemsize * math.prod(extent.block)
            arguments.insert(position, cl.LocalMemory(size))
        items = tuple(groups * size for groups, size in zip(extent.grid, extent.block, strict=True))
        queue = self._session.queue
        try:
            for position, argument in enumerate(arguments):
                self._kernel.set_arg(position, argument)
            events = [
                cl.enqueue_nd_range_kernel(queue, self._kernel, items, extent.block)
                for _ in range(launches)
            ]
        except cl.Error as error:
            name = status_name(error)
            raise launch_error(
                name, f"`{self.name}` did not launch: {error.routine} failed with {name}"
            ) from None
        with _executing():
            self._wait_for_compiler(events[0], (extent.block, max(items).bit_length()))
            cl.wait_for_events(events)
        return events

    def _wait_for_compiler(self, event: Any, size_class: tuple[tuple[int, ...], int]) -> None:
        """PoCL compiles a kernel again for each block size, and for small and large grids.

        It does so before the launch counts as running. Only that time is added to the deadline,
        so a kernel that hangs at its first launch is still stopped on time.
        """
        if not self._session.is_pocl or size_class in self._compiled:
            return
        self._compiled.add(size_class)
        self._session.queue.flush()
        start = last = time.monotonic()
        running = cl.command_execution_status.RUNNING  # States count down to completion.
        while event.command_execution_status > running and last - start < BUILD_SECONDS:
            time.sleep(POLL_SECONDS)
            now = time.monotonic()
            self._watch.extend(now - last)
            last = now
