"""The interface of a back end: find devices, build, launch. Checking is done by later layers."""

import inspect
import mmap
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args

from workers.backends.coverage import read_line_log
from workers.backends.structs import Nesting
from workers.model.case import Effort, Layout, Variant
from workers.model.device import Device, DeviceKind, Emulator
from workers.model.dtypes import Array
from workers.model.job import Coverage
from workers.model.kernel import Kernel, Step
from workers.model.result import CaseEnded
from workers.model.watchdog import TensorSpan, Watchdog
from workers.ops.op import Op

GRID_KEYS = ("grid", "block", "shared_memory")
BUILD_KEYS = ("flags", "include_dirs", "libraries", "compiler", "compile_commands")
FAR_GAP = 2**21
"""The fewest bytes between the parts of a tensor in the `far` layout."""


@dataclass(frozen=True)
class BuildRequest:
    kernel: Kernel
    variant: Variant
    op: Op
    device: Device
    watch: Watchdog
    effort: Effort = "standard"
    coverage: Path | None = None
    """The folder for what `Backend.read_coverage` reads, if the run asks for that."""


class Region(NamedTuple):
    """A pointer argument: `start` bytes into `image`, which holds a tensor between its canaries.

    A device with memory of its own gets a copy of the whole image, and copies it all back.
    Arguments that alias each other are the same object.
    """

    image: Array
    start: int
    address: int
    """The host address of `image[start]`."""


class Number(NamedTuple):
    ctype: str
    """A NumPy name such as `int32`, `uint64` or `float64`."""
    value: int | float


GuardSide = Literal["padded", "end", "start"]
"""The end of a tensor that touches an unreadable page; "padded" for neither."""
Argument = Region | Number | None
Arrays = Sequence[Any]
"""Arrays of a framework's own type."""


class NativeCall(NamedTuple):
    direction: Step
    args: list[Argument]
    grid: tuple[int, ...] | None
    block: tuple[int, ...] | None
    shared_memory: int
    threads: int
    """The fewest threads for a launch with no `grid`: the elements of the largest tensor."""
    shapes: Mapping[str, tuple[int, ...]] = {}
    """The shapes of the op's tensors, as its signature writes them. Default grids follow them."""
    guard_side: GuardSide = "padded"
    tensors: Sequence[TensorSpan] = ()
    """The memory that the kernel may touch, on the host. A `far` tensor has several spans."""
    overread: int = 0
    """Bytes that it may read past the end of each."""
    poison: int = 0xFF
    """The byte that fills its outputs. It differs between the launches of a case."""
    nesting: Nesting | None = None
    """How `args` go into structs. Only a back end that has `structs` ever sees one."""


Timer = Callable[[int], float]
"""Launches that many times, and returns the seconds that took."""


class DeviceTimer(ABC):
    """A `Timer` that reads a device's own clock where it can."""

    includes_host = False
    on_card = True
    """Whether the device has a cache of its own, which `is_cold` empties before each launch."""
    is_cold = True
    launched_more = False
    """Whether the latest call launched more often than it was asked to."""

    @abstractmethod
    def __call__(self, launches: int) -> float: ...

    @abstractmethod
    def copier(self, nbytes: int) -> "DeviceTimer":
        """Times a copy within the device's memory. Raises `Skipped` if there is no room."""


class TimedCall(NamedTuple):
    """A call's timer, and how the call's images get to the device and back. Neither is timed."""

    timer: Timer
    upload: Callable[[], None] = lambda: None
    download: Callable[[], None] = lambda: None


def wall_timer(launch: Callable[[], object]) -> Timer:
    def timer(launches: int) -> float:
        start = time.perf_counter()
        for _ in range(launches):
            launch()
        return time.perf_counter() - start

    return timer


@dataclass(slots=True)
class Launches:
    """What was seen of a candidate's own kernels during one call."""

    stop_at_first: bool = False
    """Asks that the call be ended before a kernel runs."""
    is_seen: bool = False
    begun: int = 0
    count: int = 0
    """Those that did not raise."""
    used: bool = False
    """Whether an output comes from them."""


