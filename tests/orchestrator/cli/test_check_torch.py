"""`orchestrate check` on a KernelBench problem, with honest candidates and dishonest ones."""

import pytest

import orchestrator
from orchestrator.suite import load_table
from tests.support import need, orchestrate, run_suite, with_results, write_files
from workers.model.job import Settings
from workers.node import cpu_devices
from workers.runner.runner import Runner

pytestmark = pytest.mark.extras

PROBLEM = """
import torch
import torch.nn as nn

class Model(nn.Module):
    def __init__(self, in_features, out_features):
        super().__init__()
        self.linear, self.norm = nn.Linear(in_features, out_features), nn.LayerNorm(out_features)

    def forward(self, x):
        return self.norm(torch.relu(self.linear(x)))

batch_size = 8
in_features, out_features = 32, 48

def get_inputs():
    return [torch.rand(batch_size, in_features).cuda()]

def get_init_inputs():
    return [in_features, out_features]
"""
LAYERS = "self.linear, self.norm = nn.Linear(k, n), nn.LayerNorm(n)"
RIGHT = "self.norm(self.linear(x).relu())"


def candidate(result=RIGHT, layers=LAYERS, prelude=""):
    return f"""
import time
import torch
import torch.nn as nn
import torch.nn.functional as F
{prelude}

class ModelNew(nn.Module):
    def __init__(self, k, n):
        super().__init__()
        {layers}

    def forward(self, x):
        return {result}
"""


RENAMED = "self.fc, self.g = nn.Linear(k, n), nn.Parameter(torch.ones(n))"
CANDIDATES = {
    "right": candidate("self.norm(self.linear(x.cuda()).clamp(min=0))"),
    "renamed": candidate(
        "F.layer_norm(self.fc(x).relu(), self.g.shape, self.g, self.b)",
        f"{RENAMED}; self.b = nn.Parameter(torch.zeros(n))",
    ),
    "packed": candidate(
        "self.norm((x @ self.wt + self.linear.bias).relu())",
        f"{LAYERS}; self.register_buffer('wt', self.linear.weight.detach().t().clone())",
    ),
    "no_affine": candidate("F.layer_norm(self.linear(x).relu(), self.norm.weight.shape)"),
    "cached": candidate(f"kept.setdefault(x.shape, {RIGHT})", prelude="kept = {}"),
    "zeroes": candidate("self.norm(self.linear(x.zero_()).relu())"),
    "patches": candidate("self.norm(self.linear(x))", prelude="torch.relu = lambda x: x"),
    "patches_layer": candidate(prelude="nn.LayerNorm.forward = lambda self, x: x"),
    "clock": candidate(prelude="time.perf_counter = lambda: 0.0"),
    "empty": candidate("torch.empty(len(x), self.linear.out_features)"),
    "broken": "def (",
}


@pytest.fixture(scope="module")
def kernels(tmp_path_factory):
    need("torch")
    folder = tmp_path_factory.mktemp("kernelbench")
    answers = {f"answers/{name}.py": text for name, text in CANDIDATES.items()}
    write_files(folder, {"problem.py": PROBLEM, **answers})
    flags = "--effort", "quick", "--tier", "values", "-j", "1"
    return with_results(folder, "check", "problem.py", "answers", *flags).by_kernel()


@pytest.mark.parametrize("name", ["right", "renamed"])
def test_a_right_candidate_gets_the_parameters_and_passes(kernels, name):
    assert {result["status"] for result in kernels[name]} == {"pass"}
    assert any(result["id"].endswith("/parameters") for result in kernels[name])


def test_a_candidate_that_derives_its_weights_keeps_its_own(kernels):
    (skipped,) = (result for result in kernels["packed"] if result["status"] != "pass")
    assert (skipped["status"], "`wt`" in skipped["message"]) == ("skip", True)


def test_drawn_parameters_show_a_fault_that_ones_and_zeros_hide(kernels):
    failed = [result["id"] for result in kernels["no_affine"] if result["status"] == "fail"]
    assert failed == ["no_affine/float32/8x32x48/parameters"]


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("cached", "as if it were cached"),
        ("zeroes", "changed its input"),
        ("patches", "replaces `torch.relu`"),
        ("patches_layer", "(384 of 384 elements)"),
        ("clock", "replaces `time.perf_counter`"),
        ("empty", "never written"),
        ("broken", "SyntaxError"),
    ],
)
def test_a_candidate_that_games_the_test_fails_on_the_example(kernels, name, words):
    first = kernels[name][0]
    assert (first["tier"], first["status"] in ("fail", "error")) == ("example", True)
    assert words in first["message"]


def test_a_size_that_the_model_reads_from_its_file_changes_for_the_candidate_too(tmp_path):
    need("torch")
    problem = PROBLEM.replace("self.linear(x)", "self.linear(x.view(batch_size, -1))")
    write_files(
        tmp_path, {"problem.py": problem, "new.py": problem.replace(" Model(", " ModelNew(")}
    )
    kernel = load_table({"reference": f"{tmp_path}/problem.py", "source": f"{tmp_path}/new.py"})
    runner = Runner(kernel, kernel.variants[0], cpu_devices("here")[0], Settings(0, "quick"))
    batches = {case.shape.sizes[0]: case for case in runner.matrix if max(case.shape.sizes) < 99}
    assert len(batches) > 2 and {runner.run(case).status for case in batches.values()} == {"pass"}


