"""What a child's death says about its case, in words."""

import mmap
import signal
from functools import lru_cache

from msgspec.structs import replace

from workers.backends.build.symbols import Owner, source_line
from workers.model.device import memory_text
from workers.model.result import Check, Failure, Observed, Verdict
from workers.model.watchdog import Phase
from workers.sandbox.messages import ChildExit, Fault

FLOOD_BYTES = 2**20
FROM_OUTSIDE = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
_MEANINGS = {
    signal.SIGSEGV: "an invalid address",
    signal.SIGBUS: "a bus error",
    signal.SIGABRT: "abort, a failed assertion, or damage to the heap",
    signal.SIGFPE: "an integer division by zero, or one that overflows",
    signal.SIGILL: "a trap, or an instruction that this processor lacks",
    signal.SIGKILL: "from outside, as when the machine runs out of memory",
}
_UNALIGNED = "an invalid address, or an aligned vector access to unaligned memory"


def came_from_outside(death: ChildExit) -> bool:
    return death.why == "signal" and death.number in FROM_OUTSIDE


def verdict_on(death: ChildExit) -> Verdict:
    cause, event = _event(death)
    if not death.built:
        return _verdict(death, "error", "build", cause, f"building or loading the kernel {event}")
    if death.why == "size":
        return Verdict("skip", note=f"it needs more than {memory_text(death.number)} of memory")
    if not death.launched:
        return _verdict(death, "error", None, cause, f"making the inputs and reference {event}")
    if death.phase != Phase.LAUNCH:
        message = (
            f"the process {event} after the kernel had returned: "
            "the kernel may have damaged memory that is not its own"
        )
        return _verdict(death, "timeout" if cause == "timeout" else "crash", None, cause, message)
    if (fault := death.fault) and fault.tensor:
        message = f"the kernel {_out_of_bounds(fault)}{_place(death)}, and was stopped by {cause}"
        side = "over" if fault.distance >= 0 else "under"
        cause = f"{side}{'run' if fault.access == 'wrote' else 'read'}"
        return _verdict(death, "crash", "memory", cause, message, fault.tensor)
    message = f"the kernel {event}{_place(death)}"
    if death.printed > FLOOD_BYTES:
        message += f"; it had printed {memory_text(death.printed)}"
    if death.why == "timeout":
        return _verdict(death, "timeout", "launch", cause, message)
    check: Check = "memory" if death.why == "runaway" else "launch"
    return _verdict(death, "crash", check, cause, message)


def blame_sequence(death: ChildExit, previous: str | None) -> Verdict:
    """For a death that did not repeat when its case ran alone."""
    earlier = f"{death.earlier:,} earlier case{'s' * (death.earlier != 1)}"
    if death.shared:
        earlier += " of this kernel and others"
    last = f", the last of them {previous}" if previous else ""
    message = (
        f"the process {_event(death)[1]}{_place(death)} after {earlier}{last}, but this case "
        "passes alone: the kernel overruns its own heap memory, or keeps state between calls"
    )
    # In a child that other kernels used too, this one may be innocent.
    verdict = _verdict(death, "crash", "memory", "sequence", message)
    return replace(verdict, intermittent=death.shared)


def _verdict(
    death: ChildExit,
    observed: Observed,
    check: Check | None,
    cause: str,
    message: str,
    tensor: str | None = None,
) -> Verdict:
    output, build_dir = death.output, death.build_dir
    failure = Failure(check, cause, message, tensor, output=output, build_dir=build_dir)
    return Verdict(observed, failure)


def _event(death: ChildExit) -> tuple[str, str]:
    """Its cause, and a predicate that says what happened."""
    if death.why == "timeout":
        return "timeout", f"did not return within {death.limit:.3g} s"
    if death.why in ("runaway", "size"):
        return "out_of_memory", f"kept allocating, and was stopped at {memory_text(death.number)}"
    if death.why == "exit":
        return "exit", f"called exit({death.number})"
    try:
        known = signal.Signals(death.number)
    except ValueError:
        return f"signal_{death.number}", f"was killed by signal {death.number}"
    meaning = _MEANINGS.get(known) or (signal.strsignal(known) or "").lower()
    if (fault := death.fault) and known in (signal.SIGSEGV, signal.SIGBUS):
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
    """Counts whole elements, up to and including the one that faulted."""
    elements = fault.distance // fault.itemsize
    elements = elements + 1 if fault.distance >= 0 else -elements
    size = elements * fault.itemsize
    side = "past the end" if fault.distance >= 0 else "before the start"
    return f"{fault.access} {size:,} byte{'s' * (size != 1)} {side} of {fault.tensor}"


def _place(death: ChildExit) -> str:
    line = _source_line(*death.fault.code) if death.fault and death.fault.code else None
    return f" at {line}" if line else ""


@lru_cache(maxsize=256)
def _source_line(library: str, offset: int) -> str | None:
    return source_line(Owner(library, offset))
