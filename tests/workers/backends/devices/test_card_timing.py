"""Timing on a card. The stand-in driver's clock is made up, so what a timer must read is known."""

import json
import subprocess
import sys

import numpy as np
import pytest

import orchestrator
from tests.suite_files import write_suite
from tests.support import orchestrate
from tests.workers.backends.devices.helpers import KERNELS

pytestmark = pytest.mark.extras

COLD_KERNEL = 5e-6
"""With a warm cache it takes 2e-6, and a wait for the host 1e-3."""
TIMED = """
import ctypes, json, time
from workers.backends.cuda import libcuda
from workers.backends.cuda.context import PrimaryContext
from workers.backends.cuda.timer import CudaTimer

context, queue = PrimaryContext(0), libcuda.library().stand_in_launch
timers = {
    "plain": (lambda: queue(None), 0),
    "slow host, two kernels": (lambda: (queue(None), time.sleep(0.003), queue(None)), 0),
    "waits": (lambda: (queue(None), context.synchronize()), 0),
    "other stream": (lambda: queue(ctypes.c_void_p(8)), 0),
    "unknown stream": (lambda: queue(None), None),
}
read = {}
for name, (launch, stream) in timers.items():
    timer = CudaTimer(context, launch, stream)
    seconds = timer(3) / 3
    read[name] = "host" if timer.includes_host else round(seconds * 1e6, 2)
for _ in range(40):  # The stand-in allows 32 allocations.
    CudaTimer(context, print, 0)
print(json.dumps(read))
"""
KEEPS_ITS_RESULT = """
kernel void neg(global const float *x, global float *y, long n) {
    const float kept[] = {%s};
    for (int i = 0; i < n; i++) y[i] = kept[i];
}
"""
OPENCL = """
import sys
import pyopencl as cl
import orchestrator
from workers.backends.opencl import driver

driver.CACHE_BYTES, steps = 4096, []
driver.open_context(0).is_gpu = True
built = orchestrator.build(sys.argv[1], "relu6", shape=[5], backend="opencl", entry="right")
for name in ("enqueue_fill_buffer", "enqueue_nd_range_kernel"):
    def noted(*args, name=name, real=getattr(cl, name)):
        steps.append(name.split("_")[1])
        return real(*args)
    setattr(cl, name, noted)
print(built.time(0.01).median > 0, *steps[-4:])
"""


def test_the_hosts_time_is_left_out_or_else_that_is_said(stand_in):
    read = json.loads(subprocess.check_output([sys.executable, "-c", TIMED], env=stand_in))
    assert read == {
        "plain": 5,
        "slow host, two kernels": 5 + 2,
        "waits": "host",
        "other stream": "host",
        "unknown stream": "host",
    }


@pytest.mark.parametrize(
    ("cache", "seconds", "share"), [((), COLD_KERNEL, 4 / 5), (("--cache", "warm"), 2e-6, 1 / 2)]
)
def test_bench_reads_the_cards_clock_for_kernel_and_copy(tmp_path, stand_in, cache, seconds, share):
    keys = {"source": KERNELS / "faults.h", "backend": "cuda", "entry": "right"}
    suite = write_suite(tmp_path, {"k": keys}, op="relu6", shapes=[[5]], inputs=["normal"])
    flags = "--no-ray", "--round-time", "0.02", "--jsonl", "out.jsonl", *cache
    finished = orchestrate(tmp_path, "bench", suite, *flags, env=stand_in)

    records = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    (timing,) = (record["timing"] for record in records if record.get("timing"))
    assert timing["median"] == pytest.approx(seconds, rel=1e-3)
    assert timing["share_of_copy"] == pytest.approx(share, rel=1e-3)
    assert timing["cold_cache"] == ("cold cache" in finished.text) == (not cache)
    assert not timing["includes_host"] and "with host time" not in finished.text


def test_an_opencl_kernel_that_keeps_its_result_is_not_timed(tmp_path, opencl_copying):
    answer = orchestrator.build(np.negative, "neg", shape=[5]).expected
    (tmp_path / "k.cl").write_text(KEEPS_ITS_RESULT % ", ".join(map(repr, answer.tolist())))
    keys = {"source": "k.cl", "grid": [1], "block": [1]}
    one_case = {"shapes": [[5]], "inputs": ["normal"], "layouts": ["contiguous"]}
    suite = write_suite(tmp_path, {"k": keys | {"entry": "neg"}}, op="neg", **one_case)
    finished = orchestrate(tmp_path, "bench", suite, "--no-ray", "-j", "1", env=opencl_copying)
    assert finished.status == 1 and "a timed launch on other values is wrong" in finished.text


def test_an_opencl_cards_cache_is_overwritten_before_each_launch(opencl):
    command = [sys.executable, "-c", OPENCL, KERNELS / "faults.h"]
    said = subprocess.check_output(command, env=opencl, text=True)
    assert said.split() == ["True", "fill", "nd", "fill", "nd"]
