"""What CUDA and OpenCL share: everything above allocate, copy and launch.

A launch checks the arguments against the kernel's parameters, settles the grid, copies each
tensor's image to the device, runs, and copies the images back, canaries included.
"""

import math
import textwrap
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from workers.backends.base import Argument, NativeCall, NativeProgram, Number, Region, Timer
from workers.building.cache import build_error
from workers.cases import Direction
from workers.kernel import Kernel
from workers.results import Failed, Failure

DEFAULT_BLOCK = 256
POINTER_BYTES = 8
MAX_LIST_CHARACTERS = 400

Kind = Literal["pointer", "integer", "float"]
Sizes = tuple[int, ...]


class Parameter(NamedTuple):
    """One of a kernel's parameters, as far as its compiler tells."""

    text: str
    kinds: tuple[Kind, ...]
    size: int | None


class Limits(NamedTuple):
    """Of one kernel on one device."""

    threads: int
    """In one block."""
    block: Sizes
    grid: Sizes
    shared_memory: int
    """Bytes that a launch may add to what the kernel declares."""
    required_block: Sizes | None = None


class Extent(NamedTuple):
    """The size of a launch. `grid` and `block` have the same number of axes."""

    grid: Sizes
    block: Sizes
    shared_memory: int


class Allocation(ABC):
    """The memory in which a device sees one image."""

    pointer: Any
    """What a kernel is given for the tensor in it."""

    @abstractmethod
    def upload(self) -> None: ...

    @abstractmethod
    def download(self) -> None: ...

    @abstractmethod
    def free(self) -> None:
        """Never raises: it also runs after the device is lost."""


class Entry(ABC):
    """A function of a built program. Its arguments are pointers, NumPy scalars and None."""

    name: str
    parameters: Sequence[Parameter] | None = None
    limits: Limits | None = None
    """Both are None for a host function, which launches by itself."""

    @abstractmethod
    def run(self, arguments: Sequence[Any], extent: Extent) -> None:
        """Launch once, wait for the end, and check the status."""

    @abstractmethod
    def time(self, arguments: Sequence[Any], extent: Extent, launches: int) -> float:
        """The seconds that so many launches take, by the device's clock."""


class DeviceProgram(NativeProgram):
    def __init__(
        self,
        entries: Mapping[Direction, Entry],
        allocate: Callable[[Region], Allocation],
        build_dir: str,
        alignment: int = 1,
    ) -> None:
        self._entries = entries
        self._allocate = allocate
        self.build_dir = build_dir
        self.alignment = alignment

    def launch(self, call: NativeCall) -> None:
        entry, extent = self._prepare(call)
        if 0 in extent.grid:  # Drivers refuse an empty grid, so callers launch nothing.
            return
        with ExitStack() as cleanup:
            allocations, arguments = self._upload(call.args, cleanup)
            entry.run(arguments, extent)
            for allocation in allocations:
                allocation.download()

    def timer(self, call: NativeCall) -> Timer:
        entry, extent = self._prepare(call)
        if 0 in extent.grid:
            return super().timer(call)
        with ExitStack() as cleanup:
            _, arguments = self._upload(call.args, cleanup)

            def timer(launches: int) -> float:
                return entry.time(arguments, extent, launches)

            weakref.finalize(timer, cleanup.pop_all().close)
        return timer

    def _prepare(self, call: NativeCall) -> tuple[Entry, Extent]:
        entry = self._entries[call.direction]
        if entry.parameters is not None:
            check_arguments(entry.name, entry.parameters, call.args)
        if entry.limits is None:
            return entry, Extent((1,), (1,), 0)
        return entry, plan_extent(entry.name, entry.limits, call)

    def _upload(
        self, args: Sequence[Argument], cleanup: ExitStack
    ) -> tuple[list[Allocation], list[Any]]:
        allocations: dict[int, Allocation] = {}
        arguments: list[Any] = []
        for arg in args:
            if not isinstance(arg, Region):
                arguments.append(None if arg is None else np.dtype(arg.ctype).type(arg.value))
                continue
            if id(arg) not in allocations:
                allocation = allocations[id(arg)] = self._allocate(arg)
                cleanup.callback(allocation.free)
                allocation.upload()
            arguments.append(allocations[id(arg)].pointer)
        return list(allocations.values()), arguments


