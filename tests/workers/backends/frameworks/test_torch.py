import pytest

from tests.workers.backends.frameworks.running import run_kernels

pytestmark = pytest.mark.extras

SOURCE = """
import time
import torch

def ignores_strides(x):
    return torch.relu(x.as_strided(x.shape, torch.empty(x.shape).stride()))

class HalfSlope(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(y := x.exp())
        return y

    @staticmethod
    def backward(ctx, dy):
        return dy * ctx.saved_tensors[0] / 2

half_slope = HalfSlope.apply

def untracked(x):
    return x.detach().exp()

library = torch.library.Library("tests", "DEF")
library.define("extension(Tensor x) -> Tensor")
library.impl("extension", untracked, "CPU")
extension = torch.ops.tests.extension
custom_op = torch.library.custom_op(
    "tests::custom", untracked, mutates_args=(), schema="(Tensor x) -> Tensor"
)

class ForwardOnly(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.exp())

forward_only = ForwardOnly.apply

def scaled(x, gain, STEP):
    return torch.relu(x) * gain * STEP

def ignores_seed(rate):
    return torch.poisson(rate, torch.Generator().manual_seed(1))

def own_generator(rate, seed, offset):
    return torch.poisson(rate, torch.Generator().manual_seed(hash((seed, offset)) % 2**32))

def miscast(x):
    return x.long().softmax(-1)

def misspelt(x):
    return x & x

def unfinished(x):
    raise NotImplementedError("later")

def as_numpy(x):
    return x.numpy()

torch._dynamo.config.recompile_limit = 1

def right_only_if_compiled(x):
    return torch.relu(x) + (0 if torch.compiler.is_compiling() else 1)

def slow_compiler(graph, inputs):
    time.sleep(4)
    return graph

slow_to_compile = torch.compile(lambda x: torch.relu(x), backend=slow_compiler)

def hangs_once_compiled(x):
    slow_to_compile(x)
    time.sleep(600)
"""
SUITE = """
op = "relu"
shapes = [[5, 7]]
inputs = ["normal"]
layouts = ["contiguous"]

[[kernel]]
name = "module"
op = "softmax"
entry = "torch.nn.functional:softmax"
kwargs = { dim = -1 }
dtypes = ["bfloat16", "float32"]
layouts = ["contiguous", "offset", "transposed", "stepped", "broadcast"]

[[kernel]]
name = "float8"
op = "cast"
entry = "torch:clone"
dtypes = ["float8_e4m3fn", "float8_e5m2"]
inputs = ["wide"]

[[kernel]]
name = "lacking"
op = "tanh"
entry = "torch:tanh"
dtypes = ["float8_e5m2"]

[[kernel]]
name = "ignores_strides"
entry = "ignores_strides"
directions = ["forward"]
layouts = ["contiguous", "transposed"]

[[kernel]]
name = "half_slope"
op = "exp"
entry = "half_slope"

[[kernel]]
name = "untracked"
op = "exp"
entry = "untracked"

[[kernel]]
name = "untracked-asked"
op = "exp"
entry = "untracked"
directions = ["backward"]

[[kernel]]
name = "extension"
op = "exp"
entry = "extension"

[[kernel]]
name = "custom_op"
op = "exp"
entry = "custom_op"

[[kernel]]
name = "forward_only"
op = "exp"
entry = "forward_only"

[[kernel]]
name = "extension-asked"
op = "exp"
entry = "extension"
directions = ["backward"]

[[kernel]]
name = "inplace"
entry = "torch:relu_"
inplace = { y = "x" }

[[kernel]]
name = "inplace-undeclared"
entry = "torch:relu_"
directions = ["forward"]

[[kernel]]
name = "keywords"
entry = "scaled"
kwargs = { gain = 0.25 }
tune = { STEP = [4, 8] }

[[kernel]]
name = "library-sampler"
op = "poisson"
entry = "torch:poisson"
shapes = [[4096]]

[[kernel]]
name = "own_generator"
op = "poisson"
entry = "own_generator"
shapes = [[4096]]

[[kernel]]
name = "ignores_seed"
op = "poisson"
entry = "ignores_seed"
shapes = [[4096]]

[[kernel]]
name = "unfinished"
entry = "unfinished"

[[kernel]]
name = "miscast"
entry = "miscast"

[[kernel]]
name = "misspelt"
entry = "misspelt"

[[kernel]]
name = "as_numpy"
entry = "as_numpy"
directions = ["forward"]
"""
COMPILED = """
op = "relu"
shapes = [[5]]
inputs = ["normal"]
layouts = ["contiguous"]
directions = ["forward"]

[[kernel]]
name = "modes"
entry = "right_only_if_compiled"
modes = ["eager", "compiled"]
shapes = [[2], [3]]

[[kernel]]
name = "slow"
entry = "slow_to_compile"
timeout = 2

[[kernel]]
name = "hangs"
entry = "hangs_once_compiled"
timeout = 2
"""


