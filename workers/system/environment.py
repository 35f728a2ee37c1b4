"""The environment variables that kernels and compilers get."""

import os
from collections.abc import Sequence

SECRET_PREFIXES = ("RAY_AUTH_", "RAY_REDIS_PASSWORD", "RAY_JOB_HEADERS")
VISIBLE_GPUS = "CUDA_VISIBLE_DEVICES"
NO_GPU = {VISIBLE_GPUS: ""}
ONE_BLAS_THREAD = {"OPENBLAS_NUM_THREADS": "1"}
"""Stops OpenBLAS from starting threads when NumPy is imported, which makes a fork unsafe."""
ASSERTS = {"PYTHONOPTIMIZE": ""}
"""Keeps `assert` statements, by which custom checks and the packages that they call fail."""

HEAP_CHECKS = {"LD_PRELOAD": "libc_malloc_debug.so.0", "MALLOC_CHECK_": "3"}
"""With these glibc's `free` aborts if its block was overrun, so the case that did it is blamed."""
KEEP_FREED_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**28)}
"""Keeps freed memory mapped, or each large temporary of a reference would fault its pages in."""

_PRELOADED = "ORCHESTRATE_USERS_PRELOAD"
"""Set beside an `LD_PRELOAD` of ours, to the one that the user had."""
_REPORTS = (
    "halt_on_error=1:abort_on_error=1:print_summary=1:color=never:log_path=stderr:"
    "strip_path_prefix=:stack_trace_format=DEFAULT:use_sigaltstack=0:"
    "handle_segv=0:handle_sigbus=0:handle_sigfpe=0:handle_sigill=0:handle_abort=0"
)
"""The first report ends the process, in the form that we read. Signals stay ours."""
_SANITIZER_OPTIONS = {
    "ASAN_OPTIONS": (
        "detect_stack_use_after_return=1:quarantine_size_mb=32:malloc_context_size=8",
        # Python frees little at its end, and a case that is too large must raise `MemoryError`.
        "detect_leaks=0:detect_odr_violation=0:allocator_may_return_null=1:print_legend=0:"
        "allow_user_poisoning=1",
    ),
    "UBSAN_OPTIONS": ("", "print_stacktrace=1"),
    "TSAN_OPTIONS": ("", "ignore_noninstrumented_modules=1"),
}
"""For each runtime, the options that the user may override, and those that stay."""


def sanitizer_options(symbolize: bool = False) -> dict[str, str]:
    """Every kernel's process starts with these, since any library may have a sanitizer in it."""
    names = f"symbolize={int(symbolize)}"
    return {
        name: ":".join(filter(None, (usual, os.environ.get(name), fixed, names, _REPORTS)))
        for name, (usual, fixed) in _SANITIZER_OPTIONS.items()
    }


def has_sanitizer_options() -> bool:
    return all(os.environ.get(name, "").endswith(_REPORTS) for name in _SANITIZER_OPTIONS)


def preloading(libraries: Sequence[str]) -> dict[str, str]:
    """The variables that load a sanitizer's libraries first. One that the user preloads stays."""
    theirs = os.environ.get("LD_PRELOAD", "")
    in_order = [theirs, *libraries[1:]] if "san." in theirs or "san-" in theirs else None
    listed = ":".join(filter(None, in_order or [*libraries, theirs]))
    return {"LD_PRELOAD": listed, _PRELOADED: theirs} if libraries else {}


def heap_checks() -> dict[str, str]:
    """`HEAP_CHECKS`, unless the user preloads a library: a sanitizer has its own `malloc`."""
    return {} if os.environ.get("LD_PRELOAD") else HEAP_CHECKS


def forget_preloads() -> None:
    """Unsets what we preload, so that compilers run without. This process and its forks keep it."""
    if _PRELOADED in os.environ:
        os.environ["LD_PRELOAD"] = os.environ.pop(_PRELOADED)
    if HEAP_CHECKS.items() <= dict(os.environ).items():
        for name in HEAP_CHECKS:
            del os.environ[name]


def without_secrets() -> dict[str, str]:
    """This environment without the cluster's credentials, since a kernel's output is reported."""
    return {name: text for name, text in os.environ.items() if not name.startswith(SECRET_PREFIXES)}
