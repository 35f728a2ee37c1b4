"""What a back end provides: find devices, build, launch. Every check is written above this."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, get_args

from workers.model.case import Direction, Layout, Variant
from workers.model.device import Device, DeviceKind
from workers.model.dtypes import Array
from workers.model.kernel import Kernel
from workers.model.watchdog import Watchdog
from workers.ops.op import Op


@dataclass(frozen=True)
class BuildRequest:
    kernel: Kernel
    variant: Variant
    op: Op
    device: Device
    watch: Watchdog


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


Argument = Region | Number | None


class NativeCall(NamedTuple):
    direction: Direction
    args: list[Argument]
    grid: tuple[int, ...] | None
    block: tuple[int, ...] | None
    shared_memory: int
    threads: int
    """With no `grid`, the launch has at least this many: the largest tensor's elements."""
    shapes: Mapping[str, tuple[int, ...]] = {}
    """Of the op's tensors, as its signature writes them. Default grids follow them."""


Timer = Callable[[int], float]
"""Launches that many times, and returns the seconds that took."""


def wall_timer(launch: Callable[[], object]) -> Timer:
    def timer(launches: int) -> float:
        start = time.perf_counter()
        for _ in range(launches):
            launch()
        return time.perf_counter() - start

    return timer


class NativeProgram(ABC):
    """A built kernel that takes pointers and numbers."""

    build_dir: str | None = None
    alignment: int = 1
    """Bytes that `Region.start` and `Region.address` must be multiples of on this device."""
    copies: bool = False
    """Whether it works on copies of the images, which guard pages cannot protect."""

    @abstractmethod
    def launch(self, call: NativeCall) -> None:
        """Returns once the images hold the outcome. Raises `Failed`, `DeviceLost` or `Skipped`."""

    def timer(self, call: NativeCall) -> Timer:
        """Times the launch alone, by the device's clock where there is one."""
        return wall_timer(lambda: self.launch(call))


class ArrayProgram(ABC):
    """A function of a framework's own arrays. What its calls raise is the kernel's error."""

    build_dir: str | None = None
    poison: int = 0xFF
    """Set before each call: the byte for outputs that the back end, not the heap, provides."""

    @abstractmethod
    def to_device(self, array: Array) -> Any:
        """The framework's array with these values, and where it can, these strides."""

    @abstractmethod
    def to_host(self, array: Any) -> Array: ...

    @abstractmethod
    def call(self, direction: Direction, arrays: Sequence[Any], keywords: dict[str, Any]) -> Any:
        """Call the entry of that direction, and return its array or arrays once they are ready.

        A sampler's keywords include `seed` and `offset`.
        """

    def differentiate(
        self,
        inputs: Sequence[Any],
        upstream: Sequence[Any | None],
        wanted: Sequence[int],
        keywords: dict[str, Any],
    ) -> Sequence[Any]:
        """The gradients of the inputs at `wanted`, by autodiff. `upstream` has one per output."""
        raise NotImplementedError

    def timer(self, launch: Callable[[], object]) -> Timer:
        return wall_timer(launch)


class Backend(ABC):
    """Its module exports one instance as `BACKEND`, and imports its libraries inside methods."""

    name: str
    convention: Literal["native", "array"]
    suffixes: tuple[str, ...] = ()
    """Sources with these endings choose this back end."""
    runs_on: tuple[DeviceKind, ...] = ("cpu",)
    without_device: Literal["skip", "build", "interpret"] = "skip"
    """What a CPU worker does in a run that has no such device."""
    modes: tuple[str, ...] = ()
    """The first is the default."""
    layouts: tuple[Layout, ...] = get_args(Layout)
    autodiff: bool = False
    preload: tuple[str, ...] = ()
    """Slow imports that start no thread, so that children can be forked with them loaded."""
    forkable: bool = True
    """False if merely importing its libraries makes a fork unsafe."""
    checks_heap: bool = False
    """Whether its kernels get a `malloc` whose `free` notices an overrun."""

    def missing(self) -> str | None:
        """What to install, if it cannot work on this machine. Imports nothing heavy."""
        return None

    def self_test(self) -> str | None:
        """What is wrong, if it is installed and yet cannot build a trivial kernel."""
        return None

    def find_devices(self, node: str) -> list[Device]:
        """The devices that it adds to the CPUs. Called in a process that is thrown away."""
        return []

    def versions(self) -> dict[str, str]:
        """Of its compilers and libraries, for the record of a run."""
        return {}

    def environment(self, device: Device) -> dict[str, str]:
        """Variables to set before its libraries are imported."""
        return {}

    def prepare(self, kernel: Kernel) -> None:  # noqa: B027
        """Cache what every child would work out anew. Runs where children are forked from."""

    def compiles_per_shape(self, mode: str | None) -> bool:
        """Whether each new shape costs a compilation or the like; such builds get fewer shapes."""
        return False

    @abstractmethod
    def build(self, request: BuildRequest) -> NativeProgram | ArrayProgram:
        """Raises `Failed` with status `error`, or `Skipped` if the device cannot run this."""
