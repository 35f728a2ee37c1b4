"""`check` on definitions and their solutions, as a user runs it."""

import shutil
import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import pytest

from orchestrator.suite import load_table
from tests.definition_files import (
    NORM,
    PAGED_SUM,
    axes,
    code,
    solution,
    tensors,
    workload,
    write_json,
)
from tests.support import need, orchestrate, with_results
from workers.backends.torch.extensions import builds_cuda_extension

pytestmark = pytest.mark.extras

QUICK = ("--effort", "quick", "-j", "1")
NORMALISE = """
    def normalise(x, weight, eps):
        rstd = 1 / (x.float().square().sum(-1) / 32 + eps).sqrt()
        return (x.float() * weight.float() * rstd[:, None]).to(x.dtype), rstd
"""
RETURNS = {"destination_passing_style": False}


def writing(rows=":", eps="eps"):
    return f"""{NORMALISE}
    def run(x, weight, eps, y, rstd):
        y[{rows}], rstd[:] = (a[{rows}] if a.ndim > 1 else a for a in normalise(x, weight, {eps}))
    """


@pytest.fixture(scope="module")
def norm(tmp_path_factory):
    need("torch")
    folder, helper = tmp_path_factory.mktemp("norm"), code(NORMALISE)
    by_name = "def run(*given):\n    y, rstd = normalise(*given)\n    return dict(rstd=rstd, y=y)"
    package = {"lib/maths.py": helper, "main.py": f"from .lib.maths import normalise\n{by_name}"}
    nested = {"maths.py": helper, "src/k.py": "from maths import normalise as run"}
    solutions = {
        "writes": solution(NORM, writing()),
        "package": solution(NORM, package, **RETURNS),
        "nested": solution(NORM, nested, "src/k.py::run", languages=["pytorch"], **RETURNS),
        "four_rows": solution(NORM, writing(rows=":4")),
        "own_eps": solution(NORM, writing(eps="1e-5")),
        "other_style": solution(NORM, writing(), **RETURNS),
        "escapes": solution(NORM, {"main.py": helper, "../up.py": "x = 1"}),
        "other": solution(PAGED_SUM, writing()),
        "cut_short": '{"name": "any", "sources": [',
        "cuda": solution(NORM, {"k.cu": "// empty"}, "k.cu::run", language="cuda"),
    }
    lines = [
        workload("small", {"rows": 2}, eps=1e-5),
        workload("again", {"rows": 2}, eps=0.5),
        workload("large", {"rows": 4}, eps=1e-5),
    ]
    files = {f"all/{name}.json": each for name, each in solutions.items()}
    files |= {"all/far/away.json": solutions["other"], "all/config.json": {"seed": 1}}
    write_json(folder, files | {"norm.json": NORM, "w.jsonl": lines})
    done = with_results(folder, "check", "norm.json", "all", "--workloads", "w.jsonl", *QUICK)
    assert done.by_kernel().keys() == solutions.keys()
    return folder, done.by_kernel()


def failing(results):
    return [result for result in results if result["status"] == "fail"]


@pytest.mark.parametrize("name", ["writes", "package", "nested"])
def test_right_solutions_pass_on_every_workload_and_beyond(norm, name):
    results = norm[1][name]
    assert {result["status"] for result in results} == {"pass"}
    assert {result["tier"] for result in results} == {"example", "values", "shapes"}
    ids = {result["id"].split("/", 2)[2] for result in results if result["tier"] == "example"}
    assert ids >= {"2/workload=small", "2/eps=0.5/workload=again", "4/workload=large"}


def test_each_workload_has_its_own_scalars(norm):
    failed = failing(norm[1]["own_eps"])
    assert failed
    assert all("/eps=0.5" in result["id"] for result in failed)
    assert "example" in {result["tier"] for result in failed}


def test_unwritten_rows_fail_at_other_shapes_and_reproduce_alone(norm):
    folder, results = norm
    failed = failing(results["four_rows"])
    assert {result["tier"] for result in failed} == {"shapes"}
    orchestrate(folder, "repro", failed[0]["id"], "--save", "saved")
    alone = subprocess.run([sys.executable, "repro.py"], cwd=folder / "saved", capture_output=True)
    assert (alone.returncode, b"Traceback" in alone.stderr) == (1, False), alone


@pytest.mark.parametrize(
    ("name", "status", "message"),
    [
        ("other_style", "error", '"destination_passing_style": true'),
        ("escapes", "error", "escapes.json: sources[1].path: `../up.py` leaves"),
        ("other", "error", "other.json: definition: it is for `paged_sum`, not `norm_h32`"),
        ("cut_short", "error", "cut_short.json: invalid JSON"),
        ("cuda", "skip", "needs a CUDA GPU"),
    ],
)
def test_a_solution_that_cannot_run_says_why_and_stops_no_other(norm, name, status, message):
    results = norm[1][name]
    assert {result["status"] for result in results} <= {status, "skip"}
    assert any(each["status"] == status and message in each["message"] for each in results)


