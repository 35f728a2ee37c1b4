"""Calls a function of torch tensors: conversion from NumPy, seeding, autograd, compilation."""

import os
import re
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch

from workers.backends.base import Arrays, BuildRequest, ImageCopy, Region
from workers.backends.framework import (
    FrameworkProgram,
    flatten_view,
    mixed_seed,
    opening_gpu,
    require_array,
    swapped,
)
from workers.backends.torch.extensions import builds_cuda_extension, without_gpu
from workers.model.dtypes import DTYPES, Array
from workers.model.kernel import Step
from workers.model.result import Skipped

NO_KERNEL_FOR_DTYPE = re.compile(r"\S.* not implemented for '(\w+)'")
"""Torch's message for a missing dtype. The exception's type does not identify it."""
C_NAMES = {"Half": "float16", "Float": "float32", "Double": "float64", "Byte": "uint8"}
C_NAMES |= {"Char": "int8", "Short": "int16", "Int": "int32", "Long": "int64"}
"""Torch's names for dtypes, where they differ from ours."""
UNREGISTERED = r"\S+: an autograd kernel was not registered"
"""Torch only warns of an extension's op that has no derivative, and takes that to be zero."""
NO_DERIVATIVE = re.compile(
    rf"{UNREGISTERED}|\S+ but no autograd formula was registered|derivative for \S+ is not "
    "implemented|You must implement either the backward or vjp method"
)
TENSOR = torch.Tensor, "torch.Tensor"
PHILOX_WORDS = 4
"""The CUDA generator moves in blocks of this many words."""
VECTOR_BYTES = 16
"""A copy starts as far from a multiple of this as its array does."""

Allocate = Callable[[int, Any, int], Any]
"""Makes a flat tensor from its size, its dtype, and how many elements it starts off alignment."""


class TorchProgram(FrameworkProgram):
    def __init__(self, request: BuildRequest) -> None:
        self.device = _open_device(request)
        for name in request.variant.dtypes.values():
            if not hasattr(torch, name):
                raise Skipped(f"torch {torch.__version__} has no {name}")
        lacks_gpu = request.device.apparent_kind == "cpu" and builds_cuda_extension(request.kernel)
        self._extensions = without_gpu if lacks_gpu else nullcontext
        with self._extensions():
            super().__init__(request)
        self.copies, self.takes_far = self.gpu is not None, self.device.type == "cpu"
        if request.variant.mode == "compiled":
            self.build_dir = os.environ.get("TORCHINDUCTOR_CACHE_DIR")

    def prepared(self, entry: Callable[..., Any]) -> Callable[..., Any]:
        return _compiled(entry) if self.request.variant.mode == "compiled" else entry

    def to_device(self, array: Array) -> Any:
        if self.device.type == "cpu":
            return shared_tensor(array)
        return copied_tensor(array, self._allocate)

    def copy_image(self, array: Array, region: Region) -> ImageCopy:
        image = torch.from_numpy(region.image).to(self.device, copy=True)
        memory, strides = flatten_view(array)
        # A storage of its own, so that its offset is 0, as that of a new tensor is.
        storage = image.untyped_storage()[region.start : region.start + memory.nbytes]
        tensor = torch.empty(0, dtype=getattr(torch, array.dtype.name), device=self.device)
        return ImageCopy(tensor.set_(storage, 0, array.shape, strides), lambda: image.cpu().numpy())

    def _allocate(self, count: int, dtype: Any, lead: int) -> Any:
        return torch.empty(lead + count, dtype=dtype, device=self.device)[lead:]

    def to_host(self, array: Any) -> Array:
        require_array(array, *TENSOR)
        tensor = array.detach().resolve_neg().cpu()
        dtype = DTYPES.get(str(tensor.dtype).removeprefix("torch."))
        host: Array = _as_integers(tensor).numpy().view(dtype.numpy) if dtype else tensor.numpy()
        return host

    def call(self, direction: Step, arrays: Arrays, keywords: dict[str, Any]) -> Any:
        keywords = self._seed(direction, keywords)
        with self.launching():
            return self.entries[direction](*arrays, **keywords)

    def differentiate(
        self, inputs: Arrays, upstream: Arrays, wanted: Sequence[int], keywords: dict[str, Any]
    ) -> Arrays:
        keywords = self._seed("forward", keywords)
        leaves = [tensor.detach().requires_grad_(i in wanted) for i, tensor in enumerate(inputs)]
        with self._differentiating(), self.launching(), torch.enable_grad():
            outputs = self.checked_call("forward", self.writable(leaves), keywords, *TENSOR)
            pairs = zip(outputs, upstream, strict=False)
            tracked = [(y, dy) for y, dy in pairs if dy is not None and y.requires_grad]
            self.before_backward([y for y, _ in tracked])
            gradients: Arrays = torch.autograd.grad(
                [y for y, _ in tracked],
                [leaves[i] for i in wanted],
                [dy for _, dy in tracked],
                materialize_grads=True,
            )
        return gradients

    @contextmanager
    def _differentiating(self) -> Iterator[None]:
        with self.differentiating(NO_DERIVATIVE), warnings.catch_warnings():
            if not self.needs_gradient:
                warnings.filterwarnings("error", UNREGISTERED)
            yield

    def before_backward(self, tracked: Arrays) -> None:
        if not tracked:
            raise self.no_gradient("autograd does not track what it returns")

    @contextmanager
    def launching(self) -> Iterator[None]:
        try:
            with self.waiting_for_gpu(), self._compile_hooks(), self._extensions():
                yield
        except RuntimeError as error:
            if self._lacks_our_dtype(str(error)):
                raise Skipped(f"torch has no kernel for this dtype: {error}") from None
            raise

    def _lacks_our_dtype(self, message: str) -> bool:
        found = NO_KERNEL_FOR_DTYPE.fullmatch(message)
        return bool(found and self.may_lack(C_NAMES.get(found[1], found[1].lower())))

    @contextmanager
    def _compile_hooks(self) -> Iterator[None]:
        """Stops the deadline while Dynamo or Triton compiles. Any entry may call either."""
        with ExitStack() as hooks:
            hooks.callback(self.clock.stop_all)
            if dynamo := sys.modules.get("torch._dynamo"):
                handler = dynamo.callback_handler
                handler.register_start_callback(self.clock.start)
                handler.register_end_callback(self.clock.stop)
                hooks.callback(_unregister, handler, self.clock)
            if triton := sys.modules.get("triton"):
                # Triton's hooks came with 3.4, and fail on a constexpr that is not JSON. Every
                # version compiles in these two, which otherwise only queue a launch.
                slow = {triton.JITFunction: "run", triton.compiler.CompiledKernel: "_init_handles"}
                for owner, name in slow.items():
                    unhurried = self.clock.compiling()(getattr(owner, name))
                    hooks.enter_context(swapped(owner, **{name: unhurried}))
            yield

    def _seed(self, direction: Step, keywords: dict[str, Any]) -> dict[str, Any]:
        position, keywords = self.split_seed(direction, keywords)
        if position is None or self.timing:
            return keywords
        seed, offset = position
        torch.default_generator.manual_seed(mixed_seed(seed, offset))
        if self.device.type == "cuda":
            generator = torch.cuda.default_generators[self.device.index]
            if offset % PHILOX_WORDS:
                seed, offset = mixed_seed(seed, offset), 0
            generator.manual_seed(seed)
            generator.set_offset(offset)
        return keywords

    def stream(self) -> int | None:
        return int(torch.cuda.current_stream(self.device).cuda_stream)


