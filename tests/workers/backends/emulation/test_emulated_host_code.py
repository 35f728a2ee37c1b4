"""Host functions that nvcc builds, on the stand-in for libcudart."""

import pytest

from tests.suite_files import write_suite
from tests.support import need, run_suite, write_files
from workers.backends.cuda.nvcc import find_nvcc
from workers.backends.cuda.stand_in_runtime import without_card

SOURCE = """
    #include <cstdlib>
    #define HOST(name) extern "C" void name(const float *x, float *y, int64_t n)
    #define CHECK(call) if ((call) != cudaSuccess) exit(1)
    struct Pair { const float *from; float *to; };
    __constant__ float factor;

    template <int SIGN> __global__ void scale(Pair pair, int64_t n) {
        extern __shared__ float staged[];
        if (threadIdx.x >= n) return;
        staged[threadIdx.x] = pair.from[threadIdx.x];
        pair.to[threadIdx.x] = SIGN * factor * staged[threadIdx.x];
    }

    static void run(const float *x, float *y, int64_t n, int64_t held, bool asks, bool frees) {
        cudaDeviceProp card;
        cudaStream_t stream;
        float one = 1, *scratch;
        CHECK(cudaGetDeviceProperties(&card, 0));
        CHECK(cudaStreamCreate(&stream));
        CHECK(cudaMemcpyToSymbol(factor, &one, sizeof one));
        CHECK(cudaMalloc(&scratch, held * sizeof(float)));
        CHECK(cudaMemcpyAsync(scratch, x, n * sizeof(float), cudaMemcpyDeviceToDevice, stream));
        int shared = card.sharedMemPerBlockOptin;
        auto most = cudaFuncAttributeMaxDynamicSharedMemorySize;
        if (asks) CHECK(cudaFuncSetAttribute(scale<-1>, most, shared));
        if (frees) CHECK(cudaFree(scratch));
        scale<-1><<<1, 2 * card.warpSize, shared, stream>>>({scratch, y}, n);
        CHECK(cudaGetLastError());
        scale<1><<<1, 64, 256>>>({y, y}, n);
        CHECK(cudaDeviceSynchronize());
        if (!frees) CHECK(cudaFree(scratch));
    }

    HOST(right) { run(x, y, n, n, true, false); }
    HOST(by_rows) {
        float *rows, *mapped, host[64];
        size_t pitch;
        CHECK(cudaMallocPitch(&rows, &pitch, 4, n));
        CHECK(cudaMemcpy2D(rows, pitch, x, 4, 4, n, cudaMemcpyDefault));
        CHECK(cudaMemcpy2D(host, 4, rows, pitch, 4, n, cudaMemcpyDefault));
        CHECK(cudaHostRegister(host, sizeof host, cudaHostRegisterMapped));
        CHECK(cudaHostGetDevicePointer(&mapped, host, 0));
        run(x, y, n, n, true, false);
        scale<-1><<<1, 64, 256>>>({mapped, y}, n);
        CHECK(cudaHostUnregister(host));
    }
    int main() { return cudaGraphLaunch(nullptr, nullptr); }
    HOST(copies_too_much) { run(x, y, n, n - 1, true, false); }
    HOST(does_not_ask) { run(x, y, n, n, false, false); }
    HOST(frees_early) { run(x, y, n, n, true, true); }
"""
GRAPH = """
    extern "C" void neg(const float *, float *, int64_t) { cudaGraphLaunch(nullptr, nullptr); }
"""


@pytest.mark.extras
def test_a_launcher_runs_and_its_mistakes_are_named(tmp_path):
    need("cuda")
    if not find_nvcc("nvcc"):
        pytest.skip("optional: there is no nvcc")
    write_files(tmp_path, {"k.cu": SOURCE, "graph.cu": GRAPH})
    entries = ("right", "by_rows", "copies_too_much", "does_not_ask", "frees_early")
    kernels = {entry: {"entry": entry} for entry in entries} | {"graph": {"source": "graph.cu"}}
    keys = {"op": "neg", "source": "k.cu", "compiler": "nvcc", "flags": ["-arch", "sm_80"]}
    keys |= {"shapes": [[33]], "inputs": ["normal"], "layouts": ["contiguous"]}
    results = run_suite(tmp_path, write_suite(tmp_path, kernels, **keys), "--emulate", "cuda")
    found = {each["kernel"]: each for each in results.results if each.get("note") == "emulated"}
    assert {name: (each["status"], each.get("cause")) for name, each in found.items()} == {
        "right": ("pass", None),
        "by_rows": ("pass", None),
        "copies_too_much": ("fail", "out_of_bounds"),
        "does_not_ask": ("error", "shared_size"),
        "frees_early": ("fail", "out_of_bounds"),
        "graph": ("skip", None),
    }, results.text
    assert found["right"]["launches"] == 2
    assert "cudaGraphLaunch" in found["graph"]["message"]


def test_flags_for_a_card_are_left_out():
    flags = ["-gencode", "arch=compute_80,code=sm_80", "-O3", "-arch=sm_80", "-DN=1", "-lcublas"]
    assert without_card([*flags, "--gpu-architecture", "native", "m"]) == ["-O3", "-DN=1", "m"]
