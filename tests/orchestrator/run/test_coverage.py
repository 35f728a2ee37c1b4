"""`--coverage`, with the real gcov and the real PTX engine."""

from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.suite_files import write_suite
from tests.support import need, output_of, run_suite, write_files
from tests.workers.real_worker import worker_for
from workers.backends import emulators_of
from workers.backends.c.gcov import functions_in
from workers.backends.coverage import merge
from workers.model.job import LineState, RunCases

SOURCE = """\
    #include "sign.h"
    static void slowly(const DTYPE *x, DTYPE *y, int64_t n) {
        for (int64_t i = 0; i < n; i++) y[i] = 0 - x[i];
    }
    void another(float *y) {
        *y = 1;
    }
    void neg(const DTYPE *x, DTYPE *y, int64_t n) {
        if (n > 1000) slowly(x, y, n);
        if (n == 7) {
            *(volatile DTYPE *)y = 0;
            *(volatile DTYPE *)(n - 7) = 0;
        }
    #if DTYPE_FLOAT64
        if (n == 3)
            *(volatile DTYPE *)y = 2;
    #endif
        for (int64_t i = 0; i < n; i++) y[i] = negated(x[i], n);
    }
    void last(float *y) { *y = 2; }
"""
HEADER = """\
    static inline DTYPE negated(DTYPE x, int64_t n) {
        if (n == 12345)
            return 1 / x; /* <b> */
        return -x;
    }
"""
FILES = {"k.c": SOURCE, "inc/sign.h": HEADER}
CASES = {"op": "neg", "inputs": ["normal"], "layouts": ["contiguous"]}
KEYS = CASES | {"source": "k.c", "include_dirs": ["inc"], "shapes": [[3], [7], [5]]}


def measured(folder, keys):
    """The missed and the reached lines of each file, as one worker reports them."""
    with worker_for(folder, {"k": keys}, coverage=True) as worker:
        emulator = next(iter(emulators_of(worker.kernels[0])), None)
        found = {}
        for index in range(len(worker.matrix("k"))):
            report = worker.submit(
                RunCases(*worker.build("k"), [index], emulator=emulator)
            ).coverage
            for path, lines in report.files.items() if report else ():
                merge(found, ((path, line, state) for line, state in lines.items()))
    return [
        {(path, line) for path in found for line in found[path] if found[path][line] == state}
        for state in (LineState.MISSED, LineState.REACHED)
    ]


def test_a_run_reports_what_no_build_or_crash_reached(tmp_path):
    write_files(tmp_path, FILES)
    kernels = {"k": KEYS | {"dtypes": ["f32", "f64"]}, "numpy": {"entry": "numpy:negative"}}
    suite = write_suite(tmp_path, kernels, **CASES, shapes=[[2]])
    finished = run_suite(tmp_path, suite, "-j", "2", "--coverage")

    assert finished.statuses == {"pass", "crash"}
    assert "inc/sign.h:3; k.c:2-4\n" in finished.text
    assert "No coverage: numpy" in finished.text
    (kept,) = tmp_path.glob(".orchestrate/runs/*.lcov")
    assert f"lcov: {kept.relative_to(tmp_path)}" in finished.text
    header, source = (set(part.split()) for part in kept.read_text().split("end_of_record")[:2])
    assert {f"SF:{tmp_path / 'inc/sign.h'}", "DA:3,0", "DA:4,1"} <= header
    assert {"DA:3,0", "DA:6,0", "DA:12,1", "DA:16,1", "DA:18,1"} <= source

    (tmp_path / "k.c").unlink()
    stored = output_of(tmp_path, "report", "--lcov", "again.info", "--html", "page.html")
    assert "inc/sign.h:3; k.c:2-4\n" in stored
    assert (tmp_path / "again.info").read_text() == kept.read_text()
    assert "3 ✗         return 1 / x; /* &lt;b&gt; */" in (tmp_path / "page.html").read_text()


@pytest.mark.extras
def test_clang_measures_the_same_beside_its_sanitizers(tmp_path):
    write_files(tmp_path, FILES)
    missed, reached = measured(tmp_path, KEYS | {"compiler": "clang", "sanitize": True})
    assert {("inc/sign.h", 3), ("k.c", 3)} <= missed
    assert {("k.c", 12), ("k.c", 18), ("inc/sign.h", 4)} <= reached
    assert missed.isdisjoint({("k.c", 6), ("k.c", 20)})


def test_a_templates_line_is_reached_if_any_instance_reaches_it(tmp_path):
    source = """\
        template <int SIGN> static void scale(const float *x, float *y, int64_t n) {
            for (int64_t i = 0; i < n; i++) y[i] = SIGN * x[i];
            if (n == 99)
                y[0] = 0;
        }
        extern "C" void neg(const float *x, float *y, int64_t n) {
            if (n == 98)
                return scale<1>(x, y, n);
            scale<-1>(x, y, n);
        }
        void last(float *y) { *y = 2; }
    """
    write_files(tmp_path, {"k.cpp": source})
    missed, reached = measured(
        tmp_path, CASES | {"source": "k.cpp", "sanitize": True, "shapes": [[3]]}
    )
    assert missed == {("k.cpp", 4), ("k.cpp", 8)}
    assert {("k.cpp", 2), ("k.cpp", 9)} <= reached


@pytest.mark.extras
def test_emulated_cuda_has_coverage(tmp_path):
    need("cuda")
    source = """\
        __device__ void clear(float *y, int64_t n) {
            for (int64_t j = 0; j < n; j++) y[j] = 0;
        }
        __global__ void another(float *y) { *y = 1; }
        __global__ void neg(const float *x, float *y, int64_t n) {
            int64_t i = blockIdx.x * blockDim.x + threadIdx.x;
            if (n == 99)
                clear(y, n);
            if (n == 5 && i == 0)
                y[n] = 0;
            if (i < n) y[i] = -x[i];
        }
    """
    write_files(tmp_path, {"src/k.cu": source})
    keys = CASES | {"source": "src/k.cu", "emulate": "cuda", "shapes": [[3], [5]]}
    missed, reached = measured(tmp_path, keys)
    assert {(Path(path).name, line) for path, line in missed} == {("k.cu", 2), ("k.cu", 8)}
    assert {6, 7, 10, 11} <= {line for _, line in reached}


@given(
    st.lists(st.tuples(st.sampled_from(["-", "#####", "=====", "3", "2*", "-1"]), st.booleans()))
)
def test_a_listing_gives_each_line_with_code_once(rows):
    listing = "        -:    0:Source:a: b.c\n" + "".join(
        f"{'function f called 1' * starts}\n{count:>9}:{line:5}:  x = 1:2:Source:;\n"
        for line, (count, starts) in enumerate(rows, 1)
    )
    found = [item for function in functions_in(listing) for item in function.items()]
    with_code = [(line, count) for line, (count, _) in enumerate(rows, 1) if count != "-"]
    assert found == [(("a: b.c", line), count in ("3", "2*")) for line, count in with_code]
