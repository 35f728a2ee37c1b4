"""Which GPU `--emulate cuda` stands in for. The driver loads this, so it leaves the engine out."""

import re

from workers.backends.cuda.gpus import GPU, features
from workers.model.device import Emulator
from workers.model.kernel import Kernel

USUAL, FIRST_WITH_FLOAT8 = 80, 89
_NAMED = re.compile(r"(?:sm|compute)_(\d+)")
# Triton's type, torch's, and PTX's. cuda_fp8.h converts in software on an earlier card.
_FLOAT8 = re.compile(rb"\bfloat8e4nv\b|\btorch\.float8_e4m3fn\b|\.e(?:4m3|5m2)(?:x2)?\.")


def emulator_for(kernel: Kernel) -> Emulator:
    """An sm_80, unless the kernel's `requires`, flags, dtypes or text ask for a later one."""
    named = _NAMED.findall(" ".join((*kernel.requires, *kernel.flags)))
    dtypes = {dtype for variant in kernel.variants for dtype in variant.dtypes.values()}
    converts = not named and any(map(_FLOAT8.search, kernel.files.values()))
    least = FIRST_WITH_FLOAT8 if "float8_e4m3fn" in dtypes or converts else USUAL
    architecture = max([least, *map(int, named)])
    return Emulator(GPU.name, GPU.name, f"emulated sm_{architecture}", features(architecture))


def architecture_of(emulator: Emulator) -> int:
    return int(_NAMED.findall(emulator.model)[0])
