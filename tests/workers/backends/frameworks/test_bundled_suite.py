"""The faults that suites/frameworks.toml records are in the installed releases."""

import shutil
import subprocess
import sys

import pytest

from tests.support import SUITES, need, run_suite
from tests.workers.backends.frameworks.running import run_kernels

pytestmark = pytest.mark.extras


@pytest.mark.parametrize("backend", ["torch", "jax", "paddle", "tvm"])
def test_every_example_of_a_known_fault_fails(tmp_path, backend):
    need(backend)
    flags = ("--backend", backend, "-k", "*/example=*", "-j", "1")
    finished = run_suite(tmp_path, "frameworks", *flags)
    assert finished.status == 0, finished.text
    assert finished.statuses - {"pass"} == {"xfail"}


ON_A_CARD = """
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch_ops import FullPrecision, padded_scaled_matmul

def switches():
    cublas = torch.backends.cuda.matmul
    return torch.backends.cudnn.allow_tf32, cublas.allow_bf16_reduced_precision_reduction

class RequireOff(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        assert switches() == (False, False)
        return x.clone()

    @staticmethod
    def backward(context, dy):
        assert switches() == (False, False)
        return dy

def conv2d(*tensors, **attrs):
    assert switches() == (True, True)
    return FullPrecision.apply(lambda *a, **k: RequireOff.apply(F.conv2d(*a, **k)), attrs, *tensors)

class AsOnACard(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args, kwargs=None):
        if function is torch.ops.aten._scaled_mm.default:
            a, b = args[:2]
            assert a.is_contiguous() and b.T.is_contiguous() and args[2].numel() == 1
            assert b.shape[0] % 16 == b.shape[1] % 16 == 0
        return function(*args, **(kwargs or {}))

def scaled_matmul(*tensors):
    with AsOnACard():
        return padded_scaled_matmul(*tensors)
"""
WRAPPERS = """
inputs = ["normal"]

[[kernel]]
op = "conv2d"
where = ["o > 0", "c > 0"]

[[kernel]]
op = "scaled_matmul"
shapes = [[3, 5, 7], [1, 16, 32], [17, 33, 1]]
"""
JAX_PRODUCTS = """
import tomllib
from functools import partial
import jax, jax_ops

kernels = tomllib.load(open("../../frameworks/jax.toml", "rb"))["kernel"]
(kwargs,) = (each.get("kwargs", {}) for each in kernels if each["op"] == "matmul")
x = jax.numpy.ones((1, 1, 2, 2))
matmul, attention = partial(jax.numpy.matmul, **kwargs), partial(jax_ops.attention, causal=False)
for entry, inputs in ((matmul, [x, x]), (attention, [x, x, x])):
    both = jax.jit(lambda *inputs: (lambda y, back: (y, back(y)))(*jax.vjp(entry, *inputs)))
    print(both.lower(*inputs).as_text())
"""


def test_torchs_wrappers_for_a_card_are_right_and_meet_its_rules(tmp_path):
    shutil.copy(SUITES / "kernels/frameworks/torch_ops.py", tmp_path)
    kernels = run_kernels(tmp_path, "torch", WRAPPERS, ON_A_CARD, "--effort", "quick")
    for results in kernels.values():
        assert results.statuses - {"skip"} == {"pass"}, results
    assert "pass" in kernels["conv2d-torch"].only("backward").statuses


def test_no_product_of_jaxs_is_left_to_tf32():
    need("jax")
    command, folder = [sys.executable, "-B", "-c", JAX_PRODUCTS], SUITES / "kernels/frameworks"
    lines = subprocess.check_output(command, cwd=folder, text=True).splitlines()
    products = [line for line in lines if "dot_general" in line]
    assert len(products) >= 9 and [line for line in products if "HIGHEST" not in line] == []
