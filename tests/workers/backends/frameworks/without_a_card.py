"""Takes a framework's path for a GPU, with the stand-in driver and the framework's CPU arrays.

The framework and its memory are real. Its use of the GPU is played by calls of the stand-in.
"""

import ctypes
import importlib
import json
import sys
from types import SimpleNamespace

from msgspec.structs import replace

from orchestrator.api.kernels import find_device, make_kernel
from workers.backends.cuda import libcuda
from workers.model.job import Settings
from workers.model.result import DeviceLost
from workers.model.watchdog import Watchdog
from workers.runner.runner import Runner
from workers.runner.timing import time_case

BACKEND = sys.argv[1]
ILLEGAL_ADDRESS, ASSERT = 700, 710
library = importlib.import_module(BACKEND)
program = importlib.import_module(f"workers.backends.{BACKEND}.program")
driver = libcuda.library()
if BACKEND == "torch":
    program._open_device = lambda request: library.device("cpu")
    library.cuda.current_stream = lambda device: SimpleNamespace(cuda_stream=0)
elif BACKEND == "jax":
    program._open_device = lambda request: library.devices("cpu")[0]
else:
    program._open_gpu = lambda request: library.set_device("cpu")
    stream = SimpleNamespace(stream_base=SimpleNamespace(cuda_stream=0))
    library.device.current_stream = lambda: stream


def element(x, at):
    address = x.unsafe_buffer_pointer() if BACKEND == "jax" else x.data_ptr()
    return ctypes.c_float.from_address(address + 4 * at)


def right(x):
    driver.stand_in_launch(None)
    return -x


def writes(at):
    def entry(x):
        element(x, at).value = 1
        return -x

    return entry


def reads_past_the_end(x):
    return -x + 0 * element(x, 6).value


def breaks_the_context(status, raises):
    def entry(x, **_):
        y = x + 0
        driver.stand_in_fail(status)
        if raises:
            raise RuntimeError("CUDA error")
        return y

    return entry


def runner_of(entry, op="neg", **keys):
    usual = {"shapes": [[2, 3]], "inputs": ["normal"], "layouts": ["contiguous"]}
    keys = {"backend": BACKEND, "directions": ["forward"], **usual, **keys}
    kernel = make_kernel(entry, op, keys)
    card = replace(find_device("python", None), kind="cuda")
    return Runner(kernel, kernel.variants[0], card, Settings())


def ends(entry, **keys):
    runner = runner_of(entry, **keys)
    try:
        results = [runner.run(case) for case in runner.matrix]
    except DeviceLost as lost:
        driver.stand_in_fail(0)
        return f"lost: {lost.verdict.observed} {lost.failure.cause}"
    words = {r.failure.cause if r.failure else r.status for r in results}
    return " ".join(sorted(words))


def timed():
    runner = runner_of(right)
    timing = time_case(runner, runner.matrix[0], 0.01, 0, Watchdog())
    return "host" if timing.includes_host else round(timing.median * 1e6, 2)


def freed_before_each_call():
    """The first byte and the size of each block of bytes that went to the device by itself."""
    runner, sent = runner_of(right), []
    to_device = runner.program.to_device
    runner.program.to_device = lambda a: sent.append([int(a.flat[0]), a.size]) or to_device(a)
    runner.run(runner.matrix[0])
    return [each for each in sent if each[1] < 100]


def dropout_by_alignment(x, p):
    """As torch's on a GPU, whose mask follows the widest vectors that x allows."""
    library.rand(x.data_ptr() % 16 + 1)
    return library.nn.functional.dropout(x, p)


layouts = ["contiguous"] if BACKEND == "jax" else ["offset", "transposed", "stepped", "broadcast"]
said = {
    "right": ends(right, shapes=[[], [0], [2, 3]], layouts=["contiguous", *layouts]),
    "overrun": ends(writes(6)),
    "underrun": ends(writes(-1)),
    "stray read": ends(reads_past_the_end),
    "lost quietly": ends(breaks_the_context(ILLEGAL_ADDRESS, raises=False)),
    "lost loudly": ends(breaks_the_context(ILLEGAL_ADDRESS, raises=True)),
    "asserts": ends(breaks_the_context(ASSERT, raises=True)),
    "timed": timed(),
    "poisoned": freed_before_each_call(),
}
if BACKEND == "torch":
    said["between elements"] = ends(writes(1), layouts=["stepped"])
    said["refuses"] = ends(breaks_the_context(ASSERT, False), op="poisson", inputs=["special"])
    keys = {"shapes": [[7, 9]], "directions": ["backward"], "layouts": ["contiguous", "offset"]}
    said["dropout"] = ends(dropout_by_alignment, op="dropout", attrs={"p": 0.5}, **keys)
print(json.dumps(said))
