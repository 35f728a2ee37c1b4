"""Loads the entry of a FlashInfer-Bench or SOL-ExecBench solution.

C++ and CUDA are built by the loader of their binding, as the two harnesses build them.
"""

import os
import re
import shutil
from collections.abc import Callable
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from msgspec import msgpack

from workers.backends.build.cache import LOCK_SECONDS, build_error
from workers.model.function import Extension
from workers.model.kernel import Kernel
from workers.model.result import CaseEnded, MachineError, Skipped
from workers.system.files import cache_dir, cache_error, digest, unpack
from workers.system.tracebacks import RAISED, error_line

Entry = Callable[..., Any]
LINKED = ("cublas", "cudnn")
CUTLASS_FOLDERS = ("include", "tools/util/include")


def load_solution(kernel: Kernel, load_python: Callable[[], Entry], on_cpu: bool) -> Entry:
    """Raises `Failed`, `Skipped` or `MachineError`."""
    solution = kernel.solution
    assert solution
    if solution.mistake:
        raise build_error("solution", solution.mistake)
    if solution.gpu_language and on_cpu:
        can_emulate = solution.extension and solution.extension.binding == "torch"
        other = ", or `--emulate cuda` and nvcc" if can_emulate else ""
        raise Skipped(f"a {solution.gpu_language} solution needs a CUDA GPU{other}")
    if not solution.extension:
        return load_python()
    names_cuda = any(re.search(rb"(?i)cuda", text) for text in kernel.files.values())
    if not (on_cpu or solution.gpu_language or names_cuda):
        raise Skipped("a cpp solution without CUDA runs on the CPU only")
    module = _built(kernel, solution.extension, bool(solution.gpu_language))
    name = kernel.forward.entry.rpartition(":")[2]
    entry: Entry | None = getattr(module, name, None)
    if not callable(entry):
        message = f"its {solution.extension.binding} module exports no `{name}`"
        raise build_error("missing_symbol", message)
    return entry


def _built(kernel: Kernel, extension: Extension, with_cuda: bool) -> Any:
    from filelock import FileLock, Timeout

    is_torch = extension.binding == "torch"
    if not is_torch and not find_spec("tvm_ffi"):
        raise Skipped("a tvm-ffi solution needs: pip install apache-tvm-ffi")
    if not shutil.which("ninja"):
        raise Skipped("a C++ or CUDA solution needs ninja on the PATH: pip install ninja")
    root = unpack(kernel.files)
    recipe = extension, kernel.include_dirs, version("torch" if is_torch else "apache-tvm-ffi")
    name = "solution_" + digest({**kernel.files, "/recipe": msgpack.encode(recipe)})
    folder = cache_dir() / "extensions" / name
    includes = [root / each for each in kernel.include_dirs]
    cutlass = Path(os.environ.get("CUTLASS_DIR", "/usr/local/cutlass"))
    includes += [cutlass / each for each in CUTLASS_FOLDERS if with_cuda and cutlass.is_dir()]
    libraries = [f"-l{each}" for each in LINKED if with_cuda and each in extension.dependencies]
    libraries += ["-lcuda", "-lcublas"] if with_cuda and not is_torch else []
    options = {
        "sources": [str(root / source) for source in kernel.sources],
        "extra_cflags": list(extension.cflags),
        "extra_cuda_cflags": list(extension.cuda_cflags),
        "extra_ldflags": [
            f for f in (*extension.ld_flags, *libraries) if with_cuda or f != "-lcuda"
        ],
        "extra_include_paths": list(map(str, includes)),
        "build_directory": str(folder),
    }
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock"), timeout=LOCK_SECONDS):
            (folder / "lock").unlink(missing_ok=True)  # Torch waits forever for a killed build's.
            return _loaded(name, is_torch, with_cuda, options, root)
    except Timeout as error:
        raise MachineError(f"{error.lock_file} has been locked for {LOCK_SECONDS:g} s") from None
    except OSError as error:
        raise cache_error(error) from None


def _loaded(name: str, is_torch: bool, with_cuda: bool, options: dict[str, Any], root: Path) -> Any:
    try:
        if is_torch:
            from torch.utils import cpp_extension

            return cpp_extension.load(name, with_cuda=with_cuda, **options)
        from tvm_ffi import cpp

        return cpp.load(name, **options)
    except (CaseEnded, MachineError):
        raise
    except RAISED as error:
        log = str(error).replace(f"{root}/", "")
        first = re.search(r"^\S+[:(]\d+.*\berror\b.*", log, re.MULTILINE)
        message = first[0] if first else f"it cannot be built: {error_line(error)}"
        log = log[first.start() :] if first else log
        raise build_error("compile", message, log, Path(options["build_directory"])) from None
