"""The environment variables that kernels and compilers get."""

import os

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


def heap_checks() -> dict[str, str]:
    """`HEAP_CHECKS`, unless the user preloads a library: a sanitizer has its own `malloc`."""
    return {} if os.environ.get("LD_PRELOAD") else HEAP_CHECKS


def forget_heap_checks() -> None:
    """Unsets `HEAP_CHECKS`, so that compilers run without. This process and its forks keep them."""
    if HEAP_CHECKS.items() <= dict(os.environ).items():
        for name in HEAP_CHECKS:
            del os.environ[name]


def without_secrets() -> dict[str, str]:
    """This environment without the cluster's credentials, since a kernel's output is reported."""
    return {name: text for name, text in os.environ.items() if not name.startswith(SECRET_PREFIXES)}
