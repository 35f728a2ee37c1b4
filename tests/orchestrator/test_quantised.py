"""Formats as a user meets them: in a suite, in an op of their own, and in a failure."""

import subprocess
import sys

import numpy as np
import pytest
from gguf import GGMLQuantizationType, quants

import orchestrator
from orchestrator import Field, Format
from orchestrator.suite import load_table
from tests.support import orchestrate, write_files

Q5_0 = """
from orchestrator import Field, Format

q5_0 = Format(
    "q5_0",
    [
        Field("d", "float16", per=32, rule="peak / -16"),
        Field("q", "uint5", at="8 * (6 + i % 16) + 4 * (i // 16) + b if b < 4 else 16 + i"),
    ],
    value="d * (q - 16)",
    struct=32,
    ties="up",
)
"""
KERNELS = """
import numpy as np
from gguf import GGMLQuantizationType, quants

Q5_0 = GGMLQuantizationType.Q5_0


def theirs(x):
    return quants.quantize(x, Q5_0)


def clips(x):
    return theirs(np.maximum(x, -2))


def loses_a_sign(x):
    y = quants.dequantize(x, Q5_0)
    y[:, 37::64] = abs(y[:, 37::64])
    return y
"""
SUITE = """
[defaults]
source = "kernels.py"
op = "quantize"
dtypes = ["formats.py:q5_0"]
shapes = [[6, 128]]
layouts = ["contiguous"]
inputs = ["normal"]

[[kernel]]
name = "theirs"
entry = "theirs"
inputs = ["normal", "blocks", "codes", "wide", "ties"]

[[kernel]]
name = "clips"
entry = "clips"

[[kernel]]
name = "sign"
op = "dequantize"
entry = "loses_a_sign"
dtypes = [{ x = "formats.py:q5_0" }]
"""


def test_a_users_format_is_judged_shrunk_and_reproduced(tmp_path):
    write_files(tmp_path, {"formats.py": Q5_0, "kernels.py": KERNELS, "suite.toml": SUITE})
    ran = orchestrate(tmp_path, "run", "--no-ray", "-j", "1")
    screen = " ".join(ran.text.split())
    assert ran.status == 1 and "5 pass" in screen, ran.text
    assert "which is peak / -16, for peak = -" in screen and "shape [1, 32], x all 0 but" in screen
    assert "x[5, 101] (element 5 of block 3) has d = " in screen
    assert "shape [1, 64], x_d = [[1, 1]], x_q all 16 but x_q[0, 37] = " in screen
    orchestrate(tmp_path, "repro", "clips/x=float32,y=q5_0/6x128", "--save", "saved")

    def script():
        command = [sys.executable, "-P", tmp_path / "saved/repro.py"]
        return subprocess.run(command, capture_output=True, text=True, env={})

    assert (failed := script()).returncode == 1 and "  `d` of y[0, 96:128]" in failed.stdout, failed
    (tmp_path / "saved/kernel/kernels.py").write_text(KERNELS.replace("np.maximum(x, -2)", "x"))
    assert script().returncode == 0


SKIPS_ZERO_ROWS = """
#include <math.h>
#include <stdint.h>

void quantize(const float *x, int8_t *y, float *scale, int64_t m, int64_t k) {
    for (int64_t i = 0; i < m; i++, x += k, y += k) {
        float amax = 0;
        for (int64_t j = 0; j < k; j++) amax = fmaxf(amax, fabsf(x[j]));
        scale[i] = amax / 127;
        for (int64_t j = 0; amax && j < k; j++) y[j] = rintf(x[j] / scale[i]);
    }
}
"""


def test_a_quantiser_that_skips_zeros_is_not_said_to_add_to_its_output(tmp_path):
    keys = {"dtypes": ["int8_row"], "shapes": [[2, 4]], "inputs": [{"x": 0}]}
    write_files(tmp_path, {"quantize.c": SKIPS_ZERO_ROWS})
    with pytest.raises(orchestrator.CheckFailed) as raised:
        orchestrator.check(tmp_path / "quantize.c", "quantize", **keys, layouts=["contiguous"])
    assert "never written" in str(raised.value) and "accumulates" not in str(raised.value)


TERNARY = Format(
    "ternary",
    [Field("q", "uint2"), Field("scale", "float32", per=16, rule="amax")],
    value="scale * (q - 1)",
)


@orchestrator.op("x[m,k], w[n,k] -> y[m,n]:int8_row", formats={"w": TERNARY})
def gated(x, w):
    return np.tanh(x @ w.T)


def fused(x, w, w_scale, zero=1, cut=np.rint):
    """It takes the zero point out of the sum, where it cancels."""
    codes = (w[..., None] >> np.arange(0, 8, 2, np.uint8) & 3).reshape(len(w), -1)
    scales = w_scale.repeat(16, 1)
    y = np.tanh(x @ (scales * codes).T - x @ (zero * scales).T)
    scale = np.abs(y).max(1, keepdims=True) / 127
    return cut(y / np.where(scale, scale, 1)).astype(np.int8), scale


def test_an_op_of_ones_own_reads_and_writes_formats():
    keys = {"op": gated, "shapes": [[5, 48, 7]], "layouts": ["contiguous"]}
    results = orchestrator.check(fused, **keys)
    assert sum(result.status == "pass" for result in results) >= 8
    for wrong in ({"zero": 2}, {"cut": np.trunc}):
        with pytest.raises(orchestrator.CheckFailed):
            orchestrator.check(lambda *given: fused(*given, **wrong), **keys, inputs=["normal"])  # noqa: B023


def test_a_built_quantiser_shows_one_right_answer():
    def quantize(x):
        return quants.quantize(x, GGMLQuantizationType.Q8_0)

    built = orchestrator.build(quantize, "quantize", shape=(2, 64), inputs="whole")
    assert (built(*built.inputs) == built.expected).all()


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"dtypes": ["mxfp_4"]}, "did you mean `mxfp4`"),
        ({"shapes": [[2, 33]]}, "y in q8_0 needs k % 32 == 0, and k is 33"),
        ({"op": "relu", "dtypes": ["q4_0"]}, "say which tensor is q4_0"),
        ({"op": "relu", "dtypes": [{"y": "q4_0"}]}, "blocks need a last axis with a size"),
        ({"op": "softmax", "dtypes": [{"x": "q4_0"}]}, "its bound does not allow for decoding"),
        ({"op": "quantized_dot", "dtypes": ["gptq_g32"]}, "that format is for a matrix"),
        ({"op": "quantized_embedding", "dtypes": [{"ids": "int4"}]}, "it holds int32"),
        ({"op": "dequantize", "ties": "away"}, "no output here has a quantised format"),
        ({"op": "dequantize", "domain": {"x": [0, 1]}}, "x_q"),
        ({"dtypes": [{"y": "q4_0", "y_d": "bool"}]}, "unknown type `bool`"),
        ({"compute": "q4_0"}, "this takes a plain dtype"),
        (
            {"dtypes": ["q4_0", "q8_0"], "skip": [{"when": "dtype == 'float32'", "reason": "r"}]},
            "may be",
        ),
    ],
)
def test_a_misplaced_format_is_a_mistake(keys, words):
    with pytest.raises(orchestrator.UsageError, match=words):
        load_table({"op": "quantize", "entry": "numpy:abs", **keys})
