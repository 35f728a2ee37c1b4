"""Times launches on a CUDA GPU by its own clock, by default each with a cold L2 cache.

    stream:  sleep ........... overwrite the cache, start event, the launch's kernels, end event
    host:    queues all that | waits

The stream sleeps while the host queues, so the events leave out the time that Python takes. Unlike
a CUDA graph, that needs nothing of the entry. The sleep ends by itself, so an entry that waits for
the GPU cannot hang; it is timed by the host's clock instead.
"""

import ctypes
import time
import weakref
from collections.abc import Callable

from workers.backends.base import DeviceTimer
from workers.backends.cuda import libcuda
from workers.backends.cuda.context import PrimaryContext

L2_CACHE_SIZE, NOT_READY = 38, 600
SHORTEST_SLEEP, LONGEST_SLEEP = 2e-4, 0.1
SYNCHRONIZE_SECONDS = 1e-4
"""Generous for a wait on a GPU that has nothing left to do."""
TRIALS = 3


class CudaTimer(DeviceTimer):
    def __init__(
        self, context: PrimaryContext, launch: Callable[[], object], stream: int | None
    ) -> None:
        """`launch` queues its work on `stream`, and does not wait. None is an unknown stream."""
        self._context, self._launch, self._stream = context, launch, ctypes.c_void_p(stream)
        self.includes_host = stream is None
        self._is_tried = False
        self._sleep = SHORTEST_SLEEP
        self._queued = 0
        driver = libcuda.library()
        cache = libcuda.integer("cuDeviceGetAttribute", L2_CACHE_SIZE, context.gpu)
        self._scratch_bytes = ctypes.c_size_t(2 * cache)
        self._scratch = _allocate(context, self._scratch_bytes, owner=self)
        self._start, self._end = ctypes.c_void_p(), ctypes.c_void_p()
        for event in (self._start, self._end):
            context.call("cuEventCreate", ctypes.byref(event), 0)
            weakref.finalize(self, driver.cuEventDestroy_v2, event).atexit = False

    def __call__(self, launches: int) -> float:
        self._queued = 0
        if not self._is_tried:
            self._is_tried = True
            self._by_host()  # It may compile, load modules and allocate, all of which wait.
            self.includes_host = self.includes_host or self._uses_other_streams()
        seconds = sum(self._by_device() or sum(self._by_host()) for _ in range(launches))
        self.launched_more = self._queued > launches
        return seconds

    def copier(self, nbytes: int) -> DeviceTimer:
        context, size = self._context, ctypes.c_size_t(nbytes)

        def copy() -> None:
            context.call("cuMemcpyDtoDAsync_v2", target, source, size, None)

        source, target = (_allocate(context, size, owner=copy) for _ in range(2))
        return CudaTimer(context, copy, 0)

    def _queue(self) -> None:
        self._queued += 1
        self._launch()

    def _uses_other_streams(self) -> bool:
        """Whether the GPU works for much longer than the events show."""
        seen = self._by_device()
        if seen is None:
            return False
        return all(self._by_host()[1] > 2 * seen + SYNCHRONIZE_SECONDS for _ in range(TRIALS))

    def _by_device(self) -> float | None:
        """The seconds of one launch; None if the host cannot stay ahead of the GPU."""
        call, stream, milliseconds = self._context.call, self._stream, ctypes.c_float()
        # A function of C's, since one of Python's could wait forever for the interpreter's lock.
        usleep = ctypes.CDLL(None).usleep
        while not self.includes_host:
            began, sleep = time.perf_counter(), self._sleep
            call("cuLaunchHostFunc", stream, usleep, ctypes.c_void_p(int(sleep * 1e6)))
            self._overwrite_cache()
            call("cuEventRecord", self._start, stream)
            self._queue()
            call("cuEventRecord", self._end, stream)
            stayed_ahead = libcuda.library().cuEventQuery(self._start) == NOT_READY
            needed = max(time.perf_counter() - began, 0 if stayed_ahead else sleep)
            self._sleep = min(max(2 * needed, SHORTEST_SLEEP), LONGEST_SLEEP)
            self._context.synchronize()
            if stayed_ahead:
                call("cuEventElapsedTime", ctypes.byref(milliseconds), self._start, self._end)
                return milliseconds.value / 1000
            self.includes_host = sleep == LONGEST_SLEEP
        return None

    def _by_host(self) -> tuple[float, float]:
        """The seconds in which one launch is queued, and those until the GPU is then idle."""
        self._overwrite_cache()
        self._context.synchronize()
        began = time.perf_counter()
        self._queue()
        queued = time.perf_counter()
        self._context.synchronize()
        return queued - began, time.perf_counter() - queued

    def _overwrite_cache(self) -> None:
        if self.is_cold:
            scratch = self._scratch, 0, self._scratch_bytes
            self._context.call("cuMemsetD8Async", *scratch, self._stream)


def _allocate(context: PrimaryContext, size: ctypes.c_size_t, owner: object) -> ctypes.c_uint64:
    """Device memory that lasts as long as `owner`."""
    address = ctypes.c_uint64()
    context.call("cuMemAlloc_v2", ctypes.byref(address), size)
    weakref.finalize(owner, libcuda.library().cuMemFree_v2, address).atexit = False
    return address
