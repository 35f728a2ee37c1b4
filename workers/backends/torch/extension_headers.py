"""Headers that go in front of torch's, so that a CUDA extension builds against a CPU build.

Most are the installed ones with a few words changed, and are made when they are needed.
"""

import re
from collections.abc import Collection
from pathlib import Path

import torch

FOLDER = "orchestrate_include"
BINDS = "-DORCHESTRATE_BINDS"
INSTALLED = Path(torch.__file__).parent / "include"
_STREAMS = Path(__file__).with_name("stand_in_streams.h")
_REPLACED = (
    *(f"c10/cuda/CUDA{name}.h" for name in ("Stream", "Guard", "Exception", "Functions")),
    *(f"ATen/cuda/CUDA{name}.h" for name in ("Context", "ContextLight", "Utils")),
    "c10/cuda/CUDACachingAllocator.h",
    "ATen/cuda/Exceptions.h",
)
_CLAIMING = (
    *("ATen/core/TensorBase.h", "ATen/core/TensorBody.h", "c10/core/Device.h"),
    *("c10/core/DeviceType.h", "torch/headeronly/core/DeviceType.h"),
)
_NAMES_CUDA = re.compile(rb"(kCUDA = |\.device\(c10::)DeviceType::CUDA")
_OP_HEADER = re.compile(rb"#include <ATen/ops/(\w+?)(?:_native)?\.h>\n")
_BINDINGS = b"""#pragma once
#include <torch/types.h>
#include <torch/cuda.h>
#ifdef ORCHESTRATE_BINDS
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>
#endif
"""


def words_of(text: bytes) -> set[bytes]:
    return set(re.findall(rb"\w+", text))


def binds(source: bytes) -> bool:
    return bool(re.search(rb"(?i)pybind|\bpy::|\bPyObject\b", source))


def stand_ins() -> dict[str, bytes]:
    """With these a CPU tensor `is_cuda()`, and `kCUDA` is the CPU."""
    headers = dict.fromkeys(_REPLACED, f"#include <{_STREAMS.name}>\n".encode())
    headers |= {_STREAMS.name: _STREAMS.read_bytes(), "c10/cuda/impl/cuda_cmake_macros.h": b""}
    for name in _CLAIMING:
        if (INSTALLED / name).exists():
            text = (INSTALLED / name).read_bytes()
            text = re.sub(rb"(bool is_cuda\(\) const[^{;]*\{)[^}]*", rb"\1 return true; ", text)
            headers[name] = _NAMES_CUDA.sub(rb"\1DeviceType::CPU", text)
    return {f"{FOLDER}/{name}": text for name, text in headers.items()}


def without_front_end() -> dict[str, bytes]:
    """Leaves out `torch::nn`, `torch::autograd` and the like, which few extensions use."""
    return {f"{FOLDER}/torch/{name}.h": _BINDINGS for name in ("extension", "torch")}


def lighter(words: Collection[bytes]) -> dict[str, bytes]:
    """Leaves out the C++ front end, and every op that is not among these words.

    nvcc parses them three times, which is most of a build.
    """
    headers = {}
    for name in ("ATen/Functions.h", "ATen/NativeFunctions.h"):
        text = (INSTALLED / name).read_bytes()
        kept = words_of(_OP_HEADER.sub(b"", text)).union(words)
        kept |= {word.removesuffix(end) for word in kept for end in (b"_", b"_out", b"_outf")}
        unused = {found[0] for found in _OP_HEADER.finditer(text) if found[1] not in kept}
        headers[name] = b"".join(line for line in text.splitlines(True) if line not in unused)
    return without_front_end() | {f"{FOLDER}/{name}": text for name, text in headers.items()}
