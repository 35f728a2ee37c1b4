"""A launch on a device with memory of its own.

It checks the arguments against the kernel's parameters, settles the grid, copies each tensor's
image to the device, runs, and copies the images back, canaries included.
"""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np

from workers.backends.base import Argument, BuildRequest, NativeCall, NativeProgram, Region, Timer
from workers.backends.device.extent import Extent, GridPlanner, LaunchLimits
from workers.backends.device.parameters import Parameter, check_arguments
from workers.model.case import Direction


class Allocation(ABC):
    """The memory in which a device sees one image."""

    pointer: Any
    """What a kernel is given for the tensor in it."""

    @abstractmethod
    def upload(self) -> None: ...

    @abstractmethod
    def download(self) -> None: ...

    @abstractmethod
    def free(self) -> None:
        """Never raises: it also runs after the device is lost."""


class DeviceFunction(ABC):
    """A function of a built program. Its arguments are pointers, NumPy scalars and None."""

    name: str
    parameters: Sequence[Parameter] | None = None
    limits: LaunchLimits | None = None
    """Both are None for a host function, which launches by itself."""

    @abstractmethod
    def run(self, arguments: Sequence[Any], extent: Extent) -> None:
        """Launch once, wait for the end, and check the status."""

    @abstractmethod
    def time(self, arguments: Sequence[Any], extent: Extent, launches: int) -> float:
        """The seconds that so many launches take, by the device's clock."""


class DeviceProgram(NativeProgram):
    def __init__(
        self,
        request: BuildRequest,
        entries: Mapping[Direction, DeviceFunction],
        allocate: Callable[[Region], Allocation],
        build_dir: str,
        alignment: int = 1,
        copies: bool = True,
    ) -> None:
        self._entries = entries
        self._planners = {
            direction: GridPlanner(request, direction, entry.limits)
            for direction, entry in entries.items()
            if entry.limits
        }
        self._allocate = allocate
        self.build_dir = build_dir
        self.alignment, self.copies = alignment, copies

    def launch(self, call: NativeCall) -> None:
        entry, extent = self._prepare(call)
        if extent.is_empty:  # Drivers refuse it, so callers launch nothing.
            return
        with ExitStack() as cleanup:
            allocations, arguments = self._upload(call.args, cleanup)
            entry.run(arguments, extent)
            for allocation in allocations:
                allocation.download()

    def timer(self, call: NativeCall) -> Timer:
        entry, extent = self._prepare(call)
        if extent.is_empty:
            return super().timer(call)
        with ExitStack() as cleanup:
            _, arguments = self._upload(call.args, cleanup)

            def timer(launches: int) -> float:
                return entry.time(arguments, extent, launches)

            weakref.finalize(timer, cleanup.pop_all().close)
        return timer

    def launch_facts(self, call: NativeCall) -> dict[str, Any]:
        _, extent = self._prepare(call)
        return {"grid": extent.grid, "block": extent.block, "shared": extent.shared_memory}

    def _prepare(self, call: NativeCall) -> tuple[DeviceFunction, Extent]:
        entry = self._entries[call.direction]
        if entry.parameters is not None:
            check_arguments(entry.name, entry.parameters, call.args)
        planner = self._planners.get(call.direction)
        return entry, planner.extent(call) if planner else Extent((1,), (1,), 0)

    def _upload(
        self, args: Sequence[Argument], cleanup: ExitStack
    ) -> tuple[list[Allocation], list[Any]]:
        allocations: dict[int, Allocation] = {}
        arguments: list[Any] = []
        for arg in args:
            if not isinstance(arg, Region):
                arguments.append(None if arg is None else np.dtype(arg.ctype).type(arg.value))
                continue
            if id(arg) not in allocations:
                allocation = allocations[id(arg)] = self._allocate(arg)
                cleanup.callback(allocation.free)
                allocation.upload()
            arguments.append(allocations[id(arg)].pointer)
        return list(allocations.values()), arguments
