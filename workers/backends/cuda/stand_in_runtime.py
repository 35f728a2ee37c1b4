"""The other half of stand_in_runtime.cpp: how to build with it, and the answers to its calls."""

import ctypes
import re
import struct
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from workers import ptx
from workers.backends.build.symbols import binutil
from workers.backends.cuda.emulated_gpu import EmulatedGpu
from workers.backends.device import launch_error
from workers.model.dtypes import Array
from workers.model.result import Failed, Failure, Skipped
from workers.ptx import limits

SOURCE = "orchestrate_runtime.cpp"
FILES = {SOURCE: Path(__file__).with_suffix(".cpp").read_bytes()}
ALIGNMENT = 256
_PTX_ENTRY = 1
_TARGET = re.compile(r"--?(arch|code|gencode|gpu-architecture|gpu-code|generate-code|cudart)(=|$)")
_LIBRARIES = re.compile(r"(-l)?(cuda|cudart\w*|cublas\w*|cudnn\w*|cufft|curand|cusparse|cusolver)")
_OF_NVIDIA = re.compile(
    r"^ +U (_*(?:cuda|cu|cublas|cudnn|cufft|curand|cusparse|cusolver|nccl)[A-Z]\w*"
    r"|(?:at|c10)::cuda::[\w:]+)",
    re.MULTILINE,
)
_HOOK = ctypes.CFUNCTYPE(
    ctypes.c_int64, ctypes.c_char_p, ctypes.POINTER(ctypes.c_int64), ctypes.c_int
)
_SERVING: dict[str, "StandInRuntime"] = {}
"""By library, which is never unloaded: so its hook stays alive."""


def nvcc_flags(architecture: int) -> list[str]:
    """The assembler still runs, so what a card's build would refuse is refused."""
    return [f"-arch=sm_{architecture}", "--no-compress", "-cudart=none", "-cudadevrt=none"]


def without_card(words: Iterable[str]) -> list[str]:
    """The flags and libraries, less those that choose an architecture or link NVIDIA's code."""
    return [
        word
        for before, word in pairwise(["", *words])
        if not (_TARGET.match(word) or _LIBRARIES.fullmatch(word))
        and not (_TARGET.fullmatch(before) and not before.endswith("="))
    ]


def require_stand_ins(libraries: Sequence[Path]) -> None:
    """Raises `Skipped` if a library needs a function of NVIDIA's that has no stand-in."""
    listing = binutil("nm", "--dynamic", "--undefined-only", "--demangle", *map(str, libraries))
    if names := _OF_NVIDIA.findall(listing):
        raise Skipped(f"it calls `{names[0]}`, which the emulator does not implement")