@dataclass(slots=True)
class Configurations:
    """Lets the runner choose for a kernel's autotuner."""

    index: int = 0
    count: int = 1
    """The most that any autotuner has had to choose from, since the runner last reset it."""
    used: dict[str, str] = field(default_factory=dict)
    """The settings of each tuned kernel in the latest calls, in words."""


def private_memory(size: int, guard: int) -> mmap.mmap:
    return mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)


class NativeProgram(ABC):
    """A built kernel that takes pointers and numbers."""

    build_dir: str | None = None
    alignment: int = 1
    """Bytes that `Region.start` and `Region.address` must be multiples of on this device."""
    copies: bool = False
    """Whether it works on copies of the images that have no guard pages."""
    takes_far: bool = False
    """Whether it leaves images where they are. That of a `far` tensor spans many gigabytes."""
    slowdown: float = 1.0
    """The factor by which a launch gets more time for its work, and than its `timeout` says."""

    def map_memory(self, size: int, guard: int) -> mmap.mmap:
        """Memory for tensors, of which `guard` bytes at each end will be made unreadable."""
        return private_memory(size, guard)

    def repro_files(self) -> dict[str, Path]:
        """Further files of a saved case, by name. One may replace the back end's launcher."""
        return {}

    times_in_place: bool = False
    """Whether `timed_call` reads and writes the call's own images, which can then be judged."""

    @abstractmethod
    def launch(self, call: NativeCall) -> None:
        """Launches, and returns once the images hold the outputs.

        Raises `Failed`, `DeviceLost` or `Skipped`.
        """

    def use_exact_memory(self) -> None:  # noqa: B027
        """From now on gives each tensor an allocation of its own size, for a `CheckingTool`."""

    def save_coverage(self) -> None:  # noqa: B027
        """Called by the handler of a fatal signal, to keep what the launch has reached."""

    def admit(self, work: int) -> None:  # noqa: B027
        """Precedes a case of so many operations. Raises `Skipped` if an emulator is too slow."""

    def timer(self, call: NativeCall) -> Timer:
        """Times the launch alone, by the device's clock where there is one."""
        return wall_timer(lambda: self.launch(call))

    def timed_call(self, call: NativeCall) -> TimedCall:
        return TimedCall(self.timer(call))

    def count_launches(self, call: NativeCall) -> int | None:
        """How many device kernels `launch` starts, if that is known."""
        return None

    def launch_facts(self, call: NativeCall) -> dict[str, Any]:
        """What the repro launcher needs to know of this launch, besides its arguments."""
        return {}


class CheckingTool(NamedTuple):
    """A program that runs another, and logs the faults of its kernels."""

    name: str
    command: Callable[[Path], list[str]]
    """For the path of the log, the words to put before the other program's."""
    read: Callable[[str], CaseEnded | None]
    """What a whole log comes to. None if it shows that there was no fault."""


def far_parts(array: Array) -> list[tuple[int, int]]:
    """The address and bytes of each part of an array in the `far` layout; none for any other."""
    axes = sorted(zip(array.strides, array.shape, strict=True))
    axes = [(stride, size) for stride, size in axes if size > 1]
    if not axes or not array.size:
        return []
    *inner, (stride, count) = axes
    nbytes = sum(step * (size - 1) for step, size in inner) + array.itemsize
    is_far = stride - nbytes >= max(FAR_GAP, 4 * nbytes)
    return [(array.ctypes.data + at * stride, nbytes) for at in range(count * is_far)]


class ImageCopy(NamedTuple):
    """A framework's array, inside a copy of its whole image."""

    array: Any
    read_image: Callable[[], Array]