@pytest.fixture(scope="module")
def kernels(tmp_path_factory):
    source = SOURCE.partition("torch._dynamo")[0]
    return run_kernels(tmp_path_factory.mktemp("torch"), "torch", SUITE, source)


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    return run_kernels(tmp_path_factory.mktemp("compiled"), "torch", COMPILED, SOURCE)


def test_an_installed_function_passes_in_both_directions_and_every_layout(kernels):
    for layout in ("offset", "transposed", "stepped", "broadcast"):
        outcome = kernels["module"].only("bfloat16", layout)
        assert outcome.statuses == {"pass"}
        assert outcome.directions == {"forward", "backward"}


def test_strides_reach_the_kernel(kernels):
    statuses = [result["status"] for result in kernels["ignores_strides"].results]
    assert sorted(statuses) == ["fail", "pass"]
    assert kernels["ignores_strides"].only("transposed").statuses == {"fail"}


def test_float8_travels_both_ways(kernels):
    assert kernels["float8"].statuses == {"pass"}


def test_a_dtype_that_torch_has_no_kernel_for_is_a_skip(kernels):
    assert kernels["lacking"].statuses == {"skip"}
    assert "Float8_e5m2" in kernels["lacking"].messages


@pytest.mark.parametrize("name", ["unfinished", "miscast", "misspelt"])
def test_a_mistake_of_the_entry_is_not_taken_for_a_missing_dtype(kernels, name):
    assert kernels[name].statuses == {"error"}


def test_a_wrong_custom_gradient_fails_backward_only(kernels):
    assert kernels["half_slope"].checks == {"gradient"}
    assert kernels["half_slope"].statuses == {"pass", "fail"}


def test_no_gradient_is_a_skip_unless_the_suite_asks_for_it(kernels):
    assert kernels["untracked"].only("backward").statuses == {"skip"}
    assert kernels["untracked-asked"].statuses == {"error"}
    assert "autograd does not track" in kernels["untracked-asked"].messages


@pytest.mark.parametrize("name", ["extension", "custom_op", "forward_only"])
def test_an_op_without_a_derivative_is_judged_forward_only(kernels, name):
    assert {(r["direction"], r["status"]) for r in kernels[name].results} == {
        ("forward", "pass"),
        ("backward", "skip"),
    }
    assert "autodiff has no rule for it" in kernels[name].messages


def test_the_zeros_that_torch_makes_up_fail_if_the_suite_asks_for_a_gradient(kernels):
    assert kernels["extension-asked"].checks == {"gradient"}


def test_writing_to_an_input_must_be_declared(kernels):
    assert kernels["inplace"].statuses == {"pass"}
    assert kernels["inplace"].directions == {"forward", "backward"}
    assert kernels["inplace-undeclared"].checks == {"memory"}


def test_constants_and_tuning_parameters_arrive_by_keyword(kernels):
    assert kernels["keywords"].statuses == {"pass"}


def test_a_sampler_is_seeded_whether_or_not_it_takes_the_seed(kernels):
    assert kernels["library-sampler"].statuses == {"pass"}
    assert kernels["own_generator"].statuses == {"pass"}
    assert kernels["ignores_seed"].checks == {"distribution"}


def test_a_result_that_is_no_tensor_is_named(kernels):
    assert kernels["as_numpy"].statuses == {"error"}
    assert "numpy.ndarray, not a torch.Tensor" in kernels["as_numpy"].messages


def test_compiled_never_falls_back_to_eager_past_torchs_limit_of_shapes(compiled):
    by_id = {result["id"]: result["status"] for result in compiled["modes"].results}
    assert len(by_id) == 4
    assert all((status == "pass") == ("/compiled/" in name) for name, status in by_id.items())


def test_compiling_does_not_count_against_the_deadline_but_a_hang_after_it_does(compiled):
    assert compiled["slow"].statuses == {"pass"}
    assert compiled["hangs"].statuses == {"timeout"}
