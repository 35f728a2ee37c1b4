"""Launches a kernel that takes and returns a framework's arrays, such as a PyTorch function.

The inputs are guarded, but the framework allocates the outputs, so their number, shapes and dtypes
are checked here.
"""

import ctypes
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from itertools import cycle
from typing import Any, cast, get_args

from workers.backends.base import ArrayProgram, ImageCopy, Launches, Region, Timer
from workers.backends.python import import_scopes
from workers.cases.views import TensorViews
from workers.launch.arena import GuardedTensor, place
from workers.launch.caller import Caller, Judge, LaunchRequest, Tensors, check_unchanged
from workers.launch.out_of_memory import lack_of_memory
from workers.launch.stopwatch import Stopwatch
from workers.model.case import Direction, Variant
from workers.model.dtypes import DTYPES, Array
from workers.model.expressions import TensorFacts, parse
from workers.model.kernel import Kernel, Step
from workers.model.result import CaseEnded, Check, Failed, Failure, MachineError, Skipped
from workers.model.watchdog import Watchdog
from workers.ops.op import Op
from workers.oracle.case_data import CaseData
from workers.system.tracebacks import RAISED, error_line, own_line, own_traceback

_M_PERTURB = -6
_mallopt = getattr(ctypes.CDLL(None), "mallopt", lambda *_: 0)


@contextmanager
def _poisoned_heap(byte: int) -> Iterator[None]:
    """Makes malloc fill new memory with `byte`, or `empty` might hold an earlier right answer."""
    _mallopt(_M_PERTURB, 0x100 | byte ^ 0xFF)
    try:
        yield
    finally:
        _mallopt(_M_PERTURB, 0)


def _tensor_bytes(case_data: CaseData) -> int:
    return sum(_bytes_of(case_data, name) for name in case_data.geometry.shapes)


def _bytes_of(case_data: CaseData, name: str) -> int:
    return math.prod(case_data.geometry.own_shapes[name]) * case_data.dtypes[name].size


