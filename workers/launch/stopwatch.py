"""Runs a back end's timers with the cache warm or cold, and times a copy in the same way."""

import ctypes
import time
from functools import cached_property

import numpy as np

from workers.backends.base import DeviceTimer, Timer
from workers.model.device import Device
from workers.model.dtypes import Array
from workers.model.job import CacheState
from workers.model.result import Skipped
from workers.system.hardware import cache_bytes

CACHE_LINE = 64
SWEEP_FACTOR = 2
"""A cache does not replace strictly its oldest line, so its own size would leave some."""


class Stopwatch:
    """Measures the launches of one case. `cache` is by default cold on a card, and else warm."""

    def __init__(self, device: Device, cache: CacheState | None = None) -> None:
        self._device, self._cache = device, cache
        self._latest: Timer | None = None
        self.is_cold = self.includes_host = False

    def measure(self, timer: Timer, launches: int) -> float:
        """Raises `Skipped` if the cache cannot be made cold."""
        self._latest = timer
        seconds = self._run(timer, launches)
        self.includes_host |= isinstance(timer, DeviceTimer) and timer.includes_host
        return seconds

    def copier(self, nbytes: int) -> Timer | None:
        """Times a copy where `measure` last ran. None if the back end has no way to."""
        timer: Timer
        if isinstance(self._latest, DeviceTimer):
            timer = self._latest.copier(nbytes)
        elif self._device.kind == "cpu":
            timer = _host_copier(nbytes)
        else:
            return None
        return lambda launches: self._run(timer, launches)

    def _run(self, timer: Timer, launches: int) -> float:
        if isinstance(timer, DeviceTimer) and timer.on_card:
            self.is_cold = timer.is_cold = self._cache != "warm"
            return timer(launches)
        if self._cache != "cold":
            return timer(launches)
        if self._device.kind != "cpu" and not isinstance(timer, DeviceTimer):
            raise Skipped("not timed: its back end cannot empty this device's cache")
        self.is_cold, seconds = True, 0.0
        for _ in range(launches):
            self._lines.max()
            timer(0)  # Brings back the interpreter, whose misses are not the kernel's.
            seconds += timer(1)
        return seconds

    @cached_property
    def _lines(self) -> Array:
        """Reading these evicts all else, and leaves no line that a launch must write back."""
        return np.ones(SWEEP_FACTOR * cache_bytes(), np.uint8)[::CACHE_LINE]


def _host_copier(nbytes: int) -> Timer:
    source, target = np.ones(nbytes, np.uint8), np.ones(nbytes, np.uint8)
    copy = ctypes.memmove

    def timer(launches: int) -> float:
        """The same loop as a C kernel's, so that short calls have the same overhead."""
        to, origin = target.ctypes.data, source.ctypes.data
        start = time.perf_counter()
        for _ in range(launches):
            copy(to, origin, nbytes)
        return time.perf_counter() - start

    return timer