def entries_of(kernel: Kernel) -> dict[Direction, str]:
    entries: dict[Direction, str] = {"forward": kernel.forward.entry}
    if kernel.backward:
        entries["backward"] = kernel.backward.entry
    return entries


def no_entry(what: str, entry: str, names: Iterable[str], folder: Path, log: str = "") -> Failed:
    listed = textwrap.shorten(", ".join(sorted(names)), MAX_LIST_CHARACTERS)
    advice = f"; set `entry` to one of: {listed}" if listed else ", nor any other"
    return build_error("missing_symbol", f"there is no {what} `{entry}`{advice}", log, folder)


def launch_error(cause: str, message: str) -> Failed:
    return Failed(Failure("launch", cause, message), "error")


def check_arguments(name: str, parameters: Sequence[Parameter], args: Sequence[Argument]) -> None:
    """Drivers read as many bytes as the kernel declares, whatever they were given."""
    given = [_describe(arg) for arg in args]
    if len(given) != len(parameters):
        raise launch_error(
            "arguments",
            f"`{name}` takes {len(parameters)} arguments ({_texts(parameters)}) but is given "
            f"{len(given)} ({_texts(given)}); list its own in `args`",
        )
    for position, (wanted, arg) in enumerate(zip(parameters, given, strict=True), 1):
        if arg.kinds[0] not in wanted.kinds or wanted.size not in (None, arg.size):
            raise launch_error(
                "arguments",
                f"argument {position} of `{name}` is {wanted.text} but is given {arg.text}; "
                "`args` sets the order and the types, as in `int32(n)` or `float32(eps)`",
            )


def _describe(arg: Argument) -> Parameter:
    if not isinstance(arg, Number):
        return Parameter("pointer", ("pointer",), POINTER_BYTES)
    dtype = np.dtype(arg.ctype)
    return Parameter(arg.ctype, ("float" if dtype.kind == "f" else "integer",), dtype.itemsize)


def _texts(parameters: Sequence[Parameter]) -> str:
    return ", ".join(parameter.text for parameter in parameters)


def plan_extent(name: str, limits: Limits, call: NativeCall) -> Extent:
    """The suite's grid and block, or defaults that cover `call.threads` in whole blocks."""
    default = (min(DEFAULT_BLOCK, limits.threads, limits.block[0]),)
    block = call.block or limits.required_block or default
    _check_axes(name, "block", block, limits.block, least=1)
    threads = math.prod(block)
    if threads > limits.threads:
        raise launch_error(
            "block",
            f"`{name}` is given blocks of {threads:,} threads; "
            f"its limit on this device is {limits.threads:,}",
        )
    if limits.required_block and _padded(block, 3) != _padded(limits.required_block, 3):
        raise launch_error(
            "block", f"`{name}` requires block = {list(limits.required_block)}, not {list(block)}"
        )
    grid = call.grid or (-(-call.threads // threads),)
    _check_axes(name, "grid", grid, limits.grid, least=0)
    if not 0 <= call.shared_memory <= limits.shared_memory:
        raise launch_error(
            "shared_memory",
            f"`{name}` is given {call.shared_memory:,} bytes of shared memory; "
            f"on this device it can have 0 to {limits.shared_memory:,}",
        )
    axes = max(len(grid), len(block))
    return Extent(_padded(grid, axes), _padded(block, axes), call.shared_memory)


def _check_axes(name: str, key: str, sizes: Sizes, limits: Sizes, least: int) -> None:
    if len(sizes) > len(limits):
        raise launch_error(
            key, f"the {key} of `{name}` has {len(sizes)} axes; the limit is {len(limits)}"
        )
    for axis, size, limit in zip("xyz", sizes, limits, strict=False):
        if not least <= size <= limit:
            raise launch_error(
                key,
                f"the {key} of `{name}` is {size:,} along {axis}; "
                f"this device takes {least} to {limit:,}",
            )


def _padded(sizes: Sizes, axes: int) -> Sizes:
    return (*sizes, *[1] * (axes - len(sizes)))
