"""Building a shared library with nvcc, whose entries are host functions."""

import ctypes
import os
import re
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

from msgspec.structs import replace

from workers.backends.base import BuildRequest
from workers.backends.build import libc_names, libraries
from workers.backends.build.cache import Inputs, cached_build
from workers.backends.build.compiler import IDENTITIES, run, run_commands
from workers.backends.build.inputs import ASK_LINKER, InputList
from workers.backends.build.symbols import exported_functions, own_function
from workers.backends.cuda import headers, stand_in_runtime
from workers.backends.device import no_entry
from workers.model.kernel import Kernel

LIBRARY = "kernel.so"
COMPILED_SUFFIXES = (".cu", ".c", ".cc", ".cpp", ".cxx")
STATUS_SOURCE = "orchestrate_status.cpp"
STATUS_FUNCTION = "orchestrate_take_error"
_OURS = ("take_error", "set_hook", "alias")
_EXPORTS = "orchestrate_exports.map"
_EXPORTS_SCRIPT = {_EXPORTS: b"{ local: main; _Z*; };\n"}
_RUNTIMES = re.compile(r"_|cuda[A-Z]")
# The runtime is linked into the library, so only code in there can ask it for its last error.
_STATUS = f"""\
#include <cuda_runtime_api.h>
extern "C" const char *{STATUS_FUNCTION}(void) {{
    cudaError_t status = cudaGetLastError();
    return status == cudaSuccess ? 0 : cudaGetErrorName(status);
}}
""".encode()


class NvccLibrary:
    def __init__(self, kernel: Kernel, folder: Path, loaded: Sequence[str]) -> None:
        self._kernel, self.folder = kernel, folder
        self._loaded = [libraries.load(folder, name) for name in loaded][-1]
        self._take_error = self._loaded[STATUS_FUNCTION]
        self._take_error.restype = ctypes.c_char_p

    def function(self, entry: str) -> Callable[..., None]:
        address = own_function(self._loaded, symbol := headers.renamed(entry))
        if address and libraries.is_from_sources(self._kernel, symbol, self.folder):
            return ctypes.CFUNCTYPE(None)(address)
        exported = exported_functions([self.folder / LIBRARY])
        names = {name.removeprefix(libc_names.PREFIX) for name in exported if name.isidentifier()}
        others = (
            name for name in names if name not in (*_OURS, entry) and not _RUNTIMES.match(name)
        )
        raise no_entry('extern "C" host function', entry, others, self.folder)

    def serve_with(self, runtime: stand_in_runtime.StandInRuntime) -> None:
        runtime.serve(self._loaded)

    def take_error(self) -> str | None:
        """The name of the runtime's last error, which this clears."""
        name: bytes | None = self._take_error()
        return name.decode() if name else None


def find_nvcc(name: str) -> str | None:
    toolkit = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH") or "/usr/local/cuda"
    return shutil.which(name) or shutil.which(name, path=f"{toolkit}/bin")


def identity(kernel: Kernel, keep: bool = False) -> str:
    nvcc = find_nvcc(kernel.compiler or "") or str(kernel.compiler)
    return IDENTITIES.of([nvcc, *kernel.flags, "--dryrun", "-shared", "-x=cu", os.devnull], keep)


def build(request: BuildRequest, target: Sequence[str]) -> NvccLibrary:
    kernel, own = request.kernel, {STATUS_SOURCE: _STATUS}
    pruning: list[str] = []
    scripts: dict[str, bytes] = {}
    if request.device.emulator:
        flags, linked = map(stand_in_runtime.without_card, (kernel.flags, kernel.libraries))
        kernel = replace(kernel, flags=tuple(flags), libraries=tuple(linked))
        own |= stand_in_runtime.FILES
        # What only `main` calls must not need a stand-in, so the linker drops it.
        target = [*target, "-Xcompiler=-ffunction-sections"]
        pruning, scripts = ["--gc-sections", f"--version-script={_EXPORTS}"], _EXPORTS_SCRIPT
    nvcc = find_nvcc(kernel.compiler or "") or str(kernel.compiler)
    common = [nvcc, *target, "-Xcompiler=-fPIC", "-O2", "-lineinfo"]
    common += [f"-I{folder}" for folder in kernel.include_dirs]
    compiled = [f"./{path}" for path in kernel.sources if path.endswith(COMPILED_SUFFIXES)]
    commands = []
    for path in compiled:
        output = ["-MD", "-MF", f"{path}.d", "-c", path, "-o", f"{path}.o"]
        # The prelude's element types are C++, so a C source gets none of it.
        prelude = [] if path.endswith(".c") else ["-include", headers.PRELUDE]
        commands.append([*common, *prelude, *kernel.flags, *output])
    objects = [f"{path}.o" for path in compiled]
    objects += [f"./{path}" for path in kernel.sources if path.endswith((".o", ".a"))]
    shared = list(filter(libraries.is_shared, (*kernel.libraries, *kernel.sources)))
    link = [*kernel.flags, "-shared", *objects, *own, *libraries.shared_arguments(shared)]
    link += [libraries.library_argument(name) for name in kernel.libraries if name not in shared]
    link += _linker(["-Bsymbolic", *pruning, *libraries.run_path(link)])
    commands.append([*common, *link, "-o", LIBRARY])
    loaded = [*libraries.load_order(kernel, shared), LIBRARY]

    def make(folder: Path) -> Inputs:
        inputs = InputList(folder)
        said = run_commands(commands, folder, _linker(ASK_LINKER))
        question = [*common, *kernel.flags, "-Xcompiler=-v", "-E", "-x=c++", os.devnull]
        verbose = run([*question, "-o", os.devnull], folder)[1]
        for path, command in zip(compiled, commands, strict=False):
            inputs.add_compilation(path, command, verbose)
        inputs.add_link(commands[-1], said)
        inputs.add_loading(loaded)
        libraries.note_definitions(kernel, objects, folder)
        return inputs.result()

    files = headers.files_with_prelude(request) | own | scripts
    folder = cached_build(files, [repr(commands)], make, kernel.folders, identity(request.kernel))
    if request.device.emulator:
        stand_in_runtime.require_stand_ins([folder / name for name in loaded])
    return NvccLibrary(kernel, folder, loaded)


def _linker(flags: Sequence[str]) -> list[str]:
    # Without the quotes nvcc splits a path at its spaces and commas. It escapes `$` by itself.
    return [f'-Xlinker="{flag}"' for flag in flags]
