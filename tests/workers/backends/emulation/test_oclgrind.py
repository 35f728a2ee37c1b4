"""OpenCL kernels on the real Oclgrind."""

import os
import shutil
import subprocess
from contextlib import closing

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.suite import load_suites
from tests.suite_files import write_suite
from tests.support import COMMAND, need, run_suite, write_files
from tests.workers.real_worker import RealWorker, worker_for
from workers.backends.opencl import oclgrind
from workers.model.job import RunCases

ON_OCLGRIND = {"emulator": oclgrind.EMULATOR}
SOURCE = """\
    #define IO __global const float *x, __global float *y, long n
    #define I get_global_id(0)
    #define L get_local_id(0)
    __kernel void equal_writes(IO) {
        __local float sign;
        sign = -1;
        barrier(CLK_LOCAL_MEM_FENCE);
        if (I < n) y[I] = sign * x[I];
    }
    __kernel void adds_atomically(IO) {
        __local float total;
        volatile __local uint *bits = (volatile __local uint *)&total;
        if (L == 0) total = 0;
        barrier(CLK_LOCAL_MEM_FENCE);
        for (uint old = *bits; atomic_cmpxchg(bits, old, as_uint(as_float(old) - 1)) != old;)
            old = *bits;
        barrier(CLK_LOCAL_MEM_FENCE);
        if (I < n) y[I] = x[I] * (total / 8);
    }
    __kernel void copies_garbage(IO) {
        __local float tile[8];
        float value;
        if (I < n) value = x[I];
        tile[L] = value;
        if (I < n) y[I] = -tile[L];
    }
    typedef struct { char tag; float value; } Padded;
    __constant float SIGNS[2] = {1, -1};
    __kernel void language(IO) {
        __local float tile[8];
        long first = get_group_id(0) * 8;
        event_t copied = async_work_group_copy(tile, x + first, min(8L, n - first), 0);
        wait_group_events(1, &copied);
        if (I >= n) return;
        Padded p = {1, tile[L]}, q = p;
        float3 v;
        v.x = q.value, v.yz = (float2)(0, 1);
        float4 w = select((float4)0, (float4)(v, 0), (int4)(-1));
        y[I] = dot(w, (float4)(SIGNS[q.tag], 0, 0, 0));
    }
    __kernel void strided(IO, long from, long to) { if (I < n) y[I * to] = -x[I * from]; }
    __kernel void writes_before(IO) { if (I < n) y[I] = -x[I]; if (I == 0) y[-1] = 0; }
    __kernel void races_globally(IO) { if (I == 0 || I == 8) y[0] = I; if (I < n) y[I] = -x[I]; }
    #if __OPENCL_C_VERSION__ >= 200
    __kernel void reduces(IO) { y[0] = work_group_reduce_add(x[0]); }
    #endif
"""
CASES = {"op": "neg", "shapes": [[0], [13]], "inputs": ["normal"], "layouts": ["contiguous"]}
KEYS = CASES | {"source": "k.cl", "block": [8]}


@pytest.fixture
def installed():
    need("opencl")
    if missing := oclgrind.missing():
        pytest.skip(missing)


def first_small_result(worker, name, shape):
    matrix = worker.matrix(name)
    index = next(at for at, case in enumerate(matrix) if shape(case.shape.sizes))
    return worker.submit(RunCases(*worker.build(name), [index], **ON_OCLGRIND)).results[0]


@pytest.mark.extras
def test_every_planted_fault_fails_with_its_line(installed):
    expected = {
        "sum-drops-barrier": ("race", "shared_race", 18),
        "sum-wrong-fence": ("race", "shared_race", 25),
        "sum-plain-update": ("race", "shared_race", 37),
        "sum-trusts-local": ("memory", "uninitialised", 50),
        "neg-overruns-local": ("memory", "local_out_of_bounds", 57),
        "neg-divergent-barrier": ("race", "divergent_barrier", 67),
        "neg-loads-first": ("memory", "overread", 74),
    }
    with closing(RealWorker(load_suites(["opencl_faults"]), "quick")) as worker:
        assert [kernel.name for kernel in worker.kernels] == list(expected)
        for name, (check, cause, line) in expected.items():
            sizes = range(17, 32) if name.startswith("neg") else range(2, 16)
            result = first_small_result(worker, name, lambda s, ok=sizes: s and set(s) <= set(ok))
            failure = result.failure
            assert (result.status, failure.check, failure.cause) == ("fail", check, cause), name
            assert f"local_memory.cl:{line}" in failure.message


