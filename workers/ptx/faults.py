"""Words what the runtime found."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from workers.model.result import MachineError
from workers.ptx.allocations import Allocation
from workers.ptx.errors import Fault, FaultKind
from workers.ptx.lines import line_of
from workers.ptx.native import LOCAL_WINDOW, SHARED_WINDOW, Party, Request
from workers.ptx.syntax import Instruction

_MATTERS = "and the results depend on it"
_FAULTS: dict[str, tuple[FaultKind, str]] = {
    "shared_race": ("race", "race on {place}: {second} and {first}, with no barrier between them"),
    "global_race": ("race", "race on {place}: {second} and {first}, with nothing to order them"),
    "narrow_scope": (
        "race",
        "race on {place}: {second} and {first}, but one of them is atomic only within its block",
    ),
    "stale_read": (
        "race",
        "race on {place}: {second}, and {first} through the read-only cache, which need not see "
        "that: `__ldg` and `const __restrict__` are for memory that the kernel does not write",
    ),
    "copy_in_flight": (
        "race",
        f"{{one}} reads {{place}} at {{line}} before the wait for a cp.async to it, {_MATTERS}",
    ),
    "divergent_barrier": (
        "barrier",
        "threads of a block wait at different barriers: {one} at {line}, and {other} at "
        "{other_line}",
    ),
    "skipped_barrier": (
        "barrier",
        "{one} goes on to {line} without the barrier at {other_line}, at which {other} waits",
    ),
    "barrier_counts_differ": (
        "barrier",
        "{one} at {line} and {other} at {other_line} give one barrier different numbers of threads",
    ),
    "barrier_never_fills": (
        "barrier",
        "{one} waits at {line} for {detail} threads, and so many never come",
    ),
    "bad_barrier": (
        "barrier",
        "{one} at {line} asks for barrier {address} with {detail} threads, but barriers go up to "
        "15 and count threads in multiples of 32",
    ),
    "bad_mbarrier": (
        "barrier",
        "{one} at {line} uses an mbarrier that is not initialised, or with a count out of range",
    ),
    "lane_not_in_mask": (
        "barrier",
        "{one} is lane {lane}, which is not in the mask {detail:#010x} that it gives at {line}",
    ),
    "lane_never_arrives": (
        "barrier",
        "{one} waits at {line} for the lanes {detail:#010x}, but {other} is one of them and waits "
        "at {other_line} for something else",
    ),
    "absent_lane": (
        "barrier",
        f"{{one}} shuffles at {{line}} from lane {{detail}}, which takes no part, {_MATTERS}",
    ),
    "partial_warp": (
        "barrier",
        "{one} reaches a matrix instruction at {line} that needs all 32 lanes, but lane {detail} "
        "has exited or does not exist",
    ),
    "fragment_differs": (
        "barrier",
        "{one} and {other} give different addresses or strides for one matrix at {line}",
    ),
    "out_of_bounds": ("memory", "{one} {does} {detail} bytes out of bounds at {line}: {place}"),
    "misaligned": (
        "memory",
        "{one} {does} {detail} bytes at {line}, at an address that is no multiple of {detail}: "
        "{place}",
    ),
    "read_only": ("memory", "{one} {does} read-only memory at {line}: {place}"),
    "local_atomic": ("memory", "{one} uses an atomic on local memory at {line}"),
    "uninitialised_shared": (
        "memory",
        f"{{one}} reads {{place}} at {{line}}, which nothing has written, {_MATTERS}",
    ),
    "stack_overflow": ("memory", "{one} overflows its stack at {line}"),
    "bad_jump": ("memory", "{one} calls or jumps at {line} to what is not a target"),
    "assert": ("trap", "the assertion `{assertion}` fails in {one} at {line}"),
    "trap": ("trap", "{one} traps at {line}"),
    "too_much_work": ("work", "the launch takes more than {max_work:,} warp instructions"),
    "endless_wait": (
        "deadlock",
        "{one} spins at {line} on memory that no running thread will change{unstarted}",
    ),
}
_FENCE = re.compile(r"membar\.(?:gl|sys)|fence\S*\.(?:gpu|sys)|\.release|\.acq_rel")
_UNFENCED = "; an atomic hands data to another block only after a `__threadfence()`"
_IN_A_WARP = "; even the lanes of one warp need `__syncwarp()` or `__syncthreads()`"
_IN_A_PROGRAM = "; a program's warps need `tl.debug_barrier()` between a store and a load"
_VERBS = {"atom": "updates", "red": "updates", "st": "writes", "stmatrix": "writes"}


@dataclass
class Scene:
    """What a launch's fault refers to."""

    request: Request
    instructions: Sequence[Instruction]
    """That of each step."""
    copy_sources: frozenset[int]
    """The steps that stand for the reading half of a `cp.async`."""
    files: Mapping[int, str]
    regions: Sequence[Allocation]

    def fault(self) -> Exception:
        record = self.request.fault
        cause = record.cause.decode()
        if cause == "host_memory":
            return MachineError("this machine has too little memory to emulate the launch")
        kind, template = _FAULTS[cause]
        first, second = record.first, record.second
        region = self._region()
        unstarted = f", while {record.detail:,} blocks cannot start" if record.detail else ""
        message = template.format(
            one=self._thread(first),
            other=self._thread(second, beside=first),
            line=self._line(first),
            other_line=self._line(second),
            first=self._access(first, self._thread(first, beside=second)),
            second=self._access(second, self._thread(second)),
            does=self._verb(first),
            lane=first.thread % 32,
            place=self._place(region, cause == "out_of_bounds"),
            address=record.address,
            detail=record.detail,
            assertion=self.request.assertion.decode(errors="replace"),
            max_work=self.request.max_work,
            unstarted=unstarted,
        )
        message += self._advice(cause)
        is_allocation = region is not None and region.address < LOCAL_WINDOW
        return Fault(kind, cause, message, region.label if region and is_allocation else None)

    def _advice(self, cause: str) -> str:
        """For the races that look ordered to their author."""
        first, second = self.request.fault.first, self.request.fault.second
        if cause not in ("shared_race", "global_race"):
            return ""
        verbs = {self._verb(first), self._verb(second)}
        if first.block != second.block:
            opcodes = " ".join(each.opcode for each in self.instructions)
            is_unfenced = "atom." in opcodes and not _FENCE.search(opcodes)
            return _UNFENCED if is_unfenced and "reads" in verbs else ""
        if self.request.is_triton:
            return _IN_A_PROGRAM if first.step != second.step and cause == "global_race" else ""
        return _IN_A_WARP if first.thread // 32 == second.thread // 32 and len(verbs) > 1 else ""

    def _thread(self, party: Party, beside: Party | None = None) -> str:
        thread = f"thread {_coordinates(party.thread, self.request.block)}"
        if beside is not None and beside.block == party.block:
            return thread
        return f"{thread} of block {_coordinates(party.block, self.request.grid)}"

    def _line(self, party: Party) -> str:
        return line_of(self.instructions[party.step], self.files) if party.step >= 0 else ""

    def _verb(self, party: Party) -> str:
        instruction = self.instructions[party.step]
        if instruction.opcode.startswith(("cp.", "wmma.store", "mbarrier")):
            return "reads" if party.step in self.copy_sources else "writes"
        return _VERBS.get(instruction.name, "reads")

    def _access(self, party: Party, thread: str) -> str:
        return f"{thread} {self._verb(party)} it at {self._line(party)}"

    def _region(self) -> Allocation | None:
        """The one that the address should lie in, or else the one it lies in or just beside."""
        record = self.request.fault
        if not record.address:
            return None
        if record.region >= 0 and record.first.step >= 0 and _is_about_memory(record.cause):
            return self.regions[int(record.region)]

        def distance(region: Allocation) -> int:
            end = region.address + region.size
            return int(max(region.address - record.address, record.address + 1 - end, 0))

        nearest = min(self.regions, key=distance, default=None)
        return nearest if nearest and distance(nearest) < 1 << 20 else None

    def _place(self, region: Allocation | None, with_size: bool) -> str:
        address = self.request.fault.address
        if region is not None:
            name = f"`{region.label}`"
            if region.address >= SHARED_WINDOW:
                name = f"shared {name}" if region.label else "dynamic shared memory"
            size = f", which has {region.size:,} bytes" if with_size else ""
            return f"byte {address - region.address:,} of {name}{size}"
        for window, name in ((SHARED_WINDOW, "shared"), (LOCAL_WINDOW, "its local")):
            if abs(address - window) <= 1 << 32:
                return f"byte {address - window:,} of {name} memory"
        return f"address {address:#x}, which is in no allocation"


def _is_about_memory(cause: bytes) -> bool:
    return _FAULTS[cause.decode()][0] in ("race", "memory")


def _coordinates(index: int, extent: Sequence[int]) -> str:
    x, y, z = index % extent[0], index // extent[0] % extent[1], index // extent[0] // extent[1]
    return f"({x}, {y}, {z})" if extent[2] > 1 else f"({x}, {y})" if extent[1] > 1 else str(x)
