"""Candidates with a CUDA extension, on a torch that has no GPU."""

from pathlib import Path

import pytest

from tests.definition_files import axes, code, solution, tensors, workload, write_json
from tests.support import need, with_results, write_files
from workers.backends.cuda.nvcc import find_nvcc

pytestmark = pytest.mark.extras

PROBLEM = """
    import torch
    import torch.nn as nn

    class Model(nn.Module):
        def forward(self, x):
            return torch.relu(x).sum(dim=1)

    batch_size = 16
    dim = 200

    def get_inputs():
        return [torch.randn(batch_size, dim)]

    def get_init_inputs():
        return []
"""
ANSWER = '''
    import torch
    import torch.nn as nn
    from torch.utils.cpp_extension import load_inline

    source = r"""
    #include <torch/extension.h>
    #include <ATen/cuda/CUDAContext.h>
    #include <c10/cuda/CUDAGuard.h>

    __constant__ float least = 1;
    __host__ __device__ int half_of(int n) { return n / 2; }

    template <class T> static __global__ void row_sums(const T *x, T *y, int k) {
        __shared__ T partial[64];
        T sum = 0;
        for (int j = threadIdx.x; j < k; j += 64) sum += max(x[blockIdx.x * k + j], T(least));
        partial[threadIdx.x] = sum;
        for (int step = 32; step > 0; step = half_of(step)) {
            __syncthreads();
            if (threadIdx.x < step) partial[threadIdx.x] += partial[threadIdx.x + step];
        }
        if (threadIdx.x == 0) y[blockIdx.x] = partial[0];
    }

    torch::Tensor relu_sum(torch::Tensor x, int extra) {
        TORCH_CHECK(x.is_cuda() && x.device().is_cuda() && x.type().is_cuda(), "not on a GPU");
        TORCH_CHECK(x.device().type() == torch::kCUDA);
        const at::cuda::OptionalCUDAGuard guard(device_of(x));
        auto y = torch::empty({x.size(0)}, torch::dtype(x.dtype()).device(torch::kCUDA)).cuda();
        float zero = max(half_of(1), 0);
        cudaMemcpyToSymbol(least, &zero, sizeof zero);
        AT_DISPATCH_FLOATING_TYPES(x.scalar_type(), "relu_sum", [&] {
            row_sums<<<x.size(0) + extra, 64, 0, at::cuda::getCurrentCUDAStream()>>>(
                x.contiguous().data_ptr<scalar_t>(), y.data_ptr<scalar_t>(), x.size(1));
        });
        C10_CUDA_KERNEL_LAUNCH_CHECK();
        return torch::clone(y);
    }
    """
    extension = load_inline(
        name="relu_sum", cpp_sources="torch::Tensor relu_sum(torch::Tensor x, int extra);",
        cuda_sources=source, functions=["relu_sum"], extra_cuda_cflags=["-O3", "-arch=sm_80"],
    )

    class ModelNew(nn.Module):
        def forward(self, x):
            return extension.relu_sum(x.cuda(), EXTRA_BLOCKS)
'''
IN_A_MACRO = '''
    import ctypes
    import torch
    from torch.utils.cpp_extension import load_inline

    source = r"""
    #if 0  // So it is split, but is quick to build whole too.
    #include <torch/types.h>
    #endif
    #define KERNEL(name) __global__ void name(const float *x, float *y, int k)
    KERNEL(add) { atomicAdd(y + blockIdx.x, fmaxf(x[blockIdx.x * k + blockIdx.y], 0)); }
    extern "C" void run(const float *x, float *y, int m, int k) { add<<<dim3(m, k), 1>>>(x, y, k); }
    """
    path = load_inline("k", "", source, is_python_module=False, no_implicit_headers=True)

    class ModelNew(torch.nn.Module):
        def forward(self, x):
            y = x.new_zeros(len(x))
            ctypes.CDLL(path).run(*(ctypes.c_void_p(each.data_ptr()) for each in (x, y)), *x.shape)
            return y
'''
FALLS_BACK = """
    import torch
    from torch.utils.cpp_extension import load_inline

    class ModelNew(torch.nn.Module):
        def forward(self, x):
            try:
                return load_inline("k", "", "__global__ void k() {}").relu_sum(x)
            except Exception:
                return torch.relu(x).sum(dim=1)
"""


def check(folder, answers, *flags):
    need("torch")
    write_files(folder, {"problem.py": PROBLEM, **answers})
    flags = (*flags, "--effort", "quick", "-j", "1")
    return with_results(folder, "check", "problem.py", *answers, *flags).by_kernel()


def test_with_no_gpu_it_is_a_skip_that_says_what_it_needs(tmp_path):
    answers = {"answer.py": ANSWER, "falls_back.py": FALLS_BACK}
    for results in check(tmp_path, answers, "--tier", "example").values():
        on_cpu = [each for each in results if each["device"].startswith("cpu")]
        assert {each["status"] for each in on_cpu} == {"skip"}
        assert "--emulate cuda" in on_cpu[0]["message"]


def test_emulated_it_is_judged_unchanged(tmp_path):
    if not find_nvcc("nvcc"):
        pytest.skip("optional: there is no nvcc")
    extras = {"right.py": "0", "overruns.py": "1"}
    answers = {name: ANSWER.replace("EXTRA_BLOCKS", extra) for name, extra in extras.items()}
    answers["in_a_macro.py"] = IN_A_MACRO
    results = check(tmp_path, answers, "--emulate", "cuda", "--tier", "values")
    assert {r["status"] for r in results["in_a_macro"] if r.get("note") == "emulated"} == {"pass"}
    right = [each for each in results["right"] if each.get("note") == "emulated"]
    assert {(each["status"], each["launches"]) for each in right} == {("pass", 1)}, right
    wrong = [each for each in results["overruns"] if each.get("note") == "emulated"]
    assert {(each["check"], each["cause"]) for each in wrong} == {("memory", "out_of_bounds")}
    assert "cuda.cu:15" in wrong[0]["message"]
    assert "cuda.cu.device.cu" in Path(wrong[0]["build_dir"], "build.sh").read_text()


def test_a_solution_in_cuda_is_emulated(tmp_path):
    need("torch")
    if not find_nvcc("nvcc"):
        pytest.skip("optional: there is no nvcc")
    definition = {
        "name": "neg",
        "axes": axes(n=None),
        "inputs": tensors(x="float32 n"),
        "outputs": tensors(y="float32 n"),
        "reference": code("def run(x): return -x"),
    }
    sources = {
        "kernel.cu": """
            __global__ void neg(const float *x, float *y) { y[blockIdx.x] = -x[blockIdx.x]; }
            void launch(const float *x, float *y, int n) { neg<<<n, 1>>>(x, y); }
        """,
        "main.cpp": """
            #include <torch/extension.h>
            void launch(const float *x, float *y, int n);
            void run(torch::Tensor x, torch::Tensor y) {
                launch(x.data_ptr<float>(), y.data_ptr<float>(), x.numel());
            }
            PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("run", &run); }
        """,
    }
    answer = solution(definition, sources, "main.cpp::run", language="cuda", binding="torch")
    write_json(
        tmp_path, {"d.json": definition, "s.json": answer, "w.jsonl": [workload("a", {"n": 9})]}
    )
    flags = "--workloads", "w.jsonl", "--emulate", "cuda", "--tier", "values", "-j", "1"
    finished = with_results(tmp_path, "check", "d.json", "s.json", *flags)
    emulated = [each for each in finished.results if each.get("note") == "emulated"]
    assert {(each["status"], each.get("launches")) for each in emulated} == {("pass", 1)}, emulated
