"""Emulated, the planted GPU faults fail the right check, and the bundled kernels pass."""

import pytest

from tests.support import need, run_suite

pytestmark = pytest.mark.extras

EXPECTED = {
    "sum-drops-barrier": ("race", "shared_race"),
    "sum-trusts-shared": ("memory", "uninitialised_shared"),
    "sum-wrong-mask": ("race", "lane_not_in_mask"),
    "sum-plain-update": ("race", "global_race"),
    "neg-divergent-barrier": ("race", "divergent_barrier"),
    "neg-loads-first": ("memory", "out_of_bounds"),
    "sum-without-atomic": ("race", "global_race"),
    "neg-second-configuration": ("memory", "unwritten"),
}


def emulated(folder, suite, *flags):
    need("cuda")
    need("triton")
    results = run_suite(folder, suite, "--emulate", "cuda", "--effort", "quick", *flags).by_kernel()
    return {name: [r for r in of if r.get("note") == "emulated"] for name, of in results.items()}


def test_the_planted_faults_are_found(tmp_path):
    results = emulated(tmp_path, "gpu_faults", "-k", "*/wide", "-k", "neg-second")
    found = {
        name: {(r["check"], r["cause"]) for r in of_kernel if r["status"] == "fail"}
        for name, of_kernel in results.items()
    }
    assert found == {name: {end} for name, end in EXPECTED.items()}
    (tuned,) = (each for each in results["neg-second-configuration"] if each["status"] == "fail")
    assert "_neg with BLOCK=256" in tuned["message"]


@pytest.mark.parametrize(
    "kernel",
    [
        "softmax-cuda/float32",
        "softmax-cuda-warp/bfloat16",
        "matmul-cuda-wmma/bfloat16",
        "rms_norm-triton/float16",
    ],
)
def test_a_bundled_kernel_passes(tmp_path, kernel):
    suite = "triton" if "triton" in kernel else "cuda"
    (results,) = emulated(tmp_path, suite, "-k", f"{kernel}/*/wide").values()
    assert sum(each["status"] == "pass" for each in results) >= 3
    for each in results:
        assert each["status"] == "pass" or "warp instructions" in each["message"], each
