"""OpenCL kernels as people write them, launched for real."""

import shutil

import pytest

from tests.support import SUITES, run_suite
from tests.workers.backends.devices.helpers import (
    POCL_MODELS,
    assert_all_pass,
    message_of,
    run_kernels,
    statuses,
)

pytestmark = pytest.mark.extras

ELEMENTWISE = """
    #define IO __global const float *x, __global float *y
    float clamped(float v) { return v < 0 ? 0 : v > 6 ? 6 : v; }

    __kernel void unguarded(IO, long n) { y[get_global_id(0)] = clamped(x[get_global_id(0)]); }
    __kernel void guarded(IO, long n) {
        if (get_global_id(0) < n) y[get_global_id(0)] = clamped(x[get_global_id(0)]);
    }
    __kernel __attribute__((reqd_work_group_size(8, 1, 1))) void fixed(IO, int64_t n) {
        long i = get_group_id(0) * 8 + get_local_id(0);
        if (i < n) y[i] = clamped(x[i]);
    }
    __kernel void tanh(IO, long n) { y[get_global_id(0)] = tanh(x[get_global_id(0)]); }

    typedef int int32_t;
    typedef int32_t index;
    __kernel void narrow(index n, __global float *y, __constant float *x) {
        y[get_global_id(0)] = clamped(x[get_global_id(0)]);
    }
"""
ROWS = """
    __kernel void softmax(__local float *maxima, __global const float *x, __global float *y,
                          __local float *sums, long m, long k) {
        long lane = get_local_id(0), size = get_local_size(0), row = get_group_id(0) * k;
        float top = -INFINITY, sum = 0;
        for (long j = lane; j < k; j += size) top = fmax(top, x[row + j]);
        maxima[lane] = top;
        barrier(CLK_LOCAL_MEM_FENCE);
        for (long j = 0; j < size; j++) top = fmax(top, maxima[j]);
        for (long j = lane; j < k; j += size) sum += exp(x[row + j] - top);
        sums[lane] = sum;
        barrier(CLK_LOCAL_MEM_FENCE);
        sum = 0;
        for (long j = 0; j < size; j++) sum += sums[j];
        for (long j = lane; j < k; j += size) y[row + j] = exp(x[row + j] - top) / sum;
    }

    __kernel void matmul(__global float *a, __global float *b, __global float *y,
                         long m, long k, long n) {
        long column = get_global_id(0), row = get_global_id(1);
        if (row >= m || column >= n) return;
        float sum = 0;
        for (long j = 0; j < k; j++) sum += a[row * k + j] * b[j * n + column];
        y[row * n + column] = sum;
    }
"""
SIZES = [[0], [1], [7], [128], [300]]


def test_default_launches_suit_elementwise_kernels(tmp_path, opencl):
    kernels = {
        "unguarded": {"entry": "unguarded"},
        "unguarded-with-grid": {"entry": "unguarded", "grid": ["n"]},
        "guarded-with-grid": {"entry": "guarded", "grid": ["cdiv(n, 64)"]},
        "guarded-with-block": {"entry": "guarded", "block": [64]},
        "fixed": {"entry": "fixed"},
        "named-like-a-builtin": {"op": "tanh"},
        "narrow": {"entry": "narrow", "args": ["int32(n)", "y", "x"]},
    }
    defaults = {"op": "relu6", "source": "k.cl", "shapes": SIZES, "inputs": ["normal"]}
    assert_all_pass(run_kernels(tmp_path, opencl, kernels, {"k.cl": ELEMENTWISE}, **defaults))


def test_default_launches_suit_rows_tiles_and_local_arguments(tmp_path, opencl):
    rows = {"op": "softmax", "shapes": [[0, 5], [3, 0], [9, 2], [2, 700]], "block": [16]}
    tiles = {"op": "matmul", "shapes": [[0, 2, 3], [2, 0, 3], [19, 3, 5], [5, 3, 19]]}
    kernels = {
        "rows": rows,
        "rows-stated": rows | {"grid": ["m"], "shared_memory": "16 * sizeof(x)"},
        "tiles": tiles | {"block": [4, 8]},
        "items": tiles | {"grid": ["n", "m"]},
    }
    defaults = {"source": "k.cl", "inputs": ["normal"]}
    assert_all_pass(run_kernels(tmp_path, opencl, kernels, {"k.cl": ROWS}, **defaults))


@pytest.mark.parametrize("environment", ["opencl", "opencl_copying"])
def test_vector_pointers_in_place_outputs_and_half_storage_pass(tmp_path, request, environment):
    files = {
        "vectors.cl": """
            __kernel void relu(__global const float *x, __global float *y, long n) {
                long i = get_global_id(0);
                ((__global float4 *)y)[i] = fmax(((__global const float4 *)x)[i], 0.0f);
            }""",
        "half.cl": """
            __kernel void relu(__global DTYPE *x, long n) {
                vstore_half(fmax(vload_half(get_global_id(0), x), 0), get_global_id(0), x);
            }""",
    }
    kernels = {
        "vectors": {"source": "vectors.cl", "grid": ["n // 4"]},
        "half": {"source": "half.cl", "dtypes": "f16", "args": ["x", "n"], "inplace": {"y": "x"}},
    }
    defaults = {
        "op": "relu",
        "shapes": [[4], [44]],
        "inputs": ["normal"],
        "layouts": ["contiguous", "offset"],
    }
    env = request.getfixturevalue(environment)
    assert_all_pass(run_kernels(tmp_path, env, kernels, files, **defaults))


