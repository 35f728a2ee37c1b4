"""OpenCL, NVRTC and nvcc build again when what they read changes, or their cache is damaged."""

import shutil
import subprocess

import pytest

from tests.native_trees import statuses_of
from tests.suite_files import write_suite
from tests.support import run_suite, write_files

pytestmark = pytest.mark.extras
needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="optional: nvcc is not installed")

CHECKED = '#include "top.h"\n#if TOP != 6\n#error the new header\n#endif\n'
OPENCL = """
    kernel void relu6(global const float *x, global float *y, long n) {
        long i = get_global_id(0);
        if (i < n) y[i] = x[i] < 0 ? 0 : x[i] > TOP ? TOP : x[i];
    }
"""
CUDA = 'extern "C" __global__ void relu6(const float *x, float *y, int64_t n) {}\n'
HOST = 'extern "C" void relu6(const float *x, float *y, int64_t n) {}\n'
ONE_CASE = {"shapes": [[99]], "inputs": ["wide"], "layouts": ["contiguous"]}


def run(folder, env):
    env = env | {"ORCHESTRATE_CACHE": str(folder / "cache")}
    return statuses_of(run_suite(folder, "suite.toml", "-j", "1", env=env))


@pytest.mark.parametrize(
    ("machine", "source", "text", "keys"),
    [
        pytest.param("opencl", "k.cl", OPENCL, {}, id="opencl"),
        pytest.param("no_gpu", "k.cu", CUDA, {}, id="nvrtc"),
        pytest.param("no_gpu", "k.cu", HOST, {"compiler": "nvcc"}, id="nvcc", marks=needs_nvcc),
    ],
)
def test_a_changed_or_an_earlier_header_is_read(tmp_path, request, machine, source, text, keys):
    env = request.getfixturevalue(machine)
    kernels = {
        "edited": {"flags": [f"-I{tmp_path}/edited"]},
        "shadowed": {"include_dirs": [f"{tmp_path}/first", f"{tmp_path}/second"]},
    }
    headers = {f"{folder}/top.h": '#include "deep/top.inc"\n' for folder in ("edited", "second")}
    headers |= {f"{folder}/deep/top.inc": "#define TOP 6\n" for folder in ("edited", "second")}
    write_files(tmp_path, {source: CHECKED + text, **headers})
    write_suite(tmp_path, kernels, source=source, **ONE_CASE, **keys)
    assert set(run(tmp_path, env).values()) == {"pass" if machine == "opencl" else "built"}
    write_files(tmp_path, dict.fromkeys(("edited/deep/top.inc", "first/top.h"), "#define TOP 7\n"))
    assert ["the new header" in said for said in run(tmp_path, env).values()] == [True, True]


@pytest.mark.parametrize(
    ("machine", "source", "text", "products"),
    [
        pytest.param("opencl", "k.cl", OPENCL, ["*.so", "*.bc"], id="opencl"),
        pytest.param("no_gpu", "k.cu", CUDA, ["*.ptx", "*.json"], id="nvrtc"),
    ],
)
def test_products_that_are_cut_short_are_made_again(
    tmp_path, request, machine, source, text, products
):
    env = request.getfixturevalue(machine)
    write_files(tmp_path, {source: f"#define TOP 6\n{text}"})
    write_suite(tmp_path, {"k": {"source": source}}, **ONE_CASE)
    expected = {"k": "pass" if machine == "opencl" else "built"}
    assert run(tmp_path, env) == expected
    for pattern in products:
        for path in (tmp_path / "cache").rglob(pattern):
            path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
        assert run(tmp_path, env) == expected


@needs_nvcc
def test_nvcc_links_a_library_by_its_soname_and_takes_no_entry_from_it(tmp_path, no_gpu):
    calling = 'extern "C" void old(void);\n' + HOST.replace("{}", "{ old(); }")
    write_files(tmp_path, {"old.c": "void old(void) {}\n", "k.cu": calling})
    command = ["cc", "-shared", "-fPIC", "old.c", "-Wl,-soname,libold.so.1", "-o", "libold.so"]
    subprocess.run(command, cwd=tmp_path, check=True)
    linked = {"source": "k.cu", "compiler": "nvcc", "libraries": ["libold.so"]}
    kernels = {
        "linked": linked,
        "its-entry": linked | {"entry": "old"},
        "nvcc-source": {"source": "libold.so", "compiler": "nvcc"},
        "nvrtc-source": {"source": "libold.so"},
    }
    write_suite(tmp_path, kernels, backend="cuda", **ONE_CASE)
    found = run(tmp_path, no_gpu)
    assert found["linked"] == "built"
    assert 'no extern "C" host function `old`' in found["its-entry"]
    assert "name it in `libraries`" in found["nvcc-source"]
    assert "name it in `libraries`" in found["nvrtc-source"]


def test_a_named_nvcc_that_is_missing_makes_the_run_incomplete(tmp_path, no_gpu):
    write_files(tmp_path, {"k.cu": HOST, "k.py": "def relu6(x):\n    return x.clip(0, 6)\n"})
    kernels = {"k": {"source": "k.cu", "compiler": "nvcc-99"}, "other": {"source": "k.py"}}
    finished = run_suite(tmp_path, write_suite(tmp_path, kernels, **ONE_CASE), env=no_gpu)
    assert (finished.status, finished.statuses) == (3, {"pass", "skip"})
    assert "there is no `nvcc-99`" in finished.text
