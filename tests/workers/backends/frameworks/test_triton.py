import os

import pytest

from tests.support import SUITES, need, run_suite
from tests.workers.backends.frameworks.running import run_kernels

pytestmark = pytest.mark.extras

SOURCE = """
import torch
import triton
import triton.language as tl

@triton.jit
def negate(x, y, n, BLOCK: tl.constexpr, FAULT: tl.constexpr = ""):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + at, at < n + (FAULT == "reads"))
    while FAULT == "hangs":
        values += 1
    tl.store(y + at, -values, at < n + (FAULT == "writes") - (FAULT == "tail"))

def neg(x, fault="", block=64):
    x = x.contiguous()
    y = torch.empty_like(x)
    negate[(triton.cdiv(x.numel(), block),)](x, y, x.numel(), block, fault)
    return y

configs = [triton.Config({"BLOCK": block}) for block in (32, 64)]
tuned = triton.autotune(configs, key=["n"])(negate)

def autotuned(x):
    y = x.clone()  # Autograd takes this for the whole op.
    tuned[lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)](x, y, x.numel())
    return y

class OverrunsInBackward(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: neg(x))
    backward = staticmethod(lambda ctx, dy: neg(dy, "writes"))

overruns_in_backward = OverrunsInBackward.apply

def from_a_product(x):
    y = x * 0
    negate[(2,)](x, y, x.numel(), 64, "writes")
    return y

@triton.jit
def negate_in_turn(x, y, n):
    for at in range(n):
        tl.store(y + at, -tl.load(x + at))

def persistent(x):
    y = torch.empty_like(x)
    negate_in_turn[(1,)](x, y, x.numel())
    return y

def beside_its_output(x):
    y = torch.zeros(x.shape)
    y.as_strided([1], [1], y.storage_offset() + y.numel()).fill_(1)
    return y.copy_(-x)
"""
SUITE = """
op = "neg"
inputs = ["normal"]
layouts = ["contiguous"]

[[kernel]]
name = "autotuned"
entry = "autotuned"
shapes = [[70]]
dtypes = ["float32", "bfloat16"]

[[kernel]]
name = "generated"
directions = ["forward"]
where = ["n in (61, 8191)"]

[[kernel]]
name = "persistent"
entry = "persistent"
directions = ["forward"]
where = ["n in (61, 8191)"]

[[kernel]]
name = "product"
entry = "from_a_product"
directions = ["forward"]
shapes = [[70]]

[[kernel]]
name = "named"
directions = ["forward"]
shapes = [[8191]]

[[kernel]]
name = "backward"
entry = "overruns_in_backward"
shapes = [[70], [71]]

[[kernel]]
name = "margin"
entry = "beside_its_output"
directions = ["forward"]
shapes = [[70]]
"""
FAULT = """
[[kernel]]
name = "{name}"
kwargs = {{ fault = "{fault}" }}
directions = ["forward"]
shapes = [[70]]
"""
SUITE += "".join(FAULT.format(name=fault, fault=fault) for fault in ("reads", "writes", "tail"))
SUITE += FAULT.format(name="declared", fault="reads") + "overread = 4\n"
SUITE += FAULT.format(name="hangs", fault="hangs") + "timeout = 2\n"


@pytest.fixture(scope="module")
def kernels(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        return run_kernels(tmp_path_factory.mktemp("triton"), "triton", SUITE, SOURCE)


def test_an_autotuned_kernel_runs_with_no_gpu(kernels):
    results = kernels["autotuned"].only("float32").results
    assert {(r["direction"], r["status"]) for r in results} == {
        ("forward", "pass"),
        ("backward", "skip"),
    }


def test_torch_calls_around_a_kernel_are_not_taken_for_its_gradient(kernels):
    outcome = kernels["autotuned"].only("float32", "backward")
    assert outcome.statuses == {"skip"}
    assert "torch.autograd.Function" in outcome.messages


def test_a_dtype_that_the_interpreter_gets_wrong_is_a_skip(kernels):
    outcome = kernels["autotuned"].only("bfloat16")
    assert outcome.statuses == {"skip"}
    assert "interpreter" in outcome.messages


def test_a_large_grid_is_interpreted_only_if_the_suite_names_its_shape(kernels):
    assert kernels["generated"].only("61").statuses == {"pass"}
    assert kernels["generated"].only("8191").statuses == {"skip"}
    assert kernels["named"].statuses == {"pass"}


def test_a_long_loop_in_a_small_grid_is_not_interpreted_either(kernels):
    assert kernels["persistent"].only("61").statuses == {"pass"}
    assert kernels["persistent"].only("8191").statuses == {"skip"}


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("reads", "read 1 element past the end of the [70] input"),
        ("writes", "wrote 1 element past the end of the [70] tensor from `empty_like`"),
        ("backward", "wrote 1 element past the end of the [71] tensor from `empty_like`"),
        ("margin", "wrote 1 element past the end of the [70] tensor from `zeros`"),
        ("product", "wrote 1 element past the end of the [70] tensor from `mul`"),
        ("tail", "y[69]"),
    ],
)
def test_a_wrong_mask_is_a_fault_of_memory(kernels, name, words):
    assert kernels[name].checks == {"memory"}
    assert words in kernels[name].messages


def test_a_declared_overread_is_allowed(kernels):
    assert kernels["declared"].statuses == {"pass"}


def test_a_program_that_never_ends_times_out(kernels):
    assert kernels["hangs"].statuses == {"timeout"}


def test_the_bundled_suite_passes_and_is_labelled_as_interpreted(tmp_path):
    need("triton")
    env = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    finished = run_suite(tmp_path, SUITES / "triton.toml", "--dtype", "float16", env=env)
    assert (finished.status, finished.not_passed) == (0, []), finished.text
    assert len({result["op"] for result in finished.with_status("pass")}) == 7
    assert "interpreted" in finished.text
