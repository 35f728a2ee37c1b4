"""Shows a user's code a GPU where torch has only the CPU. Its tensors stay on the CPU.

Torch's own code and ours are told the truth, since they would go on to start CUDA.
"""

import struct
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ContextDecorator, contextmanager
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch

from workers.backends.framework import swapped
from workers.model.device import Device
from workers.ops.off_the_gpu import OffTheGpu
from workers.ptx import limits

DEVICE = torch.device("cuda", 0)
_CLAIMED = {torch.Tensor.device: DEVICE, torch.Tensor.is_cpu: False}


def _asked_by_user() -> bool:
    """Whether the caller's caller is neither torch nor this package."""
    module = sys._getframe(2).f_globals.get("__name__", "")
    return module.partition(".")[0] not in ("torch", "workers")


class ClaimsCuda(OffTheGpu):
    """Must be the innermost mode, to see who asks."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function.__name__ == "__get__":
            attribute = getattr(function, "__self__", None)
            if attribute in _CLAIMED and _asked_by_user():
                return _CLAIMED[attribute]
        elif function is torch.Tensor.get_device:
            return DEVICE.index
        elif function is torch.Tensor.pin_memory:
            return args[0]
        return super().__torch_function__(function, types, args, kwargs)

    def _replaced(self, value: Any) -> Any:
        is_index = type(value) is int  # As `torch.cuda.current_device()` gives it.
        return super()._replaced(DEVICE if is_index else value)


class _InOrder(ContextDecorator):
    """A stream, an event or a guard. Every launch ends before it returns, so none has work."""

    cuda_stream, device, device_index = 0, DEVICE, DEVICE.index

    def __init__(self, *_: Any, **__: Any) -> None:
        self._recorded = time.perf_counter()

    def __enter__(self) -> "_InOrder":
        return self

    def __exit__(self, *_: object) -> None: ...

    def query(self) -> bool:
        return True

    def record(self, *_: Any) -> "_InOrder":
        self._recorded = time.perf_counter()
        return self

    def elapsed_time(self, end: "_InOrder") -> float:
        return 1000 * (end._recorded - self._recorded)

    def synchronize(self, *_: Any, **__: Any) -> None: ...

    wait = wait_event = wait_stream = synchronize
    record_event = record


class _Generator:
    """The card's default generator, from which a wrapper takes a seed and an offset for Philox."""

    _STATE = struct.Struct("2Q")

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """Follows the CPU's generator, which is seeded for each launch."""
        self._seed: int | None = None
        self._offset = 0

    def initial_seed(self) -> int:
        return torch.initial_seed() if self._seed is None else self._seed

    def get_offset(self) -> int:
        return self._offset

    def set_offset(self, offset: int) -> None:
        self._offset = offset

    def get_state(self) -> Any:
        state = self._STATE.pack(self.initial_seed(), self._offset)
        return torch.tensor(list(state), dtype=torch.uint8)

    def set_state(self, state: Any) -> None:
        self._seed, self._offset = self._STATE.unpack(bytes(state.tolist()))


def _stand_ins(device: Device, architecture: int) -> dict[str, Any]:
    major, minor = divmod(architecture, 10)
    properties = SimpleNamespace(
        name=device.model,
        major=major,
        minor=minor,
        total_memory=device.memory,
        multi_processor_count=limits.MULTIPROCESSORS,
        warp_size=32,
        max_threads_per_block=limits.MAX_THREADS,
        max_threads_per_multi_processor=2048,
        regs_per_multiprocessor=2**16,
        shared_memory_per_block=limits.MAX_STATIC_SHARED,
        shared_memory_per_block_optin=limits.max_shared_bytes(architecture),
        shared_memory_per_multiprocessor=limits.max_shared_bytes(architecture) + 1024,
        L2_cache_size=40 << 20,
    )
    answers = {
        "is_available": True,
        "is_initialized": True,
        "is_bf16_supported": True,
        "is_current_stream_capturing": False,
        "device_count": 1,
        "current_device": DEVICE.index,
        "get_device_name": device.model,
        "get_device_capability": (major, minor),
        "get_device_properties": properties,
        "mem_get_info": (device.memory, device.memory),
        **dict.fromkeys(("init", "set_device", "set_stream", "synchronize", "empty_cache")),
        **dict.fromkeys(("current_stream", "default_stream"), _InOrder()),
    }
    guards = ("Stream", "Event", "stream", "device", "device_of", "_DeviceGuard")
    functions = {name: lambda *_, _answer=answer, **__: _answer for name, answer in answers.items()}
    return functions | dict.fromkeys(guards, _InOrder)


def _empty_strided(sizes: Any, strides: Any, dtype: Any) -> Any:
    """Wrappers that began as `torch.compile`'s output allocate in this way."""
    return torch.empty_strided(sizes, strides, dtype=dtype)


class EmulatedCuda:
    def __init__(self, device: Device, architecture: int) -> None:
        self._generator = _Generator()
        stand_ins = _stand_ins(device, architecture) | {"default_generators": (self._generator,)}
        self.mode = ClaimsCuda()

        class CudaModule(ModuleType):
            def __getattribute__(self, name: str) -> Any:
                if name in stand_ins and _asked_by_user():
                    return stand_ins[name]
                return super().__getattribute__(name)

        self._module_type = CudaModule

    @contextmanager
    def shown(self) -> Iterator[None]:
        self._generator.reset()
        with (
            swapped(torch.cuda, __class__=self._module_type),
            swapped(torch, set_default_device=lambda device: None),
            swapped(torch._C._dynamo.guards, _empty_strided_cuda=_empty_strided),
            patch.object(torch._C, "_cuda_getCurrentRawStream", lambda _: 0, create=True),
            self.mode,
        ):
            # Not left to the mode, which is off inside a custom op.
            torch.Tensor.is_cuda = property(lambda _: _asked_by_user())
            try:
                yield
            finally:
                del torch.Tensor.is_cuda
