"""Turns the way in which a child ended into a verdict on the case that it was running."""

import mmap
import signal

from msgspec.structs import replace

from workers.backends.build.symbols import Owner, source_line
from workers.model.device import memory_text
from workers.model.result import Check, Failure, Observed, Verdict
from workers.model.watchdog import Phase
from workers.sandbox.messages import ChildExit, Fault
from workers.sandbox.sanitizer_reports import read_report

FLOOD_BYTES = 2**20
FROM_OUTSIDE = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
_MEANINGS = {
    signal.SIGSEGV: "an invalid address",
    signal.SIGBUS: "a bus error",
    signal.SIGABRT: "abort, a failed assertion, or damage to the heap",
    signal.SIGFPE: "an integer division by zero, or one that overflows",
    signal.SIGILL: "a trap, or an instruction that this processor lacks",
    signal.SIGTRAP: "a trap, or a breakpoint",
    signal.SIGKILL: "from outside, as when the machine runs out of memory",
}
_UNALIGNED = "an invalid address, or an aligned vector access to unaligned memory"


def came_from_outside(ending: ChildExit) -> bool:
    return ending.why == "signal" and ending.number in FROM_OUTSIDE


def verdict_on(ending: ChildExit) -> Verdict:
    if ending.report:
        return _reported(ending)
    cause, event = _describe(ending)
    if not ending.built:
        return _verdict(ending, "error", "build", cause, f"building or loading the kernel {event}")
    if ending.why == "size":
        return Verdict("skip", note=f"it needs more than {memory_text(ending.number)} of memory")
    if not ending.launched:
        return _verdict(ending, "error", None, cause, f"making the inputs and reference {event}")
    if ending.phase != Phase.LAUNCH:
        message = (
            f"the process {event} after the kernel had returned: "
            "the kernel may have damaged memory that is not its own"
        )
        return _verdict(ending, "timeout" if cause == "timeout" else "crash", None, cause, message)
    if (fault := ending.fault) and fault.tensor:
        message = f"the kernel {_out_of_bounds(fault)}{_place(ending)}, and was stopped by {cause}"
        side = "over" if fault.distance >= 0 else "under"
        cause = f"{side}{'run' if fault.access == 'wrote' else 'read'}"
        return _verdict(ending, "crash", "memory", cause, message, fault.tensor)
    message = f"the kernel {event}{_place(ending)}"
    if ending.printed > FLOOD_BYTES:
        message += f"; it had printed {memory_text(ending.printed)}"
    if ending.why == "timeout":
        return _verdict(ending, "timeout", "launch", cause, message)
    check: Check = "memory" if ending.why == "runaway" else "launch"
    return _verdict(ending, "crash", check, cause, message)


def _reported(ending: ChildExit) -> Verdict:
    """The verdict on a child that a sanitizer ended."""
    failure, is_kernels = read_report(ending.report, ending.fault.tensors if ending.fault else ())
    failure = replace(failure, build_dir=ending.build_dir)
    if not is_kernels and ending.phase != Phase.LAUNCH:
        message = f"a sanitizer stopped the worker, and not in the kernel's code: {failure.message}"
        return Verdict("error", replace(failure, check=None, cause="sanitizer", message=message))
    if not ending.built:
        message = f"does not load: {failure.message}"
        return Verdict("error", replace(failure, check="build", message=message))
    return Verdict("fail", failure)


def blame_earlier_cases(ending: ChildExit, previous: str | None) -> Verdict:
    """The verdict for a crash that did not repeat when its case ran alone."""
    earlier = f"{ending.earlier:,} earlier case{'s' * (ending.earlier != 1)}"
    if ending.shared:
        earlier += " of this kernel and others"
    last = f", the last of them {previous}" if previous else ""
    message = (
        f"the process {_describe(ending)[1]}{_place(ending)} after {earlier}{last}, but this case "
        "passes alone: the kernel overruns its own heap memory, or keeps state between calls"
    )
    verdict = _verdict(ending, "crash", "memory", "sequence", message)
    if ending.report and (failure := _reported(ending).failure):
        message = f"{failure.message}; it came after {earlier}{last}, and this case passes alone"
        verdict = Verdict("fail", replace(failure, cause="sequence", message=message, place=None))
    # In a child that other kernels used too, this one may be innocent.
    return replace(verdict, intermittent=ending.shared)


def _verdict(
    ending: ChildExit,
    observed: Observed,
    check: Check | None,
    cause: str,
    message: str,
    tensor: str | None = None,
) -> Verdict:
    output, build_dir = ending.output, ending.build_dir
    # A loop hangs, and a stack overflows, at whichever line it happens to be.
    is_chance = ending.why != "signal" or (ending.fault and ending.fault.stack_overflow)
    place = _line(ending) if check and cause != "sequence" and not is_chance else None
    failure = Failure(
        check, cause, message, tensor, output=output, build_dir=build_dir, place=place
    )
    return Verdict(observed, failure)


def _describe(ending: ChildExit) -> tuple[str, str]:
    """The exit's cause, and the end of a sentence that says what happened."""
    if ending.why == "timeout":
        return "timeout", f"did not return within {ending.limit:.3g} s"
    if ending.why in ("runaway", "size"):
        return "out_of_memory", f"kept allocating, and was stopped at {memory_text(ending.number)}"
    if ending.why == "exit":
        return "exit", f"called exit({ending.number})"
    try:
        known = signal.Signals(ending.number)
    except ValueError:
        return f"signal_{ending.number}", f"was killed by signal {ending.number}"
    meaning = _MEANINGS.get(known) or (signal.strsignal(known) or "").lower()
    if (fault := ending.fault) and known in (signal.SIGSEGV, signal.SIGBUS):
        meaning = _bad_address(fault) or (_UNALIGNED if known == signal.SIGSEGV else meaning)
    return known.name, f"was killed by {known.name} ({meaning})"


def _bad_address(fault: Fault) -> str | None:
    if fault.address is None:
        return None
    if fault.stack_overflow:
        return "its stack overflowed"
    if fault.address < mmap.PAGESIZE:
        return f"it {fault.access} through a null pointer"
    return f"it {fault.access} the invalid address {fault.address:#x}"


def _out_of_bounds(fault: Fault) -> str:
    """Describes an access outside a tensor, in whole elements up to the one that faulted."""
    elements = fault.distance // fault.itemsize
    elements = elements + 1 if fault.distance >= 0 else -elements
    size = elements * fault.itemsize
    side = "past the end" if fault.distance >= 0 else "before the start"
    return f"{fault.access} {size:,} byte{'s' * (size != 1)} {side} of {fault.tensor}"


def _place(ending: ChildExit) -> str:
    return f" at {line}" if (line := _line(ending)) else ""


def _line(ending: ChildExit) -> str | None:
    return source_line(Owner(*ending.fault.code)) if ending.fault and ending.fault.code else None
