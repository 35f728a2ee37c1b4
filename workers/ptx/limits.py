"""Which launches a card refuses, and how many blocks it holds at once."""

import math

from workers.ptx.errors import InvalidLaunch
from workers.ptx.syntax import Function

Extent = tuple[int, int, int]

MULTIPROCESSORS = 108
"""As on an A100."""
MAX_THREADS = 1024
MAX_BLOCK = (1024, 1024, 64)
MAX_GRID = (2**31 - 1, 65535, 65535)
MAX_STATIC_SHARED = 48 << 10
_SHARED_KIB = {70: 96, 75: 64, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}


def max_shared_bytes(architecture: int) -> int:
    """The most shared memory that a block can have, once its kernel has asked for it."""
    return _SHARED_KIB.get(architecture, 163) << 10


def resident_blocks(architecture: int, threads: int, shared_bytes: int) -> int:
    """Registers are left out, since only the assembler knows how many a kernel takes."""
    by_shared = (max_shared_bytes(architecture) + 1024) // (shared_bytes + 1024)
    return MULTIPROCESSORS * min(32, 64 // math.ceil(threads / 32), by_shared)


def check_shape(kernel: Function, grid: Extent, block: Extent) -> None:
    for name, extent, largest in (("grid", grid, MAX_GRID), ("block", block, MAX_BLOCK)):
        if not all(1 <= size <= most for size, most in zip(extent, largest, strict=True)):
            message = f"the {name} is {extent}, and a card takes from (1, 1, 1) to {largest}"
            raise InvalidLaunch(f"{name}_size", message)
    threads = math.prod(block)
    if threads > MAX_THREADS:
        message = f"a block has {threads:,} threads, and a card takes at most {MAX_THREADS:,}"
        raise InvalidLaunch("block_size", message)
    if threads > (bound := math.prod(kernel.directives.get("maxntid", block))):
        message = f"a block has {threads:,} threads, and the kernel's launch bounds allow {bound:,}"
        raise InvalidLaunch("launch_bounds", message)
    if block != (required := (*kernel.directives.get("reqntid", block), 1, 1)[:3]):
        message = f"the block is {block}, and the kernel requires {required}"
        raise InvalidLaunch("launch_bounds", message)


def check_shared(architecture: int, static: int, dynamic: int, max_dynamic: int | None) -> None:
    for what, size, most in (
        ("static shared memory", static, MAX_STATIC_SHARED),
        ("shared memory", static + dynamic, max_shared_bytes(architecture)),
    ):
        if size > most or dynamic < 0:
            message = f"a block has {size:,} bytes of {what}, and sm_{architecture} has {most:,}"
            raise InvalidLaunch("shared_size", message)
    if max_dynamic is not None and dynamic > max_dynamic:
        message = (
            f"the launch asks for {dynamic:,} bytes of dynamic shared memory, and the kernel may "
            f"have {max_dynamic:,} unless cudaFuncAttributeMaxDynamicSharedMemorySize is raised"
        )
        raise InvalidLaunch("shared_size", message)
