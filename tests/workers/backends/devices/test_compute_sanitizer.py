"""compute-sanitizer, by logs in the format of its manual. The real tool needs a card."""

import os
import sys
from contextlib import closing

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.suite import load_suites
from tests.suite_files import write_suite
from tests.support import write_files
from tests.workers.backends.devices.helpers import KERNELS, message_of, run_kernels
from workers.backends.cuda.compute_sanitizer import TOOLS, read_log
from workers.backends.cuda.nvcc import find_nvcc
from workers.model.device import Device
from workers.model.job import RunCases, Settings
from workers.worker import Worker


def log(text, summary="ERROR SUMMARY: 1 error"):
    lines = ["COMPUTE-SANITIZER", *text.strip("\n").split("\n"), summary]
    return "".join(f"========= {line}".rstrip() + "\n" for line in lines)


OUT_OF_BOUNDS = """
Invalid __global__ read of size 4 bytes
    at load(const float *)+0xb0 in /my kernels/k.cu:12
    by thread (5,0,0) in block (0,0,0)
    Address 0x7f0000000014 is out of bounds
    and is 1 bytes after the nearest allocation at 0x7f0000000000 of size 20 bytes
        Device Frame: neg(const float *, float *)+0x30 in /my kernels/k.cu:20

Program hit CUDA_ERROR_LAUNCH_FAILED (error 719) on CUDA API call to cuCtxSynchronize.
"""
MISALIGNED = """
Invalid __shared__ write of size 16 bytes
    at neg():0x160 in k.cu:6
    by thread (0,0,0) in block (0,0,0)
    Address 0x4 is misaligned
"""
RACE = """
Warning: Race reported between Write access at sum(int *)+0x90 in k.cu:41
    and Read access at sum(int *)+0x100 in k.cu:51 [508 hazards]
"""
BAD_MASK = """
Barrier error detected. Invalid arguments
    at __cuda_sm70_warpsync+0x30
    by thread (0,0,0) in block (0,0,0)
    Device Frame:__syncwarp(unsigned int)+0xf0 in /usr/local/cuda/include/sm_30_intrinsics.hpp:110
    Device Frame:sum(int *)+0x3c0 in k.cu:48
"""
UNWRITTEN = """
Uninitialized __shared__ memory read of size 4 bytes
    at sum()+0x1a0 in k.cu:7
    by thread (1,0,0) in block (0,0,0)
    Address 0x0
"""
ONE_HAZARD = "RACECHECK SUMMARY: 1 hazard displayed (0 errors, 1 warning)"
CLEAN = "ERROR SUMMARY: 0 errors"


@pytest.mark.parametrize(
    ("tool", "text", "check", "cause", "place", "words"),
    [
        ("memcheck", OUT_OF_BOUNDS, "memory", "out_of_bounds", "k.cu:12", "read of size 4"),
        ("memcheck", MISALIGNED, "memory", "misaligned", "k.cu:6", "which is misaligned"),
        ("racecheck", RACE, "race", "shared_race", "k.cu:41", "and a read at k.cu:51"),
        ("synccheck", BAD_MASK, "race", "divergent_barrier", "k.cu:48", "Invalid arguments"),
        ("initcheck", UNWRITTEN, "memory", "uninitialised", "k.cu:7", "by thread (1,0,0)"),
    ],
    ids=lambda value: value.split()[0],
)
def test_a_report_is_a_failure_with_its_line(tool, text, check, cause, place, words):
    failure = read_log(tool, log(text)).failure
    assert (failure.check, failure.cause, failure.place) == (check, cause, place)
    assert words in failure.message
    assert place in failure.message
    assert "Program hit" not in failure.output


@pytest.mark.parametrize(
    "text",
    [
        "",
        log("", summary=""),
        log("Internal Sanitizer Error: it didn't track the launch.", CLEAN),
        log("Error: Target application terminated before first instrumented API call", ""),
        log("Program hit cudaErrorMemoryAllocation (error 2) on CUDA API call to cudaMalloc."),
    ],
)
def test_a_log_that_rules_nothing_out_is_no_pass_and_no_failure(text):
    assert read_log("memcheck", text).verdict.observed == "skip"


@given(
    st.sampled_from(TOOLS), st.lists(st.sampled_from((RACE + BAD_MASK + MISALIGNED).split("\n")))
)
def test_only_a_summary_of_no_errors_is_clean(tool, lines):
    assert read_log(tool, log("\n".join(lines))) is not None
    assert read_log(tool, log("", CLEAN)) is None


STAND_IN = f"""\
    #!{sys.executable}
    import subprocess, sys
    from pathlib import Path
    from msgspec import msgpack
    words = sys.argv[1:]
    if words != ["--help"]:
        tool, path = words[1], words[3]
        cases = msgpack.decode(Path(words[-1]).read_bytes())["cases"]
        races = tool == "racecheck" and "7" in str([case["shape"] for case in cases])
        with Path(__file__).with_name("calls").open("a") as calls:
            print(tool, file=calls)
        if not races:
            subprocess.run(words[words.index(sys.executable) :], check=True)
        Path(path).write_text({log(RACE, ONE_HAZARD)!r} if races else {log("", CLEAN)!r})
"""


@pytest.mark.extras
def test_each_tool_runs_the_cases_and_a_report_goes_to_its_own(tmp_path, stand_in, monkeypatch):
    write_files(tmp_path, {"compute-sanitizer": STAND_IN})
    for name, text in (stand_in | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}).items():
        monkeypatch.setenv(name, text)
    (tmp_path / "compute-sanitizer").chmod(0o755)
    keys = {"source": KERNELS / "faults.h", "backend": "cuda", "entry": "right", "sanitize": True}
    cases = {"shapes": [[5], [7]], "inputs": ["normal"], "layouts": ["contiguous"]}
    kernels = load_suites([write_suite(tmp_path, {"k": keys | cases})])
    card = Device("here", "cuda", 0, "stand-in", 2**30)
    with closing(Worker(card, kernels, Settings())) as worker:
        passed, failed = worker.run(RunCases(0, kernels[0].variants[0], [0, 1], 600.0)).results

    assert (passed.status, failed.status, failed.failure.place) == ("pass", "fail", "k.cu:41")
    calls = (tmp_path / "calls").read_text().split()
    assert calls == ["memcheck", *["racecheck"] * 3, "synccheck", "initcheck"]


@pytest.mark.gpu
def test_the_real_tool_finds_the_planted_race(tmp_path, gpu):
    if not find_nvcc("compute-sanitizer"):
        pytest.skip("optional: compute-sanitizer is not installed")
    source = "__global__ void neg(const float *x, float *y) {\n__shared__ volatile float s;\n"
    source += "s = threadIdx.x;\nif (threadIdx.x < 5) y[threadIdx.x] = -x[threadIdx.x] + 0 * s; }"
    keys = {"op": "neg", "source": "k.cu", "args": ["x", "y"], "block": [64], "sanitize": True}
    kernels = {"k": keys | {"shapes": [[5]], "inputs": ["normal"]}}
    results = run_kernels(tmp_path, gpu, kernels, {"k.cu": source})
    assert "k.cu:3" in message_of(results["k"], "fail", "race")
