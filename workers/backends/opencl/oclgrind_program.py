"""An OpenCL kernel on Oclgrind, whether `--emulate` chose that or the user started us under it."""

import math
import os
from collections.abc import Mapping, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import pyopencl as cl

from workers.backends.base import BuildRequest, GuardSide, NativeCall, Region
from workers.backends.device.extent import Extent
from workers.backends.device.program import DeviceFunction, DeviceProgram, without_canaries
from workers.backends.opencl.driver import CopiedAllocation, OpenclContext
from workers.backends.opencl.oclgrind import StrayAccess, verdict_on
from workers.model.kernel import Step
from workers.model.result import Skipped
from workers.model.watchdog import CompileClock
from workers.system.files import memory_file

MAX_WORK = {"quick": 2**10, "standard": 2**12, "thorough": 2**16}
"""The op's operations, and the work-items, of a case. Counted work skips the same everywhere."""
FOR_OWN_SHAPES = 16
"""So much more for a kernel with `shapes` or an example: its user asked for those sizes."""
SECONDS_PER_WORK = 5e-3
"""Added to a launch's deadline. A kernel that is reported at every access takes about that."""
OFFSET_BITS = 48
"""An address is the number of its buffer, and then so many bits of offset."""

_ADDRESS_OF = "kernel void address_of(global char *p, global ulong *found) { *found = (ulong)p; }"


def create_on_oclgrind(program: Any, name: str) -> Any:
    """Raises `Skipped` if the kernel calls a function that Oclgrind lacks, which it only prints."""
    with os.fdopen(memory_file("errors"), "rb") as errors:
        standard_error = os.dup(2)
        os.dup2(errors.fileno(), 2)
        try:
            return cl.Kernel(program, name)
        except cl.Error:
            errors.seek(0)
            if said := errors.read().decode(errors="replace").strip().splitlines()[1:2]:
                raise Skipped(f"Oclgrind cannot run it: {said[0]}") from None
            raise
        finally:
            os.dup2(standard_error, 2)
            os.close(standard_error)


class ExactAllocation(CopiedAllocation):
    """A buffer that is just the image, since Oclgrind knows no bounds but a whole buffer's."""

    def __init__(self, context: OpenclContext, region: Region, _: GuardSide) -> None:
        self._queue, self._image, self._shift = context.queue, region.image, 0
        size = max(region.image.nbytes, 1)
        self._whole = cl.Buffer(context.handle, cl.mem_flags.READ_WRITE, size)
        self.pointer = self._whole.get_sub_region(region.start, size - region.start)


class OclgrindProgram(DeviceProgram):
    def __init__(
        self,
        request: BuildRequest,
        entries: Mapping[Step, DeviceFunction],
        context: OpenclContext,
        build_dir: str,
    ) -> None:
        super().__init__(request, entries, partial(ExactAllocation, context), build_dir)
        self._context, self._watchdog, self._effort = context, request.watch, request.effort
        has_shapes = request.kernel.function or request.kernel.axes.shapes is not None
        limit = MAX_WORK[request.effort] * (FOR_OWN_SHAPES if has_shapes else 1)
        self._limit = limit if request.device.emulator else math.inf
        self._work = 0
        self._names: list[str | None] = []
        """The tensor that each argument of the launch is."""

    def admit(self, work: int) -> None:
        self._require_within_limit(work, "operations")
        self._work = work

    def launch(self, call: NativeCall) -> None:
        call, self._names = without_canaries(call)
        super().launch(call)

    def _run(self, entry: DeviceFunction, arguments: Sequence[Any], extent: Extent) -> None:
        items = math.prod(extent.grid) * math.prod(extent.block)
        self._require_within_limit(items, "work-items")
        self._watchdog.extend(SECONDS_PER_WORK * (self._work + items))
        entry.run(arguments, extent)
        if log := self._context.take_log():
            with CompileClock(self._watchdog).compiling():
                ended = verdict_on(
                    log.replace(f"{self.build_dir}/", ""), partial(self._find, arguments)
                )
            if ended:
                raise ended

    def _require_within_limit(self, count: int, what: str) -> None:
        if count > self._limit:
            raise Skipped(
                f"it takes over {self._limit:,} {what}, "
                f"too many to emulate at {self._effort} effort"
            )

    def _find(self, arguments: Sequence[Any], address: int) -> StrayAccess | None:
        for name, buffer in zip(self._names, arguments, strict=True):
            if name:
                offset = address - (
                    _address_of(self._context, buffer) >> OFFSET_BITS << OFFSET_BITS
                )
                if abs(offset) < 2 ** (OFFSET_BITS - 1):
                    return StrayAccess(name, is_before=offset < 0)
        return None


def _address_of(context: OpenclContext, buffer: Any) -> int:
    """OpenCL shows a buffer's address only to a kernel."""
    found = np.zeros(1, np.uint64)
    result = cl.Buffer(context.handle, cl.mem_flags.READ_WRITE, found.nbytes)
    probe = _probe(context)
    probe.set_arg(0, buffer)
    probe.set_arg(1, result)
    cl.enqueue_nd_range_kernel(context.queue, probe, (1,), (1,))
    cl.enqueue_copy(context.queue, found, result)
    return int(found[0])


@cache
def _probe(context: OpenclContext) -> Any:
    return cl.Kernel(cl.Program(context.handle, _ADDRESS_OF).build(), "address_of")
