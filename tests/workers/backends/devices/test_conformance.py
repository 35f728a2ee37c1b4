"""What every back end must do. A new one is an entry in SOURCES and in ENVIRONMENTS."""

import pytest

from tests.support import need
from tests.workers.backends.devices.helpers import (
    KERNELS,
    message_of,
    run_kernels,
    statuses,
    verdicts,
)
from workers.backends import BUILT_IN

NATIVE = (KERNELS / "conformance.h").read_text()
DIES = """
import os

def dies_at_17(x):
    return os.abort() if {length} == 17 else relu6(x)
"""
ARRAYS = """
import {module} as xp

def relu6(x):
    return xp.clip(x, 0, 6)

def unclamped(x):
    return xp.where(x < 0, xp.zeros_like(x), x)

def gradient(x, dy):
    return xp.where((x > 0) & (x < 6), dy, xp.zeros_like(dy))

def ungated(x, dy):
    return dy * 1

def rms_norm(x, weight, eps):
    return x / xp.sqrt((x * x).mean(-1)[..., None] + eps) * weight
""" + DIES.format(length="x.shape[0]")
TRITON = (
    ARRAYS.format(module="torch")
    + """
import triton
import triton.language as tl

@triton.jit
def clamp(x, y, n, high):
    at = tl.arange(0, 64)
    tl.store(y + at, tl.minimum(tl.maximum(tl.load(x + at, at < n), 0.0), high), at < n)

def relu6(x, high=6.0):
    y = xp.empty_like(x)
    clamp[(1,)](x, y, x.numel(), high)
    return y

def unclamped(x):
    return relu6(x, 1e9)

@triton.jit
def copy(x, y, n):
    at = tl.arange(0, 64)
    tl.store(y + at, tl.load(x + at, at < n), at < n)

def stored_by_a_kernel(function):
    def entry(*arguments, **keywords):
        result = function(*arguments, **keywords).contiguous()
        y = xp.empty_like(result)
        copy[(1,)](result, y, y.numel())
        return y
    return entry

gradient, ungated, rms_norm = map(stored_by_a_kernel, (gradient, ungated, rms_norm))
"""
)
TVM = """
from tvm import te, topi

def relu6(x):
    return topi.clip(x, 0, 6)

def unclamped(x):
    return topi.nn.relu(x)

def gradient(x, dy):
    return te.compute(x.shape, lambda i: te.if_then_else(te.all(x[i] > 0, x[i] < 6), dy[i], 0.0))

def ungated(x, dy):
    return topi.identity(dy)

def rms_norm(x, weight, eps):
    return topi.nn.rms_norm(x, weight, [1], eps)
""" + DIES.format(length="x.shape[0].value")
LISTS = """
def relu6(x):
    return [min(max(value, 0), 6) for value in x]

def unclamped(x):
    return [max(value, 0) for value in x]

def gradient(x, dy):
    return [upstream if 0 < value < 6 else 0 for value, upstream in zip(x, dy)]

def ungated(x, dy):
    return dy

def rms_norm(x, weight, eps):
    sizes = [(sum(value**2 for value in row) / len(row) + eps) ** 0.5 for row in x]
    return [[v / size * w for v, w in zip(row, weight)] for row, size in zip(x, sizes)]
""" + DIES.format(length="len(x)")

SOURCES = {
    "c": (".c", NATIVE),
    "opencl": (".cl", NATIVE),
    "cuda": (".cu", NATIVE),
    "python": (".py", ARRAYS.format(module="numpy")),
    "torch": (".py", ARRAYS.format(module="torch")),
    "jax": (".py", ARRAYS.format(module="jax.numpy")),
    "paddle": (".py", ARRAYS.format(module="paddle")),
    "triton": (".py", TRITON),
    "tvm": (".py", TVM),
    "lists": (".py", LISTS),
}
FRAMEWORKS = ("torch", "jax", "paddle", "triton", "tvm")
ENVIRONMENTS = [
    pytest.param("c", "host"),
    pytest.param("python", "host"),
    pytest.param("lists", "with_plugin"),
    pytest.param("opencl", "opencl", marks=pytest.mark.extras),
    pytest.param("cuda", "stand_in", marks=pytest.mark.extras),
    *(pytest.param(name, "host", marks=pytest.mark.extras) for name in FRAMEWORKS),
    *(pytest.param(name, "gpu", marks=pytest.mark.gpu) for name in ("cuda", "triton", "torch")),
]


def test_no_back_end_is_left_out():
    assert {environment.values[0] for environment in ENVIRONMENTS} >= set(BUILT_IN)


@pytest.mark.parametrize(("backend", "environment"), ENVIRONMENTS)
def test_a_back_end_conforms(tmp_path, request, backend, environment):
    if backend in BUILT_IN:
        need(backend)
    suffix, source = SOURCES[backend]
    files = {f"k{suffix}": source, f"broken{suffix}": "\n\nthis is not a program;\n"}
    relu6 = {"op": "relu6", "inputs": [{"x": "uniform(-9, 20)"}], "shapes": [[33]]}
    forward = relu6 | {"directions": ["forward"]}
    kernels = {
        "right": relu6 | {"backward": "gradient", "shapes": [[0], [1], [33]]},
        "dims-and-attrs": {
            "op": "rms_norm",
            "inputs": ["normal"],
            "shapes": [[3, 5]],
            "attrs": {"eps": [1e-5, 0.5]},
            "directions": ["forward"],
        },
        "wrong-value": forward | {"entry": "unclamped"},
        "wrong-gradient": relu6 | {"backward": "ungated", "directions": ["backward"]},
        "dies": forward | {"entry": "dies_at_17", "shapes": [[3], [17], [33]]},
        "no-entry": forward | {"entry": "relu7"},
        "broken": forward | {"source": f"broken{suffix}"},
    }
    env = request.getfixturevalue(environment)
    defaults = {"backend": backend, "source": f"k{suffix}"}
    results = run_kernels(tmp_path, env, kernels, files, **defaults)

    assert {each["backend"] for each in results["right"]} == {backend}
    if environment == "gpu":
        assert "cuda:0" in {each["device"] for each in results["right"]}
    assert {each["direction"] for each in results["right"]} == {"forward", "backward"}
    for name in ("right", "dims-and-attrs"):
        assert statuses(results[name]) == {"pass"}, [each.get("message") for each in results[name]]
    assert verdicts(results["wrong-value"]) == {("fail", "value")}
    assert verdicts(results["wrong-gradient"]) == {("fail", "gradient")}
    by_size = {(each["shape"][0], each["status"]) for each in results["dies"]}
    assert by_size == {(3, "pass"), (17, "crash"), (33, "pass")}
    missing = message_of(results["no-entry"], "error", "build")
    assert "`relu7`" in missing
    assert "unclamped" in missing
    assert f"broken{suffix}" in message_of(results["broken"], "error", "build")
