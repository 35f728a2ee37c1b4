"""Calls a function of Paddle tensors, in the dynamic graph or traced into a static one."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import paddle

from workers.backends.base import Arrays, BuildRequest, ImageCopy, Region
from workers.backends.framework import (
    FrameworkProgram,
    flatten_view,
    mixed_seed,
    opening_gpu,
    require_array,
)
from workers.model.dtypes import DTYPES, Array
from workers.model.kernel import Step
from workers.model.result import Skipped

NO_KERNEL_FOR_DTYPE = re.compile(
    r"kernel `(\w+)` is not registered\. Selected wrong DataType `(\w+)`"
)
"""Paddle's message for a missing dtype. The exception is a plain `RuntimeError`."""
TENSOR = paddle.Tensor, "paddle.Tensor"
STATIC_VALUE = paddle.pir.Value, "value of the static graph"


class PaddleProgram(FrameworkProgram):
    """The device, seeding and error handling that the dynamic and static graphs share."""

    def __init__(self, request: BuildRequest) -> None:
        on_gpu = request.device.kind == "cuda"
        self.place = _open_gpu(request) if on_gpu else paddle.set_device("cpu")
        for name in request.variant.dtypes.values():
            if not hasattr(paddle, name):
                raise Skipped(f"Paddle {paddle.__version__} has no {name}")
        super().__init__(request)

    def seed(self, direction: Step, keywords: dict[str, Any]) -> dict[str, Any]:
        position, keywords = self.split_seed(direction, keywords)
        if position is not None:
            paddle.seed(mixed_seed(*position))
            if self.gpu:
                generator = paddle.base.core.default_cuda_generator(self.place.gpu_device_id())
                set_position(generator, *position)
        return keywords

    @contextmanager
    def launching(self) -> Iterator[None]:
        try:
            with self.waiting_for_gpu():
                yield
        except RuntimeError as error:
            found = NO_KERNEL_FOR_DTYPE.search(str(error))
            if not (found and self.may_lack(found[2])):
                raise
            name, dtype = found.groups()
            raise Skipped(f"Paddle has no `{name}` kernel for {dtype} on this device") from None


class DynamicProgram(PaddleProgram):
    copies = True

    def copy_image(self, array: Array, region: Region) -> ImageCopy:
        whole = region.image.size // array.itemsize * array.itemsize
        image = _tensor(region.image[:whole].view(array.dtype), self.place)
        tensor = paddle.as_strided(image, array.shape, flatten_view(array)[1], region.start)
        return ImageCopy(tensor, lambda: image.numpy().view(np.uint8))

    def stream(self) -> int | None:
        return int(paddle.device.current_stream().stream_base.cuda_stream)

    def to_device(self, array: Array) -> Any:
        memory, strides = flatten_view(array)
        dense = array.flags.c_contiguous
        lead = 1 if array.size and array.ctypes.data % 16 else 0
        if array.size == 0 or (dense and not lead):
            return _tensor(array, self.place)
        padded = np.concatenate([memory[:lead], memory]).view(array.dtype)
        flat = _tensor(padded, self.place)
        return paddle.as_strided(flat, array.shape, strides, lead * array.itemsize)

    def to_host(self, array: Any) -> Array:
        require_array(array, *TENSOR)
        return with_dtype(array.numpy(), array.dtype)

    def call(self, direction: Step, arrays: Arrays, keywords: dict[str, Any]) -> Any:
        keywords = self.seed(direction, keywords)
        with self.launching():
            return self.entries[direction](*arrays, **keywords)

    def differentiate(
        self, inputs: Arrays, upstream: Arrays, wanted: Sequence[int], keywords: dict[str, Any]
    ) -> Arrays:
        keywords = self.seed("forward", keywords)
        leaves = [tensor.detach() for tensor in inputs]
        for position in wanted:
            leaves[position].stop_gradient = False
        with self.launching():
            outputs = self.checked_call("forward", self.writable(leaves), keywords, *TENSOR)
            pairs = zip(outputs, upstream, strict=False)
            tracked = [(y, dy) for y, dy in pairs if dy is not None and not y.stop_gradient]
            if not tracked:
                raise self.no_gradient("autograd does not track what it returns")
            sources = [leaves[position] for position in wanted]
            gradients = paddle.grad(
                [y for y, _ in tracked], sources, [dy for _, dy in tracked], allow_unused=True
            )
            return zero_where_unused(gradients, sources)


def zero_where_unused(gradients: Arrays, sources: Arrays) -> list[Any]:
    pairs = zip(gradients, sources, strict=True)
    return [paddle.zeros_like(x) if dx is None else dx for dx, x in pairs]


