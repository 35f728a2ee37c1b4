"""Calls the OpenCL driver: lists devices, opens a context, allocates, copies and launches."""

import ctypes
import math
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache, cached_property, partial
from typing import Any

import pyopencl as cl

from workers.backends.base import DeviceTimer, GuardSide, Region, Timer
from workers.backends.device import launch_error
from workers.backends.device.extent import Extent, LaunchLimits
from workers.backends.device.program import Allocation, DeviceFunction, Parameter
from workers.backends.opencl import oclgrind
from workers.model.device import Device, pci_card
from workers.model.result import DeviceLost, Failure, Skipped
from workers.model.watchdog import BUILD_SECONDS, Watchdog
from workers.system.files import memory_file

CACHE_BYTES = 2**28
"""More than any GPU's last cache holds, whose size OpenCL does not reliably tell."""
COPY_VARIABLE = "ORCHESTRATE_OPENCL_COPY"
POLL_SECONDS = 0.002
MAX_LOG_BYTES = 2**28
NO_GRID_LIMIT = 2**63 - 1
DRIVERS_LOCAL_BYTES = 8
"""What a kernel declares may include a little that the driver needs for itself."""
EXACT_BLOCKS = (256, 128, 64, 32, 16, 8, 4, 2, 1)
POCL_EXACT_BLOCKS = (64, 1)
"""Fewer sizes for PoCL, which compiles a kernel again for each."""


def all_devices() -> list[Any]:
    devices = []
    with suppress(cl.Error):  # Having no platform, or one with no device, is an error to OpenCL.
        for platform in cl.get_platforms():
            with suppress(cl.Error):
                devices += platform.get_devices()
    return [device for device in devices if device.available and device.compiler_available]


def describe(node: str, index: int, device: Any) -> Device:
    # A CPU's global memory is the host's, which also holds the references.
    is_cpu = device.type & cl.device_type.CPU
    memory = device.max_mem_alloc_size if is_cpu else device.global_mem_size
    features = frozenset(device.extensions.split())
    card = _card(index, device) if device.type & cl.device_type.GPU else ""
    about = device.name.strip(), memory, features
    if device.platform.name == oclgrind.PLATFORM:  # It claims to be every type of device.
        return Device(node, "opencl", index, oclgrind.USERS_MODEL, *about[1:])
    return Device(node, "opencl", index, *about, card=card, flushes=_flushed_dtypes(device))


def _card(index: int, device: Any) -> str:
    """NVIDIA's cards go by their address, which CUDA reports too."""
    if "cl_nv_device_attribute_query" in device.extensions:
        with suppress(cl.Error):
            return pci_card(device.pci_domain_id_nv, device.pci_bus_id_nv)
    return f"opencl:{index}"


def _flushed_dtypes(device: Any) -> frozenset[str]:
    """OpenCL requires subnormals of `double`, and of `half` only where it is merely stored."""
    flushed = set()
    if not device.single_fp_config & cl.device_fp_config.DENORM:
        flushed |= {"float32", "bfloat16"}  # The two have the same exponents.
    if "cl_khr_fp16" in device.extensions:
        with suppress(cl.Error):
            flushed |= set() if device.half_fp_config & cl.device_fp_config.DENORM else {"float16"}
    return frozenset(flushed)


def status_name(error: Any) -> str:
    return f"CL_{cl.status_code.to_string(error.code, '%d')}"


class OpenclContext:
    def __init__(self, device: Any) -> None:
        self.device = device
        self.is_oclgrind = device.platform.name == oclgrind.PLATFORM
        if self.is_oclgrind:
            self._log, self._logged = memory_file("oclgrind"), 0
            oclgrind.log_to(self._log)
        self.handle = cl.Context([device])
        self.queue = cl.CommandQueue(
            self.handle, properties=cl.command_queue_properties.PROFILING_ENABLE
        )
        self.extensions = frozenset(device.extensions.split())
        self.is_gpu = bool(device.type & cl.device_type.GPU)
        self.is_pocl = device.platform.name == "Portable Computing Language"

    def take_log(self) -> str:
        """The start of what Oclgrind has reported since the last call."""
        # Its stream keeps its position, so after a truncation the file begins with a hole.
        if (end := os.fstat(self._log).st_size) <= self._logged:
            return ""
        text = os.pread(self._log, MAX_LOG_BYTES, self._logged).decode(errors="replace")
        os.ftruncate(self._log, 0)
        self._logged = end
        return text


@cache
def open_context(index: int) -> OpenclContext:
    devices = all_devices()
    if index >= len(devices):
        raise Skipped(f"this machine has no OpenCL device {index}")
    return OpenclContext(devices[index])


@cache
def open_oclgrind() -> OpenclContext:
    os.environ.update(oclgrind.environment())  # A worker's child has them already.
    for device in all_devices():
        if device.platform.name == oclgrind.PLATFORM:
            return OpenclContext(device)
    raise Skipped(oclgrind.missing() or "OpenCL was started in this process without Oclgrind")


def works_in_place(context: OpenclContext) -> bool:
    """Whether to pass host memory as it is. Only PoCL on a CPU is sure not to copy it."""
    is_cpu = bool(context.device.type & cl.device_type.CPU)
    return context.is_pocl and is_cpu and os.environ.get(COPY_VARIABLE) != "1"


class HostAllocation(Allocation):
    """The host's image itself, so that its guard pages catch reads out of bounds too."""

    def __init__(self, context: OpenclContext, region: Region, _: GuardSide) -> None:
        memory: Any = region.image[region.start :]
        if not memory.size:  # A buffer cannot be empty, so it takes a byte of the guard page.
            memory = (ctypes.c_char * 1).from_address(region.address)
        with _allocating():
            self.pointer = cl.Buffer(context.handle, cl.mem_flags.USE_HOST_PTR, hostbuf=memory)

    def upload(self) -> None:
        pass

    def download(self) -> None:
        pass

    def free(self) -> None:
        self.pointer.release()


