"""CUDA C++ to PTX."""

import pytest


def compile_to_ptx(source, name="kernel.cu", *options):
    nvrtc = pytest.importorskip("cuda.bindings.nvrtc")
    finder = pytest.importorskip("cuda.pathfinder")
    options += ("-arch=compute_80", "-lineinfo", "-default-device", "-std=c++17", "--no-cache")
    options += tuple(f"-I{finder.find_nvidia_header_directory(x)}" for x in ("cudart", "cccl"))
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), name.encode(), 0, [], [])
    (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [x.encode() for x in options])
    log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
    nvrtc.nvrtcGetProgramLog(program, log)
    assert not status, log.decode()
    ptx = bytearray(nvrtc.nvrtcGetPTXSize(program)[1])
    nvrtc.nvrtcGetPTX(program, ptx)
    return ptx.decode()
