"""Launches PTX on the CPU, however it arrived, and turns what the engine finds into a verdict."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from workers import ptx
from workers.backends.base import BuildRequest
from workers.backends.coverage import LineLog
from workers.backends.cuda.emulation import architecture_of
from workers.backends.device import launch_error
from workers.model.result import (
    CaseEnded,
    Check,
    DeviceAsserted,
    Failed,
    Failure,
    Skipped,
)
from workers.model.watchdog import CompileClock

MAX_WORK = {"quick": 2**21, "standard": 2**23, "thorough": 2**28}
"""Warp instructions for one call of an entry. Counted work skips the same cases everywhere."""
FOR_OWN_SHAPES = 16
"""So much more for a kernel with `shapes` or an example: its user asked for those sizes."""
TINY_BYTES, ENDLESS_WORK = 2**13, 2**25
"""A kernel that does so much work on so few bytes hangs. A larger case may just be large."""
_CHECKS: dict[str, Check] = {"race": "race", "barrier": "race", "memory": "memory"}


class EmulatedGpu:
    def __init__(self, request: BuildRequest) -> None:
        assert request.device.emulator
        self.architecture = architecture_of(request.device.emulator)
        self._effort = request.effort
        self._clock = CompileClock(request.watch)
        has_shapes = request.kernel.function or request.kernel.axes.shapes is not None
        self._limit = MAX_WORK[request.effort] * (FOR_OWN_SHAPES if has_shapes else 1)
        self._work = self.launches = 0
        self.poison = 0xFF
        """What new memory holds in this call."""
        self.tensors: Callable[[], Sequence[ptx.Allocation]] = tuple
        """Gives the memory that the caller of the entry owns just now."""
        self._ended: Exception | None = None
        self._lines = request.coverage and LineLog(request.coverage, request.kernel.files)
        self._noted: dict[ptx.Module, int] = {}
        self._has_host_code = request.kernel.compiler not in (None, "nvrtc")

    @contextmanager
    def calling(self, poison: int) -> Iterator[None]:
        """Surrounds a call of the entry. `poison` differs between the launches of a case, so it
        also decides the order of threads and blocks.

        What the engine found outranks what the entry made of it, since that may catch errors.
        """
        self.poison, self._work, self.launches, self._ended = poison, 0, 0, None
        try:
            yield
        except Exception:
            if not self._ended:
                raise
        if self._ended:
            raise self._ended from None

    def load(self, text: str) -> ptx.Module:
        with self.engine():
            return ptx.Module(text, notes_lines=bool(self._lines))

    def launch(
        self,
        module: ptx.Module,
        name: str,
        grid: Sequence[int],
        block: Sequence[int],
        shared_bytes: int,
        parameters: bytes | Sequence[bytes],
        memory: Sequence[ptx.Allocation],
        **options: Any,
    ) -> None:
        """Raises `CaseEnded`."""
        if self._ended:
            raise self._ended
        is_tiny = sum(each.size for each in memory) <= TINY_BYTES
        left = ENDLESS_WORK if is_tiny else max(self._limit - self._work, 1)
        # An odd seed runs the blocks backwards, and of a case's first two poisons one is odd.
        options |= {"seed": self.poison + (self.launches << 8), "max_work": left}
        self.launches += 1
        with self.engine():
            try:
                self._work += module.launch(
                    name, grid, block, shared_bytes, parameters, memory, **options
                )
            except ptx.Fault as fault:
                if fault.kind != "work" or is_tiny:
                    raise
                raise Skipped(
                    f"it takes over {self._limit:,} warp instructions, "
                    f"too many to emulate at {self._effort} effort"
                ) from None
            finally:
                self._note_lines(module)

    def _note_lines(self, module: ptx.Module) -> None:
        if self._lines and self._noted.get(module) != (reached := module.steps_reached()):
            self._noted[module] = reached
            # Host code chooses among its kernels, so one that it never launched is missed too.
            self._lines.add(module.lines(unlaunched=self._has_host_code))

    @contextmanager
    def engine(self) -> Iterator[None]:
        """Stops the deadline, since counted work limits the engine and its time means nothing."""
        try:
            with self._clock.compiling():
                yield
            return
        except Exception as error:
            self._ended = self._ended or _translated(error)
        raise self._ended


def _translated(error: Exception) -> Exception:
    match error:
        case ptx.Fault():
            return _verdict(error)
        case ptx.Unsupported():
            return Skipped(str(error))
        case ptx.InvalidPtx():  # NVIDIA's assembler took it, so the gap is the engine's.
            return Skipped(f"the emulator cannot read the kernel's PTX: {error}")
        case ptx.InvalidLaunch():
            return launch_error(error.cause, f"a card would refuse the launch: {error}")
    return error


def _verdict(fault: ptx.Fault) -> CaseEnded:
    if fault.kind in ("deadlock", "work"):
        what = "hangs" if fault.kind == "deadlock" else "seems to hang on a tiny case"
        return Failed(
            Failure("launch", "timeout", f"the kernel {what}: {fault.message}"), "timeout"
        )
    failure = Failure(_CHECKS.get(fault.kind, "launch"), fault.cause, fault.message)
    if fault.kind == "trap":  # As on a card.
        return DeviceAsserted(failure) if fault.cause == "assert" else Failed(failure, "crash")
    return Failed(failure)
