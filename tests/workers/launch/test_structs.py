"""`struct(...)` and `pointer(...)` in `args`."""

import shutil
import subprocess
import sys

import pytest

import orchestrator
from orchestrator.api.kernels import make_kernel
from tests.support import need, orchestrate, run_suite, write_files

LOOP = "for (int i = 0; i < {n}; i++) {y}[i] = {x}[i] < 0 ? {x}[i] * {slope} : {x}[i];"
PARAMS = "typedef struct { const float *x; bool on; int n; float *y; float slope; } params;\n"
FIELDS = "struct(x, bool(1), int32(n), y, slope=float32(negative_slope))"
SOURCE = f"""
#include <stdbool.h>
#include <stdint.h>
{PARAMS}
void by_value(params p) {{ {LOOP.format(n="p.n * p.on", x="p.x", y="p.y", slope="p.slope")} }}
void by_pointer(const params *p) {{ by_value(*p); }}

struct pair {{ int n; float slope; }};
void in_registers(const float *x, struct pair p, float *y) {{
    by_value((params){{x, true, p.n, y, p.slope}});
}}

struct tensor {{ int64_t ne[2], nb[2]; float *data; }};
struct node {{ struct tensor out; const struct tensor *in; }};
void nested(struct node *p, const double *slope) {{
    for (int64_t i = 0; i < p->in->ne[0]; i++) {{
        float *x = p->in->data + i * p->in->nb[0], *y = p->out.data + i * p->out.nb[0];
        by_value((params){{x, true, 1, y, *slope}});
    }}
}}
"""
TENSOR = "struct([n, 1], [{0}.stride(0), 0], {0})"
ARGS = {
    "by_value": [FIELDS],
    "by_pointer": [f"pointer({FIELDS})"],
    "in_registers": ["x", "struct(int32(n), float32(negative_slope))", "y"],
    "nested": [
        f"pointer(struct({TENSOR.format('y')}, pointer({TENSOR.format('x')})))",
        "pointer(negative_slope)",
    ],
}


@pytest.mark.parametrize("entry", ARGS)
def test_the_fields_arrive(causes, entry):
    assert causes(SOURCE, "leaky_relu", entry=entry, args=ARGS[entry]) == set()


def test_a_tensor_in_a_struct_is_judged(causes):
    short = [FIELDS.replace("int32(n)", "int32(n - 1)")]
    assert causes(SOURCE, "leaky_relu", entry="by_value", args=short) == {("memory", "unwritten")}


@pytest.mark.parametrize(
    ("source", "args", "words"),
    [
        ("k.c", "struct(x, y, m)", "unknown name `m`"),
        ("k.c", "struct(x, y, 'text')", "is not a number or a tensor"),
        ("k.c", "struct(x, n)", "the output `y` is not among them"),
        ("k.c", "struct()", "struct takes its fields"),
        ("k.c", "pointer(x, y)", "pointer takes one argument"),
        ("k.c", "1 + struct(x, y)", "is an argument or a field"),
        ("k.c", "struct(" * 90 + "y" + ")" * 90, "nested deeper"),
        ("k.py", "struct(x)", "the python back end takes no struct"),
        ("k.cl", "struct(x, y)", "holds only numbers"),
    ],
)
def test_mistakes_are_named(tmp_path, source, args, words):
    (tmp_path / source).touch()
    with pytest.raises(orchestrator.UsageError, match=words):
        make_kernel(tmp_path / source, "relu", {"args": [args]})


def failing(folder, source, text, keys, *flags):
    """Runs a right kernel and a wrong one, and the script that `repro` saves for the wrong one."""
    head = f'[defaults]\nop = "leaky_relu"\nsource = "{source}"\nshapes = [[70]]\n'
    head += 'inputs = ["normal"]\nlayouts = ["contiguous"]\nattrs = { negative_slope = 0.5 }\n'
    kernels = "".join(f'[[kernel]]\nname = "{name}"\n{each}\n' for name, each in keys.items())
    write_files(folder, {source: text, "suite.toml": head + kernels})
    finished = run_suite(folder, "suite.toml", "-j", "1", *flags)
    statuses = {name: {r["status"] for r in rs} for name, rs in finished.by_kernel().items()}
    assert statuses.pop("right") == {"pass"}, finished.text
    assert all(each <= {"fail", "error", "crash"} for each in statuses.values()), finished.text
    return finished


def script_status(folder, kernel):
    case = f"{kernel}/float32/70/negative_slope=0.5"
    saved = orchestrate(folder, "repro", case, "--save", kernel)
    assert saved.status in (0, 1), saved.text
    return subprocess.run(
        [sys.executable, f"{kernel}/repro.py"], cwd=folder, check=False
    ).returncode


@pytest.mark.slow
def test_a_field_of_the_wrong_type_is_named_and_saved(tmp_path):
    wrong = FIELDS.replace("float32(negative_slope)", "negative_slope")
    keys = {
        name: f'entry = "by_pointer"\nargs = ["pointer({fields})"]'
        for name, fields in (("right", FIELDS), ("wrong", wrong))
    }
    text = " ".join(failing(tmp_path, "k.c", SOURCE, keys).text.split())
    assert "`slope` is float32" in text and "write `float32(negative_slope)`" in text
    assert (script_status(tmp_path, "right"), script_status(tmp_path, "wrong")) == (0, 1)


@pytest.mark.extras
def test_another_processor_gets_the_fields_by_its_own_convention(tmp_path):
    if not (shutil.which("aarch64-linux-gnu-gcc") and shutil.which("qemu-aarch64")):
        pytest.skip("there is no cross compiler or no QEMU")
    keys = {"right": f'entry = "nested"\nargs = {ARGS["nested"]}'}
    failing(tmp_path, "k.c", SOURCE, keys, "--emulate", "aarch64")


@pytest.mark.extras
def test_a_cuda_kernel_takes_a_struct_by_value(tmp_path):
    need("cuda")
    body = "int i = threadIdx.x; if (i < p.n) p.y[i] = p.x[i] < 0 ? p.x[i] * p.slope : p.x[i];"
    source = f'{PARAMS}extern "C" __global__ void leaky_relu(params p) {{ {body} }}'
    args = {"right": FIELDS, "short": "struct(x, y)", "host": f"pointer({FIELDS})"}
    keys = {name: f'args = ["{text}"]\ngrid = [1]\nblock = [96]' for name, text in args.items()}
    results = failing(tmp_path, "k.cu", source, keys, "--emulate", "cuda").by_kernel()
    assert "is given a struct of 16 bytes" in results["short"][0]["message"]
    assert "pass it by value" in results["host"][0]["message"]


@pytest.mark.extras
def test_an_opencl_kernel_takes_a_struct_of_numbers(tmp_path):
    need("opencl")
    source = """
    typedef struct { int n; float slope; } pair;
    kernel void leaky_relu(global const float *x, pair p, global float *y) {
        int i = get_global_id(0);
        if (i < p.n) y[i] = x[i] < 0 ? x[i] * p.slope : x[i];
    }"""
    keys = {
        "right": f"args = {ARGS['in_registers']}",
        "wide": "args = ['x', 'struct(n, 0.5)', 'y']",
    }
    results = failing(tmp_path, "k.cl", source, keys).by_kernel()
    assert "is given a struct of 16 bytes" in results["wide"][0]["message"]
    assert script_status(tmp_path, "right") == 0
