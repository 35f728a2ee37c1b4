"""Builds a torch extension's CUDA sources for the emulated GPU."""

import ctypes
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch.utils import cpp_extension

from workers.backends.build.cache import Inputs, build_error, cached_build, write_files
from workers.backends.build.compiler import IDENTITIES, run_commands
from workers.backends.cuda import stand_in_runtime
from workers.backends.cuda.nvcc import find_nvcc
from workers.backends.torch import extension_headers as headers
from workers.backends.torch.extension_commands import ExtensionCommands
from workers.backends.torch.extension_in_parts import build_in_parts
from workers.model.result import Failed, Skipped
from workers.system.files import digest

_NVIDIA_HEADER = re.compile(
    r"\b(cublas|cudnn|cusparse|cusolver|cufft|curand|nccl)\w*\.h: No such file"
    r"|\b(getCurrentCUDA\w+Handle|CUDAGeneratorImpl)\b"
)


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
    commands = ExtensionCommands(nvcc, architecture, given, folders)
    words = headers.words_of(b" ".join(sources.values()))
    needs_front_end = bool(words & {b"nn", b"autograd"})
    tools = IDENTITIES.of([nvcc, "--dryrun", "-shared", "-x=cu", os.devnull], keep=True)

    def make(folder: Path) -> Inputs:
        """Tries the quicker ways first. The verdict on a source is nvcc's, with all the headers."""
        with suppress(Failed):
            build_in_parts(commands, sources, needs_front_end, tools, folder)
            return _inputs(folder, folders)
        light = {} if needs_front_end else headers.lighter(words)
        write_files(folder, headers.stand_ins() | stand_in_runtime.FILES | light)
        with suppress(Failed):
            if light:
                run_commands(commands.whole(sources), folder)
                return _inputs(folder, folders)
        for name in light:
            (folder / name).unlink()
        run_commands(commands.whole(sources), folder)
        return _inputs(folder, folders)

    recipe = [torch.__version__, repr(commands.whole(sources)), _own_version()]
    try:
        folder = cached_build(sources, recipe, make, tools=tools)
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


def _own_version() -> str:
    """Changes with what this package adds to a build."""
    here = Path(__file__).parent
    ours = {path.name: path.read_bytes() for path in (*here.glob("extension_*"), *here.glob("*.h"))}
    return digest(ours | stand_in_runtime.FILES)


def _inputs(folder: Path, own_folders: list[Path]) -> Inputs:
    for each in folder.glob("*/*.o"):  # Every use of a build sums its files.
        each.unlink()
    read = {word for each in folder.glob("*/*.d") for word in each.read_text("utf-8").split()}
    return Inputs([path for path in read if path.startswith(tuple(map(str, own_folders)))])
