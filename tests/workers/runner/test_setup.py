"""`setup`, the step before a launch that is not timed."""

import time

import numpy as np
import pytest

import orchestrator
from orchestrator.errors import UsageError
from tests.orchestrator.repro.test_repro import run_script
from tests.suite_files import write_suite
from tests.support import need, orchestrate, run_suite, write_files

NATIVE = """
#ifndef GLOBAL
#define GLOBAL
#define KERNEL
#endif
KERNEL void pack(GLOBAL const float *b, GLOBAL float *packed, long k, long n) {
    for (long i = 0; i < k * n; i++) packed[i % n * k + i / n] = b[i] * SIGN;
}
KERNEL void overruns(GLOBAL const float *a, GLOBAL const float *b, GLOBAL float *packed,
                     long m, long k, long n) {
    packed[k * n] = 0;
}
KERNEL void matmul(GLOBAL const float *a, long row, GLOBAL const float *packed, GLOBAL float *y,
                   long m, long k, long n) {
    for (long i = 0; i < m * n; i++) {
        float sum = 0;
        for (long j = 0; j < k; j++) sum += a[i / n * row + j] * packed[i % n * k + j];
        y[i] = sum;
    }
}
"""
ARRAY = """
def pack(b):
    return {"transposed": b.T.copy() * SIGN}

def matmul(a, packed):
    return a @ packed["transposed"].T

SIGN = -1
"""
KEYS = {
    "buffers": {"packed": {"shape": ["n", "k"]}},
    "setup": {"entry": "pack", "args": ["b", "packed", "k", "n"]},
    "args": ["a", "a.stride(0)", "packed", "y", "m", "k", "n"],
    "defines": {"SIGN": 1},
}
SHAPES = [[3, 5, 7], [1, 2, 9]]


@pytest.fixture
def source(tmp_path):
    write_files(tmp_path, {"k.c": NATIVE})
    return tmp_path / "k.c"


def test_a_native_setup_fills_a_buffer_before_each_launch(source):
    results = orchestrator.check(
        source,
        op="matmul",
        shapes=SHAPES,
        inputs=["normal"],
        layouts=["contiguous", "stepped"],
        **KEYS,
    )
    assert {each.status for each in results} == {"pass"}
    built = orchestrator.build(source, "matmul", shape=SHAPES[0], **KEYS)
    a, b = np.ones((2, 3)), np.arange(12).reshape(3, 4)
    assert (built(a, b) == a @ b).all() and built.time(0.01).after_setup


def test_a_fault_of_the_setup_is_reported_as_its_own(source):
    built = orchestrator.build(source, "matmul", shape=SHAPES[0], **KEYS | {"setup": "overruns"})
    with pytest.raises(orchestrator.CheckFailed, match=r"in `setup`, .* past the end of packed"):
        built.check()


def test_an_array_setup_replaces_its_tensors_and_is_not_timed():
    def pack(a, b):
        time.sleep(0.02)
        return a, b.T.copy()

    keys = {"shape": SHAPES[0], "setup": pack}
    timing = orchestrator.build(lambda a, packed: a @ packed.T, "matmul", **keys).time(0.01)
    assert timing.after_setup and timing.median < 0.02
    keys["setup"] = lambda a, b: b
    with pytest.raises(orchestrator.CheckFailed, match="must return one value for each of a, b"):
        orchestrator.build(np.matmul, "matmul", **keys).check()


def test_a_setup_gets_no_output(source):
    keys = KEYS | {"setup": {"entry": "pack", "args": ["b", "y"]}}
    with pytest.raises(UsageError, match=r"setup.*`y`"):
        orchestrator.build(source, "matmul", shape=SHAPES[0], **keys)


