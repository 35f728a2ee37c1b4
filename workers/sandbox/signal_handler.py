"""A child's handler of fatal signals: reports the address that a kernel touched, and from where."""

import ctypes
import mmap
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from workers.backends.build.symbols import owner_of
from workers.model.watchdog import Access, Code, TensorSpan, Trap
from workers.sandbox.messages import Fault
from workers.system.accesses import access_by, overflows_stack
from workers.system.files import cache_dir
from workers.system.linux import LIBC

REPORT_SIGNAL = signal.SIGXCPU
"""Sent to a child before it is killed, so that it reports where it is stuck."""
FATAL = (
    signal.SIGSEGV,
    signal.SIGBUS,
    signal.SIGILL,
    signal.SIGFPE,
    signal.SIGABRT,
    signal.SIGTRAP,
)
NEAR_BYTES = 2**20
"""A faulting address is put down to a tensor that is at most this far away."""
HANDLER_STACK_BYTES = 2**19
MAX_FRAMES = 48

SA_SIGINFO, SA_ONSTACK, SA_RESETHAND, SI_KERNEL = 0x4, 0x08000000, 0x80000000, 0x80
AT_RANDOM = 25
"""The `getauxval` key of some bytes at the very top of the main thread's stack."""
_PACKAGE = str(Path(__file__).parents[1])
_MACHINE = os.uname().machine
_CONTEXT_WORDS = {"x86_64": (20, 21), "aarch64": (54, 55), "riscv64": (24, 22)}
"""Where the stack pointer and the program counter are in a `ucontext_t`."""
X86_ERROR_WORD, X86_WRITE_BIT = 24, 2


class _SignalInfo(ctypes.Structure):
    _fields_ = (
        ("signal", ctypes.c_int),
        ("errno", ctypes.c_int),
        ("code", ctypes.c_int),
        ("address", ctypes.c_size_t),
    )


_Addresses = ctypes.c_size_t * MAX_FRAMES
Handler = ctypes.CFUNCTYPE(
    None, ctypes.c_int, ctypes.POINTER(_SignalInfo), ctypes.POINTER(ctypes.c_size_t)
)


class _Action(ctypes.Structure):
    _fields_ = (
        ("handler", Handler),
        ("mask", ctypes.c_ulong * 16),
        ("flags", ctypes.c_int),
        ("restorer", ctypes.c_void_p),
    )


class _Stack(ctypes.Structure):
    _fields_ = (("start", ctypes.c_void_p), ("flags", ctypes.c_int), ("size", ctypes.c_size_t))


_set_handler, _raise = LIBC["signal"], LIBC["raise"]
_handlers: dict[int, Any] = {}


def handle(number: int, handler: Any) -> None:
    _handlers[number] = handler
    action = _Action(handler=handler, flags=SA_SIGINFO | SA_ONSTACK)
    LIBC.sigaction(number, ctypes.byref(action), None)


def reclaim_handlers() -> None:
    """Reinstalls our handlers after a build, which may have loaded LLVM, as PoCL does.

    LLVM puts one-shot handlers before ours, so a second thread that faults would end the process
    with no report. A lasting handler stays: PoCL's lets OpenCL divide an integer by zero.
    """
    for number, handler in _handlers.items():
        current = _Action()
        LIBC.sigaction(number, None, ctypes.byref(current))
        if current.flags & SA_RESETHAND:
            handle(number, handler)


def warm_up() -> None:
    """Makes the handler's first calls now. They allocate, which hangs after a crash in `malloc`."""
    for address in _call_stack()[:1]:
        owner_of(address)


def _call_stack() -> list[int]:
    if not hasattr(LIBC, "backtrace"):
        return []
    addresses = _Addresses()
    return list(addresses[: LIBC.backtrace(addresses, MAX_FRAMES)])


def _print_python_stack() -> None:
    """Prints the Python frames from the kernel's entry inwards."""
    frames = traceback.extract_stack()
    while frames and frames[-1].filename == __file__:
        frames.pop()
    ours = [at for at, frame in enumerate(frames) if frame.filename.startswith(_PACKAGE)]
    if own := frames[max(ours, default=-1) + 1 :]:
        print("Python was at:", "".join(traceback.format_list(own)), sep="\n", file=sys.stderr)