def test_a_lone_malformed_solution_is_a_usage_error(norm):
    done = orchestrate(norm[0], "check", "norm.json", "all/other.json", "--workloads", "w.jsonl")
    assert (done.status, done.text.count("\n")) == (2, 1), done.text


def test_a_cuda_solution_of_the_torch_binding_is_one_to_emulate(norm):
    cuda = solution(NORM, {"k.cu": "// empty"}, "k.cu::run", languages=["cuda_cpp"])
    write_json(norm[0], {"bound.json": cuda})
    named = {"reference": "norm.json", "workloads": "w.jsonl"}
    keys = {key: str(norm[0] / name) for key, name in named.items()}
    found = [
        load_table({**keys, "source": [str(norm[0] / n)]}) for n in ("bound.json", "all/cuda.json")
    ]
    assert list(map(builds_cuda_extension, found)) == [True, False]


def test_stored_indices_reach_the_kernel_and_other_shapes_get_valid_ones(tmp_path):
    need("torch")
    from safetensors.numpy import save_file

    data = {"indptr": np.int32([0, 1, 5]), "pages": np.int32([6, 0, 3, 3, 1])}
    (tmp_path / "set/blob").mkdir(parents=True)
    save_file(data, tmp_path / "set/blob/a.safetensors")
    stored = {
        key: {"type": "safetensors", "path": "./blob/a.safetensors", "tensor_key": key}
        for key in data
    }
    sizes = {"batch_size": 2, "num_pages": 7, "len_indptr": 3, "num_indices": 5}
    trace = {
        "definition": "paged_sum",
        "workload": workload("w", sizes, **stored),
        "solution": None,
    }
    kernel = code("""
        def run(q, cache, indptr, pages, out):
            assert 0 <= pages.min() and pages.max() < len(cache) and indptr[0] == 0
            rows = torch.arange(len(q)).repeat_interleave(indptr.diff())
            out[:] = q.index_add(0, rows, cache[pages]) + (pages.tolist() == [6, 0, 3, 3, 1])
        """)
    files = {"set/definitions/d.json": PAGED_SUM, "set/workloads/sums/w.jsonl": [trace]}
    write_json(tmp_path, files | {"marks.py": kernel})
    flags = "--workloads", "set/workloads/sums/w.jsonl", *QUICK
    done = with_results(tmp_path, "check", "set/definitions/d.json", "marks.py", *flags)
    statuses = {(result["tier"], result["status"]) for result in done.by_kernel()["marks"]}
    assert statuses == {("example", "fail"), ("values", "fail"), ("shapes", "pass")}


SCALE = {
    "name": "scale",
    "axes": axes(n=None, twice="2 * n"),
    "custom_inputs_entrypoint": "make",
    "inputs": tensors(x="float32 twice", factor="float32", count="int64 -"),
    "outputs": tensors(y="float32 twice"),
    "reference": code("""
        def make(axes, device):
            x = torch.randn(axes["twice"], device=device)
            return {"x": x, "factor": torch.tensor(3.0, device=device), "count": axes["twice"]}

        def run(x, factor, count):
            return x[:count].mul_(factor)
        """),
}
LOOP = "for (long i = 0; i < count; i++) ((float*)y.data_ptr())[i] = X[i] * *(float*)f.data_ptr();"
BINDINGS = {
    "tvm-ffi": """
        #include <tvm/ffi/container/tensor.h>
        #include <tvm/ffi/function.h>
        using Tensor = tvm::ffi::TensorView;
        #include "scale.h"
        TVM_FFI_DLL_EXPORT_TYPED_FUNC(run, run);
        """,
    "torch": """
        #include <torch/csrc/utils/pybind.h>
        using at::Tensor;
        #include "scale.h"
        PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("run", &run); }
        """,
}


@pytest.mark.parametrize("binding", BINDINGS)
def test_a_cpp_solution_is_built_by_its_binding_and_gets_custom_inputs(tmp_path, binding):
    need("torch")
    if not shutil.which("ninja") or not find_spec(binding.replace("-", "_")):
        pytest.skip(f"optional: ninja and {binding}")
    body = LOOP.replace("X", "((float*)x.data_ptr())")
    header = f"void run(Tensor x, Tensor f, int64_t count, Tensor y) {{ {body} }}"
    sources = {"main.cpp": BINDINGS[binding], "scale.h": header}
    spec = {"language": "cpp", "binding": binding}
    files = {
        "right.json": solution(SCALE, sources, "main.cpp::run", **spec),
        "broken.json": solution(SCALE, {"main.cpp": "int run("}, "main.cpp::run", **spec),
    }
    write_json(tmp_path, files | {"d.json": SCALE})
    results = with_results(tmp_path, "check", "d.json", *files, *QUICK).by_kernel()
    assert {result["status"] for result in results["right"]} == {"pass"}
    assert "main.cpp:1:" in results["broken"][0]["message"]
