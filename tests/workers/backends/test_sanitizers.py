"""C and C++ kernels under the real ASan and UBSan."""

import json
import os
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.suite_files import write_suite
from tests.support import orchestrate, run_suite, write_files
from tests.workers.real_worker import worker_for
from workers.model.watchdog import Phase
from workers.sandbox.exits import verdict_on
from workers.sandbox.messages import ChildExit
from workers.sandbox.sanitizer_reports import find_report, read_report

SOURCE = """\
    #include <stdlib.h>
    #include <string.h>
    #define IO const float *x, float *y, int64_t n
    void right(IO) { for (int64_t i = 0; i < n; i++) y[i] = -x[i]; }
    void leaks(IO) { static void *volatile lost; lost = malloc(9); right(x, y, n); }
    void peeks(IO) { volatile char unused = ((const char *)(x + n))[0]; right(x, y, n); }
    void copies(IO) { right(x, y, n); if (n > 3) memset(y - 2, 0, n - 1); }
    void frees(IO) { float *volatile p = malloc(4); free(p); *y = *p; right(x, y, n); }
    void overflows(IO) { volatile int sum = 2147483644; sum += (int)n; right(x, y, n); }
    void tiles(IO) { float tile[8], *volatile p = tile; right(x, p, n); memcpy(y, p, 4 * n); }
    void strided(IO, int64_t a, int64_t b) { for (int i = 0; i < n; i++) y[i * b] = -x[i * a]; }
"""
THROWS = """\
    #include <stdexcept>
    extern "C" void neg(const float *x, float *y, int64_t n) {
        try { throw std::runtime_error("caught"); } catch (const std::exception &) {}
        for (int64_t i = 0; i < n; i++) y[i] = -x[i];
    }
"""
CASES = {"op": "neg", "shapes": [[3], [9]], "inputs": ["normal"], "layouts": ["contiguous"]}
COMPILERS = ["gcc", pytest.param("clang", marks=pytest.mark.extras)]


@pytest.mark.parametrize("compiler", COMPILERS)
def test_each_fault_fails_with_the_error_and_its_line(tmp_path, compiler):
    write_files(tmp_path, {"k.c": SOURCE, "throws.cpp": THROWS})
    keys = CASES | {"source": "k.c", "sanitize": True, "compiler": compiler}
    names = ("right", "leaks", "peeks", "copies", "frees", "overflows", "tiles")
    kernels = {name: keys | {"entry": name} for name in names}
    kernels["allowed"] = keys | {"entry": "peeks", "overread": 1}
    strides = {"entry": "strided", "args": ["x", "y", "n", "x.stride(0)", "y.stride(0)"]}
    kernels["strided"] = keys | strides | {"layouts": ["far", "reversed"], "shapes": [[3]]}
    kernels["throws"] = keys | {"source": "throws.cpp"}
    with worker_for(tmp_path, kernels) as worker:
        results = {name: worker.run(name) for name in kernels}
        shrunk = worker.diagnose("overflows")

    for name in ("right", "leaks", "allowed", "strided", "throws"):
        assert [result.status for result in results[name]] == ["pass", "pass"], name
    expected = {
        "peeks": ("overread", 6, "AddressSanitizer: a read of 1 byte reaches past the end of x"),
        "copies": ("underrun", 7, "reaches before the start of y"),
        "frees": ("heap-use-after-free", 8, "a read of 4 bytes"),
        "overflows": ("undefined_behaviour", 9, "signed integer overflow"),
        "tiles": ("stack-buffer-overflow", 4, "a write of 4 bytes outside the 32 bytes of `tile`"),
    }
    for name, (cause, line, words) in expected.items():
        small, large = results[name]
        failure = large.failure
        assert small.status == ("fail" if name in ("peeks", "frees") else "pass"), name
        assert (large.status, failure.check, failure.place) == ("fail", "memory", f"k.c:{line}")
        assert failure.cause.startswith(cause)
        assert words in failure.message
        assert failure.message.endswith(f"at k.c:{line}")
        assert "Shadow" not in failure.output
        assert "python" not in failure.output
    assert shrunk.case.shape.sizes == (4,)