def with_dtype(array: Array, paddle_dtype: Any) -> Array:
    """Restores the dtype of bfloat16 and float8, which Paddle returns as integers."""
    dtype = DTYPES.get(paddle_dtype.name.lower())
    return array.view(dtype.numpy) if dtype else array


def set_position(generator: Any, seed: int, offset: int) -> None:
    """Sets a generator's seed and offset through its pickled state; Paddle has no call for it."""
    state = generator.get_state()
    device, _, _, *engine = state.__getstate__()
    kind: Any = type(state)
    moved = kind.__new__(kind)
    moved.__setstate__((device, seed, offset, *engine))
    generator.set_state(moved)


def _tensor(array: Array, place: Any) -> Any:
    if hasattr(np, array.dtype.name):
        return paddle.to_tensor(array.copy(), place=place)
    return paddle.to_tensor(array.view(f"i{array.itemsize}"), place=place).view(array.dtype.name)


def _open_gpu(request: BuildRequest) -> Any:
    count = paddle.device.cuda.device_count() if paddle.is_compiled_with_cuda() else 0
    if not count:
        raise Skipped(f"Paddle {paddle.__version__} cannot use this GPU")
    # A worker is shown its own GPU alone, which makes that one number 0.
    place = paddle.set_device(f"gpu:{request.device.index if count > 1 else 0}")
    with opening_gpu("Paddle"):
        paddle.zeros([1])
    return place


class StaticGraph(NamedTuple):
    signature: str
    program: Any
    outputs: Arrays
    executor: Any
    scope: Any


class StaticProgram(PaddleProgram):
    """Traces the entry once per shape. Arrays stay on the host, where an executor is fed from."""

    def __init__(self, request: BuildRequest) -> None:
        for name in request.variant.dtypes.values():
            if DTYPES[name].kind == "float" and DTYPES[name].size == 1:
                raise Skipped(f"Paddle's static graph cannot be fed {name}")
        super().__init__(request)
        self._graphs: dict[str, StaticGraph] = {}
        """Only the latest graph of each direction is kept: cases of one shape run in a row."""

    def to_device(self, array: Array) -> Any:
        return array.copy()

    def to_host(self, array: Any) -> Array:
        return np.asarray(array)

    def call(self, direction: Step, arrays: Arrays, keywords: dict[str, Any]) -> Any:
        keywords = self.seed(direction, keywords)

        def trace(fed: Arrays) -> Arrays:
            return self.checked_call(direction, fed, keywords, *STATIC_VALUE)

        return self._run(direction, trace, arrays, keywords)

    def differentiate(
        self, inputs: Arrays, upstream: Arrays, wanted: Sequence[int], keywords: dict[str, Any]
    ) -> Arrays:
        keywords = self.seed("forward", keywords)

        def trace(fed: Arrays) -> Arrays:
            sources = [fed[position] for position in wanted]
            for source in sources:
                source.stop_gradient = False
            outputs = self.checked_call("forward", fed[: len(inputs)], keywords, *STATIC_VALUE)
            targets = [y for y, dy in zip(outputs, upstream, strict=False) if dy is not None]
            if all(target.stop_gradient for target in targets):
                raise self.no_gradient("autograd does not track what it returns")
            gradients = paddle.static.gradients(targets, sources, list(fed[len(inputs) :]))
            return zero_where_unused(gradients, sources)

        arrays = [*inputs, *(dy for dy in upstream if dy is not None)]
        return self._run("autodiff", trace, arrays, keywords)

    def _run(
        self,
        purpose: str,
        trace: Callable[[Arrays], Arrays],
        arrays: Sequence[Array],
        keywords: dict[str, Any],
    ) -> tuple[Array, ...]:
        signature = f"{[array.shape for array in arrays]} {keywords}"
        feed = {
            f"input_{position}": array.view(np.uint16) if array.dtype.name == "bfloat16" else array
            for position, array in enumerate(arrays)
        }
        with self.launching(), _static_mode():
            graph = self._graphs.get(purpose)
            if graph is None or graph.signature != signature:
                program = paddle.static.Program()
                with paddle.static.program_guard(program, paddle.static.Program()):
                    fed = [paddle.static.data(name, a.shape, a.dtype) for name, a in feed.items()]
                    outputs = trace(fed)
                executor, scope = paddle.static.Executor(self.place), paddle.static.Scope()
                graph = StaticGraph(signature, program, outputs, executor, scope)
                self._graphs[purpose] = graph
            fetched = graph.executor.run(
                graph.program, feed=feed, fetch_list=list(graph.outputs), scope=graph.scope
            )
        return tuple(with_dtype(a, y.dtype) for a, y in zip(fetched, graph.outputs, strict=True))


@contextmanager
def _static_mode() -> Iterator[None]:
    paddle.enable_static()
    try:
        yield
    finally:
        paddle.disable_static()