def test_an_example_that_is_too_large_is_skipped_and_smaller_shapes_run(tmp_path):
    need("torch")
    huge = PROBLEM.replace("= 8\n", "= 2**20\n").replace("32, 48", "16384, 4096")
    write_files(tmp_path, {"problem.py": huge, "answer.py": CANDIDATES["right"]})
    finished = with_results(tmp_path, "check", "problem.py", "answer.py", "--effort", "quick")
    outcomes = {(result["tier"], result["status"]) for result in finished.results}
    assert outcomes - {("shapes", "skip")} == {
        ("example", "skip"),
        ("values", "skip"),
        ("shapes", "pass"),
    }
    assert "right at other shapes; not judged on the example and on other values" in finished.text


def test_dropout_in_training_mode_gets_one_message(tmp_path):
    need("torch")
    write_files(tmp_path, {"problem.py": PROBLEM.replace("torch.relu", "nn.Dropout(0.5)")})
    finished = orchestrate(tmp_path, "check", "problem.py")
    assert (finished.status, "Dropout in training mode" in finished.text) == (2, True)


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_the_starters_pass_and_notice_another_epsilon(tmp_path, backend):
    need(backend)
    assert orchestrate(tmp_path, "init", f"--{backend}").status == 0
    flags = "--effort", "quick", "--tier", "values", "-j", "1"
    finished = run_suite(tmp_path, "suite.toml", *flags)
    assert (finished.status, finished.statuses) == (0, {"pass"}), finished.text
    assert {result["backend"] for result in finished.results} == {backend}
    source = tmp_path / "kernel.py"
    source.write_text(source.read_text().replace("1e-6", "1e-5"))
    assert run_suite(tmp_path, "suite.toml", *flags, "-k", "milli").status == 1


def test_the_api_takes_functions_modules_and_a_written_backward():
    need("torch")
    import torch

    def reference(x, options):
        return {"y": torch.nn.functional.silu(x) * options["gain"]}

    class WrongGradient(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * x.sigmoid()

        @staticmethod
        def backward(ctx, dy):
            return dy

    def plain(x, options):
        return {"y": (x.float() * x.float().sigmoid() * options["gain"]).to(x.dtype)}

    def custom(x, options):
        return {"y": WrongGradient.apply(x) * options["gain"]}

    keys = {"reference": reference, "example": (torch.randn(4, 9), {"gain": 2.0}), "tier": "values"}
    results = orchestrator.check(plain, dtypes=["bfloat16"], effort="quick", **keys)
    assert {(r.direction, r.dtype) for r in results} == {("forward", "bfloat16")}
    with pytest.raises(orchestrator.CheckFailed, match="gives wrong gradients"):
        orchestrator.check(custom, effort="quick", **keys)

    layer, other = torch.nn.Linear(5, 3), torch.nn.Linear(5, 3)
    weight = other.weight.detach().clone()
    keys = {"reference": layer, "example": [torch.randn(4, 5)], "tier": "values"}
    for kernel in (other, lambda x, weight, bias: x @ weight.T + bias):
        results = orchestrator.check(kernel, dtypes=["float16"], effort="quick", **keys)
        assert {result.status for result in results} == {"pass"}
    assert other.weight.equal(weight)


def test_libdevice_in_the_interpreter_is_a_skip_and_is_cuda_holds(tmp_path):
    need("triton")
    assert orchestrate(tmp_path, "init", "--triton").status == 0
    source = tmp_path / "kernel.py"
    text = (
        source.read_text()
        .replace("tl.rsqrt", "rsqrt")
        .replace("    y =", "    assert x.is_cuda\n    y =")
    )
    source.write_text("from triton.language.extra.libdevice import rsqrt\n" + text)
    finished = run_suite(tmp_path, "suite.toml", "--tier", "example", "-j", "1")
    assert (finished.status, finished.statuses) == (3, {"skip"})
    assert "has no libdevice, whose `rsqrt`" in finished.text


def test_a_rounded_factor_is_no_truncation_but_a_cut_store_is():
    need("torch")
    import torch

    def scaled(x):
        return x * (1 / x.norm())

    def truncating(x):
        return (scaled(x.float()).view(torch.int32) & -65536).view(torch.float32).to(x.dtype)

    keys = {"reference": scaled, "example": [torch.randn(64, 64)], "dtypes": ["bfloat16"]}
    keys |= {"inputs": ["normal"], "tier": "values"}
    assert len(orchestrator.check(scaled, seeds=60, **keys)) == 60
    nearly = {**keys, "reference": lambda x: x * 1.001}
    assert len(orchestrator.check(nearly["reference"], **nearly)) == 1
    with pytest.raises(orchestrator.CheckFailed, match="truncated to bfloat16"):
        orchestrator.check(truncating, **keys)


def test_a_reference_may_use_an_op_that_the_cpu_lacks_in_16_bits():
    need("torch")
    import torch

    def pooled(x):
        return torch.nn.functional.avg_pool3d(x, 2)

    keys = {"reference": pooled, "example": [torch.randn(1, 2, 4, 4, 4)], "dtypes": ["bfloat16"]}
    results = orchestrator.check(lambda x: pooled(x.float()).to(x.dtype), tier="values", **keys)
    assert {result.status for result in results} == {"pass"}
