"""A launch on a device with memory of its own.

It checks the arguments against the kernel's parameters, chooses the grid, copies each tensor's
image to the device, runs, and copies the images back, canaries included.
"""

import ctypes
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, Literal, NamedTuple

import numpy as np

from workers.backends.arguments import (
    RANDOM_ARGS,
    argument_expressions,
    argument_nesting,
    as_number,
)
from workers.backends.base import (
    Argument,
    BuildRequest,
    GuardSide,
    NativeCall,
    NativeProgram,
    Number,
    Region,
    TimedCall,
    Timer,
)
from workers.backends.device import launch_error
from workers.backends.device.extent import Extent, GridPlanner, LaunchLimits
from workers.backends.structs import Nesting, nest
from workers.model.case import MAX_RANK
from workers.model.expressions import ExpressionError, TensorFacts
from workers.model.kernel import Step

POINTER_BYTES = 8

Kind = Literal["pointer", "integer", "float"]


class Parameter(NamedTuple):
    """One of a kernel's parameters, as far as its compiler tells."""

    text: str
    kinds: tuple[Kind, ...]
    size: int | None


def check_arguments(
    name: str,
    parameters: Sequence[Parameter],
    args: Sequence[Argument],
    nesting: Nesting | None = None,
) -> None:
    """Raises `Failed` on a mismatch. A driver would read whatever bytes the kernel declares."""
    if any(not isinstance(item, int) and item[0] == "pointer" for item in nesting or ()):
        message = f"`{name}` runs on the device, and `pointer(...)` is the host's: pass it by value"
        raise launch_error("arguments", message)
    given = [_describe(arg) for arg in nest(nesting, args, _stand_in)]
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


def check_unlaunched(
    request: BuildRequest, direction: Step, name: str, parameters: Sequence[Parameter]
) -> None:
    """Checks the number and types of the arguments without a device, using made-up sizes."""
    kernel, op, sizes = request.kernel, request.op, (1,) * MAX_RANK
    tensors = (*request.variant.dtypes, *kernel.buffers)
    scope: dict[str, Any] = dict.fromkeys((*op.parsed.dims, *RANDOM_ARGS), 1)
    scope |= {each: TensorFacts(each, 1, sizes, sizes) for each in tensors}
    scope |= op.default_attrs | kernel.constants(request.variant)
    args: list[Argument] = []
    try:
        for expression in argument_expressions(kernel, op, direction):
            value = expression(scope)
            is_pointer = value is None or isinstance(value, TensorFacts)
            args.append(None if is_pointer else as_number(expression, value))
    except ExpressionError:  # Perhaps only for these sizes.
        return
    check_arguments(name, parameters, args, argument_nesting(kernel, direction))


def c_value(argument: Any) -> Any:
    """A NumPy scalar, an address or None as ctypes has it. A struct is so already."""
    if isinstance(argument, np.generic):
        return np.ctypeslib.as_ctypes_type(argument.dtype.name)(argument.item())
    return ctypes.c_void_p(argument) if isinstance(argument, int | None) else argument


def _stand_in(arg: Argument) -> Any:
    return c_value(np.dtype(arg.ctype).type() if isinstance(arg, Number) else None)


def _describe(arg: Argument | ctypes.Structure) -> Parameter:
    if isinstance(arg, ctypes.Structure):
        size = ctypes.sizeof(arg)
        return Parameter(f"a struct of {size} bytes", ("integer",), size)
    if not isinstance(arg, Number):
        return Parameter("pointer", ("pointer",), POINTER_BYTES)
    dtype = np.dtype(arg.ctype)
    return Parameter(arg.ctype, ("float" if dtype.kind == "f" else "integer",), dtype.itemsize)


def _texts(parameters: Sequence[Parameter]) -> str:
    return ", ".join(parameter.text for parameter in parameters)


def without_canaries(call: NativeCall) -> tuple[NativeCall, list[str | None]]:
    """The call with each image cut to its tensor and `overread`, and each argument's tensor.

    It is for a tool that checks accesses against the ends of allocations.
    """
    cut: dict[int, Region] = {}
    names: dict[int, str] = {}
    for region in (arg for arg in call.args if isinstance(arg, Region)):
        for tensor in call.tensors:
            begin = tensor.address - (region.address - region.start)
            if 0 <= begin <= region.image.nbytes:
                image = region.image[begin : begin + tensor.nbytes + call.overread]
                cut[id(region)] = Region(image, region.start - begin, region.address)
                names[id(region)] = tensor.name
    args = [cut.get(id(arg), arg) for arg in call.args]
    return call._replace(args=args), [
        names.get(id(arg)) for arg in nest(call.nesting, call.args, _stand_in)
    ]