class FaultReporter:
    """Handles fatal signals in Python, so that it needs no compiler.

    That is unsafe, but the process is lost by then: if the handler crashes or hangs, the server
    goes by what it had reported until then.
    """

    def __init__(
        self,
        tensors: Callable[[], Sequence[TensorSpan]],
        report: Callable[[Fault], None],
        finish: Callable[[int], None] | None = None,
    ) -> None:
        """`report` is called again as more is known. Unless `finish` ends the process, the signal
        does.
        """
        self._tensors, self._report, self._finish = tensors, report, finish
        self.locate: Callable[[], Code | None] | None = None
        """Says where the kernel is, if it runs in another process."""
        self._builds = str(cache_dir())
        self._process = os.getpid()
        self._in_python = self._has_reported = False
        self._reporting = threading.RLock()
        self._stack_top = ctypes.CFUNCTYPE(ctypes.c_size_t)(("getauxval", LIBC))(AT_RANDOM)
        self._handler = Handler(self._handle)
        self._stack = mmap.mmap(-1, HANDLER_STACK_BYTES, mmap.MAP_PRIVATE)

    def install(self, in_python: bool, also: Sequence[int] = (REPORT_SIGNAL,)) -> None:
        """`in_python` is for a kernel that is a Python function."""
        self._in_python = in_python
        if _MACHINE not in _CONTEXT_WORDS:
            return
        start = ctypes.addressof(ctypes.c_char.from_buffer(self._stack))
        LIBC.sigaltstack(ctypes.byref(_Stack(start, 0, HANDLER_STACK_BYTES)), None)
        for number in (*FATAL, *also):
            handle(number, self._handler)

    def _handle(self, number: int, info: Any, context: Any) -> None:
        try:
            if os.getpid() == self._process and self._is_first():
                fault = self.explain(self._trap(number, info.contents, context))
                self._report(fault)  # First, since unwinding a smashed stack may crash.
                if self._in_python:
                    _print_python_stack()
                elif self.locate:
                    self._report(replace(fault, code=self.locate()))
                else:
                    counter = context[_CONTEXT_WORDS[_MACHINE][1]]
                    self._report(replace(fault, code=self._kernel_code(counter)))
                if self._finish:
                    self._finish(number)
        finally:
            _set_handler(number, None)
            _raise(number)  # Delivered when the handler returns.

    def _is_first(self) -> bool:
        """Threads often fault together. The later ones wait here for the process to end."""
        self._reporting.acquire()  # Never released: they would end it before the report is out.
        is_first, self._has_reported = not self._has_reported, True
        return is_first

    def explain(self, trap: Trap) -> Fault:
        """Puts the address down to a tensor, if one is near."""
        fault, address = Fault(trap.signal, code=trap.code), trap.address
        if trap.signal == signal.SIGABRT:
            return replace(fault, tensors=tuple(self._tensors()))
        if address is None or trap.signal not in (signal.SIGSEGV, signal.SIGBUS):
            return fault
        fault = replace(fault, address=address, access=trap.access)
        nearest = min(self._tensors(), key=lambda t: abs(_distance(t, address)), default=None)
        if nearest and abs(distance := _distance(nearest, address)) <= NEAR_BYTES:
            inside = nearest.address <= address < nearest.address + nearest.nbytes
            if not inside:
                name, itemsize = nearest.name, nearest.itemsize
                return replace(fault, tensor=name, distance=distance, itemsize=itemsize)
        return replace(fault, stack_overflow=trap.stack_overflow)

    def _trap(self, number: int, info: _SignalInfo, context: Any) -> Trap:
        if number not in (signal.SIGSEGV, signal.SIGBUS) or not 0 < info.code < SI_KERNEL:
            return Trap(number)
        stack_pointer, counter = (context[word] for word in _CONTEXT_WORDS[_MACHINE])
        is_main = threading.get_native_id() == self._process
        top = self._stack_top if is_main else stack_pointer + NEAR_BYTES
        overflows = overflows_stack(info.address, stack_pointer, top)
        return Trap(number, info.address, _access(context, counter, info.address), overflows)

    def _kernel_code(self, counter: int) -> tuple[str, int] | None:
        def own(address: int) -> tuple[str, int] | None:
            owner = owner_of(address)
            return owner if owner and owner.library.startswith(self._builds) else None

        # A return address is that of the instruction after the call.
        return own(counter) or next(filter(None, (own(at - 1) for at in _call_stack())), None)


def _access(context: Any, counter: int, address: int) -> Access:
    if _MACHINE == "x86_64":
        return "wrote" if context[X86_ERROR_WORD] & X86_WRITE_BIT else "read"
    if counter == address:  # A jump to nowhere, so there is no instruction to read.
        return "read"
    return access_by(_MACHINE, ctypes.c_uint32.from_address(counter).value)


def _distance(tensor: TensorSpan, address: int) -> int:
    if address < tensor.address:
        return address - tensor.address
    return max(address - tensor.address - tensor.nbytes, 0)
