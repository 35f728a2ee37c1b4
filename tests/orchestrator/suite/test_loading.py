"""What a suite means."""

import os

import pytest

from orchestrator.errors import UsageError
from orchestrator.suite import load_suites
from orchestrator.suite.paths import BUNDLED
from tests.support import write_files
from workers.cases.matrix import Matrix
from workers.cases.scope import case_scope, xfail_rules
from workers.model.case import Shape
from workers.model.device import Device
from workers.model.kernel import Buffer, GoldenValues, Launch, MemoryContract, Numerics, Tolerance


def dtypes_of(kernel):
    return [variant.dtype for variant in kernel.variants]


def test_op_and_source_are_enough(kernel):
    loaded = kernel()
    assert (loaded.name, loaded.backend, loaded.forward) == ("softmax-c", "c", Launch("softmax"))
    assert dtypes_of(loaded) == ["float32"]


@pytest.mark.parametrize(
    ("source", "text", "backend"),
    [
        ("a.cpp", "", "c"),
        ("a.so", "", "c"),
        ("liba.so.1", "", "c"),
        ("a.cu", "", "cuda"),
        ("a.cl", "", "opencl"),
        ("a.py", "import numpy", "python"),
        ("a.py", "import jax.numpy as jnp", "jax"),
        ("a.py", "import torch\nimport triton.language as tl", "triton"),
    ],
)
def test_the_source_shows_the_back_end(kernel, source, text, backend):
    assert kernel(source=source, files={source: text}).backend == backend


def test_an_installed_function_needs_no_source(load):
    (loaded,) = load('[[kernel]]\nop = "softmax"\nentry = "scipy.special:softmax"')
    assert (loaded.backend, loaded.forward.entry) == ("python", "scipy.special:softmax")


def test_an_array_entry_names_the_source_that_defines_it(load):
    suite = '[[kernel]]\nop = "softmax"\nsource = ["k.py", "g.py"]\nbackward = "grad"'
    (loaded,) = load(suite, {"g.py": "def grad(x, dy): ..."})
    assert (loaded.forward.entry, loaded.backward.entry) == ("k.py:softmax", "g.py:grad")


def test_an_array_function_takes_args_but_not_what_it_returns(kernel):
    assert kernel('args = ["x", -1]', source="k.py").forward.args == ("x", "-1")
    with pytest.raises(UsageError, match="unknown name `y`"):
        kernel('args = ["x", "y"]', source="k.py")


def test_the_contract_keys_reach_the_kernel(kernel):
    keys = """
        args = ["y", "x", "weight", "rstd", "int32(m)", "k", "float32(eps)", "null"]
        backward = { entry = "grad", args = ["dx", "dweight", "dy", "y", "rstd"] }
        buffers = { rstd = { shape = ["m"], dtype = "f32", init = "zero" } }
        inplace = { y = "x" }
        clobbers = ["dy"]
        accumulates = ["dweight"]
        overread = 16
        align = 32
        compute = "fp64"
        operands = "tf32"
        ulps = 2
        subnormals = "flush"
        finite = true
        rounding = "truncate"
        saturate = true
        domain = { x = [-10, inf] }
        tolerance = { rtol = 5e-3, atol = 0.1 }
        requires = "AVX2"
        timeout = 2
    """
    loaded = kernel(keys, op="rms_norm")
    assert loaded.buffers == {"rstd": Buffer(("m",), "float32", "zero")}
    assert loaded.memory == MemoryContract({"y": "x"}, ("dy",), ("dweight",), 16, 32)
    assert loaded.numerics == Numerics(
        compute="float64",
        operands="tf32",
        ulps=2,
        subnormals="flush",
        finite=True,
        rounding="toward_zero",
        saturate=True,
        domain={"x": (-10, float("inf"))},
        tolerance=Tolerance(5e-3, 0.1),
    )
    assert (loaded.requires, loaded.timeout) == (("avx2",), 2)


def test_named_axes_multiply_in_full(kernel):
    keys = """
        shapes = [["1..3", 4], "5x6"]
        attrs = { eps = [1, 0.5] }
        inputs = ["normal", { x = "normal(1, 0.3)" }]
        layouts = ["contiguous", "offset"]
        backward = "grad"
        directions = ["forward", "backward"]
        seeds = 3
    """
    loaded = kernel(keys, op="rms_norm")
    assert len(Matrix(loaded, loaded.variants[0], "standard")) == 4 * 2 * 2 * 2 * 2 * 3


