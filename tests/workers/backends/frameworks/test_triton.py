import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import SUITES, environment, need, orchestrate, run_suite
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

def only_on_a_gpu(x):
    return neg(x) if x.is_cuda else -x

def falls_back(x):
    return neg(x) if x.numel() >= 8 and x.dtype == torch.float32 else -x

def falls_back_or_hangs(x):
    return neg(x, "hangs") if x.numel() >= 8 else -x

def discards(x):
    neg(x)
    return -x

def overwrites(x):
    return neg(x).copy_(-x)

def empty_grid(x):
    y = -x
    negate[(0,)](x, y, x.numel(), 64)
    return y

def swallows(x):
    try:
        return neg(x, block=63)
    except Exception:
        return -x

def among_torch_calls(x):
    y = torch.zeros(2, *x.shape)
    y[1] = neg(neg(neg(x * 2))).double()
    return y.sum(0) / 2

def through_the_host(x):
    return torch.tensor(neg(x).tolist())

@torch.library.custom_op("ours::neg", mutates_args=["y"])
def neg_into(x: torch.Tensor, y: torch.Tensor) -> None:
    negate[(1,)](x, y, x.numel(), 64)

def as_custom_op(x):
    y = torch.empty_like(x)
    neg_into(x, y)
    return y

def in_place(x):
    negate[(1,)](x, x, x.numel(), 64)

def function(gradient):
    class Negate(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: neg(x))
        backward = staticmethod(lambda ctx, dy: gradient(dy))
    return Negate.apply

torch_backward, decoy_backward = function(torch.neg), function(discards)
wrong_torch_backward, kernel_backward = function(torch.abs), function(among_torch_calls)

def gradient_in_torch(x, dy):
    return -dy
"""
HEAD = 'op = "neg"\ninputs = ["normal"]\nlayouts = ["contiguous"]\n'
SUITE = f"""{HEAD}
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
name = "generated_discards"
entry = "discards"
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
WRAPPER = '[[kernel]]\nname = "{0}"\nentry = "{0}"\nshapes = [[0], [5], [9]]\n'
FORWARD = WRAPPER + 'directions = ["forward"]\n'
NEVER = ("only_on_a_gpu", "discards", "overwrites", "empty_grid", "swallows")
INDIRECT = {"among_torch_calls": 3, "through_the_host": 1, "as_custom_op": 1, "in_place": 1}
SUITE += "".join(map(FORWARD.format, (*NEVER, *INDIRECT))) + 'inplace = { y = "x" }\n'
SUITE += FORWARD.format("falls_back") + 'dtypes = ["float16", "float32"]\n'
SUITE += FORWARD.format("falls_back_or_hangs") + "timeout = 1\n"
SUITE += "".join(WRAPPER.format(f"{x}_backward") for x in ("torch", "wrong_torch", "kernel"))
SUITE += WRAPPER.format("decoy_backward") + 'directions = ["backward"]\n'
SUITE += WRAPPER.format("neg") + 'backward = "gradient_in_torch"\n'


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


def by_size(outcome, direction="forward"):
    results = (r for r in outcome.results if r["direction"] == direction)
    return {r["shape"][0]: (r["status"], r["launches"]) for r in results}


@pytest.mark.parametrize("name", NEVER)
def test_right_values_that_no_kernel_computed_fail(kernels, name):
    ends = [(r["status"], r.get("cause")) for r in kernels[name].results]
    assert ends[1:] == 2 * [("fail", "never_launched")]  # The first has nothing to compute.


def test_a_shape_that_is_too_slow_to_interpret_does_not_excuse_an_unused_kernel(kernels):
    assert kernels["generated_discards"].only("61").statuses == {"fail"}


@pytest.mark.parametrize(("name", "launches"), INDIRECT.items())
def test_a_kernel_counts_however_its_values_reach_the_output(kernels, name, launches):
    assert kernels[name].statuses == {"pass"}
    assert by_size(kernels[name])[9] == ("pass", launches)


def test_a_fallback_for_some_shapes_is_a_skip_and_for_a_whole_dtype_a_failure(kernels):
    some, whole = (by_size(kernels["falls_back"].only(each)) for each in ("float32", "float16"))
    assert some == {0: ("pass", 0), 5: ("skip", 0), 9: ("pass", 1)}
    assert whole == {0: ("skip", 0), 5: ("fail", 0), 9: ("fail", 0)}


def test_a_fallback_is_not_blamed_for_the_hang_of_another_shape(kernels):
    statuses = [result["status"] for result in kernels["falls_back_or_hangs"].results]
    assert statuses == ["pass", "skip", "timeout"]


def test_a_backward_with_no_kernel_never_passes_and_fails_if_it_is_asked_for_or_wrong(kernels):
    names = ("kernel_backward", "torch_backward", "wrong_torch_backward", "decoy_backward", "neg")
    ends = [by_size(kernels[name], "backward")[9] for name in names]
    assert ends == [("pass", 3), ("skip", 0), ("fail", 0), ("fail", 1), ("fail", 0)]
    assert kernels["wrong_torch_backward"].checks == {"gradient"}


def test_launches_are_stored(tmp_path):
    results = run_kernels(tmp_path, "triton", HEAD + FORWARD.format("falls_back"), SOURCE)
    orchestrate(tmp_path, "report", "--jsonl", "stored.jsonl")
    stored = map(json.loads, (tmp_path / "stored.jsonl").read_text().splitlines())
    assert list(stored) == results["falls_back"].results


def test_compiled_kernels_are_counted_and_take_any_constexpr(tmp_path):
    need("triton")
    script = Path(__file__).with_name("triton_without_a_card.py")
    env = environment() | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    ran = subprocess.run([sys.executable, script], env=env, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    assert json.loads(ran.stdout) == {
        "constexprs": ["pass", 2],
        "precompiled": ["pass", 1],
        "only_compiles": ["fail", 0],
        "discards": ["fail", 1],
        "deadline stopped while compiling": [True],
    }


def test_the_bundled_suite_passes_and_is_labelled_as_interpreted(tmp_path):
    need("triton")
    env = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    finished = run_suite(tmp_path, SUITES / "triton.toml", "--dtype", "float16", env=env)
    assert (finished.status, finished.not_passed) == (0, []), finished.text
    assert len({result["op"] for result in finished.with_status("pass")}) == 7
    assert "interpreted" in finished.text
