"""`--emulate cuda` gives a device like any other, and `__global__` entries run on it."""

import pytest

import orchestrator
from tests.suite_files import write_suite
from tests.support import need, orchestrate, run_suite, write_files

pytestmark = pytest.mark.extras

SOURCE = """
    #define EACH int64_t i = blockIdx.x * (int64_t)blockDim.x + threadIdx.x; if (i < n)
    #define KERNEL(name) __global__ void name(const float *x, float *y, int64_t n)
    KERNEL(right) { EACH y[i] = -x[i]; }
    KERNEL(races) { __shared__ float s[256]; EACH { s[i] = x[i]; y[i] = -x[i] + 0 * s[0]; } }
    KERNEL(vectors) { EACH if (i % 2 == 0 && i + 1 < n) {
        float2 v = *(const float2 *)(x + i); y[i] = -v.x; y[i + 1] = -v.y;
    } else if (i % 2 == 0) y[i] = -x[i]; }
    KERNEL(hangs) { EACH for (float v = x[i];; v += 1) *(volatile float *)(y + i) = v; }
    KERNEL(slow) { EACH { for (int j = 0; j < n; j++) *(volatile float *)(y + i) = -x[i]; } }
    KERNEL(unknown) { asm volatile("{ .reg .b32 w; suq.width.b32 w, [%0]; }" :: "l"(n)); }
    KERNEL(asserts) { EACH { assert(n < 0); y[i] = -x[i]; } }
    KERNEL(takes_turns) {
        if (threadIdx.x == 0) printf("block %d\\n", blockIdx.x);
        EACH y[i] = -x[i];
    }
"""
FEW = {"op": "neg", "source": "k.cu", "shapes": [[5], [64]], "inputs": ["normal"]}
FEW |= {"layouts": ["contiguous"]}


@pytest.fixture
def folder(tmp_path):
    need("cuda")
    write_files(tmp_path, {"k.cu": SOURCE})
    return tmp_path


def suite_of(folder, *entries, **keys):
    return write_suite(folder, {entry: {"entry": entry} for entry in entries}, **FEW | keys)


def ends(results):
    return {(each["status"], each.get("check"), each.get("cause")) for each in results}


def test_a_race_is_scheduled_over_ray_shrunk_stored_and_replayed(folder):
    suite = suite_of(folder, "right", "races")
    finished = run_suite(folder, suite, "--emulate", "CUDA", "-j", "1", ray=True)
    results = finished.by_kernel()
    assert ends(results["right"]) == {("pass", None, None)}
    assert ends(results["races"]) == {("fail", "race", "shared_race")}
    assert {(r["device_model"], r["note"]) for r in finished.results} == {
        ("emulated sm_80", "emulated")
    }
    assert {r["launches"] for r in results["right"]} == {1}
    failed = results["races"][0]
    assert failed["message"].count("k.cu:5") == 2
    assert "smallest" in finished.text
    assert "emulated, right" in finished.text

    replayed = orchestrate(folder, "repro", failed["id"])
    assert replayed.status == 1
    assert "emulated sm_80" in replayed.text
    assert "FAIL: race on" in replayed.text
    assert ends(run_suite(folder, suite, "--failed").results) == {("fail", "race", "shared_race")}


def test_the_flag_is_named_when_it_would_help_and_meets_no_requirement(folder):
    suite = suite_of(folder, "right")
    without = run_suite(folder, suite)
    if without.statuses != {"built"}:
        pytest.skip("optional: it needs a machine with no GPU")
    assert "--emulate cuda" in without.text
    replayed = orchestrate(folder, "repro", without.results[0]["id"], "--emulate", "cuda")
    assert replayed.status == 0, replayed.text

    required = run_suite(folder, suite, "--emulate", "cuda", "--require", "cuda")
    assert (required.status, required.statuses) == (3, {"pass"})
    assert "--require cuda is not met" in required.text
    timed = orchestrate(folder, "bench", suite_of(folder, "right", emulate="cuda"), "--no-ray")
    assert timed.status == 3
    assert "not timed" in timed.text