class ArrayProgram(ABC):
    """A function of a framework's own arrays. What its calls raise is the kernel's error."""

    build_dir: str | None = None
    poison: int = 0xFF
    """The byte to fill outputs with, if the back end allocates them. Set before each call."""
    launches: Launches
    """For a back end that sees the entry's kernels to fill in. Set before each call."""
    copies: bool = False
    """Whether inputs go through `copy_image`, so that their copies have canaries too."""
    takes_far: bool = False
    """Whether `to_device` shares the memory of an array that `far_parts` splits."""
    configurations: Configurations | None = None
    """Set by a back end that can be told which configuration to run."""

    @abstractmethod
    def to_device(self, array: Array) -> Any:
        """The framework's array with these values, and where it can, these strides."""

    def copy_image(self, array: Array, region: Region) -> ImageCopy:
        """Like `to_device`, for an `array` that is not empty and lies in `region`."""
        raise NotImplementedError

    def poison_free_memory(self, sizes: Sequence[int]) -> None:  # noqa: B027
        """Leaves `poison` where the next arrays of these sizes in bytes are likely to lie."""

    @abstractmethod
    def to_host(self, array: Any) -> Array: ...

    @abstractmethod
    def call(self, direction: Step, arrays: Arrays, keywords: dict[str, Any]) -> Any:
        """Call the entry of that direction, and return its array or arrays once they are ready.

        A sampler's keywords include `seed` and `offset`.
        """

    def differentiate(
        self, inputs: Arrays, upstream: Arrays, wanted: Sequence[int], keywords: dict[str, Any]
    ) -> Arrays:
        """The gradients of the inputs at `wanted`, by autodiff. `upstream` may hold None."""
        raise NotImplementedError

    def timer(self, launch: Callable[[], object]) -> Timer:
        return wall_timer(launch)

    def launch_facts(self, direction: Step, keywords: dict[str, Any]) -> dict[str, Any]:
        """What the repro launcher needs to know of this call. `keywords` go to the entry."""
        return {"keywords": keywords}