def _unregister(handler: Any, clock: Any) -> None:
    if clock.start in handler.start_callbacks:  # `torch.compiler.reset()` removes them all.
        handler.remove_start_callback(clock.start)
        handler.remove_end_callback(clock.stop)


def _open_device(request: BuildRequest) -> Any:
    if request.device.kind != "cuda":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise Skipped(f"torch {torch.__version__} cannot use this GPU")
    # A worker is shown its own GPU alone, which makes that one number 0.
    device = torch.device("cuda", request.device.index if torch.cuda.device_count() > 1 else 0)
    with opening_gpu("torch"):
        torch.cuda.set_device(device)
        torch.zeros(1, device=device)
    return device


def _compiled(entry: Callable[..., Any]) -> Any:
    """Compiles for each shape, so that a case's code does not depend on the cases before it."""
    import torch._dynamo

    # Past these limits torch would fall back to eager, and that would pass for compiled.
    torch._dynamo.config.recompile_limit = sys.maxsize
    torch._dynamo.config.accumulated_recompile_limit = sys.maxsize
    return torch.compile(entry, dynamic=False)


def shared_tensor(array: Array) -> Any:
    """A tensor in the array's own memory, so that a C++ extension meets its guard pages."""
    memory, strides = flatten_view(array)
    if not memory.size:
        return torch.empty(array.shape, dtype=getattr(torch, array.dtype.name))
    flat = torch.from_numpy(memory if memory.flags.writeable else memory.copy())
    return flat.view(getattr(torch, array.dtype.name)).as_strided(array.shape, strides)


def copied_tensor(array: Array, allocate: Allocate) -> Any:
    memory, strides = flatten_view(array)
    lead = array.ctypes.data % VECTOR_BYTES // array.itemsize
    flat = allocate(memory.size, getattr(torch, array.dtype.name), lead)
    _as_integers(flat).copy_(shared_tensor(memory))
    return flat.as_strided(array.shape, strides)


def _as_integers(tensor: Any) -> Any:
    return tensor.view(getattr(torch, f"int{8 * tensor.element_size()}"))
