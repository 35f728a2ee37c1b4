"""A C kernel whose parameters disagree with its arguments is told so."""

import pytest

from orchestrator.suite import load_suites
from tests.support import run_suite, write_files
from workers.cases.matrix import Matrix
from workers.triage.prototype import parameter_mismatch

TENSORS = "const float *x, const float *w, float *y"


@pytest.fixture
def hint(tmp_path):
    def hint(parameters, keys="", op="rms_norm"):
        source = f"// void {op}(int old) {{\nvoid {op}({parameters})\n{{}}"
        suite = f'[[kernel]]\nop = "{op}"\nsource = "k.c"\n{keys}'
        write_files(tmp_path, {"k.c": source, "s.toml": suite})
        (loaded,) = load_suites([tmp_path / "s.toml"])
        matrix = Matrix(loaded, loaded.variants[0], "quick")
        return parameter_mismatch(matrix, matrix[0])

    return hint


@pytest.mark.parametrize(
    ("parameters", "keys", "advice"),
    [
        (f"{TENSORS}, int m, int k, float eps", "", '"y", "m", "k", "float32(eps)"]'),
        (f"{TENSORS}, long k, long m, double eps", "", "`k` in another place"),
        (f"{TENSORS}, long m, long k, long stride, double eps", "", "has 7 parameters"),
        (f"{TENSORS}, float *rstd, long a, long b", "", "`float *rstd` in the place of `m`"),
        ("long rows, long cols, float *in", "", "`long rows` in the place of `x`"),
        ("float *out, const float *in, const float *w", "", "in the place of `y`"),
        (f"{TENSORS}, long m, long k, double eps", 'dtypes = "f16"', "`x` is float16 here"),
    ],
)
def test_a_disagreement_is_named(hint, parameters, keys, advice):
    assert advice in hint(parameters, keys)


@pytest.mark.parametrize(
    ("parameters", "keys"),
    [
        (f"{TENSORS}, int m, size_t k, double eps", ""),
        (f"{TENSORS}, long rows, long m", ""),
        ("const DTYPE *restrict x, DTYPE const w[], float *const y, int m, int k", ""),
        ("const void *x, pointer w, uint16_t *y, index m, index k, real eps", 'dtypes = "bf16"'),
        ("float *y, float eps, float *none", 'args = ["y", "float32(eps)", "null"]'),
        ("PARAMETERS", ""),
    ],
)
def test_what_agrees_or_is_not_understood_gets_no_hint(hint, parameters, keys):
    assert hint(parameters, keys) is None


def test_the_hint_is_in_the_report(tmp_path):
    files = {
        "s.toml": '[[kernel]]\nop = "neg"\nsource = "k.c"\nshapes = [[1]]\ninputs = "normal"',
        "k.c": "void neg(float *out, const float *in, long n) { *out = -*in; }",
    }
    write_files(tmp_path, files)
    finished = run_suite(tmp_path, "s.toml", "-j", "1")
    assert finished.status == 1
    assert "it is passed (x, y, n); give its own arguments in `args`" in finished.text


def test_a_device_kernel_gets_the_hint_too(tmp_path):
    files = {
        "s.toml": '[[kernel]]\nop = "neg"\nsource = "k.cl"\ndtypes = "float16"',
        "k.cl": "kernel void neg(local int *t, global const float *x, global float *y, long n) {}",
    }
    write_files(tmp_path, files)
    (kernel,) = load_suites([tmp_path / "s.toml"])
    matrix = Matrix(kernel, kernel.variants[0], "quick")
    assert "`global const float *x`, but `x` is float16" in parameter_mismatch(matrix, matrix[0])