class Allocation(ABC):
    """The device memory that holds one `Region.image`."""

    pointer: Any
    """What a kernel is given for the tensor in it."""

    @abstractmethod
    def upload(self) -> None: ...

    @abstractmethod
    def download(self) -> None: ...

    @abstractmethod
    def free(self) -> None:
        """Frees the memory. It never raises, since it also runs after the device is lost."""


class DeviceFunction(ABC):
    """A function of a built program. It takes pointers, NumPy scalars, None and structs."""

    name: str
    parameters: Sequence[Parameter] | None = None
    limits: LaunchLimits | None = None
    """It and `parameters` are None for a host function, which launches by itself."""

    @abstractmethod
    def run(self, arguments: Sequence[Any], extent: Extent) -> None:
        """Launch once, wait for the end, and check the status."""

    @abstractmethod
    def timer(self, arguments: Sequence[Any], extent: Extent) -> Timer:
        """Times launches by the device's clock."""


class DeviceProgram(NativeProgram):
    times_in_place = True

    def __init__(
        self,
        request: BuildRequest,
        entries: Mapping[Step, DeviceFunction],
        allocate: Callable[[Region, GuardSide], Allocation],
        build_dir: str,
        alignment: int = 1,
        copies: bool = True,
    ) -> None:
        self._entries = entries
        self._planners = {
            direction: GridPlanner(request, direction, entry.limits)
            for direction, entry in entries.items()
            if entry.limits
        }
        self._allocate = allocate
        self.build_dir = build_dir
        self.alignment, self.copies = alignment, copies

    def launch(self, call: NativeCall) -> None:
        entry, extent = self._prepare(call)
        if extent.is_empty:  # Drivers refuse it, so callers launch nothing.
            return
        with ExitStack() as cleanup:
            allocations, arguments = self._upload(call, cleanup)
            self._run(entry, arguments, extent)
            for allocation in allocations:
                allocation.download()

    def timed_call(self, call: NativeCall) -> TimedCall:
        entry, extent = self._prepare(call)
        if extent.is_empty:
            return super().timed_call(call)
        with ExitStack() as cleanup:
            allocations, arguments = self._upload(call, cleanup)
            timer = entry.timer(arguments, extent)
            weakref.finalize(timer, cleanup.pop_all().close)

        def upload() -> None:
            for allocation in allocations:
                allocation.upload()

        def download() -> None:
            for allocation in allocations:
                allocation.download()

        return TimedCall(timer, upload, download)

    def count_launches(self, call: NativeCall) -> int | None:
        planner = self._planners.get(call.direction)
        return int(not planner.extent(call).is_empty) if planner else None

    def launch_facts(self, call: NativeCall) -> dict[str, Any]:
        _, extent = self._prepare(call)
        return {"grid": extent.grid, "block": extent.block, "shared": extent.shared_memory}

    def _run(self, entry: DeviceFunction, arguments: Sequence[Any], extent: Extent) -> None:
        entry.run(arguments, extent)

    def _prepare(self, call: NativeCall) -> tuple[DeviceFunction, Extent]:
        entry = self._entries[call.direction]
        if entry.parameters is not None:
            check_arguments(entry.name, entry.parameters, call.args, call.nesting)
        planner = self._planners.get(call.direction)
        return entry, planner.extent(call) if planner else Extent((1,), (1,), 0)

    def _upload(self, call: NativeCall, cleanup: ExitStack) -> tuple[list[Allocation], list[Any]]:
        allocations: dict[int, Allocation] = {}
        arguments: list[Any] = []
        for arg in call.args:
            if not isinstance(arg, Region):
                arguments.append(None if arg is None else np.dtype(arg.ctype).type(arg.value))
                continue
            if id(arg) not in allocations:
                allocation = allocations[id(arg)] = self._allocate(arg, call.guard_side)
                cleanup.callback(allocation.free)
                allocation.upload()
            arguments.append(allocations[id(arg)].pointer)
        return list(allocations.values()), nest(call.nesting, arguments, c_value)