def test_saved_scripts_run_the_setup(tmp_path):
    write_files(tmp_path, {"k.c": "#define SIGN -1\n" + NATIVE, "k.py": ARRAY})
    kernels = {
        "c": KEYS | {"source": "k.c", "defines": {}},
        "py": {"source": "k.py", "setup": {"entry": "pack", "args": ["b"]}},
    }
    one_case = {"shapes": SHAPES[:1], "inputs": ["normal"], "layouts": ["contiguous"]}
    suite = write_suite(tmp_path, kernels, op="matmul", **one_case)
    for failed in run_suite(tmp_path, suite, "-j", "1", "--effort", "quick").with_status("fail"):
        assert orchestrate(tmp_path, "repro", failed["id"], "--save", failed["kernel"]).status == 1
    for name in kernels:
        assert run_script(tmp_path / name).returncode == 1
        saved = tmp_path / name / f"kernel/k.{name}"
        saved.write_text(saved.read_text().replace("-1", "1"))
        assert run_script(tmp_path / name).stdout.endswith("PASSED\n")


@pytest.mark.extras
def test_a_setup_on_a_device_has_a_grid_of_its_own(tmp_path):
    need("opencl")
    write_files(tmp_path, {"k.cl": NATIVE})
    alone = {"grid": [1], "block": [1]}
    keys = KEYS | alone | {"setup": KEYS["setup"] | alone}
    keys["defines"] = {"SIGN": 1, "GLOBAL": "global", "KERNEL": "kernel"}
    built = orchestrator.build(tmp_path / "k.cl", "matmul", shape=SHAPES[0], **keys)
    assert built.time(0.01).after_setup


TRITON = """
import torch, triton, triton.language as tl

@triton.jit
def scale(x, y, n, FACTOR: tl.constexpr):
    at = tl.program_id(0) * 64 + tl.arange(0, 64)
    tl.store(y + at, tl.load(x + at, at < n) * FACTOR, at < n)

def scaled(x, factor):
    y = torch.empty_like(x)
    scale[(triton.cdiv(x.numel(), 64),)](x, y, x.numel(), factor)
    return y

def right(x): return scaled(x, 2.0)
def wrong(x): return scaled(x, 3.0)
def neg(doubled): return scaled(doubled, -0.5)
"""
PADDLE = """
def right(x): return x * 2
def wrong(x): return x * 3
def neg(doubled): return doubled * -0.5
"""


def statuses_by_kernel(folder, kernels, *flags, **keys):
    suite = write_suite(folder, kernels, inputs=["normal"], layouts=["contiguous"], **keys)
    grouped = run_suite(folder, suite, "-j", "1", *flags).by_kernel()
    return {name: {result["status"] for result in results} for name, results in grouped.items()}


@pytest.mark.extras
@pytest.mark.parametrize(("emulator", "name"), [("cuda", "k.cu"), ("aarch64", "k.c")])
def test_a_setup_runs_under_an_emulator(tmp_path, emulator, name):
    keys, text = KEYS | {"source": name}, NATIVE
    if emulator == "cuda":
        need("cuda")
        alone = {"grid": [1], "block": [1]}
        keys |= alone | {"setup": KEYS["setup"] | alone}
        text = '#define GLOBAL\n#define KERNEL extern "C" __global__\n' + NATIVE
    write_files(tmp_path, {name: text})
    kernels = {"right": keys, "wrong": keys | {"defines": {"SIGN": -1}}}
    found = statuses_by_kernel(tmp_path, kernels, "--emulate", emulator, op="matmul", shapes=SHAPES)
    assert found == {"right": {"pass"}, "wrong": {"fail"}}


@pytest.mark.extras
@pytest.mark.parametrize(
    ("backend", "text", "flags"),
    [("triton", TRITON, ()), ("triton", TRITON, ("--emulate", "cuda")), ("paddle", PADDLE, ())],
    ids=["interpreted", "emulated", "paddle"],
)
def test_a_setup_runs_in_a_framework(tmp_path, backend, text, flags):
    need(backend)
    write_files(tmp_path, {"k.py": text})
    kernels = {name: {"setup": name} for name in ("right", "wrong")}
    keys = {"op": "neg", "source": "k.py", "backend": backend, "shapes": [[70]]}
    found = statuses_by_kernel(tmp_path, kernels, *flags, **keys)
    assert found == {"right": {"pass"}, "wrong": {"fail"}}
