"""Builds a CUDA kernel: chooses the architecture and the compiler, then loads the result."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from workers.backends.arguments import entries_of
from workers.backends.base import BuildRequest, NativeCall, NativeProgram
from workers.backends.build.cache import build_error
from workers.backends.build.libraries import is_shared
from workers.backends.cuda import driver, nvcc, nvrtc, stand_in_runtime
from workers.backends.cuda.driver import GpuKernel, HostFunction
from workers.backends.cuda.emulated_gpu import EmulatedGpu
from workers.backends.cuda.emulated_program import (
    EmulatedHostFunction,
    EmulatedKernel,
    EmulatedProgram,
)
from workers.backends.cuda.emulation import architecture_of
from workers.backends.cuda.memory import GpuProgram
from workers.backends.device.program import check_unlaunched
from workers.model.kernel import Kernel
from workers.model.result import Skipped

WITHOUT_GPU = 90
TARGET_FLAGS = ("-arch", "--gpu-architecture", "-gencode", "--generate-code")


class BuiltOnly(NativeProgram):
    def __init__(self, folder: Path) -> None:
        self.build_dir = str(folder)

    def launch(self, call: NativeCall) -> None:
        raise Skipped("it is compiled, and there is no CUDA GPU to launch it on")


def build_program(request: BuildRequest) -> NativeProgram:
    kernel = request.kernel
    gpu = driver.open_gpu(request.device.index) if request.device.kind == "cuda" else None
    architecture = _required(kernel) if gpu is None else driver.architecture(gpu)
    if request.device.emulator:
        architecture = architecture_of(request.device.emulator)
    target = _target_flags(kernel, architecture)
    _refuse_binaries(kernel)
    if kernel.compiler not in (None, "nvrtc"):
        if request.device.emulator:
            return _emulated_host(request)
        return _with_nvcc(request, target, gpu)
    if architecture not in nvrtc.architectures():
        raise Skipped(f"the installed NVRTC does not compile for sm_{architecture}")
    return _with_nvrtc(request, target, gpu)


def _refuse_binaries(kernel: Kernel) -> None:
    """NVRTC would read one as text, and a shared library's launch errors cannot be asked for."""
    binaries = [path for path in kernel.sources if is_shared(path) or path.endswith((".o", ".a"))]
    if kernel.compiler in (None, "nvrtc") or all(map(is_shared, kernel.sources)):
        for path in binaries[:1]:
            advice = 'call it from a host function in a .cu source, with `compiler = "nvcc"`'
            message = f"`{path}` is no CUDA source: name it in `libraries`, and {advice}"
            raise build_error("compile", message)


def _required(kernel: Kernel) -> int:
    """The architecture to compile for when there is no GPU."""
    named = filter(None, (re.fullmatch(r"sm_(\d+)a?", feature) for feature in kernel.requires))
    return max([WITHOUT_GPU, *(int(found[1]) for found in named)])


def _target_flags(kernel: Kernel, architecture: int) -> list[str]:
    if any(flag.startswith(TARGET_FLAGS) for flag in kernel.flags):
        return []
    specific = f"sm_{architecture}a"
    return [f"-arch={specific if specific in kernel.requires else specific[:-1]}"]


def _with_nvrtc(request: BuildRequest, target: Sequence[str], gpu: Any) -> NativeProgram:
    built = nvrtc.build(request, target)
    if request.device.emulator:
        return _emulated(request, built)
    if gpu is None:
        for direction, name in entries_of(request.kernel).items():
            check_unlaunched(request, direction, name, built.parameters(name))
        return BuiltOnly(built.folder)
    if mismatch := nvrtc.driver_mismatch():
        raise Skipped(mismatch)
    module = driver.call("cuModuleLoadData", (built.folder / nvrtc.CUBIN).read_bytes())
    entries = {
        direction: GpuKernel(gpu, module, name, built.symbols[name], built.parameters(name))
        for direction, name in entries_of(request.kernel).items()
    }
    return GpuProgram(request, entries, gpu, str(built.folder))


def _emulated(request: BuildRequest, built: nvrtc.NvrtcModule) -> NativeProgram:
    gpu = EmulatedGpu(request)
    module = gpu.load((built.folder / nvrtc.PTX).read_text("utf-8"))
    entries = {
        direction: EmulatedKernel(gpu, module, name, built.symbols[name], built.parameters(name))
        for direction, name in entries_of(request.kernel).items()
    }
    return EmulatedProgram(request, entries, gpu, str(built.folder))


def _emulated_host(request: BuildRequest) -> NativeProgram:
    gpu = EmulatedGpu(request)
    library = nvcc.build(request, stand_in_runtime.nvcc_flags(gpu.architecture))
    runtime = stand_in_runtime.StandInRuntime(gpu)
    library.serve_with(runtime)
    entries = {
        direction: EmulatedHostFunction(name, library.function(name))
        for direction, name in entries_of(request.kernel).items()
    }
    return EmulatedProgram(request, entries, gpu, str(library.folder))


def _with_nvcc(request: BuildRequest, target: Sequence[str], gpu: Any) -> NativeProgram:
    library = nvcc.build(request, target)
    entries = {
        direction: HostFunction(name, library.function(name), library.take_error)
        for direction, name in entries_of(request.kernel).items()
    }
    if gpu is None:
        return BuiltOnly(library.folder)
    return GpuProgram(request, entries, gpu, str(library.folder))