def test_mistakes_name_their_cause(tmp_path, opencl):
    files = {"k.cl": ELEMENTWISE, "rows.cl": ROWS}
    kernels = {
        "count": {"entry": "guarded", "args": ["x", "y"]},
        "order": {"entry": "guarded", "args": ["n", "x", "y"]},
        "width": {"entry": "narrow", "args": ["n", "y", "x"]},
        "block": {"entry": "guarded", "block": [2**20]},
        "required": {"entry": "fixed", "block": [16]},
        "shared": {"op": "softmax", "source": "rows.cl", "shared_memory": 2**30},
    }
    defaults = {"op": "relu6", "source": "k.cl", "shapes": [[2, 5]], "inputs": ["normal"]}
    results = run_kernels(tmp_path, opencl, kernels, files, **defaults)

    said = {name: message_of(each, "error", "launch") for name, each in results.items()}
    assert "takes 3 arguments (float* x, float* y, long n) but is given 2" in said["count"]
    assert "argument 1 of `guarded` is float* x but is given int64" in said["order"]
    assert "`narrow` is index n but is given int64" in said["width"]
    assert "1,048,576 along x" in said["block"]
    assert "requires block = [8, 1, 1]" in said["required"]
    assert "1,073,741,824 bytes of shared memory" in said["shared"]


def test_half_arithmetic_passes_or_is_skipped_for_the_missing_extension(tmp_path, opencl):
    right = """
        __kernel void relu(__global const DTYPE *x, __global DTYPE *y, long n) {
            DTYPE value = x[get_global_id(0)];
            y[get_global_id(0)] = value < 0 ? 0 : value;
        }"""
    files = {"right.cl": right, "typo.cl": right.replace(": value", ": valeu")}
    kernels = {name: {"source": f"{name}.cl"} for name in ("right", "typo")}
    defaults = {"op": "relu", "dtypes": "f16", "shapes": [[5]], "inputs": ["normal"]}
    results = run_kernels(tmp_path, opencl, kernels, files, **defaults)

    (result,) = results["right"]
    assert result["status"] == "pass" or "cl_khr_fp16" in result["message"]
    assert result["status"] in ("pass", "skip")
    assert statuses(results["typo"]) == {"error"}


def test_a_changed_header_is_compiled_anew_in_a_folder_with_spaces(tmp_path, opencl):
    folder = tmp_path / "my kérnels"
    env = opencl | {"ORCHESTRATE_CACHE": str(tmp_path / "my câche")}
    source = """
        #include "limit.h"
        __kernel void relu6(__global const float *x, __global float *y, long n) {
            y[get_global_id(0)] = clamp(x[get_global_id(0)], 0.0f, LIMIT);
        }"""
    keys = {"op": "relu6", "source": "k.cl", "include_dirs": ["inc"], "shapes": [[9]]}
    kernels = {"k": keys | {"inputs": [{"x": "uniform(8, 9)"}]}}
    for limit, status in (("6.0f", "pass"), ("7.0f", "fail")):
        files = {"k.cl": source, "inc/limit.h": f"#define LIMIT {limit}"}
        assert statuses(run_kernels(folder, env, kernels, files)["k"]) == {status}


def test_a_missing_barrier_and_an_unguarded_tile_are_caught(tmp_path, opencl):
    right = (SUITES / "kernels/device/matmul.h").read_text()
    files = {
        "barrier.cl": right.replace("SYNC();", ""),
        "corner.cl": right.replace("b_row < k && column < n ?", "b_row < k ?"),
    }
    kernels = {name.removesuffix(".cl"): {"source": name} for name in files}
    tiles = {"defines": {"TILE": 4}, "block": [4, 4], "include_dirs": ["device"]}
    shutil.copytree(SUITES / "kernels", tmp_path, dirs_exist_ok=True)
    axes = {"op": "matmul", "shapes": [[5, 6, 7]], "inputs": ["normal"]}
    results = run_kernels(tmp_path, opencl, kernels, files, **tiles, **axes)

    assert statuses(results["barrier"]) == {"fail"}
    if results["corner"][0]["device_model"].startswith(POCL_MODELS):  # Its values are not used.
        assert "past the end of b" in message_of(results["corner"], "crash", "memory")


def test_work_groups_that_fault_together_still_name_the_tensor(tmp_path, opencl):
    source = """
        #define IO __global const float *x, __global float *y, long n
        __kernel void together(IO) { y[get_global_id(0)] = x[n]; }
        __kernel void divides(IO) {
            volatile int zero = n < 0, unspecified = 7 / zero;
            y[get_global_id(0)] = clamp(x[get_global_id(0)], 0.0f, 6.0f);
        }"""
    kernels = {name: {"entry": name} for name in ("together", "divides")}
    sizes = [[64 * groups] for groups in range(2, 22)]
    defaults = {"op": "relu6", "source": "k.cl", "shapes": sizes, "inputs": ["normal"]}
    results = run_kernels(tmp_path, opencl, kernels, {"k.cl": source}, **defaults)

    assert statuses(results["divides"]) == {"pass"}  # The driver's own handler is left alone.
    if results["together"][0]["device_model"].startswith(POCL_MODELS):
        said = {each["message"].partition(",")[0] for each in results["together"]}
        assert said == {"the kernel read 4 bytes past the end of x"}


def test_the_bundled_kernels_pass(tmp_path, opencl):
    flags = ("--effort", "quick", "-j", "1")
    finished = run_suite(tmp_path, SUITES / "opencl.toml", *flags, env=opencl, timeout=1800)

    assert finished.status == 0, finished.text
    assert [each for each in finished.not_passed if "cl_khr_fp" not in each[1]] == []
    passed = finished.with_status("pass")
    assert {result["kernel"] for result in passed} == {r["kernel"] for r in finished.results}
    assert len({result["op"] for result in passed}) == 30
    assert sum("golden" in result["id"] for result in passed) == 2