class CopiedAllocation(Allocation):
    """A copy of the image, shifted so that the tensor starts where a sub-buffer may."""

    def __init__(self, context: OpenclContext, region: Region, _: GuardSide) -> None:
        self._queue, self._image = context.queue, region.image
        self._shift = -region.start % (context.device.mem_base_addr_align // 8)
        size = max(region.image.nbytes - region.start, 1)
        origin = self._shift + region.start
        with _allocating():
            self._whole = cl.Buffer(context.handle, cl.mem_flags.READ_WRITE, origin + size)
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
    """Treats an error as a lost device: OpenCL does not promise that the context still works."""
    try:
        yield
    except cl.Error as error:
        name = status_name(error)
        failure = Failure("launch", name, f"the device stopped the kernel with {name}")
        raise DeviceLost(failure) from None


class OpenclTimer(DeviceTimer):
    def __init__(self, context: OpenclContext, enqueue: Callable[[int], list[Any]]) -> None:
        """`enqueue` launches that many times, and returns the events once all have ended."""
        self._context, self._enqueue, self.on_card = context, enqueue, context.is_gpu

    def __call__(self, launches: int) -> float:
        if not (self.on_card and self.is_cold):
            return self._warm(launches) if launches else 0.0
        seconds = 0.0
        for _ in range(launches):
            with _allocating():
                scratch = self._scratch
                cl.enqueue_fill_buffer(self._context.queue, scratch, bytes(4), 0, scratch.size)
            seconds += self._warm(1)
        return seconds

    def copier(self, nbytes: int) -> DeviceTimer:
        queue = self._context.queue
        with _allocating():
            source, target = self._buffer(nbytes), self._buffer(nbytes)
            # Memory that was never written may all be one page of zeros.
            cl.enqueue_fill_buffer(queue, source, b"\1", 0, nbytes).wait()

        def enqueue(launches: int) -> list[Any]:
            with _allocating():
                events = [cl.enqueue_copy(queue, target, source) for _ in range(launches)]
                cl.wait_for_events(events)
            return events

        return OpenclTimer(self._context, enqueue)

    def _warm(self, launches: int) -> float:
        events = self._enqueue(launches)
        return float(sum(event.profile.end - event.profile.start for event in events)) / 1e9

    @cached_property
    def _scratch(self) -> Any:
        return self._buffer(min(CACHE_BYTES, self._context.device.max_mem_alloc_size))

    def _buffer(self, nbytes: int) -> Any:
        return cl.Buffer(self._context.handle, cl.mem_flags.READ_WRITE, nbytes)


class OpenclKernel(DeviceFunction):
    def __init__(
        self,
        context: OpenclContext,
        name: str,
        kernel: Any,
        parameters: Sequence[Parameter],
        local_items: Mapping[int, int],
        watchdog: Watchdog,
    ) -> None:
        """`local_items` has the position and the element size of each `__local` parameter."""
        self.name, self.parameters = name, parameters
        self._context, self._kernel, self._watchdog = context, kernel, watchdog
        self._local_items = local_items
        self._compiled: set[tuple[tuple[int, ...], int]] = set()
        device, keys = context.device, cl.kernel_work_group_info
        required = tuple(kernel.get_work_group_info(keys.COMPILE_WORK_GROUP_SIZE, device))
        declared = kernel.get_work_group_info(keys.LOCAL_MEM_SIZE, device)
        self.limits = LaunchLimits(
            threads=kernel.get_work_group_info(keys.WORK_GROUP_SIZE, device),
            block=tuple(device.max_work_item_sizes),
            grid=(NO_GRID_LIMIT,) * len(device.max_work_item_sizes),
            shared_memory=max(device.local_mem_size - declared, 0) // max(len(local_items), 1),
            declares_shared_memory=declared > DRIVERS_LOCAL_BYTES or bool(local_items),
            required_block=required if any(required) else None,
            exact_blocks=POCL_EXACT_BLOCKS if context.is_pocl else EXACT_BLOCKS,
        )

    def run(self, arguments: Sequence[Any], extent: Extent) -> None:
        self._enqueue(arguments, extent, 1)

    def timer(self, arguments: Sequence[Any], extent: Extent) -> Timer:
        return OpenclTimer(self._context, partial(self._enqueue, arguments, extent))

    def _enqueue(self, arguments: Sequence[Any], extent: Extent, launches: int) -> list[Any]:
        """Launches that many times, and returns the events once all have ended."""
        arguments = [bytes(a) if isinstance(a, ctypes.Structure) else a for a in arguments]
        for position, itemsize in sorted(self._local_items.items()):
            size = extent.shared_memory or itemsize * math.prod(extent.block)
            arguments.insert(position, cl.LocalMemory(size))
        items = tuple(groups * size for groups, size in zip(extent.grid, extent.block, strict=True))
        queue = self._context.queue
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
        """Extends the deadline while PoCL compiles for a new block size or class of grid size.

        It does so before the launch counts as running. Only that time is added to the deadline,
        so a kernel that hangs at its first launch is still stopped on time.
        """
        if not self._context.is_pocl or size_class in self._compiled:
            return
        self._compiled.add(size_class)
        self._context.queue.flush()
        start = last = time.monotonic()
        running = cl.command_execution_status.RUNNING  # States count down to completion.
        while event.command_execution_status > running and last - start < BUILD_SECONDS:
            time.sleep(POLL_SECONDS)
            now = time.monotonic()
            self._watchdog.extend(now - last)
            last = now
