"""Calling a function of Paddle tensors: its place, its generator, and the dynamic graph."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import paddle

from workers.backends.base import BuildRequest
from workers.backends.framework import (
    FrameworkProgram,
    as_tuple,
    flatten_view,
    mixed_seed,
    require_array,
)
from workers.model.case import Direction
from workers.model.dtypes import DTYPES, Array
from workers.model.result import DeviceLost, Failure, Skipped

NO_KERNEL_FOR_DTYPE = re.compile(
    r"kernel `(\w+)` is not registered\. Selected wrong DataType `(\w+)`"
)
"""How Paddle's dispatch says so. The exception's type is a plain `RuntimeError`."""


class PaddleProgram(FrameworkProgram):
    """What both kinds of graph share."""

    def __init__(self, request: BuildRequest) -> None:
        self.on_gpu = request.device.kind == "cuda"
        self.place = _open_gpu(request) if self.on_gpu else paddle.set_device("cpu")
        for name in request.variant.dtypes.values():
            if not hasattr(paddle, name):
                raise Skipped(f"Paddle {paddle.__version__} has no {name}")
        super().__init__(request)

    def seed(self, direction: Direction, keywords: dict[str, Any]) -> dict[str, Any]:
        position, keywords = self.split_seed(direction, keywords)
        if position is not None:
            paddle.seed(mixed_seed(*position))
            if self.on_gpu:
                set_position(
                    paddle.base.core.default_cuda_generator(self.place.gpu_device_id()), *position
                )
        return keywords

    @contextmanager
    def launching(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            found = NO_KERNEL_FOR_DTYPE.search(str(error))
            if not (found and self.may_lack(found[2])):
                raise
            name, dtype = found.groups()
            raise Skipped(f"Paddle has no `{name}` kernel for {dtype} on this device") from None
        finally:
            if self.on_gpu:
                _synchronize()


class DynamicProgram(PaddleProgram):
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
        require_array(array, paddle.Tensor, "paddle.Tensor")
        return with_dtype(array.numpy(), array.dtype)

    def call(self, direction: Direction, arrays: Sequence[Any], keywords: dict[str, Any]) -> Any:
        keywords = self.seed(direction, keywords)
        with self.launching():
            return self.entries[direction](*arrays, **keywords)

    def differentiate(
        self,
        inputs: Sequence[Any],
        upstream: Sequence[Any | None],
        wanted: Sequence[int],
        keywords: dict[str, Any],
    ) -> Sequence[Any]:
        keywords = self.seed("forward", keywords)
        leaves = [tensor.detach() for tensor in inputs]
        for position in wanted:
            leaves[position].stop_gradient = False
        memory = self.request.kernel.memory
        with self.launching():
            # Autograd refuses a write to a leaf.
            given = map(paddle.clone, leaves) if memory.inplace or memory.clobbers else leaves
            outputs = as_tuple(self.entries["forward"](*given, **keywords))
            for output in outputs:
                require_array(output, paddle.Tensor, "paddle.Tensor")
            pairs = zip(outputs, upstream, strict=True)
            tracked = [(y, dy) for y, dy in pairs if dy is not None and not y.stop_gradient]
            if not tracked:
                raise self.no_gradient("autograd does not track what it returns")
            sources = [leaves[position] for position in wanted]
            gradients = paddle.grad(
                [y for y, _ in tracked], sources, [dy for _, dy in tracked], allow_unused=True
            )
            return zero_where_unused(gradients, sources)


def zero_where_unused(gradients: Sequence[Any | None], sources: Sequence[Any]) -> list[Any]:
    pairs = zip(gradients, sources, strict=True)
    return [paddle.zeros_like(x) if dx is None else dx for dx, x in pairs]


def with_dtype(array: Array, paddle_dtype: Any) -> Array:
    """Paddle hands bfloat16 and float8 over as integers of their size."""
    dtype = DTYPES.get(paddle_dtype.name.lower())
    return array.view(dtype.numpy) if dtype else array


def set_position(generator: Any, seed: int, offset: int) -> None:
    """Paddle has no call that sets the offset, but a generator's state can be pickled."""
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
        raise Skipped("this Paddle cannot use the GPU: install paddlepaddle-gpu in its place")
    # A worker is shown its own GPU alone, which makes that one number 0.
    place = paddle.set_device(f"gpu:{request.device.index if count > 1 else 0}")
    paddle.zeros([1])  # Making the context takes seconds, which belong to the build.
    return place


def _synchronize() -> None:
    try:
        paddle.device.synchronize()
    except (OSError, RuntimeError) as error:
        message = "the launch left the GPU's context broken"
        raise DeviceLost(Failure("launch", "device", message, output=str(error))) from None
