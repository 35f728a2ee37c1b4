"""The environment variables that kernels and compilers get."""

import os

SECRET_PREFIXES = ("RAY_AUTH_", "RAY_REDIS_PASSWORD", "RAY_JOB_HEADERS")
VISIBLE_GPUS = "CUDA_VISIBLE_DEVICES"
NO_GPU = {VISIBLE_GPUS: ""}
ONE_BLAS_THREAD = {"OPENBLAS_NUM_THREADS": "1"}
"""OpenBLAS would start its threads when NumPy is imported, and make a fork unsafe."""

HEAP_CHECKS = {"LD_PRELOAD": "libc_malloc_debug.so.0", "MALLOC_CHECK_": "3"}
"""With these glibc's `free` aborts if its block was overrun, so the case that did it is blamed."""
KEEP_FREED_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**28)}
"""Otherwise each large temporary of a reference faults all its pages in anew."""


def heap_checks() -> dict[str, str]:
    """Nothing if the user preloads a library, which may be a sanitizer with its own `malloc`."""
    return {} if os.environ.get("LD_PRELOAD") else HEAP_CHECKS


def forget_heap_checks() -> None:
    """They stay in force in this process and its forks, but compilers do not inherit them."""
    if HEAP_CHECKS.items() <= dict(os.environ).items():
        for name in HEAP_CHECKS:
            del os.environ[name]


def without_secrets() -> dict[str, str]:
    """Ours, less what admits to the cluster: a kernel's output ends up in reports."""
    return {name: text for name, text in os.environ.items() if not name.startswith(SECRET_PREFIXES)}
