"""The CPU time of a small case under QEMU, beside the same case on this processor.

    python benchmarks/cross.py

The time is that of the worker and its launcher together, once the kernel is built and loaded.
"""

import math
import sys
import time
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).parents[1]))

from orchestrator.suite import load_suites
from orchestrator.suite.emulation import with_emulation
from workers.backends import emulators_of
from workers.model.job import Settings
from workers.node import cpu_devices
from workers.runner.runner import Runner

SUITES = ("c/classic_ops", "c/rows", "c/products")
KERNELS = ("relu6-c", "softmax-c", "matmul-c")
MOST_ELEMENTS, CASES = 256, 400


def cpu_seconds() -> float:
    tasks = (Path(f"/proc/{child.pid}/schedstat") for child in psutil.Process().children())
    return time.process_time() + sum(int(path.read_text().split()[0]) for path in tasks) / 1e9


def seconds_per_case(runner: Runner) -> float:
    small = [case for case in runner.matrix if math.prod(case.shape.sizes) <= MOST_ELEMENTS][:CASES]
    for case in small[:: len(small) // 10]:  # QEMU translates code when it first runs.
        runner.run(case)
    start = cpu_seconds()
    for case in small:
        assert not runner.run(case).failure
    return (cpu_seconds() - start) / len(small)


def main() -> None:
    core = cpu_devices("here")[0]
    suites = [str(Path(__file__).parents[1] / "suites" / f"{name}.toml") for name in SUITES]
    for kernel in with_emulation(load_suites(suites), ["aarch64", "riscv64"]):
        if kernel.name not in KERNELS:
            continue
        variant = next(each for each in kernel.variants if each.dtype == "float32")
        native = None
        for device in map(core.emulating, [None, *emulators_of(kernel)]):
            seconds = seconds_per_case(Runner(kernel, variant, device, Settings()))
            native = native or seconds
            figures = f"{seconds * 1e6:6.0f} µs  {seconds / native:.1f}×"
            print(f"{kernel.name:10} {device.model:24} {figures}")


if __name__ == "__main__":
    main()
