"""Compiling `__global__` functions to a cubin with NVRTC, which needs no GPU and no toolkit."""

import re
import shlex
from collections.abc import Mapping, Sequence
from contextlib import chdir, suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from cuda import pathfinder
from cuda.bindings import nvrtc as api
from msgspec.structs import replace

from workers.backends.arguments import entries_of
from workers.backends.base import BuildRequest
from workers.backends.build import libc_names
from workers.backends.build.cache import COMMANDS, LOG, Inputs, build_error, cached_build
from workers.backends.build.compiler import first_error
from workers.backends.build.inputs import InputList
from workers.backends.cuda import headers
from workers.backends.cuda.gpus import build_mismatch
from workers.backends.device import no_entry
from workers.backends.device.program import Kind, Parameter
from workers.model.kernel import Kernel
from workers.model.result import Failed

CUBIN, PTX, SYMBOLS = "kernel.cubin", "kernel.ptx", "symbols.json"
MACRO_REDEFINED = 47
FIRST_WITH_CACHE = (12, 9)
SUCCESS = api.nvrtcResult.NVRTC_SUCCESS

_ENTRY = re.compile(r"\.entry\s+([\w$]+)\s*\(([^)]*)\)")
_PARAMETER = re.compile(r"\.param\s[^,]*?\.([subf])(\d+)\s([^,\[]*)(?:\[(\d+)\])?")
_HOST_CODE = re.compile(
    rb"<<<|\bint\s+main\s*\(|\bcuda(?:Malloc|Memcpy|Launch|Error_t|Stream_t)"
    rb'|#\s*include\s*[<"](?:iostream|string>|vector>|thrust/|cub/device/|torch/|ATen/|c10/|cublas)'
)
_LEFT_OUT = (
    '; NVRTC got only the device code and the headers that it has, and `compiler = "nvcc"` '
    "takes host code too"
)
_HOST_OPTIMISATION = re.compile(r"-O[0-3]")


class NvrtcOutput(NamedTuple):
    log: str
    cubin: bytes = b""
    """Empty if it did not compile."""
    ptx: str = ""
    symbols: tuple[str, ...] = ()


class NvrtcModule(NamedTuple):
    folder: Path
    symbols: dict[str, str]
    """The mangled name of each entry."""

    def parameters(self, entry: str) -> list[Parameter]:
        declared = dict(_ENTRY.findall((self.folder / PTX).read_text("utf-8")))
        return [_parameter(*found) for found in _PARAMETER.findall(declared[self.symbols[entry]])]


def _parameter(letter: str, bits: str, rest: str, count: str) -> Parameter:
    size = int(bits) // 8 * int(count or 1)
    kinds: tuple[Kind, ...]
    if ".ptr" in rest:
        kinds = ("pointer",)
    elif letter == "f":
        kinds = ("float",)
    else:  # Before sm_100, PTX declares a pointer as it does any 64-bit integer.
        kinds = ("integer", "float") if letter == "b" else ("integer",)
        kinds += ("pointer",) if size == 8 else ()
    return Parameter(f"{8 * size}-bit {' or '.join(kinds)}", kinds, size)


def self_test() -> str | None:
    try:
        includes = _toolkit_includes()
        source = "#include <cuda_bf16.h>\n__global__ void nothing() {}\n"
        output = _compile(source, ["-arch=sm_90", *includes], [])
    except RuntimeError as error:
        reason = str(error).partition("\n")[0]
        return f"NVRTC does not load (pip install nvidia-cuda-nvrtc): {reason}"
    return None if output.cubin else f"NVRTC fails on a trivial kernel: {first_error(output.log)}"


def driver_mismatch() -> str | None:
    """Why the GPU's driver cannot load what this NVRTC builds."""
    install = "pip install '.[cuda{}]' in a checkout"
    return build_mismatch("NVRTC", int(api.nvrtcVersion()[1]), install)


def architectures() -> list[int]:
    return list(api.nvrtcGetSupportedArchs()[1])


def build(request: BuildRequest, target: Sequence[str]) -> NvrtcModule:
    """Raises `Failed`. Of sources that were written for nvcc, only the device code is compiled."""
    kernel = request.kernel
    files = headers.files_with_prelude(request) | headers.STANDARD_HEADERS
    if not any(map(_HOST_CODE.search, kernel.files.values())):
        return _build(kernel, target, files)
    from workers.backends.cuda.device_code import without_host_code

    entries = entries_of(kernel).values()
    names = [entry.partition("<")[0].rpartition(":")[2] for entry in entries]
    words = re.findall(r"\w+", repr([*entries, kernel.constants(request.variant), kernel.flags]))
    device, included = without_host_code(kernel.files, names, words)
    try:
        return _build(kernel, target, files | device | headers.absent(included), _LEFT_OUT)
    except Failed:
        with suppress(Failed):  # What looked like host code may be in a comment, or under `#if`.
            return _build(kernel, target, files)
        raise