@pytest.mark.extras
def test_right_idioms_pass_and_the_rest_is_told_apart(tmp_path, installed):
    write_files(tmp_path, {"k.cl": SOURCE})
    right = ("equal_writes", "adds_atomically", "copies_garbage", "language")
    wrong = ("writes_before", "races_globally", "reduces")
    kernels = {name: KEYS | {"entry": name} for name in (*right, *wrong)}
    strides = {"args": ["x", "y", "n", "x.stride(0)", "y.stride(0)"], "entry": "strided"}
    kernels["strided"] = KEYS | strides | {"layouts": ["stepped", "reversed", "offset"]}
    kernels["reduces"] |= {"flags": ["-cl-std=CL2.0"]}
    kernels["large"] = KEYS | {"entry": "equal_writes", "shapes": [[2**14 + 1]]}
    with worker_for(tmp_path, kernels) as worker:
        results = {name: worker.run(name, **ON_OCLGRIND) for name in kernels}

    for name in (*right, "strided"):
        assert [(r.id, r.failure or r.note) for r in results[name] if r.status != "pass"] == []
    stray, race, lacking, large = (results[name][-1] for name in (*wrong, "large"))
    assert stray.failure.message.endswith("writes 4 bytes before the start of y at k.cl:42")
    assert (race.failure.check, race.failure.cause) == ("race", "global_race")
    assert (lacking.status, large.status) == ("skip", "skip")
    assert "work_group_reduce_add" in lacking.note
    assert "over 16,384 operations" in large.note


@pytest.mark.extras
def test_a_report_fails_a_run_under_the_users_own_oclgrind(tmp_path, installed):
    write_files(tmp_path, {"k.cl": SOURCE.replace("barrier(CLK_LOCAL_MEM_FENCE);", "")})
    suite = write_suite(tmp_path, {"k": KEYS | {"entry": "equal_writes", "shapes": [[8]]}})
    command = ["oclgrind", "--data-races", *COMMAND, "run", suite, "--no-ray", "-j", "1"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1, done.stdout + done.stderr
    assert "a read-write race in local memory" in done.stdout
    assert "emulated OpenCL (under oclgrind)" in done.stdout


@pytest.mark.extras
def test_without_oclgrind_the_run_is_incomplete(tmp_path, installed):
    write_files(tmp_path, {"k.cl": SOURCE})
    suite = write_suite(tmp_path, {"k": KEYS | {"entry": "equal_writes", "shapes": [[0]]}})
    env = os.environ | {"PATH": str(tmp_path), "OCL_ICD_VENDORS": str(tmp_path)}
    assert not shutil.which("oclgrind", path=env["PATH"])
    finished = run_suite(tmp_path, suite, "-j", "1", "--emulate", "opencl", env=env)
    assert (finished.status, finished.statuses) == (3, {"skip"})
    assert "install Oclgrind" in finished.results[0]["message"]


LINES = [
    *("", "\t", "\tKernel: k", "\tEntity: Global(1,0,0)", "\tAt line 3 (column 1) of a b.cl:"),
    *("Read-write data race at local memory", "Work-group divergence detected (barrier)"),
    *("Invalid read of size 4 at global memory address 0x10", "OCLGRIND FATAL ERROR (a.cpp:1)"),
    *("Uninitialized value written to local memory address 0x0", "Something new"),
]


@given(st.lists(st.sampled_from(LINES), max_size=8))
def test_any_log_gives_a_verdict_with_a_check_or_none(lines):
    ended = oclgrind.verdict_on("\n".join(lines) + "\n", lambda address: None)
    if "Something new\n\tKernel: k" in "\n".join(lines):
        assert ended
    if ended and (failure := ended.verdict.failure):
        assert failure.check in ("race", "memory")
