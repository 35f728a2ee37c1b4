"""`orchestrate check` on a NumPy reference, which needs no framework."""

import subprocess
import sys
import tomllib

import pytest

from tests.support import orchestrate, output_of, read_results, run_suite, with_results, write_files

FILES = {
    "model.py": """
        import numpy as np

        def affine(x, w, scale):
            return np.maximum(x @ w * scale, 0)

        def inputs():
            return [np.random.rand(6, 32).astype("f"), np.random.rand(32, 5).astype("f"), 0.5]

        def noisy(x, w, scale):
            return x @ w + np.random.rand()

        def selects(x, w, scale):
            return x[x > 0.5]

        def raises(x, w, scale):
            return x @ x
    """,
    "kernels.py": """
        import numpy as np

        def right(x, w, scale):
            return np.maximum(np.einsum("mk,kn->mn", x * np.float32(scale), w), 0)

        def unscaled(x, w, scale):
            return np.maximum(x @ w, 0)

        def no_relu(x, w, scale):
            return x @ w * np.float32(scale)

        def tail(x, w, scale):
            k = x.shape[1] // 16 * 16
            return right(x[:, :k], w[:k], scale)

        def dense_only(x, w, scale):
            return right(np.lib.stride_tricks.as_strided(x, strides=x.copy().strides), w, scale)

        def pair(x, w, scale):
            return right(x, w, scale), x
    """,
    "affine.c": """
        #include <stdint.h>
        void affine(const float *x, const float *w, float *y, int64_t m, int64_t k, int64_t n,
                    double scale) {
            for (int64_t i = 0; i < m * n; i++) {
                float sum = 0;
                for (int64_t j = 0; j < k; j++) sum += x[i / n * k + j] * w[j * n + i % n];
                y[i] = sum > 0 ? sum * scale : 0;
            }
        }
    """,
}
CHECK = ("check", "model.py:affine", "--example", "model.py:inputs", "--effort", "quick")


@pytest.fixture
def folder(tmp_path):
    write_files(tmp_path, FILES)
    return tmp_path


@pytest.fixture(scope="module")
def checked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("check")
    write_files(folder, FILES)
    names = ("right", "unscaled", "no_relu", "tail", "pair")
    candidates = [f"kernels.py:{name}" for name in names]
    return folder, with_results(folder, *CHECK, *candidates, "affine.c", "-j", "1")


def failed_tiers(results):
    return {result["tier"] for result in results if result["status"] in ("fail", "error")}


def test_each_fault_shows_first_in_its_own_tier(checked):
    kernels = checked[1].by_kernel()
    assert {name: failed_tiers(results) for name, results in kernels.items()} == {
        "right": set(),
        "affine": set(),
        "unscaled": {"example", "values", "shapes"},
        "no_relu": {"values", "shapes"},
        "tail": {"shapes"},
        "pair": {"example", "values", "shapes"},
    }
    for name in ("right", "affine"):
        passed = {result["tier"] for result in kernels[name] if result["status"] == "pass"}
        assert passed == {"example", "values", "shapes"}


def test_the_output_has_what_was_inferred_and_how_far_each_kernel_is_right(checked):
    folder, finished = checked
    assert "affine: x[m,k], w[k,n] -> y[m,n]" in finished.text
    assert "m = 6, k = 32, n = 5 in the example" in finished.text
    for text in (finished.text, orchestrate(folder, "report").text):
        assert "right on the example, on other values and at other shapes" in text
        assert "right on the example; wrong on other values" in text
        assert "on other values; wrong at other shapes: only when k % 16 != 0" in text
        assert "returns a sequence of 2 values, but the reference returns one value" in text


def test_a_failure_is_reproduced_and_saved_as_a_script(checked):
    folder, finished = checked
    case = next(r["id"] for r in finished.with_status("fail") if r["kernel"] == "tail")
    assert orchestrate(folder, "repro", case, "--save", "saved").status == 1
    script = [sys.executable, folder / "saved/repro.py"]
    assert subprocess.run(script, capture_output=True).returncode == 1
    source = folder / "saved/kernel/kernels.py"
    source.write_text(source.read_text().replace("// 16 * 16", ""))
    assert subprocess.run(script, capture_output=True).returncode == 0


@pytest.mark.slow
def test_the_tier_stops_the_hunt_or_takes_it_further(folder):
    near = with_results(folder, *CHECK, "kernels.py:tail", "--tier", "values")
    assert (near.status, {r["tier"] for r in near.results}) == (0, {"example", "values"})
    far = with_results(folder, *CHECK, "kernels.py:dense_only", "--tier", "extremes", "-j", "1")
    assert {r["tier"] for r in far.results if r["status"] not in ("pass", "skip")} == {"extremes"}
    again = with_results(folder, *CHECK, "kernels.py:dense_only", "--failed", "-j", "1")
    assert again.status == 1
    assert {r["id"] for r in again.results} == {r["id"] for r in far.with_status("fail", "crash")}


