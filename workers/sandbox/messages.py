"""The messages between a worker, its fork server and a child."""

from typing import Literal

from msgspec import Struct

from workers.model.case import Case, Variant
from workers.model.device import Device
from workers.model.job import CacheState, Settings
from workers.model.kernel import Kernel, MemoryContract, Numerics
from workers.model.result import Timing, Verdict
from workers.model.watchdog import Access, Phase, TensorSpan


class ServerConfig(Struct, frozen=True, tag=True):
    backend: str
    device: Device
    settings: Settings
    references: int = -1
    """The descriptor of the worker's `ReferenceCache`, as the server has received it."""
    preloads: tuple[str, ...] = ()


class LoadBuild(Struct, frozen=True, tag=True):
    """Names the build that the following tasks are about. It gets no reply."""

    kernel: Kernel
    variant: Variant
    shares_references: bool = False
    """Whether another build has the same inputs and expected values, so that caching them pays."""
    coverage: str = ""
    """The folder for `BuildRequest.coverage`."""


class RunIndices(Struct, frozen=True, tag=True):
    """Build, then run these cases until `seconds` have passed."""

    indices: list[int]
    seconds: float = 0.0


class TryCase(Struct, frozen=True, tag=True):
    """Run a case that need not be in the matrix, perhaps under another contract."""

    case: Case
    numerics: Numerics | None = None
    memory: MemoryContract | None = None
    launch_seconds: float | None = None
    """A shorter deadline for the launch."""


class FetchInputs(Struct, frozen=True, tag=True):
    """Make the inputs of a case, and launch nothing."""

    case: Case


class TimeLaunch(Struct, frozen=True, tag=True):
    case: Case
    seconds: float
    cache: CacheState | None = None


Task = RunIndices | TryCase | FetchInputs | TimeLaunch


class TaskRequest(Struct, frozen=True, tag=True):
    task: Task
    fresh: bool = False


class TaskDone(Struct, frozen=True):
    """The end of a task, whose results are in the journal."""

    unbuilt: Verdict | None = None
    """The verdict for every case, if the build failed or was skipped."""
    timing: Timing | None = None
    inputs: dict[str, bytes] | None = None
    trouble: str | None = None
    """The text of a `MachineError` that ended the task."""
    spent: bool = False
    """The child has lost its device, and must not be used again."""
    build_dir: str | None = None


class Fault(Struct, frozen=True):
    """What a child's signal handler saw."""

    signal: int
    address: int | None = None
    access: Access = "accessed"
    tensor: str | None = None
    """The tensor that the address is near."""
    distance: int = 0
    """Bytes from the tensor's end if not negative; else from its start."""
    itemsize: int = 1
    stack_overflow: bool = False
    code: tuple[str, int] | None = None
    """The kernel's library, and the offset in it of the innermost call."""
    tensors: tuple[TensorSpan, ...] = ()
    """Those of the launch, after an abort: a sanitizer's report has only an address."""


ExitReason = Literal["signal", "exit", "timeout", "runaway", "size"]
"""`runaway` is a launch that kept allocating; `size` is a case too large for the worker."""


class ChildExit(Struct, frozen=True):
    """A child ended, or was killed, before its task was done."""

    why: ExitReason
    number: int
    """The signal, the exit status, or the bytes that it held."""
    phase: Phase
    limit: float
    """The seconds that the phase was given."""
    built: bool
    launched: bool
    """Whether the case in flight had reached the kernel."""
    fault: Fault | None
    seconds: float = 0.0
    """How long that case had been running."""
    earlier: int = 0
    """How many cases this child had finished."""
    shared: bool = False
    """Whether this child had run other builds."""
    output: str = ""
    printed: int = 0
    build_dir: str | None = None
    report: str = ""
    """A sanitizer's, if the output has one."""


class ServerReply(Struct, frozen=True):
    journal: bytes
    """A frame for each `Result`."""
    done: TaskDone | None = None
    ending: ChildExit | None = None