@pytest.mark.parametrize(
    ("op", "written", "shape"),
    [
        ("matmul", "{ n = 4, m = 2, k = 3 }", Shape((2, 3, 4))),
        ("matmul", "{ a = [2, 3], b = [3, 4] }", Shape((2, 3, 4))),
        ("sum", "{ m = 2, k = 3, n = 4 }", Shape((2, 3, 4), attrs={"axis": 1})),
        ("add", "{ a = [3, 1], b = [4] }", Shape((3, 4), {"a": (3, 1), "b": (4,)})),
        ("add", "[]", Shape(())),
    ],
)
def test_forms_of_a_shape(kernel, op, written, shape):
    assert kernel(f"shapes = [{written}]", op=op).axes.shapes == (shape,)


@pytest.mark.parametrize(
    ("backend", "second"), [("torch", "compiled"), ("jax", "jit"), ("paddle", "static")]
)
def test_one_list_of_modes_serves_every_framework(kernel, backend, second):
    loaded = kernel(f'backend = "{backend}"\nmodes = ["eager", "compiled"]', source="k.py")
    assert [variant.mode for variant in loaded.variants] == [None, second]


def test_a_dtype_belongs_to_a_tensor(kernel):
    loaded = kernel('dtypes = [{ a = "bf16", b = "bf16", y = "f32" }, "half", "f16"]', op="matmul")
    assert dtypes_of(loaded) == ["a=bfloat16,b=bfloat16,y=float32", "float16"]


def test_the_backward_is_launched_like_the_forward_unless_it_says_otherwise(kernel):
    forward = 'args = ["y", "x"]\ngrid = "m"\nblock = 64\n'
    plain = kernel(f'{forward}backward = "g"', source="k.cu")
    own = kernel(f'{forward}backward = {{ entry = "g", grid = [], block = 32 }}', source="k.cu")
    assert plain.backward == Launch("g", None, ("m",), ("64",))
    assert own.backward == Launch("g", None, None, ("32",))


def test_the_first_values_of_tune_satisfy_the_restrictions(kernel):
    loaded = kernel('tune = { A = [1, 2, 4], B = [3, 4] }\nrestrictions = "A * B > 6"')
    assert loaded.tune == {"A": (2, 1, 4), "B": (4, 3)}


def test_a_rule_may_use_a_dtype_alias_and_name_a_device(kernel):
    device = 'device_model = "H100", device_kind = "CUDA"'
    rule = f"""{{ when = "dtype in ['FP16']", {device}, reason = "known" }}"""
    loaded = kernel(f'dtypes = ["f16", "f32"]\nxfail = {rule}')

    def applies(variant, model, kind="cuda"):
        matrix = Matrix(loaded, loaded.variants[variant], "quick")
        device = Device("node", kind, 0, model, 0)
        scope = case_scope(loaded, matrix.variant, matrix.op, matrix[0], device)
        return bool(xfail_rules(loaded, matrix.op, matrix[0], scope))

    assert applies(0, "NVIDIA H100 PCIe")
    assert not applies(1, "NVIDIA H100 PCIe")
    assert not applies(0, "NVIDIA A100")
    assert not applies(0, "NVIDIA H100 PCIe", "opencl")


def test_goldens_inline_and_from_a_file(kernel):
    slices = """{"goldens": [{"shape": [4, 8], "inputs": {"x": 0},
                              "expect": {"y": [{"start": [3, 6], "values": [0.125, "nan"]}]}}]}"""
    inline = "{ inputs = { x = [[0, 0]], dy = [[1, 0]] }, expect = { dx = [[0.25, -0.25]] } }"
    keys = f'backward = "g"\ngoldens = [{inline}, "g.json"]'
    gradient, sliced = kernel(keys, {"g.json": slices}).goldens
    assert (gradient.direction, gradient.shape.sizes) == ("backward", (1, 2))
    assert gradient.expect == (GoldenValues("dx", (0.25, -0.25)),)
    assert (sliced.inputs, sliced.expect[0].start) == ({"x": (0,)}, (3, 6))