class StandInRuntime:
    def __init__(self, gpu: EmulatedGpu) -> None:
        self.gpu = gpu
        self._modules: dict[int, ptx.Module] = {}
        self._allocated: dict[int, tuple[ptx.Allocation, Array | None]] = {}
        self._variables: dict[int, ptx.Allocation] = {}
        self._hook = _HOOK(self._answer)
        self.on_launch: Callable[[list[bytes]], None] = lambda parameters: None

    def serve(self, library: Any) -> None:
        library.orchestrate_set_hook(self._hook)
        _SERVING[library._name] = self

    def _answer(self, what: bytes, words: Any, count: int) -> int:
        """No exception can pass through C, so the GPU keeps it until the entry returns."""
        with suppress(Exception), self.gpu.engine():
            return int(getattr(self, f"_{what.decode()}")(*words[:count]) or 0)
        return 0

    def _find(self, fatbin: int, name: int) -> tuple[ptx.Module, str]:
        if not fatbin:
            raise launch_error("no_kernel", "a CUDA call names no kernel or device variable")
        if fatbin not in self._modules:
            self._modules[fatbin] = self.gpu.load(_ptx_in(fatbin))
        return self._modules[fatbin], ctypes.string_at(name).decode()

    def _memory(self) -> list[ptx.Allocation]:
        return [*self.gpu.tensors(), *(each for each, _ in self._allocated.values())]

    def _launch(self, fatbin: int, name: int, arguments: int, *how: int) -> None:
        shared, allowed, is_cooperative, *extent = how
        module, symbol = self._find(fatbin, name)
        sizes = module.kernels[symbol].sizes
        addresses = (ctypes.c_uint64 * len(sizes)).from_address(arguments) if sizes else ()
        parameters = list(map(ctypes.string_at, addresses, sizes))
        memory = self._memory()
        if allowed < 0:
            allowed = limits.MAX_STATIC_SHARED - module.static_shared_bytes(symbol)
        self.on_launch(parameters)
        options = {"cooperative": bool(is_cooperative), "max_shared_bytes": allowed}
        self.gpu.launch(
            module, symbol, extent[:3], extent[3:], shared, parameters, memory, **options
        )

    def _allocate(self, size: int) -> int:
        memory = np.full(size + ALIGNMENT, self.gpu.poison, np.uint8)
        address = int(memory.ctypes.data + -memory.ctypes.data % ALIGNMENT)
        self._allocated[address] = ptx.Allocation(address, size, "cudaMalloc"), memory
        return address

    def _share(self, address: int, size: int) -> None:
        self._allocated[address] = ptx.Allocation(address, size, "cudaHostRegister"), None

    def _free(self, address: int) -> None:
        if self._allocated.pop(address, None) is None:
            raise Failed(Failure("memory", "bad_free", "cudaFree gets no pointer from cudaMalloc"))

    def _fits(self, address: int, size: int) -> bool:
        """An address in no allocation is taken for the host's."""
        known = (*self._memory(), *self._variables.values())
        near = [each for each in known if 0 <= address - each.address < max(each.size, 1)]
        if near and all(address + size > each.address + each.size for each in near):
            message = f"a copy or fill of {size:,} bytes passes the end of `{near[0].label}`"
            raise Failed(Failure("memory", "out_of_bounds", message))
        return True

    def _variable(self, fatbin: int, name: int) -> int:
        module, symbol = self._find(fatbin, name)
        found = module.variable(symbol)
        self._variables[found.address] = found
        return found.address

    def _static_shared(self, fatbin: int, name: int) -> int:
        return ptx.Module.static_shared_bytes(*self._find(fatbin, name))

    def _max_threads(self, fatbin: int, name: int) -> int:
        return ptx.Module.max_threads(*self._find(fatbin, name))

    def _occupancy(self, fatbin: int, name: int, threads: int, shared: int) -> int:
        module, symbol = self._find(fatbin, name)
        return module.resident_blocks(symbol, threads, shared) // limits.MULTIPROCESSORS

    def _architecture(self) -> int:
        return self.gpu.architecture

    def _multiprocessors(self) -> int:
        return limits.MULTIPROCESSORS

    def _max_shared(self) -> int:
        return limits.max_shared_bytes(self.gpu.architecture)

    def _unknown_attribute(self, number: int) -> None:
        raise Skipped(f"the emulator does not implement the device attribute {number}")

    def _clusters(self) -> None:
        raise Skipped("the emulator does not implement clusters")


def _ptx_in(fatbin: int) -> str:
    """A fat binary is a header and then entries, each a header and then its code."""
    header, size = struct.unpack("6xHQ", ctypes.string_at(fatbin, 16))
    at, end = fatbin + header, fatbin + header + size
    while at < end:
        kind, header, size = struct.unpack("H2xIQ", ctypes.string_at(at, 16))
        code = ctypes.string_at(at + header, size).partition(b"\0")[0]
        if kind == _PTX_ENTRY and b".version" in code:
            return code.decode(errors="replace")
        at += header + size
    raise Skipped("a kernel comes from an object file that has no plain PTX to emulate")