def test_a_resumed_run_goes_on_emulating(folder):
    suite = suite_of(folder, "right")
    assert run_suite(folder, suite, "--emulate", "cuda", "--max-time", "0").status == 3
    resumed = run_suite(folder, suite, "--resume")
    assert {(r["status"], r["device_model"]) for r in resumed.results} == {
        ("pass", "emulated sm_80")
    }


def test_each_way_to_end(folder):
    kernels = {name: {"entry": name} for name in ("unknown", "asserts", "hangs")}
    kernels["hangs"]["shapes"] = kernels["asserts"]["shapes"] = [[5]]
    kernels["slow"] = {"entry": "slow", "shapes": [[5], [2**16]]}
    kernels["vectors"] = {"entry": "vectors", "layouts": ["offset"]}
    suite = write_suite(folder, kernels, **FEW, emulate="cuda")
    finished = run_suite(folder, suite, "--effort", "quick", "-j", "1")
    results = finished.by_kernel()
    assert ends(results["unknown"]) == {("skip", None, None)}
    assert "suq" in results["unknown"][0]["message"]
    assert ends(results["asserts"]) == {("crash", "launch", "assert")}
    assert ends(results["hangs"]) == {("timeout", "launch", "timeout")}
    assert [each["status"] for each in results["slow"]] == ["pass", "skip"]
    assert "warp instructions" in results["slow"][1]["message"]
    assert ends(results["vectors"]) == {("fail", "memory", "misaligned")}
    assert "declare `align = " in finished.text


def test_blocks_run_in_another_order_at_each_launch_and_nothing_is_timed(folder, capfd):
    keys = {"entry": "takes_turns", "block": [1], "emulate": "cuda"}
    built = orchestrator.build(folder / "k.cu", "neg", shape=[16], **keys)
    built.check()
    lines = capfd.readouterr().out.splitlines()
    first, second = lines[:16], lines[16:32]
    assert first != second
    assert set(first) == set(second) == {f"block {number}" for number in range(16)}
    with pytest.raises(orchestrator.CheckFailed, match="never timed"):
        built.time()


def test_the_python_api_emulates(folder):
    keys = {key: value for key, value in FEW.items() if key != "source"}
    results = orchestrator.check(folder / "k.cu", entry="right", emulate="cuda", **keys)
    assert {each.device_model for each in results} == {"emulated sm_80"}
    run = orchestrator.run_suite(suite_of(folder, "races"), emulate="cuda", store=folder / "store")
    assert {each.check for each in run} == {"race"}


def test_a_file_for_nvcc_needs_no_change_and_float8_gets_its_card(folder):
    header = """
        #include <cublas_v2.h>
        #include <iostream>
        cublasHandle_t handle;
        #define BOTH __host__ __device__
        typedef __nv_fp8_e4m3 narrow;
        BOTH inline uint first(uint block) { return 256 * block; }
        void check(cublasStatus_t status) { if (status) std::cerr << "}"; }
    """
    source = """
        #include <cuda_fp8.h>
        #include <torch/extension.h>
        #include "common.h"
        using namespace std;
        template <class T> __global__ void neg(const T *x, T *y, int64_t n) {
            int i = first(blockIdx.x) + threadIdx.x;
            if (i < n) y[i] = T(-float(x[i]));
        }
        int main() { neg<float><<<1, 1>>>(nullptr, nullptr, 0); }
    """
    write_files(folder, {"k.cu": source, "common.h": header})
    keys = {"op": "neg", "entry": "neg<narrow>", "shapes": [[300]], "inputs": ["normal", "wide"]}
    results = orchestrator.check(folder / "k.cu", dtypes=["e4m3"], emulate="cuda", **keys)
    assert {(each.status, each.device_model) for each in results} == {("pass", "emulated sm_89")}


def test_a_wrong_emulator_is_a_mistake(folder):
    misspelled = orchestrate(folder, "list", suite_of(folder, "right"), "--emulate", "cdua")
    assert misspelled.status == 2
    assert "cuda" in misspelled.text
    write_files(folder, {"k.c": "void neg(void) {}"})
    suite = write_suite(folder, {"k": {"source": "k.c", "emulate": "cuda"}}, op="neg")
    assert "the c back end has no `cuda` emulator" in orchestrate(folder, "list", suite).text
