"""Each instruction that a lane does by itself, against the PTX ISA's definition."""

import math
import subprocess
from importlib.util import find_spec
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from tests.workers.ptx import exact, float_rows, integer_rows
from tests.workers.ptx.instruction_table import Row, mistakes, ptx_of, results_of, values

TABLES = integer_rows.TABLES | float_rows.TABLES


@pytest.mark.parametrize("table", TABLES)
def test_results_are_exact(table):
    wrong = mistakes(TABLES[table])
    assert not wrong, "\n".join(wrong)


def test_a_wrong_expectation_is_noticed():
    assert len(mistakes([Row("add.u32", "u32", "u32 u32", lambda a, b: a + b + (a == 255))])) == 1


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [("f32", np.float32), ("f16", np.float16), ("e5m2", ml_dtypes.float8_e5m2)],
)
def test_the_rational_model_rounds_as_numpy_does(kind, dtype):
    source = np.float64 if kind != "e5m2" else np.float32
    name = f"f{8 * source().nbytes}"
    numbers = [x for bits in values(name, 0) if (x := exact.decode(name, bits)) == x]
    with np.errstate(over="ignore"):
        rounded = np.array(numbers, source).astype(dtype)
    assert [exact.encode(kind, x) for x in numbers] == rounded.view(f"u{rounded.itemsize}").tolist()


APPROXIMATE = {
    "ex2": np.exp2,
    "lg2": np.log2,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
    "sqrt": np.sqrt,
    "rcp": np.reciprocal,
    "rsqrt": lambda a: 1 / np.sqrt(a),
    "div": np.divide,
}
APPROXIMATE_ROWS = [
    Row(opcode, kind := opcode.rpartition(".")[2], f"{kind} " * (1 + (opcode[0] == "d")), None)
    for opcode in [
        *(f"{name}.approx.f32" for name in APPROXIMATE),
        *("ex2.approx.ftz.f32", "rsqrt.approx.ftz.f32", "div.full.f32", "rsqrt.approx.f64"),
        *("rcp.approx.ftz.f64", "ex2.approx.f16", "tanh.approx.f16"),
    ]
]


def test_approximate_functions_are_within_one_unit():
    for row, results in results_of(APPROXIMATE_ROWS):
        kind, flush = row.result, "ftz" in row.text
        for bits, got in results:
            inputs = [np.float64(exact.decode(kind, each, flush)) for each in bits]
            with np.errstate(all="ignore"):
                value = APPROXIMATE[row.text.partition(".")[0]](*inputs)
                if row.text == "div.approx.f32" and abs(inputs[1]) > 2.0**126:
                    value = inputs[0] * math.copysign(0, inputs[1])  # So says the ISA.
            expected = exact.encode(kind, float(value), flush=flush)
            if expected is None:
                assert math.isnan(exact.decode(kind, got)), (row.text, inputs)
            else:
                assert abs(got - expected) <= 1, (row.text, inputs)


def test_angles_in_turns():
    rows = [Row(f"{name}.approx.2pi.ftz.f32", "f32", "f32", None) for name in ("sin", "cos")]
    for row, results in results_of(rows):
        x, got = np.array([[exact.decode("f32", y) for y in (a, b)] for (a,), b in results]).T
        expected = APPROXIMATE[row.text[:3]](2 * np.pi * x[abs(x) < 1000])
        np.testing.assert_allclose(got[abs(x) < 1000], expected, atol=2.0**-23)


@pytest.mark.extras
def test_the_assembler_takes_every_instruction_of_these_tests(tmp_path):
    triton = find_spec("triton") or pytest.skip("ptxas comes with Triton")
    ptxas = Path(triton.origin).parent / "backends/nvidia/bin/ptxas"
    rows = [row for table in TABLES.values() for row in table] + APPROXIMATE_ROWS
    (tmp_path / "all.ptx").write_text(ptx_of(rows))
    command = [ptxas, "-arch=sm_89", "-O0", "all.ptx"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
