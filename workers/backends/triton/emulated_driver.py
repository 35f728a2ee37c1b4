"""A Triton driver whose launches go to the emulated GPU. The compiler is Triton's own."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel
from triton.compiler.errors import CompileTimeAssertionFailure
from triton.runtime import _allocation
from triton.runtime.autotuner import Autotuner
from triton.runtime.errors import OutOfResources, PTXASError

from workers import ptx
from workers.backends.base import Configurations
from workers.backends.cuda.emulated_gpu import EmulatedGpu
from workers.backends.framework import swapped
from workers.backends.torch.emulated_cuda import DEVICE
from workers.backends.torch.launches import storages
from workers.model.dtypes import DTYPES
from workers.model.result import Skipped
from workers.ptx import limits

FLOATS = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32", "f32": "float32"}
FLOATS |= {"fp64": "float64"}
WARP = 32
UNUSABLE = (OutOfResources, CompileTimeAssertionFailure, PTXASError)
"""The errors for which the autotuner passes over a configuration."""
_TUNED = ", after a launch to tune it: name what it updates in `reset_to_zero` or `restore_value`"


class EmulatedDriver:
    """It is its own `utils` too."""

    def __init__(
        self,
        gpu: EmulatedGpu,
        memory_with: Callable[[Mapping[str, Any]], Sequence[ptx.Allocation]],
        configurations: Configurations,
    ) -> None:
        """`memory_with` gives what a kernel may touch, from its arguments' storages by name."""
        self.utils = self
        self._gpu, self._memory_with, self._configurations = gpu, memory_with, configurations
        self._texts: dict[bytes, str] = {}
        """The PTX of each cubin. Triton gives a driver only the cubin."""
        self._modules: dict[str, ptx.Module] = {}

    @contextmanager
    def active(self) -> Iterator[None]:
        load, tune = CompiledKernel._init_handles, Autotuner.run

        def note_and_load(kernel: Any) -> None:
            self._texts[kernel.kernel] = kernel.asm["ptx"]
            load(kernel)

        def run(tuner: Any, *args: Any, **kwargs: Any) -> Any:
            return self._run_configuration(tune, tuner, args, kwargs)

        config = triton.runtime.driver
        with (
            swapped(config, **{"_active" if hasattr(config, "_active") else "active": self}),
            swapped(CompiledKernel, _init_handles=note_and_load),
            swapped(Autotuner, run=run),
        ):
            yield

    def get_current_device(self) -> int:
        """Triton keeps compiled kernels by this number, so it differs from any real card's."""
        return self._gpu.architecture

    def get_current_stream(self, device: Any = None) -> int:
        return 0

    def get_current_target(self) -> Any:
        return GPUTarget("cuda", self._gpu.architecture, WARP)

    def get_active_torch_device(self) -> Any:
        return DEVICE

    def get_device_interface(self) -> Any:
        return torch.cuda

    def get_device_capability(self, device: Any = None) -> tuple[int, int]:
        return divmod(self._gpu.architecture, 10)

    def get_device_properties(self, device: Any) -> dict[str, int]:
        return {
            "max_shared_mem": limits.max_shared_bytes(self._gpu.architecture),
            "multiprocessor_count": limits.MULTIPROCESSORS,
            "max_num_regs": 2**16,
            "warpSize": WARP,
            "sm_clock_rate": 1_410_000,
            "mem_clock_rate": 1_215_000,
            "mem_bus_width": 5120,
        }

    def get_empty_cache_for_benchmark(self) -> None:
        raise Skipped("the wrapper benchmarks a kernel, and an emulated one is never timed")

    def load_binary(self, name: str, cubin: bytes, *_: Any) -> tuple[Any, ...]:
        """Returns no module, or Triton would later ask some other driver to unload it."""
        registers, spills = 64, 0  # Wrappers divide by the first to size a persistent grid.
        handles = None, self._texts[cubin], registers, spills, limits.MAX_THREADS
        return handles[:4] if triton.__version__.startswith("3.3.") else handles

    def launcher_cls(self, source: Any, metadata: Any) -> Callable[..., None]:
        return partial(self._launch, source, metadata)

    def _launch(self, source: Any, metadata: Any, *given: Any) -> None:
        grid, text, arguments = given[:3], given[4], given[9:]
        if 0 in grid:
            return
        if text not in self._modules:
            self._modules[text] = self._gpu.load(text)
        module = self._modules[text]
        if getattr(metadata, "tensordesc_meta", None) or metadata.num_ctas > 1:
            raise Skipped("the emulator does not implement TMA or clusters")
        named = zip(source.signature.items(), arguments, strict=True)
        flat = [each for (name, kind), value in named for each in _flat(name, kind, value)]
        if size := metadata.global_scratch_size * int(np.prod(grid)):
            allocate = getattr(_allocation._allocator, "get", lambda: _allocation._allocator)()
            flat.append(("scratch", "*i8", allocate(size, metadata.global_scratch_align, 0)))
        sizes = module.kernels[metadata.name].sizes
        with torch._C.DisableTorchFunction():
            values = [_bytes(*each[1:], size) for each, size in zip(flat, sizes, strict=False)]
            tensors = {name: found for name, _, value in flat for found in storages(value)}
            memory = self._memory_with(tensors)
        values += map(bytes, sizes[len(values) :])  # Scratch that the kernel does not use.
        how = grid, (WARP * metadata.num_warps,), metadata.shared, values, memory
        is_cooperative = metadata.launch_cooperative_grid
        self._gpu.launch(module, metadata.name, *how, cooperative=is_cooperative)

    def _run_configuration(
        self, tune: Callable[..., Any], tuner: Any, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        """Runs the configuration that the runner asks for, as if tuning had chosen it.

        One more than there are stands for a card's first call, which tunes on the same tensors.
        """
        tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
        every = list(tuner.prune_configs(kwargs)) if len(tuner.configs) > 1 else tuner.configs
        state = self._configurations
        state.count = max(state.count, len(every) + (len(every) > 1))
        is_first_call = len(every) > 1 and state.index == len(every)
        for tried in range(len(every)):
            chosen = every[(state.index + tried) % len(every)]
            if len(every) > 1:
                state.used[tuner.base_fn.__name__] = _describe(chosen) + _TUNED * is_first_call
            try:
                with swapped(tuner, configs=[chosen]):
                    if is_first_call:
                        named = dict(zip(tuner.arg_names, args, strict=False))
                        named |= kwargs | chosen.all_kwargs()
                        tuner.pre_hook(named)
                        tune(tuner, *args, **kwargs)
                        tuner.post_hook(named, exception=None)
                        tuner.pre_hook(named, reset_only=True)
                    return tune(tuner, *args, **kwargs)
            except UNUSABLE:
                if tried == len(every) - 1:
                    raise
        return None


def _describe(config: Any) -> str:
    settings = config.kwargs | {"num_warps": config.num_warps, "num_stages": config.num_stages}
    return ", ".join(f"{name}={value}" for name, value in settings.items())


def _flat(name: str, kind: Any, value: Any) -> Iterator[tuple[str, str, Any]]:
    """The name, type and value of each PTX parameter that an argument becomes."""
    if isinstance(kind, tuple):
        for at, pair in enumerate(zip(kind, value, strict=True)):
            yield from _flat(f"{name}[{at}]", *pair)
    elif kind.startswith("tensordesc"):
        decompose = getattr(import_module("triton.backends.driver"), "decompose_descriptor", None)
        if decompose is None:
            raise Skipped(f"the emulator takes no tensor descriptor of Triton {triton.__version__}")
        yield from ((name, kind, part) for part in decompose(value))
    elif kind != "constexpr":
        yield name, kind, value


def _bytes(kind: str, value: Any, size: int) -> bytes:
    if kind in FLOATS:
        with np.errstate(over="ignore"):
            return bytes(np.array(value).astype(DTYPES[FLOATS[kind]].numpy).tobytes())
    number = value.data_ptr() if hasattr(value, "data_ptr") else int(value or 0)
    return int(number % (1 << 8 * size)).to_bytes(size, "little")
