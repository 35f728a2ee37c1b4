"""The PTX engine's speed with every check on, beside Triton's interpreter and plain C.

    python benchmarks/ptx_engine.py [triton] [c] [build]

Each figure is the least CPU time of several launches on one core. It needs Triton and NVRTC.
"""

import argparse
import ctypes
import importlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.workers.ptx.launching import aligned, launch
from tests.workers.ptx.nvrtc import compile_to_ptx
from workers.ptx import Module, build
from workers.ptx.parser import parse_body, parse_module

SIZES = [(32, 64), (256, 1024)]

CUDA = r"""
#define KERNEL(name) \
    extern "C" __global__ void name(float *z, const float *x, const float *y, int n)
#define ELEMENTWISE(name, value) KERNEL(name) { \
    int i = blockIdx.x * blockDim.x + threadIdx.x; \
    if (i < gridDim.x * 256) z[i] = value; \
}
ELEMENTWISE(add, x[i] + y[i])
ELEMENTWISE(relu6, fminf(fmaxf(x[i], 0), 6))
ELEMENTWISE(sigmoid, 1 / (1 + expf(-x[i])))

template <class F> __device__ float fold(float v, F f) {
    __shared__ float parts[8];
    for (int by = 16; by; by /= 2) v = f(v, __shfl_xor_sync(~0u, v, by));
    __syncthreads();
    if (threadIdx.x % 32 == 0) parts[threadIdx.x / 32] = v;
    __syncthreads();
    v = parts[threadIdx.x % 8];
    for (int by = 4; by; by /= 2) v = f(v, __shfl_xor_sync(~0u, v, by));
    return v;
}
#define ROW for (int j = threadIdx.x, i = blockIdx.x * n + j; j < n; j += 256, i += 256)
#define PLUS [](float a, float b) { return a + b; }
KERNEL(rms_norm) {
    float sum = 0;
    ROW sum += x[i] * x[i];
    float scale = rsqrtf(fold(sum, PLUS) / n + 1e-6f);
    ROW z[i] = x[i] * scale * y[j];
}
KERNEL(softmax) {
    float best = -1e30f, sum = 0;
    ROW best = fmaxf(best, x[i]);
    best = fold(best, [](float a, float b) { return fmaxf(a, b); });
    ROW sum += z[i] = expf(x[i] - best);
    sum = fold(sum, PLUS);
    ROW z[i] /= sum;
}
"""
C = r"""
#include <math.h>
#define KERNEL(name) void name(float *z, const float *x, const float *y, int rows, int n)
#define ELEMENTWISE(name, value) KERNEL(name) { for (int i = 0; i < rows * n; i++) z[i] = value; }
ELEMENTWISE(add, x[i] + y[i])
ELEMENTWISE(relu6, x[i] < 0 ? 0 : x[i] > 6 ? 6 : x[i])
ELEMENTWISE(sigmoid, 1 / (1 + expf(-x[i])))
#define ROWS for (int row = 0; row < rows; row++, x += n, z += n)
#define ROW for (int j = 0; j < n; j++)
KERNEL(rms_norm) {
    ROWS {
        float sum = 0;
        ROW sum += x[j] * x[j];
        float scale = 1 / sqrtf(sum / n + 1e-6f);
        ROW z[j] = x[j] * scale * y[j];
    }
}
KERNEL(softmax) {
    ROWS {
        float best = -1e30f, sum = 0;
        ROW best = x[j] > best ? x[j] : best;
        ROW sum += z[j] = expf(x[j] - best);
        ROW z[j] /= sum;
    }
}
"""


def cpu_seconds():
    return time.process_time() + sum(os.times()[2:4])


def seconds(function, repeats=7):
    def once():
        start = cpu_seconds()
        function()
        return cpu_seconds() - start

    return min(once() for _ in range(repeats))


def triton_examples():
    kernels = importlib.import_module("tests.workers.ptx.triton_kernels")
    for dtype in ("float32", "float16"):  # The interpreter has no bfloat16.
        for rows, n in SIZES:
            for name, example in kernels.examples(dtype, rows, n).items():
                yield f"{name} {dtype} {'×'.join(map(str, example.arguments[0].shape))}", example


def interpreter():
    """Runs in a process of its own, since Triton decides whether to interpret on import."""
    import torch

    times = {}
    for name, example in triton_examples():
        arguments = [torch.from_numpy(x) if np.ndim(x) else x for x in example.arguments]
        kernel = example.kernel[example.grid]
        times[name] = seconds(lambda: kernel(*arguments, **example.constants), 2)  # noqa: B023
    print(json.dumps(times))


def against_triton():
    environment = os.environ | {"TRITON_INTERPRET": "1", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, __file__, "interpreter"]
    theirs = json.loads(subprocess.check_output(command, env=environment))
    ratios = []
    for name, example in triton_examples():
        ours = seconds(example.compile())
        ratios.append(theirs[name] / ours)
        print(f"{name:32}{1e3 * ours:8.2f} ms, {ratios[-1]:5.0f} times faster than the interpreter")
    print(f"median: {statistics.median(ratios):.0f} times")


def against_c():
    module, rows, n = Module(compile_to_ptx(CUDA)), 256, 1024
    x, y, z, expected = map(
        aligned, np.random.default_rng(0).normal(size=(4, rows, n)).astype("f4")
    )
    with tempfile.TemporaryDirectory() as folder:
        command = ["cc", "-O2", "-shared", "-fPIC", "-x", "c", "-", "-o", f"{folder}/c.so", "-lm"]
        subprocess.run(command, input=C, text=True, check=True)
        library = ctypes.CDLL(f"{folder}/c.so")
    for name in ("add", "relu6", "sigmoid", "rms_norm", "softmax"):
        blocks = rows if name in ("rms_norm", "softmax") else rows * n // 256
        ours = seconds(lambda: launch(module, name, blocks, 256, z, x, y, n))  # noqa: B023
        plain = seconds(lambda: library[name](expected.ctypes, x.ctypes, y.ctypes, rows, n))  # noqa: B023
        np.testing.assert_allclose(z, expected, rtol=1e-4)
        print(f"{name:10}{1e9 * ours / z.size:6.1f} ns an element, {ours / plain:5.1f} times C's")


def cold_build():
    ptx = compile_to_ptx(CUDA)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["ORCHESTRATE_CACHE"] = folder
        print(f"the runtime, once for a machine: {seconds(build.runtime, 1):.2f} s")
        for name, when in (("softmax", "first"), ("rms_norm", "second"), ("softmax", "known")):
            took = seconds(lambda: Module(ptx).prepare(name), 1)  # noqa: B023
            print(f"a {when} kernel, {name}: {took:.3f} s")
        del os.environ["ORCHESTRATE_CACHE"]
    attention = dict(triton_examples())["attention float32 256×64"]
    ptx = attention._replace(constants={"BLOCK": 128, "WIDTH": 128}).build().asm["ptx"]
    took = seconds(lambda: parse_body(parse_module(ptx).functions["attention"]), 1)
    print(f"parsing Triton's attention, {ptx.count(';'):,} statements: {took:.3f} s")
    took = seconds(lambda: Module(ptx).prepare("attention"), 2)
    print(f"parsing and translating it: {took:.3f} s")


if __name__ == "__main__":
    parts = {"build": cold_build, "c": against_c, "triton": against_triton}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*")
    chosen = parser.parse_args().parts or parts
    for key, part in (parts | {"interpreter": interpreter}).items():
        if key in chosen:
            part()