class Backend(ABC):
    """A way to build and launch kernels. The driver loads it too, so import libraries lazily."""

    name: str
    aliases: tuple[str, ...] = ()
    """Other names that a suite's `backend` key may use, in lower case."""
    convention: Literal["native", "array"]
    suffixes: tuple[str, ...] = ()
    """Sources with these endings choose this back end."""
    imports: tuple[str, ...] = ()
    """A Python source that imports one of these packages chooses this back end."""
    precedence: int = 10
    """The highest wins when a source's imports match several. The built-in ones have less."""
    distributions: tuple[str, ...] = ()
    """The installed packages whose versions a run records."""
    runs_on: tuple[str, ...] = ("cpu",)
    device_kinds: tuple[DeviceKind, ...] = ()
    """The kinds of device that it brings. A kind that nobody declares gets the defaults."""
    without_device: Literal["skip", "build", "interpret"] = "skip"
    """What a CPU worker does in a run that has no such device."""
    emulates: tuple[str, ...] = ()
    """The names that `--emulate` has for its emulators."""
    optional_tools: Mapping[str, str] = {}
    """For flags such as `--sanitize`, the one of `tools` that `orchestrate devices` asks about."""
    modes: tuple[str, ...] = ()
    """Ways to run a kernel, such as eager or compiled. The first is the default."""
    layouts: tuple[Layout, ...] = tuple(each for each in get_args(Layout) if each != "far")
    """`far` is only for programs that set `takes_far`."""
    autodiff: bool = False
    returnable: tuple[str, ...] = ()
    """The dtypes that a native entry may return. That output is then the last of a call's args."""
    structs: Literal["none", "numbers", "any"] = "none"
    """What `struct(...)` in `args` may hold. With "any" there is `pointer(...)` too."""
    preload: tuple[str, ...] = ()
    """Slow imports that start no thread, so that children can be forked with them loaded."""
    forkable: bool = True
    """False if merely importing its libraries makes a fork unsafe."""
    checks_heap: bool = False
    """Whether its kernels get a `malloc` whose `free` notices an overrun."""
    loads_driver: bool = True
    """False if its self-test and `find_devices` are safe to run in the node's own process."""
    compiles_at_launch: bool = True
    """False if a launch never compiles, so that a timeout which does not repeat was a hang."""

    def missing(self) -> str | None:
        """What to install, if it cannot work on this machine. Imports nothing heavy."""
        return None

    def self_test(self) -> str | None:
        """What is wrong, if it is installed and yet cannot build a trivial kernel."""
        return None

    def tools(self, kernel: Kernel) -> tuple[str | None, ...]:
        """The programs that build this kernel. None is all that `missing` and `self_test` check."""
        return (None,)

    def missing_tool(self, tool: str) -> str | None:
        """As `missing`, for one of `tools`."""
        return self.missing()

    def test_tool(self, tool: str) -> str | None:
        """As `self_test`, for one of `tools`. One that the user named and is absent is broken."""
        return None

    def tool_identity(self, kernel: Kernel) -> str:
        """Text that changes with this machine's `tools`, as builds give it to the cache."""
        return ""

    def find_devices(self, node: str) -> list[Device]:
        """The devices that it adds to the CPUs. Called in a process that is thrown away."""
        return []

    def emulator(self, name: str, kernel: Kernel) -> Emulator | None:
        """The device that one of `emulates` is for this kernel. None if it has no use for it.

        `build` then gets a core whose `emulator` this is.
        """
        return None

    def emulators(self, name: str, kernel: Kernel) -> list[Emulator]:
        """As `emulator`, for a name that stands for several models. Each runs every case."""
        return [found] if (found := self.emulator(name, kernel)) else []

    def emulator_tools(self, name: str, kernel: Kernel | None) -> tuple[str | None, ...]:
        """As `tools`, on one of `emulates`. With no kernel: all, the most needed first."""
        return self.tools(kernel) if kernel else (None,)

    def implied_features(self, kernel: Kernel) -> tuple[str, ...]:
        """What an emulated kernel requires without saying so, as its flags or headers show."""
        return ()

    def cannot_use(self, kind: str) -> str | None:
        """Why this installation cannot use a kind of device in `runs_on`, and what to install."""
        return None

    def versions(self) -> dict[str, str]:
        """The versions of its compilers and libraries, for the record of a run."""
        from importlib.metadata import distributions

        return {
            name: found.version for name in self.distributions for found in distributions(name=name)
        }

    def unused_keys(self) -> tuple[str, ...]:
        """The suite keys that mean nothing to it. A kernel that sets one has a mistake."""
        return ("kwargs",) if self.convention == "native" else GRID_KEYS

    def declared_parameters(self, kernel: Kernel, entry: str) -> list[str] | None:
        """The C declaration of each parameter that `args` must supply, for hints."""
        return None

    def repro_launcher(self) -> Path | None:
        """The launcher for `repro --save`: `repro_launcher.py` in its package, or in a base's."""
        modules = (inspect.getmodule(base) for base in type(self).__mro__)
        files = (inspect.getfile(module) for module in modules if module and module.__package__)
        return next(
            filter(Path.exists, (Path(f).parent / "repro_launcher.py" for f in files)), None
        )

    def repro_facts(self, kernel: Kernel, entry: str) -> dict[str, Any]:
        """The keys that it adds to a saved case's `case.json`, for its launcher."""
        return {}

    def environment(self, device: Device) -> dict[str, str]:
        """Variables to set before its libraries are imported."""
        return {}

    def read_coverage(self, kernel: Kernel, folder: Path, build_dir: str | None) -> Coverage:
        """The lines that a build's children have noted in `BuildRequest.coverage`."""
        return read_line_log(folder)

    def has_sanitizer(self, kernel: Kernel) -> bool:
        """Whether its code has checks compiled in, by `sanitize` or by the user's own flags."""
        return False

    def preloads(self, kernel: Kernel) -> tuple[str, ...]:
        """The libraries that the kernel's process must start with, such as a sanitizer's."""
        return ()

    def checking_tools(self, kernel: Kernel, device: Device) -> list[CheckingTool]:
        """Those under which `Kernel.sanitize` runs each case again once it has passed."""
        return []

    def cannot_sanitize(self, kernel: Kernel) -> str | None:
        """Why `Kernel.sanitize` has no effect on it, even on a real device."""
        return f"the {self.name} back end has no sanitizer"

    def prepare(self, kernel: Kernel) -> None:  # noqa: B027
        """Cache what every child would work out anew. Runs where children are forked from."""

    def prepare_emulated(self, kernel: Kernel, emulator: Emulator) -> None:
        """As `prepare`, where the children emulate."""
        self.prepare(kernel)

    def compiles_per_shape(self, mode: str | None) -> bool:
        """Whether each new shape costs a compilation or the like; such builds get fewer shapes."""
        return False

    @abstractmethod
    def build(self, request: BuildRequest) -> NativeProgram | ArrayProgram:
        """Builds a kernel. Raises a `build_error`, or `Skipped` if the device cannot run it."""
