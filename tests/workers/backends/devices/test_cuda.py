"""CUDA: real builds with no GPU, and launches on a GPU or through a stand-in for its driver."""

import importlib.metadata
import shutil

import pytest

from tests.suite_files import write_suite
from tests.support import SUITES, orchestrate, run_suite
from tests.workers.backends.devices.helpers import (
    KERNELS,
    assert_all_pass,
    message_of,
    run_kernels,
    statuses,
)

ENVIRONMENTS = [
    pytest.param("stand_in", marks=pytest.mark.extras),
    pytest.param("gpu", marks=pytest.mark.gpu),
]
ONE_CASE = {"op": "relu6", "shapes": [[5]], "inputs": ["normal"]}
needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="optional: nvcc is not installed")


@pytest.mark.extras
def test_without_a_gpu_the_bundled_kernels_are_built_and_never_passed(tmp_path, no_gpu):
    finished = run_suite(tmp_path, SUITES / "cuda.toml", "--effort", "quick", "-j", "1", env=no_gpu)

    results = finished.by_kernel()
    by_nvcc = statuses(results.pop("relu6-cuda-nvcc"))
    assert by_nvcc == {"built"} if shutil.which("nvcc") else "pass" not in by_nvcc
    assert {name for name, each in results.items() if statuses(each) != {"built"}} == set()
    assert len({result["op"] for result in finished.results}) == 30


@pytest.mark.extras
def test_nvrtc_takes_namespaces_templates_and_the_usual_headers(tmp_path, no_gpu):
    source = """
        #include <cuda.h>
        #include <cuda_runtime.h>
        #include <mma.h>
        #include <cfloat>
        #include <climits>
        #include <cmath>
        #include <cstdint>
        #include <limits>

        namespace mine {
        template <typename T, int LIMIT> __global__ void clamp(const T *x, T *y, std::int64_t n) {
            constexpr float lowest = -INFINITY, highest = std::numeric_limits<float>::max();
            y[0] = std::isnan(float(x[0])) ? NAN : fminf(lowest, highest) + FLT_MAX + LIMIT;
        }
        }
        extern "C" __global__ void exp(const DTYPE *x, DTYPE *y, int64_t n) {
            y[0] = exp(float(x[0]));
        }
    """
    kernels = {
        "template": {"entry": "mine::clamp<DTYPE, 6>", "dtypes": ["bf16"], "flags": ["-O3"]},
        "named-like-a-function": {"op": "exp"},
    }
    results = run_kernels(tmp_path, no_gpu, kernels, {"k.cu": source}, source="k.cu", **ONE_CASE)

    assert [each[0]["status"] for each in results.values()] == ["built", "built"]


@pytest.mark.extras
def test_a_build_that_fails_says_why(tmp_path, no_gpu):
    files = {
        "template.cu": "template <class T> __global__ void relu6(T *x) { x->missing(); }",
        "right.cu": "template <class T> __global__ void relu6(T *x) {}",
        "host.cu": """
            __global__ void kernel() {}
            extern "C" void relu6() { kernel<<<1, 1>>>(); }""",
    }
    kernels = {
        "instance": {"source": "template.cu", "entry": "relu6<float>"},
        "no-instance": {"source": "right.cu"},
        "host": {"source": "host.cu"},
    }
    results = run_kernels(tmp_path, no_gpu, kernels, files, **ONE_CASE)

    assert "template.cu(1): error" in message_of(results["instance"], "error", "build")
    assert message_of(results["no-instance"], "error", "build").endswith(": relu6<DTYPE>")
    assert 'compiler = "nvcc"' in message_of(results["host"], "error", "build")


@pytest.mark.extras
def test_arguments_are_checked_even_without_a_gpu(tmp_path, no_gpu):
    files = {"k.cu": "__global__ void relu6(const float *x, float *y, int n) {}"}
    kernels = {"wide": {}, "cast": {"args": ["x", "y", "int32(n)"]}}
    results = run_kernels(tmp_path, no_gpu, kernels, files, source="k.cu", **ONE_CASE)

    assert "argument 3 of `relu6` is 32-bit" in message_of(results["wide"], "error", "launch")
    assert statuses(results["cast"]) == {"built"}


@pytest.mark.extras
@needs_nvcc
def test_nvcc_names_the_host_functions_when_the_entry_is_not_one(tmp_path, no_gpu):
    source = """
        extern "C" __global__ void relu6(const float *x, float *y, long n) {}
        extern "C" void launch(const float *x, float *y, long n) { relu6<<<1, 1>>>(x, y, n); }"""
    kernels = {"k": {"source": "k.cu", "compiler": "nvcc"}}
    results = run_kernels(tmp_path, no_gpu, kernels, {"k.cu": source}, **ONE_CASE)

    assert message_of(results["k"], "error", "build").endswith("set `entry` to one of: launch")


