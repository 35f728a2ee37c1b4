"""Building a shared library with nvcc, whose entries are host functions."""

import ctypes
import os
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path, PurePosixPath

from workers.backends.base import BuildRequest
from workers.backends.build import libc_names
from workers.backends.build.cache import build_error, cached_build
from workers.backends.build.compiler import identity, outside_dependencies, run_commands
from workers.backends.build.symbols import exported_functions, own_function
from workers.backends.cuda import headers
from workers.backends.device import no_entry
from workers.model.result import Skipped

LIBRARY = "kernel.so"
COMPILED_SUFFIXES = (".cu", ".c", ".cc", ".cpp", ".cxx")
STATUS_SOURCE = "orchestrate_status.cpp"
STATUS_FUNCTION = "orchestrate_take_error"
# The runtime is linked into the library, so only code in there can ask it for its last error.
_STATUS = f"""\
#include <cuda_runtime_api.h>
extern "C" const char *{STATUS_FUNCTION}(void) {{
    cudaError_t status = cudaGetLastError();
    return status == cudaSuccess ? 0 : cudaGetErrorName(status);
}}
""".encode()


class NvccLibrary:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        try:
            self._loaded = ctypes.CDLL(str(folder / LIBRARY))
        except OSError as error:
            raise build_error("load", f"does not load: {error}", folder=folder) from None
        self._take_error = self._loaded[STATUS_FUNCTION]
        self._take_error.restype = ctypes.c_char_p

    def function(self, entry: str) -> Callable[..., None]:
        if address := own_function(self._loaded, headers.renamed(entry)):
            return ctypes.CFUNCTYPE(None)(address)
        exported = exported_functions([self.folder / LIBRARY])
        names = {name.removeprefix(libc_names.PREFIX) for name in exported if name.isidentifier()}
        others = (name for name in names if name != "take_error" and not name.startswith("_"))
        raise no_entry('extern "C" host function', entry, others, self.folder)

    def take_error(self) -> str | None:
        """The name of the runtime's last error, which this clears."""
        name: bytes | None = self._take_error()
        return name.decode() if name else None


def find_nvcc(name: str) -> str:
    toolkit = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH") or "/usr/local/cuda"
    if found := shutil.which(name) or shutil.which(name, path=f"{toolkit}/bin"):
        return found
    raise Skipped(f"there is no `{name}`: install the CUDA toolkit, or set CUDA_HOME to it")


def build(request: BuildRequest, nvcc: str, target: Sequence[str]) -> NvccLibrary:
    kernel = request.kernel
    common = [nvcc, *target, "-Xcompiler=-fPIC", "-O2", "-lineinfo"]
    common += [f"-I{folder}" for folder in kernel.include_dirs]
    compiled = [f"./{path}" for path in kernel.sources if path.endswith(COMPILED_SUFFIXES)]
    commands = []
    for path in compiled:
        output = ["-MD", "-MF", f"{path}.d", "-c", path, "-o", f"{path}.o"]
        # The prelude's element types are C++, so a C source gets none of it.
        prelude = [] if path.endswith(".c") else ["-include", headers.PRELUDE]
        commands.append([*common, *prelude, *kernel.flags, *output])
    linked = [f"./{path}" for path in kernel.sources if path.endswith((".o", ".a"))]
    objects = [*(f"{path}.o" for path in compiled), *linked, STATUS_SOURCE]
    libraries = [_library_argument(name) for name in kernel.libraries]
    link = ["-shared", "-Xlinker=-Bsymbolic", *objects, *libraries, "-o", LIBRARY]
    commands.append([*common, *kernel.flags, *link])

    def make(folder: Path) -> list[Path]:
        run_commands(commands, folder)
        return [read for path in compiled for read in outside_dependencies(folder / f"{path}.d")]

    files = headers.files_with_prelude(request) | {STATUS_SOURCE: _STATUS}
    return NvccLibrary(cached_build(files, [identity((nvcc,)), repr(commands)], make))


def _library_argument(name: str) -> str:
    is_name = not name.startswith("-") and not PurePosixPath(name).suffix
    return f"-l{name}" if is_name else name
