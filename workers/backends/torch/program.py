"""Calling a function of torch tensors: its device, its generator, autograd and compilation."""

import os
import re
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from workers.backends.base import BuildRequest, Timer, wall_timer
from workers.backends.framework import (
    FrameworkProgram,
    as_tuple,
    mixed_seed,
    require_array,
    swapped,
)
from workers.backends.torch.tensors import copied_tensor, shared_tensor, to_array
from workers.model.case import Direction
from workers.model.dtypes import Array
from workers.model.result import DeviceLost, Failure, Skipped

NO_KERNEL_FOR_DTYPE = re.compile(r"\S.* not implemented for '(\w+)'")
"""How torch's dispatch says so. The exception's type is that of any unfinished function."""
C_NAMES = {"Half": "float16", "Float": "float32", "Double": "float64", "Byte": "uint8"}
C_NAMES |= {"Char": "int8", "Short": "int16", "Int": "int32", "Long": "int64"}
"""Torch's words for dtypes, where they are not ours."""
UNREGISTERED = r"\S+: an autograd kernel was not registered"
"""Torch only warns of an extension's op that has no derivative, and takes that to be zero."""
NO_DERIVATIVE = re.compile(
    rf"{UNREGISTERED}|\S+ but no autograd formula was registered|derivative for \S+ is not "
    "implemented|You must implement either the backward or vjp method"
)
PHILOX_WORDS = 4
"""The CUDA generator moves in blocks of this many words."""


class TorchProgram(FrameworkProgram):
    def __init__(self, request: BuildRequest) -> None:
        self.device = _open_device(request)
        for name in request.variant.dtypes.values():
            if not hasattr(torch, name):
                raise Skipped(f"torch {torch.__version__} has no {name}")
        super().__init__(request)
        self.timing = False
        if request.variant.mode == "compiled":
            self.build_dir = os.environ.get("TORCHINDUCTOR_CACHE_DIR")
            self.entries = {key: _compiled(entry) for key, entry in self.entries.items()}

    def to_device(self, array: Array) -> Any:
        if self.device.type == "cpu":
            return shared_tensor(array)
        return copied_tensor(array, self._allocate)

    def _allocate(self, count: int, dtype: Any, lead: int) -> Any:
        return torch.empty(lead + count, dtype=dtype, device=self.device)[lead:]

    def to_host(self, array: Any) -> Array:
        return to_array(array)

    def call(self, direction: Direction, arrays: Sequence[Any], keywords: dict[str, Any]) -> Any:
        keywords = self._seed(direction, keywords)
        with self.launching():
            return self.entries[direction](*arrays, **keywords)

    def differentiate(
        self,
        inputs: Sequence[Any],
        upstream: Sequence[Any | None],
        wanted: Sequence[int],
        keywords: dict[str, Any],
    ) -> Sequence[Any]:
        keywords = self._seed("forward", keywords)
        leaves = [tensor.detach().requires_grad_(i in wanted) for i, tensor in enumerate(inputs)]
        memory = self.request.kernel.memory
        with self._differentiating(), self.launching(), torch.enable_grad():
            # Autograd refuses a write to a leaf.
            given = map(torch.clone, leaves) if memory.inplace or memory.clobbers else leaves
            outputs = as_tuple(self.entries["forward"](*given, **keywords))
            for output in outputs:
                require_array(output, torch.Tensor, "torch.Tensor")
            pairs = zip(outputs, upstream, strict=True)
            tracked = [(y, dy) for y, dy in pairs if dy is not None and y.requires_grad]
            self.before_backward([y for y, _ in tracked])
            gradients: Sequence[Any] = torch.autograd.grad(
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

    def before_backward(self, tracked: Sequence[Any]) -> None:
        if not tracked:
            raise self.no_gradient("autograd does not track what it returns")

    @contextmanager
    def launching(self) -> Iterator[None]:
        try:
            with self._compile_hooks():
                yield
            if self.device.type == "cuda" and not self.timing:
                torch.cuda.synchronize()
        except Exception as error:
            self._require_live_device()
            if isinstance(error, RuntimeError) and self._lacks_our_dtype(str(error)):
                raise Skipped(f"torch has no kernel for this dtype: {error}") from None
            raise

    def _lacks_our_dtype(self, message: str) -> bool:
        found = NO_KERNEL_FOR_DTYPE.fullmatch(message)
        return bool(found and self.may_lack(C_NAMES.get(found[1], found[1].lower())))

    @contextmanager
    def _compile_hooks(self) -> Iterator[None]:
        """In any mode, since an entry may call either compiler by itself."""
        with ExitStack() as hooks:
            hooks.callback(self.clock.settle)
            if dynamo := sys.modules.get("torch._dynamo"):
                handler = dynamo.callback_handler
                handler.register_start_callback(self.clock.start)
                handler.register_end_callback(self.clock.stop)
                hooks.callback(_unregister, handler, self.clock)
            if triton := sys.modules.get("triton"):
                both = {
                    "jit_cache_hook": self.clock.start,
                    "jit_post_compile_hook": self.clock.stop,
                }
                hooks.enter_context(swapped(triton.knobs.runtime, **both))
            yield

    def _require_live_device(self) -> None:
        """An illegal access is sticky: every later call on its context fails too."""
        if self.device.type != "cuda":
            return
        try:
            torch.cuda.synchronize()
        except RuntimeError as error:
            first_line = str(error).partition("\n")[0]
            raise DeviceLost(Failure("launch", "device", first_line, output=str(error))) from None

    def _seed(self, direction: Direction, keywords: dict[str, Any]) -> dict[str, Any]:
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

    def timer(self, launch: Callable[[], object]) -> Timer:
        measure = _event_timer(launch) if self.device.type == "cuda" else wall_timer(launch)

        def timer(launches: int) -> float:
            self.timing = True
            try:
                return measure(launches)
            finally:
                self.timing = False

        return timer


def _unregister(handler: Any, clock: Any) -> None:
    if clock.start in handler.start_callbacks:  # `torch.compiler.reset()` removes them all.
        handler.remove_start_callback(clock.start)
        handler.remove_end_callback(clock.stop)


def _open_device(request: BuildRequest) -> Any:
    if request.device.kind != "cuda":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise Skipped(f"torch {torch.__version__} cannot use this GPU: install a CUDA build of it")
    # A worker is shown its own GPU alone, which makes that one number 0.
    device = torch.device("cuda", request.device.index if torch.cuda.device_count() > 1 else 0)
    torch.cuda.set_device(device)
    torch.zeros(1, device=device)  # Making the context takes seconds, which belong to the build.
    return device


def _compiled(entry: Callable[..., Any]) -> Any:
    """Specialised to each shape, so that a case's code does not depend on the cases before it."""
    import torch._dynamo

    # Past these limits torch would fall back to eager, and that would pass for compiled.
    torch._dynamo.config.recompile_limit = sys.maxsize
    torch._dynamo.config.accumulated_recompile_limit = sys.maxsize
    return torch.compile(entry, dynamic=False)


def _event_timer(launch: Callable[[], object]) -> Timer:
    def timer(launches: int) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        for _ in range(launches):
            launch()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1000

    return timer
