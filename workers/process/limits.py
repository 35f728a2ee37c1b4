"""When a child has taken too long or too much memory, allowing for what is not its fault."""

import time

from workers.backends import find_backend
from workers.process import linux
from workers.process.faults import FATAL
from workers.process.messages import ExitReason, ServerConfig
from workers.watch import Phase

GIB = 2**30
MIN_MEMORY_LIMIT = 4 * GIB
HEADROOM = 1.2
"""Over a worker's share of the memory, since cases are admitted by an estimate."""
LAUNCH_ALLOWANCE = {"native": GIB, "array": 4 * GIB}
"""What one launch may allocate whatever its size. Array code makes temporaries, and compiles."""
LAUNCH_FACTOR = 4
"""It may also allocate this multiple of what its process held before, its tensors included."""
STUCK_POLLS = 3
FROZEN_SECONDS = 1.0
"""A gap this long between two looks means that the whole machine stood still."""


class ChildLimits:
    """A phase is known by its deadline. Its allowances count from the first look at it."""

    def __init__(self, pid: int, config: ServerConfig) -> None:
        self._pid = pid
        self._most = max(HEADROOM * config.device.memory, MIN_MEMORY_LIMIT)
        self._allowance = LAUNCH_ALLOWANCE[find_backend(config.backend).convention]
        self._timed, self._starved_before, self._frozen = 0.0, 0.0, 0.0
        self._weighed, self._held_before = 0.0, 0
        self._looks = self._handling = 0
        self._looked = time.monotonic()

    def time_exceeded(self, deadline: float) -> bool:
        now, starved = time.monotonic(), linux.starved_seconds(self._pid)
        gap, self._looked = now - self._looked, now
        if deadline != self._timed:
            self._timed, self._starved_before, self._frozen = deadline, starved, 0.0
            return False
        if gap > FROZEN_SECONDS:
            self._frozen += gap
        return now > deadline + self._frozen + starved - self._starved_before

    def stuck_handling(self, deadline: float) -> int:
        """The fatal signal whose handler hangs, as on a lock that the kernel held; else 0."""
        self._looks = self._looks + 1 if deadline == self._timed else 0
        if not self._looks or self._looks % STUCK_POLLS:
            return 0
        # Libraries' own threads block many signals at once.
        fatal = (blocked & set(FATAL) for blocked in linux.blocked_signals(self._pid))
        before, self._handling = self._handling, next((min(s) for s in fatal if len(s) == 1), 0)
        return before if before == self._handling else 0

    def memory_exceeded(self, deadline: float, phase: float) -> tuple[ExitReason, int] | None:
        """Whose fault it is, and the bytes that it holds."""
        held = linux.resident_bytes(self._pid)
        if deadline != self._weighed:
            self._weighed, self._held_before = deadline, held
        growth = held - self._held_before
        allowed = self._allowance + LAUNCH_FACTOR * self._held_before
        if held > self._most:
            allowed = self._held_before
        if phase == Phase.LAUNCH and growth > allowed:
            return "runaway", held
        return ("size", held) if held > self._most else None
