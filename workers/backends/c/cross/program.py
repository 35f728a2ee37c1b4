"""A cross-compiled kernel, loaded into a launcher that stays alive under QEMU."""

import mmap
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from workers.backends.arguments import entries_of
from workers.backends.base import Argument, BuildRequest, NativeCall, NativeProgram, Region
from workers.backends.build import binaries, libraries
from workers.backends.build.cache import build_error
from workers.backends.build.macros import C_TYPES, define_flags
from workers.backends.c import entries, shared_library
from workers.backends.c.cross import calls, qemu_process
from workers.backends.c.cross.far_tensors import FarCopies
from workers.backends.c.cross.processors import PROCESSORS, vector_bits
from workers.backends.c.cross.qemu_process import Ended, QemuProcess, Signal, pack
from workers.backends.c.cross.shared_memory import SharedMemory
from workers.backends.c.cross.toolchain import LAUNCHER, for_processor, toolchain_of
from workers.backends.c.fp_mode import mode_failure
from workers.model.device import Emulator
from workers.model.kernel import Kernel
from workers.model.result import Failed, Failure
from workers.model.watchdog import CompileClock, Trap
from workers.system.accesses import access_by, overflows_stack

INTERRUPT_SECONDS = 0.25


def prepare(kernel: Kernel, emulator: Emulator) -> None:
    """Asks the tools what every child would. Raises `Failed`."""
    processor = PROCESSORS[emulator.name]
    shared_library.compiler_identity(for_processor(processor, kernel), keep=True)
    toolchain_of(processor, kernel).prepare(vector_bits(emulator))


class CrossProgram(NativeProgram):
    slowdown = 10.0
    takes_far = True

    def __init__(self, request: BuildRequest, emulator: Emulator) -> None:
        processor, self._bits = PROCESSORS[emulator.name], vector_bits(emulator)
        self._machine, self._watch = processor.name, request.watch
        self._toolchain = toolchain_of(processor, request.kernel)
        self._kernel = kernel = for_processor(processor, request.kernel)
        defines = define_flags(kernel, request.variant, request.op, C_TYPES)
        self._plan = shared_library.plan(kernel, defines)
        self._folder = shared_library.build(kernel, self._plan)
        self.build_dir = str(self._folder)
        self._returned = entries.returned_types(kernel, request.variant)
        self._memory = SharedMemory()
        self._far = FarCopies(self._memory)
        self._process: QemuProcess | None = None
        with self._ending(building=True):
            self._start()

    def map_memory(self, size: int, guard: int) -> mmap.mmap:
        return self._memory.allocate(size, guard)

    def launch(self, call: NativeCall) -> None:
        if regions := self._far.regions(call):
            with self._far.copied(call, regions) as addresses:
                return self._launch(call, addresses)
        return self._launch(call, {})

    def _launch(self, call: NativeCall, moved: dict[int, int]) -> None:
        with self._ending(building=False):
            process = self._process or self._start()

            def value_of(argument: Argument) -> int | float:
                if not isinstance(argument, Region):
                    return argument.value if argument else 0
                address = moved.get(argument.address, argument.address)
                return self._memory.their_address(process, address)

            kinds, values = calls.kinds_of(call.args), [*map(value_of, call.args)]
            caller = self._callers.get((call.direction, kinds)) or self._caller(process, call)
            before, after = process.call(caller, self._entries[call.direction], pack(kinds, values))
        if before != after:
            raise mode_failure(flushed_before=bool(before & 1), flushes=bool(after & 1))

    def launch_facts(self, call: NativeCall) -> dict[str, Any]:
        return {
            "compiler": self._toolchain.compiler,
            "runner": self._toolchain.runner(self._bits),
            "vector_bits": self._bits,
            "kinds": calls.kinds_of(call.args),
            "caller": self._caller_source(call),
        }

    def repro_files(self) -> dict[str, Path]:
        script = Path(__file__).with_name("repro_launcher.py")
        client = Path(qemu_process.__file__)
        return {"launcher.py": script, "qemu_process.py": client, "launcher.c": LAUNCHER}

    def _start(self) -> QemuProcess:
        self._memory.forget_launcher()
        self._callers: dict[tuple[str, tuple[str, ...]], int] = {}
        command = self._toolchain.command(self._bits)
        try:
            self._process = process = QemuProcess(command, self._bits)
        except (OSError, Ended) as error:
            message = f"`{command[0]}` does not start the launcher: {error}"
            raise build_error("no_emulator", message) from None
        self._watch.delegated(process.pid, self._locate)
        handles = {name: self._load(process, name) for name in self._plan.libraries}

        def own_function(library: str, symbol: str) -> int | None:
            address, owner = process.find(handles[library], symbol)
            return address if address and (self._folder / library).samefile(owner) else None

        about = self._kernel, self._folder, self._plan, own_function
        named = entries_of(self._kernel)
        self._entries = {key: entries.find(entry, *about) for key, entry in named.items()}
        return process

    def _load(self, process: QemuProcess, name: str) -> int:
        try:
            return process.load(str(self._folder / name), entries.load_mode(self._kernel, name))
        except OSError as error:
            ours = binaries.EMULATED[self._machine]
            raise libraries.load_error(self._folder, name, error, ours) from None

    def _caller_source(self, call: NativeCall) -> str:
        returned = self._returned.get(call.direction)
        return calls.caller_source(calls.kinds_of(call.args), returned, call.nesting)

    def _caller(self, process: QemuProcess, call: NativeCall) -> int:
        with CompileClock(self._watch).compiling():
            built = self._toolchain.build(self._caller_source(call).encode(), "-shared")
            address = process.find(process.load(str(built)), "call")[0]
        self._callers[call.direction, calls.kinds_of(call.args)] = address
        return address

    @contextmanager
    def _ending(self, building: bool) -> Iterator[None]:
        """Passes the launcher's end on as this process's own, so that it gets the same verdict."""
        try:
            yield
        except Ended as ended:
            self._process = None
            self._watch.ended(ended.status, ended.signal and self._trap(ended.signal))
            if building:
                message = f"loading the kernel {ended.how}"
                raise build_error("load", message, folder=self._folder) from None
            raise Failed(
                Failure("launch", ended.cause, f"the kernel {ended.how}"), "crash"
            ) from None

    def _locate(self) -> tuple[str, int] | None:
        seen = self._process.interrupt(INTERRUPT_SECONDS) if self._process else None
        return self._kernel_code(seen) if seen else None

    def _kernel_code(self, seen: Signal) -> tuple[str, int] | None:
        ours = (frame for frame in seen.frames if frame[0].startswith(f"{self._folder}{os.sep}"))
        return next(ours, None)

    def _trap(self, seen: Signal) -> Trap:
        trap = Trap(seen.number, code=self._kernel_code(seen))
        if not seen.is_fault:
            return trap
        ours = self._memory.our_address(seen.address)
        overflows = overflows_stack(seen.address, seen.stack_pointer, seen.stack_top)
        return trap._replace(
            address=seen.address if ours is None else ours,
            access=access_by(self._machine, seen.instruction),
            stack_overflow=ours is None and overflows,
        )