def test_defaults_come_from_includes_and_tables_merge(load):
    common = '[defaults]\ndtypes = "f16"\nsource = "k.c"\ndefines = { A = 1, B = 1 }\nflags = "-O1"'
    suite = """
        include = "lib/common.toml"
        [defaults]
        flags = "-O2"
        [[kernel]]
        op = "softmax"
        defines = { B = 2 }
    """
    (loaded,) = load(suite, {"lib/common.toml": common, "lib/k.c": ""})
    assert (dtypes_of(loaded), loaded.flags) == (["float16"], ("-O2",))
    assert loaded.defines == {"A": 1, "B": 2}
    assert loaded.sources == ("lib/k.c",)


def test_an_included_suite_keeps_its_own_meaning(load):
    other = '[[kernel]]\nop = "softmax"\nsource = "k.c"'
    (loaded,) = load('include = "other.toml"\n[defaults]\ndtypes = "f16"', {"other.toml": other})
    assert dtypes_of(loaded) == ["float32"]


def test_defaults_that_do_not_apply_to_a_kernel_are_passed_over(load):
    suite = """
        [defaults]
        block = 64
        backward = "grad"
        attrs = { eps = 0.5 }
        [[kernel]]
        op = "argmax"
        source = "k.c"
    """
    (loaded,) = load(suite)
    assert (loaded.forward, loaded.backward, loaded.axes.attrs) == (Launch("argmax"), None, {})


def test_what_a_source_includes_travels_with_it_and_nothing_else(folder):
    files = {
        "tests/s.toml": """
            [[kernel]]
            op = "softmax"
            source = "../src/a.c"
            include_dirs = "../include"
            flags = "-I../more"
            files = "data/*.bin"
        """,
        "src/a.c": '#include "near.h"\n#include <lib/far.h>\n#include <math.h>',
        "src/near.h": '#include "near.h"\n#include "flagged.h"',
        "src/unrelated.h": "",
        "include/lib/far.h": "",
        "more/flagged.h": "",
        "tests/data/table.bin": "",
    }
    write_files(folder, files)
    (loaded,) = load_suites(["tests/s.toml"])
    assert set(loaded.files) == set(files) - {"tests/s.toml", "src/unrelated.h"}
    assert (loaded.include_dirs, loaded.flags) == (("include",), ("-Imore",))


@pytest.mark.parametrize("keys", ['flags = "-Llib -lmine"', 'libraries = "lib/libmine.so"'])
def test_a_library_beside_the_suite_travels_with_it(kernel, keys):
    loaded = kernel(keys, {"lib/libmine.so": ""})
    assert loaded.libraries == ("lib/libmine.so",)
    assert "lib/libmine.so" in loaded.files


def test_what_python_files_import_travels_with_them(kernel):
    files = {
        "a.py": "import numpy\nfrom package.inner import f",
        "package/__init__.py": "",
        "package/inner.py": "from . import sibling",
        "package/sibling.py": "",
        "checks.py": "import helper\ndef positive(y): ...",
        "helper.py": "",
    }
    assert set(kernel('checks = "checks.py:positive"', files, source="a.py").files) == set(files)


@pytest.mark.parametrize(("top", "op"), [("", "mine.py:twice"), ('ops = "mine.py"', "twice")])
def test_a_users_op_travels_with_the_kernel(load, top, op):
    mine = 'import orchestrator\n@orchestrator.op("x -> y")\ndef twice(x):\n    return 2 * x'
    (loaded,) = load(f'{top}\n[[kernel]]\nop = "{op}"\nsource = "k.c"', {"mine.py": mine})
    assert (loaded.name, loaded.op, loaded.forward.entry) == ("twice-c", "mine.py:twice", "twice")
    assert "mine.py" in loaded.files


def test_a_suite_is_the_same_from_any_working_directory(kernel, folder):
    loaded = kernel()
    os.chdir(folder.parent)
    assert load_suites([folder / "s.toml"]) == [loaded]


def test_a_file_comes_before_a_bundled_suite_of_its_name(kernel, folder):
    assert len(load_suites(["classic"])) == (BUNDLED / "classic.toml").read_text().count(
        "[[kernel]]"
    )
    loaded = kernel()
    (folder / "s.toml").rename("classic.toml")
    assert load_suites(["classic"]) == [loaded]


@pytest.mark.parametrize("name", sorted(path.stem for path in BUNDLED.glob("*.toml")))
def test_every_bundled_suite_loads_by_name(folder, name):
    assert load_suites([name])