@pytest.mark.parametrize("environment", ENVIRONMENTS)
def test_launches_reach_their_kernels(tmp_path, request, environment):
    shared = SUITES / "kernels/device"
    kernels = {
        "elementwise": {
            "op": "relu6",
            "source": shared / "unary.h",
            "entry": "relu6_forward",
            "backward": "relu6_backward",
            "shapes": [[0], [1], [700]],
        },
        "two-outputs": {
            "op": "normal_diag_sample",
            "source": shared / "normal_diag_sample.h",
            "block": [32],
            "backward": {"entry": "normal_diag_sample_backward", "grid": ["k"]},
            "shapes": [[0, 2], [35, 3]],
        },
        "block-per-row": {
            "op": "sum",
            "source": shared / "reductions.h",
            "entry": "sum_forward",
            "block": [32],
            "shapes": [[3, 70], [2, 0]],
        },
        "tiles": {
            "op": "matmul",
            "source": shared / "matmul.h",
            "block": [16, 16],
            "shapes": [[17, 18, 35]],
        },
        "template": {
            "op": "softmax",
            "source": SUITES / "kernels/cuda/softmax_warp.cu",
            "entry": "softmax<DTYPE>",
            "block": [32, 4],
            "grid": ["cdiv(m, 4)"],
            "shapes": [[6, 45]],
        },
        "much-shared-memory": {
            "op": "relu6",
            "source": KERNELS / "dynamic_shared.cu",
            "entry": "through_shared_memory",
            "args": ["int32(n)", "float32(6)", "y", "null", "x"],
            "shared_memory": 2**16,
            "shapes": [[300]],
        },
    }
    defaults = {"backend": "cuda", "defines": {"BLOCK": 32, "TILE": 16}, "inputs": ["normal"]}
    results = run_kernels(tmp_path, request.getfixturevalue(environment), kernels, **defaults)

    assert_all_pass(results)
    assert {each["device"] for each in results["tiles"]} == {"cuda:0"}


@pytest.mark.parametrize("environment", ENVIRONMENTS)
def test_a_launch_that_the_driver_would_misread_or_refuse_is_an_error(
    tmp_path, request, environment
):
    kernels = {
        "width": {"args": ["x", "y", "int32(n)"]},
        "grid": {"grid": [1, 65536]},
        "block": {"block": [64, 32], "grid": [1]},
    }
    defaults = {"source": KERNELS / "faults.h", "backend": "cuda", "entry": "right", **ONE_CASE}
    results = run_kernels(tmp_path, request.getfixturevalue(environment), kernels, **defaults)

    said = {name: message_of(each, "error", "launch") for name, each in results.items()}
    assert "argument 3 of `right` is 64-bit" in said["width"]
    assert "65,536 along y; this device takes 1 to 65,535" in said["grid"]
    assert "blocks of 2,048 threads" in said["block"]


@pytest.mark.parametrize("environment", ENVIRONMENTS)
def test_bench_times_a_kernel_on_its_device(tmp_path, request, environment):
    keys = {"source": KERNELS / "faults.h", "backend": "cuda", "entry": "right", **ONE_CASE}
    suite = write_suite(tmp_path, {"timed": keys})
    finished = orchestrate(
        tmp_path, "bench", suite, "--no-ray", env=request.getfixturevalue(environment)
    )

    assert finished.status == 0, finished.text
    assert "timed" in finished.text
    assert "GB/s" in finished.text


@pytest.mark.extras
@pytest.mark.parametrize(
    ("version", "remedy"), [("11080", "update the driver"), ("12040", "[cuda12]")]
)
def test_a_driver_older_than_nvrtc_is_named_and_no_kernel_is_blamed(
    tmp_path, stand_in, version, remedy
):
    keys = {"source": KERNELS / "faults.h", "backend": "cuda", "entry": "right", **ONE_CASE}
    if int(version[:2]) >= int(importlib.metadata.version("cuda-bindings")[:2]):
        pytest.skip("optional: the installed NVRTC suits this driver")
    results = run_kernels(tmp_path, stand_in | {"STAND_IN_DRIVER_VERSION": version}, {"k": keys})

    said = message_of(results["k"], "skip", None)
    assert f"driver runs CUDA {version[:2]}" in said and remedy in said


@pytest.mark.gpu
@needs_nvcc
def test_a_host_function_launches_by_itself_and_its_status_is_checked(tmp_path, gpu):
    right = (SUITES / "kernels/cuda/relu6_host.cu").read_text()
    files = {"right.cu": right, "wrong.cu": right.replace("256>>>", "4096>>>")}
    kernels = {name: {"source": f"{name}.cu"} for name in ("right", "wrong")}
    results = run_kernels(tmp_path, gpu, kernels, files, compiler="nvcc", **ONE_CASE)

    assert statuses(results["right"]) == {"pass"}
    assert "cudaErrorInvalid" in message_of(results["wrong"], "error", "launch")


@pytest.mark.extras
@needs_nvcc
def test_a_host_function_gets_its_arguments_and_its_status_is_checked(tmp_path, stand_in):
    # NVIDIA's runtime refuses the stand-in, so this source is its own runtime as well.
    source = """
        #include <cuda_runtime_api.h>

        static cudaError_t last;
        cudaError_t cudaGetLastError() { auto status = last; last = cudaSuccess; return status; }
        const char *cudaGetErrorName(cudaError_t) { return "cudaErrorOfOurOwn"; }

        extern "C" void relu6(int n, float high, const float *x, float *y, cudaStream_t stream) {
            if (n == 17 || stream) last = cudaErrorInvalidValue;
            for (int i = 0; i < n; i++) y[i] = x[i] < 0 ? 0 : x[i] > high ? high : x[i];
        }"""
    keys = {
        "op": "relu6",
        "backend": "cuda",
        "source": "k.cpp",
        "compiler": "nvcc",
        "flags": ["-cudart=none", "--no-device-link"],
        "args": ["int32(n)", "float32(6)", "x", "y", "null"],
        "shapes": [[17], [33]],
        "inputs": [{"x": "uniform(-9, 20)"}],
    }
    results = run_kernels(tmp_path, stand_in, {"k": keys}, {"k.cpp": source})

    refused, passed = sorted(results["k"], key=lambda each: each["shape"])
    assert "cudaErrorOfOurOwn" in message_of([refused], "error", "launch")
    assert passed["status"] == "pass"