@pytest.mark.parametrize("compiler", COMPILERS)
def test_a_kernels_own_flags_and_prebuilt_checks_fail_it_too(tmp_path, compiler, monkeypatch):
    monkeypatch.setenv("UBSAN_OPTIONS", "halt_on_error=0:log_path=elsewhere")
    write_files(tmp_path, {"k.c": SOURCE})
    words = [compiler, "-fsanitize=undefined", "-c", "k.c"]
    recorded = [{"directory": str(tmp_path), "file": "k.c", "arguments": words}]
    (tmp_path / "compile_commands.json").write_text(json.dumps(recorded))
    build = ["gcc", "-shared", "-fPIC", "-include", "stdint.h", "-fsanitize=undefined", "k.c"]
    subprocess.run([*build, "-o", "k.so"], cwd=tmp_path, check=True)
    keys = CASES | {"source": "k.c", "compiler": compiler, "shapes": [[9], [10]]}
    kernels = {
        "address": keys | {"entry": "tiles", "flags": ["-fsanitize=address"]},
        "undefined": keys | {"entry": "overflows", "flags": ["-fsanitize=undefined"]},
        "recorded": keys | {"entry": "overflows", "compile_commands": "compile_commands.json"},
        "prebuilt": keys | {"entry": "overflows", "source": "k.so"},
    }
    with worker_for(tmp_path, kernels) as worker:
        places = {name: [(r.status, r.failure.place) for r in worker.run(name)] for name in kernels}
    assert places["address"] == [("fail", "k.c:4")] * 2
    assert (
        places["undefined"] == places["recorded"] == places["prebuilt"] == [("fail", "k.c:9")] * 2
    )


@pytest.mark.slow
def test_the_flag_says_what_it_missed_and_later_commands_keep_it(tmp_path):
    write_files(tmp_path, {"k.c": SOURCE})
    kernels = {"peeks": {"source": "k.c", "entry": "peeks"}, "numpy": {"entry": "numpy:negative"}}
    kernels["peeks"] |= {"align": 64, "shapes": [[3]]}  # So that no guard page sees it.
    suite = write_suite(tmp_path, kernels, **CASES)
    finished = run_suite(tmp_path, suite, "-j", "1", "--sanitize")

    results = finished.by_kernel()
    assert [(r["status"], r["sanitized"]) for r in results["peeks"]] == [("fail", True)]
    assert not any("sanitized" in result for result in results["numpy"])
    assert "Not sanitized: numpy: the python back end has no sanitizer" in finished.text
    again = orchestrate(tmp_path, "repro", "peeks/float32/3", "--current")
    assert again.status == 1
    assert "\nFAIL: AddressSanitizer: a read of 1 byte reaches past the end of x" in again.text
    assert run_suite(tmp_path, suite, "-j", "1", "--failed").statuses == {"fail"}


def test_a_compiler_without_the_runtimes_passes_nothing(tmp_path):
    hides = '#!/bin/sh\ncase "$1" in -print-file-name=*) echo absent;; *) exec cc "$@";; esac\n'
    write_files(tmp_path, {"k.c": SOURCE, "bare-cc": hides})
    (tmp_path / "bare-cc").chmod(0o755)
    suite = write_suite(tmp_path, {"right": {"source": "k.c", "entry": "right"}}, **CASES)
    env = os.environ | {"CC": str(tmp_path / "bare-cc")}
    finished = run_suite(tmp_path, suite, "-j", "1", "--sanitize", env=env)
    assert (finished.status, finished.statuses) == (3, {"skip"})
    assert "--sanitize needs the ASan and UBSan runtimes" in finished.results[0]["message"]


ABOUT_PYTHON = """\
==7==ERROR: AddressSanitizer: heap-buffer-overflow on address 0x602000000014 at pc 0x1 bp 0x2 sp 0x3
READ of size 8 at 0x602000000014 thread T0
    #0 0x7f0000001000  (/usr/lib/libasan.so.8+0x1000)
    #1 0x7f0000002000  (/usr/lib/libpython3.11.so+0x2000)

SUMMARY: AddressSanitizer: heap-buffer-overflow (/usr/lib/libasan.so.8+0x1000)
"""


def test_a_report_about_python_is_not_the_kernels():
    report = find_report(ABOUT_PYTHON.encode())
    verdict = verdict_on(
        ChildExit("signal", 6, Phase.REFERENCE, 1, True, True, None, report=report)
    )
    assert (verdict.observed, verdict.failure.check) == ("error", None)
    assert "not in the kernel's code" in verdict.failure.message


@given(
    st.lists(st.sampled_from(ABOUT_PYTHON.split("\n")) | st.sampled_from(["", ": runtime", "#0 ("]))
)
def test_any_mixture_of_report_and_other_output_is_read(lines):
    text = "\n".join(lines)
    if report := find_report(text.encode()):
        assert read_report(report, ()).failure.message.startswith("AddressSanitizer: ")
    else:
        assert ABOUT_PYTHON.strip() not in text