class ArrayCaller(Caller):
    usual_seconds = 20.0
    is_native = False

    def __init__(
        self, kernel: Kernel, variant: Variant, op: Op, program: ArrayProgram, watchdog: Watchdog
    ) -> None:
        super().__init__(kernel, watchdog)
        self._program, self._op = program, op
        self._constants = kernel.constants(variant)
        self._keywords = kernel.kwargs | kernel.params(variant)
        self._outputs = [tensor.name for tensor in op.parsed.outputs]
        self._views = {each: TensorViews(kernel, op, each) for each in get_args(Direction)}
        self._writable = {*kernel.memory.inplace.values(), *kernel.memory.clobbers}
        self._scopes = import_scopes(kernel)
        # Any other watchdog reports an exit as the crash that it is in a native kernel.
        self._caught = RAISED if type(watchdog) is Watchdog else Exception

    @contextmanager
    def _in_kernel(self, request: LaunchRequest, step: Step | None = None) -> Iterator[None]:
        """Gives the kernel its own imports, and turns what it raises into a failed launch."""
        try:
            with self._scopes[step or request.direction] or nullcontext():
                yield
        except (CaseEnded, MachineError):
            raise
        except self._caught as error:
            if reason := lack_of_memory(error, _tensor_bytes(request.case_data)):
                raise Skipped(reason) from None
            message, trace = f"the kernel raised {error_line(error)}", own_traceback(error)
            cause, place = type(error).__name__, own_line(error)
            failure = Failure("launch", cause, message, output=trace, place=place)
            raise Failed(failure, "error") from None

    def saved_for_backward(self) -> set[str]:
        args = (self.kernel.backward and self.kernel.backward.args) or ()
        named = {name for text in args for name in parse(text).names}
        return named & {*self._outputs, *self.kernel.buffers}

    def launch(self, request: LaunchRequest) -> Tensors:
        case_data, conditions, direction, given, _ = request
        guarded = self._guard(request)
        with self._in_kernel(request):
            copies = self._copy_images(guarded)
            arrays = self._on_device(guarded, copies)
            self._program.poison = conditions.poison
            written = self._op.read_and_written(direction)[1]
            self._program.poison_free_memory([_bytes_of(case_data, name) for name in written])
        call = self._bind(request, arrays, guarded)
        seen = self._program.launches = Launches(self.stop_at_first)
        self._begin(case_data, [each.span for each in guarded.values()])
        try:
            with self._in_kernel(request):
                with _poisoned_heap(conditions.poison):
                    returned = call()
                named = self._named(returned, direction, arrays)
                # A copy, since it may share its memory with an input.
                produced = {name: self._program.to_host(a).copy() for name, a in named.items()}
                after = {name: self._program.to_host(array) for name, array in arrays.items()}
                for name, copy in copies.items():
                    image = copy.read_image()
                    guarded[name].image[: image.size] = image
        finally:
            self._end()
            is_better = seen.used or not (self.launches and self.launches.used)
            if seen.is_seen and is_better and direction == case_data.case.direction:
                self.launches = seen
        for name, each in guarded.items():
            if name not in self._writable and name not in self.kernel.buffers:
                check_unchanged(each, given[name], after[name])
            each.check_canaries()
        for name in produced.keys() - self.kernel.buffers.keys():
            _check_shape_and_dtype(case_data, name, produced[name])
        return produced

    def timer(self, requests: Sequence[LaunchRequest], judge: Judge, stopwatch: Stopwatch) -> Timer:
        """Each launch gets new arrays, with other values than the last had at those addresses."""
        turns, call, returned = cycle(enumerate(requests)), cast(Any, None), []
        with self._in_kernel(requests[0]):
            timer = self._program.timer(lambda: returned.append(call()))

        def once() -> float:
            nonlocal call
            position, request = next(turns)
            guarded = self._guard(request)
            with self._in_kernel(request):
                arrays = self._on_device(guarded, {})
            call = self._bind(request, arrays, guarded)
            with self._in_kernel(request):
                seconds = stopwatch.measure(timer, 1)
                named = self._named(returned[0], request.direction, arrays)
                produced = {name: self._program.to_host(each) for name, each in named.items()}
            is_spoilt = len(returned) > 1 and self._writable  # A GPU's timer tries a launch out.
            returned.clear()
            for name in produced.keys() - self.kernel.buffers.keys():
                _check_shape_and_dtype(request.case_data, name, produced[name])
            if not is_spoilt:
                judge(position, produced)
            return seconds

        return lambda launches: sum(once() for _ in range(launches))

    def _copy_images(self, guarded: dict[str, GuardedTensor]) -> dict[str, ImageCopy]:
        return {
            name: self._program.copy_image(each.array, Region(each.image, each.start, each.address))
            for name, each in guarded.items()
            if self._program.copies and each.bits.size and each.layout.far_axis is None
        }

    def _on_device(
        self, guarded: dict[str, GuardedTensor], copies: dict[str, ImageCopy]
    ) -> dict[str, Any]:
        return {
            name: copies[name].array if name in copies else self._program.to_device(each.array)
            for name, each in guarded.items()
        }

    def _guard(self, request: LaunchRequest) -> dict[str, GuardedTensor]:
        memory, conditions, guarded = self.kernel.memory, request.conditions, {}
        case, views = request.case_data.case, self._views[request.direction]
        for position, (name, data) in enumerate(request.given.items()):
            dtype = DTYPES[data.dtype.name]
            layout = views.layout(
                case, conditions.turn, position, name, data.shape, dtype.size, request.given
            )
            guarded[name] = place(
                self.arenas,
                name,
                dtype,
                layout,
                # A copy has no unreadable page, so it needs canaries on both sides.
                "padded" if self._program.copies else conditions.guard_side,
                memory.align,
                memory.overread,
            )
            guarded[name].surround(conditions.around)
            guarded[name].write(data)
        return guarded

    def _bind(
        self, request: LaunchRequest, arrays: dict[str, Any], guarded: dict[str, GuardedTensor]
    ) -> Callable[[], Any]:
        case_data, _, direction, _, random = request
        program, op, launch = self._program, self._op, self.kernel.launch(direction)
        keywords = {**case_data.case.attrs, **random, **self._keywords}
        if self.kernel.function and (launch or self.kernel.forward) is self.kernel.forward:
            keywords |= (
                op.call_keywords(case_data.geometry.dims)
                if self.kernel.forward.args is None
                else {}
            )
        if launch is None:
            names = [tensor.name for tensor in op.parsed.inputs]
            inputs = [arrays[name] for name in names]
            upstream = [arrays.get(f"d{name}") for name in self._outputs]
            wanted = [names.index(name) for name in op.differentiable]
            return lambda: program.differentiate(inputs, upstream, wanted, keywords)
        if self.kernel.setup and direction == "forward":
            arrays = arrays | self._set_up(request, arrays, guarded)
        if launch.args is None:
            positional = [arrays[name] for name in op.read_and_written(direction)[0]]
            if direction == "backward":
                keywords = {**case_data.case.attrs, **self._keywords}
            return lambda: program.call(direction, positional, keywords)
        values = self._evaluate(launch.args, request, keywords, guarded)
        chosen = [arrays[v.name] if isinstance(v, TensorFacts) else v for v in values]
        return lambda: program.call(direction, chosen, dict(self._keywords))

    def _evaluate(
        self,
        args: Sequence[str],
        request: LaunchRequest,
        keywords: dict[str, Any],
        guarded: dict[str, GuardedTensor],
    ) -> list[Any]:
        case_data = request.case_data
        scope: dict[str, Any] = {**self._constants, **keywords, **case_data.geometry.dims}
        for name, each in guarded.items():
            about = name, each.dtype.size, each.layout.shape, each.layout
            scope[name] = self._views[request.direction].facts(case_data.case, *about)
        return [parse(text)(scope) for text in args]

    def _set_up(
        self, request: LaunchRequest, arrays: dict[str, Any], guarded: dict[str, GuardedTensor]
    ) -> dict[str, Any]:
        """Calls `setup`, and returns what the entry gets in place of each tensor that it took."""
        assert self.kernel.setup
        args, keywords = self.kernel.setup.args, {**request.case_data.case.attrs, **self._keywords}
        inputs = self._op.read_and_written("forward")[0]
        values = self._evaluate(inputs if args is None else args, request, keywords, guarded)
        names = [value.name for value in values if isinstance(value, TensorFacts)]
        chosen = [arrays[v.name] if isinstance(v, TensorFacts) else v for v in values]
        self._program.launches = Launches()  # Its kernels are not the entry's.
        with (
            self._in_setup(request.case_data, [each.span for each in guarded.values()]),
            self._in_kernel(request, "setup"),
            _poisoned_heap(request.conditions.poison),
        ):
            given = keywords if args is None else dict(self._keywords)
            returned = self._program.call("setup", chosen, given)
        if returned is None:
            return {}
        items = returned if isinstance(returned, tuple | list) else [returned]
        if len(names) == 1 and len(items) != 1:
            items = [returned]
        if len(items) != len(names):
            wanted = f"one value for each of {', '.join(names)}" if names else "None"
            message = f"`setup` must return {wanted}, but returned {len(items)}"
            advice = "; its `args` can name fewer tensors" * (len(names) > 1)
            raise Failed(Failure("launch", "returned", message + advice), "error")
        return dict(zip(names, items, strict=True))

    def _named(self, returned: Any, direction: Direction, arrays: dict[str, Any]) -> dict[str, Any]:
        """Matches what the kernel returned to the names of the outputs."""
        names = self._op.read_and_written(direction)[1]
        inplace = self.kernel.memory.inplace
        needed = [name for name in names if name not in self._op.statistics]
        if returned is None and all(name in inplace for name in needed):
            return {name: arrays[inplace[name]] for name in names if name in inplace}
        items = list(returned) if isinstance(returned, tuple | list) else [returned]
        if direction == "forward":
            buffers = list(self.kernel.buffers)
            choices = (names + buffers, needed + buffers, names, needed)
            names = next((each for each in choices if len(each) == len(items)), names)
        if len(items) != len(names) or any(item is None for item in items):
            count = sum(item is not None for item in items)
            message = f"the kernel must return {', '.join(names)}, but returned {count} arrays"
            raise Failed(Failure("launch", "returned", message), "error")
        return dict(zip(names, items, strict=True))


def _check_shape_and_dtype(case_data: CaseData, name: str, array: Array) -> None:
    check: Check = "gradient" if name in case_data.op.primal_of else "value"
    shape, dtype = case_data.geometry.own_shapes[name], case_data.dtypes[name]
    if array.shape != shape:
        message = f"{name} has the shape {list(array.shape)}, not {list(shape)}"
        raise Failed(Failure(check, "shape", message, name))
    if array.dtype != dtype.numpy:
        message = f"{name} is {array.dtype.name}, not {dtype}; a table in `dtypes` can mix types"
        raise Failed(Failure(check, "dtype", message, name))
