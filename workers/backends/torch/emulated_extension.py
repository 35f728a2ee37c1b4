"""Builds a torch extension's CUDA sources for the emulated GPU."""

import ctypes
import os
import re
import shlex
import sysconfig
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch.utils import cpp_extension

from workers.backends.build.cache import Inputs, build_error, cached_build
from workers.backends.build.compiler import IDENTITIES, run_commands
from workers.backends.cuda import stand_in_runtime
from workers.backends.cuda.nvcc import find_nvcc
from workers.backends.torch import extension_headers as headers
from workers.model.result import Failed, Skipped

_NVIDIA_HEADER = re.compile(
    r"\b(cublas|cudnn|cusparse|cusolver|cufft|curand|nccl)\w*\.h: No such file"
    r"|\b(getCurrentCUDA\w+Handle|CUDAGeneratorImpl)\b"
)
_OPTIMISATION = re.compile(r"-O\w?")


def build(given: Mapping[str, Any], architecture: int) -> Path:
    """The library, from the arguments of `load`. Raises `CaseEnded`."""
    nvcc = find_nvcc("nvcc")
    if nvcc is None:
        raise Skipped(
            "emulating a torch extension needs nvcc: install the CUDA toolkit, or set CUDA_HOME"
        )
    paths = [Path(each).absolute() for each in given["sources"]]
    try:
        sources = {f"{at}/{path.name}": path.read_bytes() for at, path in enumerate(paths)}
    except OSError as error:
        message = f"`{error.filename}` cannot be read: {error.strerror}; name it in `files`"
        raise build_error("compile", message) from None
    folders = [path.parent for path in paths if path.parent != Path(given["build_directory"])]
    folders += [Path(each).absolute() for each in given["extra_include_paths"] or ()]
    commands = _commands(nvcc, architecture, given, sources, folders)
    words = headers.words_of(b" ".join(sources.values()))
    light = {} if words & {b"nn", b"autograd"} else headers.lighter(words)

    def make(folder: Path) -> Inputs:
        with suppress(Failed):
            if light:
                return _compile(commands, folder, folders)
        for name in light:  # The verdict on a source is that of torch's whole headers.
            (folder / name).unlink()
        return _compile(commands, folder, folders)

    files = sources | headers.stand_ins() | light | stand_in_runtime.FILES
    tools = IDENTITIES.of([nvcc, "--dryrun", "-shared", "-x=cu", os.devnull], keep=True)
    try:
        folder = cached_build(files, [torch.__version__, repr(commands)], make, tools=tools)
    except Failed as failed:
        if found := _NVIDIA_HEADER.search(failed.failure.message):
            lacking = found[1] or found[2]
            raise Skipped(f"it uses {lacking}, which the emulator does not implement") from None
        raise
    library = folder / f"{given['name']}.so"
    stand_in_runtime.require_stand_ins([library])
    return library


def load(library: Path, is_python_module: bool, runtime: stand_in_runtime.StandInRuntime) -> Any:
    loaded = cpp_extension._import_module_from_library(
        library.stem, str(library.parent), is_python_module
    )
    runtime.serve(ctypes.CDLL(str(library)))
    return loaded


def _commands(
    nvcc: str,
    architecture: int,
    given: Mapping[str, Any],
    sources: Mapping[str, bytes],
    folders: list[Path],
) -> list[list[str]]:
    def flags(key: str) -> list[str]:
        words = (word for flag in given[key] or () for word in shlex.split(flag))
        return stand_in_runtime.without_card(w for w in words if not _OPTIMISATION.fullmatch(w))

    start = [nvcc, *stand_in_runtime.nvcc_flags(architecture), "-Xcompiler=-fPIC"]
    common = [f"-DTORCH_EXTENSION_NAME={given['name']}", "-DTORCH_API_INCLUDE_EXTENSION_H"]
    common += [f"-D_GLIBCXX_USE_CXX11_ABI={torch._C._GLIBCXX_USE_CXX11_ABI:d}", "-w"]
    common += ["-DAT_PER_OPERATOR_HEADERS", f"-I{headers.FOLDER}", *map("-I{}".format, folders)]
    for folder in (*cpp_extension.include_paths(), sysconfig.get_path("include")):
        common += ["-isystem", folder]
    commands = []
    for path, text in sources.items():
        if cpp_extension._is_cuda_file(path):
            own = ["-lineinfo", *cpp_extension.COMMON_NVCC_FLAGS, *flags("extra_cuda_cflags")]
        else:
            own = [f"-Xcompiler={flag}" for flag in flags("extra_cflags")]
        own += [] if any(flag.startswith(("-std", "--std")) for flag in own) else [_standard()]
        own += ["-DORCHESTRATE_BINDS"] * headers.binds(text)
        output = ["-MD", "-MF", f"{path}.d", "-c", path, "-o", f"{path}.o"]
        commands.append([*start, *common, *own, *output])
    link = ["-shared", *(f"{path}.o" for path in sources), stand_in_runtime.SOURCE]
    link += [f"-L{cpp_extension.TORCH_LIB_PATH}", f"-Xlinker=-rpath={cpp_extension.TORCH_LIB_PATH}"]
    link += ["-Xlinker=-Bsymbolic", "-lc10", "-ltorch_cpu", "-ltorch", "-ltorch_python"]
    link += ["-forward-unknown-to-host-compiler", *flags("extra_ldflags")]
    return [*commands, [*start, *link, "-o", f"{given['name']}.so"]]


def _standard() -> str:
    """The C++ standard that this torch builds extensions with."""
    named = re.findall(r"-std=c\+\+\d+", Path(cpp_extension.__file__).read_text("utf-8"))
    return str(max(named))


def _compile(commands: list[list[str]], folder: Path, own_folders: list[Path]) -> Inputs:
    run_commands(commands, folder)
    for each in folder.glob("*/*.o"):  # Every use of a build sums its files.
        each.unlink()
    read = {word for each in folder.glob("*/*.d") for word in each.read_text("utf-8").split()}
    return Inputs([path for path in read if path.startswith(tuple(map(str, own_folders)))])