def test_the_written_suite_runs_the_same_cases(folder):
    flags = "--where", "k % 16 == 0", "--dtype", "f32,f16", "--write-suite", "out/suite.toml"
    first = with_results(folder, *CHECK, "kernels.py:tail", *flags, "--tier", "example")
    assert {result["dtype"] for result in first.results} == {"float32", "float16"}
    written = tomllib.loads((folder / "out/suite.toml").read_text())
    assert written["kernel"] == [{"name": "tail", "source": "../kernels.py", "entry": "tail"}]
    listed = output_of(folder, "list", "out/suite.toml", "--effort", "quick").split()
    assert {result["id"] for result in first.results} < set(listed)
    assert {int(each.split("/")[2].split("x")[1]) % 16 for each in listed} == {0}

    (folder / "mine.toml").write_text("# mine\n")
    refused = orchestrate(folder, *CHECK, "kernels.py:tail", "--write-suite", "mine.toml")
    assert (refused.status, (folder / "mine.toml").read_text()) == (2, "# mine\n")


def test_bench_times_the_reference_too(folder):
    suite = 'reference = "model.py:affine"\nexample = "model.py:inputs"\nsource = "affine.c"'
    (folder / "suite.toml").write_text(f'[[kernel]]\n{suite}\ntier = "example"\n')
    flags = "--no-ray", "--round-time", "0.01", "--jsonl", "times.jsonl"
    assert "affine-reference" in output_of(folder, "bench", *flags)
    timed = {r["id"] for r in read_results(folder / "times.jsonl") if "timing" in r}
    assert timed == {f"{name}/float32/6x32x5/example" for name in ("affine", "affine-reference")}


def test_ops_shows_what_a_native_kernel_gets(folder):
    text = output_of(folder, "ops", "model.py:affine", "--example", "model.py:inputs")
    assert "DTYPE *y, int64_t m, int64_t k, int64_t n, double scale);" in text


def test_with_no_candidate_the_problem_itself_is_judged(folder):
    assert "This problem can tell right from wrong" in output_of(folder, *CHECK)
    model = folder / "model.py"
    model.write_text(model.read_text().replace("x @ w * scale, 0", "-np.abs(x @ w), 0"))
    useless = orchestrate(folder, *CHECK)
    assert useless.status == 1
    assert "cannot tell right from wrong: all zeros passes" in useless.text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("model.py:affine kernels.py:right", "needs an `example`"),
        ("model.py kernels.py:right", "is no KernelBench problem"),
        ("model.py:afine kernels.py:right --example inputs", "has no `afine`"),
        ("model.py:affine kernels.py:right --example input", "has no `input`"),
        ("model.py:affine missing.py --example inputs", "there is no file `missing.py`"),
        ("model.py:affine kernels.py --example inputs", "name the function to check"),
        ("model.py:noisy kernels.py:right --example inputs", "calls with the same inputs differ"),
        ("model.py:selects kernels.py:right --example inputs", "depends on the inputs' values"),
        ("model.py:raises kernels.py:right --example inputs", "return x @ x"),
        ("model.py:affine kernels.py:right --example inputs --dtype int8", "cannot be int8"),
    ],
)
def test_a_mistake_gets_one_message(folder, arguments, message):
    finished = orchestrate(folder, "check", *arguments.split())
    assert (finished.status, finished.text.count("error: ")) == (2, 1), finished.text
    assert message in finished.text
    assert ".toml" not in finished.text and "workers/" not in finished.text


def test_many_candidates_on_ray_share_the_references_of_their_problem(folder):
    calls = folder / "calls.txt"
    model = folder / "model.py"
    counting = f"    open({str(calls)!r}, 'a').write('.')\n    return np.maximum"
    model.write_text(model.read_text().replace("    return np.maximum", counting))
    right = "def f(x, w, scale):\n    return (x @ w * scale).clip(0)\n"
    write_files(folder, {f"answers/a{n}.py": right for n in range(12)})
    output_of(
        folder, *CHECK, "answers", "--write-suite", "suite.toml", "--tier", "example", "-k", "a0/"
    )
    calls.write_text("")
    finished = run_suite(folder, "suite.toml", "--tier", "values", "--effort", "quick", ray=True)
    assert (len(finished.by_kernel()), finished.statuses) == (12, {"pass"})
    assert 0 < len(calls.read_text()) <= len(finished.results) / 3
