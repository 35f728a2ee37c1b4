"""The cost of bounds that come from a reference, and of checking one Triton kernel.

    python benchmarks/references.py [derived] [large] [triton] [--only TEXT]

Each figure is CPU time, that of child processes included, with warm caches and every check on.
"""

import argparse
import ctypes
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import textwrap
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import product
from pathlib import Path

import numpy as np
import psutil

from orchestrator.suite import load_suites, load_table
from workers.backends.framework import ONE_THREAD
from workers.cases.matrix import Matrix
from workers.model.case import Case, Shape
from workers.model.job import Settings
from workers.node import cpu_devices
from workers.ops import op_of
from workers.oracle.generator import InputGenerator
from workers.runner.runner import Runner
from workers.system.environment import KEEP_FREED_MEMORY

EVERY = 23
"""One case in this many is measured."""
LARGE = (1_024, 8_192)
PR_SET_CHILD_SUBREAPER = 36

NUMPY = """
    import numpy as np
    import orchestrator

    def wide(x):
        return x.astype(np.float32) if x.itemsize < 4 else x

    def add_rms_norm(x, residual, weight):
        total = wide(x) + wide(residual)
        y = total / np.sqrt((total * total).mean(-1, keepdims=True) + 1e-5) * wide(weight)
        return y.astype(x.dtype, copy=False), total.astype(x.dtype, copy=False)

    def swiglu(a, b):
        return (wide(a) / (1 + np.exp(-wide(a))) * wide(b)).astype(a.dtype, copy=False)

    def softmax(x):
        terms = np.exp(wide(x) - wide(x).max(-1, keepdims=True))
        return (terms / terms.sum(-1, keepdims=True)).astype(x.dtype, copy=False)

    NORM = "x[*m,k], residual[*m,k], weight[k] -> y[*m,k], total[*m,k]"
    add_rms_norm_op = orchestrator.op(NORM)(add_rms_norm)
    swiglu_op = orchestrator.op("a[*m,k], b[*m,k] -> y[*m,k]")(swiglu)
    softmax_op = orchestrator.op("x[*m,k] -> y[*m,k]")(softmax)
"""
TORCH = """
    import torch

    def add_rms_norm(x, residual, weight):
        total = x.float() + residual.float()
        y = total * torch.rsqrt(total.pow(2).mean(-1, keepdim=True) + 1e-5)
        return y.to(x.dtype) * weight, total.to(x.dtype)

    def swiglu(a, b):
        return torch.nn.functional.silu(a) * b

    def softmax(x):
        return torch.softmax(x, -1)

    def add_rms_norm_inputs():
        return [torch.randn(8, 32), torch.randn(8, 32), torch.randn(32)]

    def swiglu_inputs():
        return [torch.randn(8, 32), torch.randn(8, 32)]

    def softmax_inputs():
        return [torch.randn(8, 32)]
"""


def show(what: str, figure: str) -> None:
    print(f"{what:<52}{figure}", flush=True)


def seconds_of(action: Callable[[], object]) -> float:
    def used() -> float:
        children = psutil.Process().children()
        return time.process_time() + sum(sum(each.cpu_times()[:2]) for each in children)

    before = used()
    action()
    return used() - before


def derived(only: str) -> None:
    """Draws and bounds a sample of the cases of `full` whose op is derived."""
    kernels = [k for k in load_suites(["full"]) if k.backend == "c" and op_of(k).analyse]
    seconds, total = [], 0
    for kernel in (each for each in kernels if only in each.name):
        for variant in kernel.variants:
            matrix = Matrix(kernel, variant, "standard")
            generator = InputGenerator(kernel, variant, matrix.op, 0)
            for case in map(matrix.__getitem__, range(-total % EVERY, len(matrix), EVERY)):
                before = time.process_time()
                with np.errstate(all="ignore"):
                    _ = generator.generate(
                        case, matrix.op.geometry(case.shape, case.attrs)
                    ).expected
                seconds.append(time.process_time() - before)
            total += len(matrix)
    figures = f"median {statistics.median(seconds) * 1e3:.1f} ms, mean {np.mean(seconds) * 1e3:.1f}"
    show(f"{len(seconds)} of {total:,} cases of derived ops", f"{figures} ms")