def _build(
    kernel: Kernel, target: Sequence[str], files: Mapping[str, bytes], note: str = ""
) -> NvrtcModule:
    entries = list(entries_of(kernel).values())
    source = "".join(f'#include "{path}"\n' for path in (headers.PRELUDE, *kernel.sources))
    options = [f"-I{folder}" for folder in kernel.include_dirs]
    options += [*target, "-lineinfo", "-default-device"]
    options.append(f"-diag-suppress={MACRO_REDEFINED}")  # libcu++ has its own INT_MAX and the like.
    # NVRTC always optimises, and refuses the flag that nvcc's users are in the habit of.
    options += [flag for flag in kernel.flags if not _HOST_OPTIMISATION.fullmatch(flag)]
    searched = [*options, "-I.", f"-I{headers.STANDARD_FOLDER}"]
    options = [*searched, *_toolkit_includes(), *[f"-I{headers.ABSENT_FOLDER}"] * bool(note)]

    def make(folder: Path) -> Inputs:
        (folder / COMMANDS).write_text(f"# nvrtc {shlex.join([*options, *kernel.sources])}\n")
        with chdir(folder):
            output = _compile(source, options, [headers.renamed(entry) for entry in entries])
            (folder / LOG).write_text(output.log, "utf-8")
            if not output.cubin:
                _raise_build_error(source, options, entries, output, folder, note)
        (folder / CUBIN).write_bytes(output.cubin)
        (folder / PTX).write_text(output.ptx, "utf-8")
        (folder / SYMBOLS).write_bytes(msgspec.json.encode(output.symbols))
        inputs = InputList(folder)
        inputs.add_text([headers.PRELUDE, *kernel.sources], searched)
        inputs.watch(_toolkit_files())
        return inputs.result()

    recipe = [repr(api.nvrtcVersion()), source, *options, *entries]
    folder = cached_build(files, recipe, make, kernel.folders)
    symbols = msgspec.json.decode((folder / SYMBOLS).read_bytes())
    return NvrtcModule(folder, dict(zip(entries, symbols, strict=True)))


def _raise_build_error(
    source: str,
    options: list[str],
    entries: list[str],
    failed: NvrtcOutput,
    folder: Path,
    note: str,
) -> None:
    """Finds why a build failed. If it compiles when no entry is asked for, an entry is missing."""
    bare = _compile(source, options, [])
    if bare.ptx and not bare.cubin:
        message = "NVRTC makes no cubin for a virtual architecture: name sm_XX, not compute_XX"
        raise build_error("compile", message, folder=folder)
    for entry in entries if bare.cubin else ():
        alone = _compile(source, options, [headers.renamed(entry)])
        # A template's body is compiled only now, so an instance may fail for any other reason.
        if not alone.cubin and "<" not in entry:
            names, instance = _kernels(bare.ptx), f"{entry}<DTYPE>"
            if _compile(source, options, [headers.renamed(instance)]).cubin:
                names.append(instance)
            missing = no_entry("__global__ function", entry, names, folder, alone.log)
            missing.failure = replace(missing.failure, message=f"{missing}{note}")
            raise missing
    message = f"does not compile: {first_error(failed.log)}{note}"
    raise build_error("compile", message, failed.log, folder)


def _kernels(ptx: str) -> list[str]:
    """The kernels in some PTX. Only names outside any namespace are demangled."""
    names = []
    for symbol, _ in _ENTRY.findall(ptx):
        mangled = re.match(r"_Z(\d+)(.*)", symbol)
        name = mangled[2][: int(mangled[1])] if mangled else symbol
        names.append(name.removeprefix(libc_names.PREFIX))
    return names


def _toolkit_files() -> list[str]:
    """NVRTC and its headers' folders, which an update changes even if the version stays."""
    library = pathfinder.load_nvidia_dynamic_lib("nvrtc").abs_path
    return [*filter(None, [library]), *(flag[2:] for flag in _toolkit_includes())]


@cache
def _toolkit_includes() -> list[str]:
    # CUDA 12's wheels keep the `crt` headers with nvcc's parts.
    parts = ("cudart", "cccl", *(["nvcc"] if api.nvrtcVersion()[1] == 12 else []))
    folders = dict.fromkeys(map(pathfinder.find_nvidia_header_directory, parts))
    return [f"-I{folder}" for folder in folders if folder]


def _compile(source: str, options: Sequence[str], names: Sequence[str]) -> NvrtcOutput:
    _, program = api.nvrtcCreateProgram(source.encode(), b"orchestrate_main.cu", 0, [], [])
    try:
        for name in names:
            api.nvrtcAddNameExpression(program, name.encode())
        encoded = [option.encode() for option in options]
        if api.nvrtcVersion()[1:] >= FIRST_WITH_CACHE:
            encoded.append(b"--no-cache")  # It would repeat ours, and start the driver to do so.
        (status,) = api.nvrtcCompileProgram(program, len(encoded), encoded)
        log = _text(program, "ProgramLog")
        if status != SUCCESS:
            return NvrtcOutput(log or status.name)
        symbols = (api.nvrtcGetLoweredName(program, name.encode())[1].decode() for name in names)
        return NvrtcOutput(log, _read(program, "CUBIN"), _text(program, "PTX"), tuple(symbols))
    finally:
        api.nvrtcDestroyProgram(program)


def _read(program: Any, what: str) -> bytes:
    _, size = getattr(api, f"nvrtcGet{what}Size")(program)
    content = bytearray(size)
    if size:
        getattr(api, f"nvrtcGet{what}")(program, content)
    return bytes(content)


def _text(program: Any, what: str) -> str:
    return _read(program, what).rstrip(b"\0").decode(errors="replace")