def large(only: str) -> None:
    Path("in_numpy.py").write_text(textwrap.dedent(NUMPY))
    Path("in_torch.py").write_text(textwrap.dedent(TORCH))
    sys.path.insert(0, "")
    names = ("add_rms_norm", "swiglu", "softmax")
    for framework, name, dtype in product(("numpy", "torch"), names, ("float32", "bfloat16")):
        if only in (label := f"{name} in {framework}, {dtype}"):
            ours, theirs = one_large_case(framework, name, dtype)
            figures = f"{ours:.2f} s / {theirs:.2f} s = {ours / theirs:.1f}"
            show(f"1024 x 8192, {label}", figures)


def one_large_case(framework: str, name: str, dtype: str) -> tuple[float, float]:
    """The kernel is the reference itself. The peer runs it once, and `allclose` on each output."""
    function = f"in_{framework}.py:{name}"
    keys = {"op": f"{function}_op"}
    if framework == "torch":
        keys = {"reference": function, "example": f"{function}_inputs"}
    kernel = load_table({**keys, "entry": function, "dtypes": [dtype]})
    device = cpu_devices("here")[0]
    runner = Runner(kernel, kernel.variants[0], device, Settings(), may_fork=True)
    case = Case(Shape(LARGE), runner.op.default_attrs)

    def ours() -> None:
        if (result := runner.run(case)).status != "pass":
            sys.exit(f"{function} does not pass: {result}")

    ours()
    seconds = seconds_of(ours)
    reference = getattr(__import__(f"in_{framework}"), name)
    arrays = list(runner.case_data(case).inputs.values())
    library = sys.modules[framework]
    if framework == "torch":
        arrays = [library.tensor(x.astype(np.float32)).to(getattr(library, dtype)) for x in arrays]

    def listed(returned: object) -> tuple[object, ...]:
        return returned if isinstance(returned, tuple) else (returned,)

    got = listed(reference(*arrays))

    def theirs() -> None:
        for pair in zip(got, listed(reference(*arrays)), strict=True):
            assert library.allclose(*pair, rtol=1e-2, atol=1e-2)

    return seconds, statistics.median(seconds_of(theirs) for _ in range(3))


def command_seconds(*arguments: str) -> float:
    """It adopts the processes that the command leaves behind, so that their time counts."""
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    before, others = resource.getrusage(resource.RUSAGE_CHILDREN), psutil.Process().children()
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{arguments} ended with {done.returncode}:\n{done.stdout}{done.stderr}")
    with suppress(psutil.Error):
        psutil.wait_procs(set(psutil.Process().children()) - set(others))
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def triton(only: str) -> None:
    ours = ("-m", "orchestrator")
    command_seconds(*ours, "init", "--triton")
    commands = {
        "softmax": ("run", "triton", "--op", "softmax", "--dtype", "float32", "--no-ray"),
        "the starter": ("check", "model.py:add_rms_norm", "kernel.py:fused", "--example", "inputs"),
    }
    for (name, command), flags in product(commands.items(), (("--emulate", "cuda"), ())):
        if only in (label := f"{name}, {'emulated' if flags else 'interpreted'}"):
            arguments = *ours, *command, *flags, "--effort", "quick", "-j", "1"
            command_seconds(*arguments)
            seconds, importing = command_seconds(*arguments), command_seconds("-c", "import torch")
            show(label, f"{seconds:.1f} s, {seconds - importing:.1f} s beyond importing torch")


MEASURES = {each.__name__: each for each in (derived, large, triton)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measures", nargs="*", metavar="|".join(MEASURES))
    parser.add_argument("--only", default="", help="keeps the kernels whose label has this text")
    options = parser.parse_args()
    if unknown := set(options.measures) - MEASURES.keys():
        parser.error(f"there is no measure {', '.join(unknown)}")
    if not (as_in_a_worker := KEEP_FREED_MEMORY | ONE_THREAD).items() <= os.environ.items():
        os.execve(sys.executable, sys.orig_argv, os.environ | as_in_a_worker)
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for name in options.measures or MEASURES:
            MEASURES[name](options.only)


if __name__ == "__main__":
    main()
