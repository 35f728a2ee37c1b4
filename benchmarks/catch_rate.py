"""Our catch rate on suites/faults.toml, beside that of allclose on random normal input.

    python benchmarks/catch_rate.py [--seed N] [--verbose]

Ours is `orchestrate run` at default effort. The baseline is a careful test of the usual kind: three
shapes, one of them ragged; both values of every flag; normal input within the op's domain; a random
upstream gradient; zeroed outputs with room to spare; and the usual tolerance for the dtype. Both
also judge the right kernels of tests/verdicts/right, since failing everything is no achievement.
Samplers are left out, because allclose has nothing to compare them with.
"""

import argparse
import json
import multiprocessing
import subprocess
import sys
import tempfile
import tomllib
from collections.abc import Iterator
from contextlib import suppress
from itertools import product
from pathlib import Path

import numpy as np
from rich.console import Console
from rich.table import Table

from orchestrator.suite import load_suites
from workers.backends.arguments import argument_expressions, as_number
from workers.backends.base import NativeCall, Region
from workers.cases.fitting import ShapeFitter
from workers.model.case import Case, Shape
from workers.model.dtypes import DTYPES, round_to
from workers.model.expressions import TensorFacts, parse
from workers.model.job import Settings
from workers.model.kernel import Kernel
from workers.model.result import FAILING, Failed
from workers.node import cpu_devices
from workers.ops import find_op
from workers.runner.runner import Runner

ROOT = Path(__file__).parent.parent
VERDICTS = ROOT / "tests" / "verdicts"
TOLERANCES = {"float64": 1e-7, "float32": 1e-4, "float16": 1e-2, "bfloat16": 2e-2}
"""Both rtol and atol."""
USUAL_SIZES = ((16, 128, 32), (33, 65, 17), (8, 1024, 64))
SPARE_ELEMENTS = 256
DEADLINE_SECONDS = 60
RAISED, NOT_CLOSE = 1, 3
"""Exit statuses of the child. The first is Python's, for an exception."""


def usual_cases(runner: Runner) -> Iterator[Case]:
    op, form = runner.op, runner.op.parsed.form
    rank = len(op.parsed.dims) if form == "dims" else 2
    shapes = op.shapes or [Shape(sizes[:rank]) for sizes in USUAL_SIZES]
    choices = [{}, *({n: not v} for n, v in op.default_attrs.items() if isinstance(v, bool))]
    choices += [{"axis": 0}] if form == "axis" else []
    directions = ("forward", "backward") if runner.kernel.backward else ("forward",)
    fitter = ShapeFitter(runner.kernel, runner.variant, op)
    for shape, choice, direction in product(shapes, choices, directions):
        attrs = op.default_attrs | choice
        if fitted := fitter.fit(shape, attrs):
            yield Case(fitted, attrs, direction=direction)


def launch_plainly(runner: Runner, case: Case, inputs: dict) -> dict[str, np.ndarray]:
    """In ordinary arrays, with no guard pages, canaries or poison."""
    kernel, geometry = runner.kernel, runner.op.geometry(case.shape, case.attrs)
    scope = {**kernel.defines, **case.attrs, **geometry.dims}
    shapes, dtypes = dict(geometry.shapes), dict(runner.variant.dtypes)
    for name, buffer in kernel.buffers.items():
        shapes[name] = tuple(parse(size)(scope) for size in buffer.shape)
        dtypes[name] = buffer.dtype or next(iter(dtypes.values()))
    arrays = {}
    for name, shape in shapes.items():
        memory = np.zeros(int(np.prod(shape)) + 2 * SPARE_ELEMENTS, DTYPES[dtypes[name]].numpy)
        array = arrays[name] = memory[SPARE_ELEMENTS:-SPARE_ELEMENTS].reshape(shape)
        if name in inputs:
            array[...] = inputs[name].reshape(shape)
        strides = tuple(stride // array.itemsize for stride in array.strides)
        scope[name] = TensorFacts(name, array.itemsize, shape, strides)
    for direction in dict.fromkeys(("forward", case.direction)):
        args = []
        for expression in argument_expressions(kernel, runner.op, direction):
            value = expression(scope)
            if isinstance(value, TensorFacts):
                args.append(Region(arrays[value.name], 0, arrays[value.name].ctypes.data))
            else:
                args.append(as_number(expression, value))
        with suppress(Failed):  # A changed rounding mode is our finding, not allclose's.
            runner.program.launch(NativeCall(direction, args, None, None, 0, 0))
    return arrays


def exit_unless_allclose(kernel: Kernel, seed: int) -> None:
    for variant in kernel.variants:
        runner = Runner(kernel, variant, cpu_devices("here")[0], Settings(seed=seed))
        for case in usual_cases(runner):
            case_data = runner.case_data(case)
            arrays = launch_plainly(runner, case, case_data.inputs)
            for name, expected in case_data.expected.items():
                got, wanted = arrays[name].ravel(), round_to(expected.value, expected.dtype).ravel()
                if tolerance := TOLERANCES.get(expected.dtype.name):
                    got, wanted = got.astype(np.float64), wanted.astype(np.float64)
                    close = np.allclose(got, wanted, tolerance, tolerance, equal_nan=True)
                else:
                    close = got.tobytes() == wanted.tobytes()
                if not close:
                    sys.exit(NOT_CLOSE)


def fails_allclose(kernel: Kernel, seed: int) -> bool:
    """A crash or a hang counts as a catch."""
    child = multiprocessing.get_context("fork").Process(
        target=exit_unless_allclose, args=(kernel, seed)
    )
    child.start()
    child.join(DEADLINE_SECONDS)
    child.kill()
    child.join()
    if child.exitcode == RAISED:
        sys.exit(f"the baseline itself failed on {kernel.name}")
    return child.exitcode != 0


def failed_by_orchestrate(suites: list[str], seed: int) -> set[str]:
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder) / "results.jsonl"
        command = [sys.executable, "-m", "orchestrator", "run", *suites, "--no-ray"]
        command += ["--seed", str(seed), "--store", folder, "--jsonl", str(report)]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode not in (0, 1):
            sys.exit(done.stdout + done.stderr)
        results = map(json.loads, report.read_text().splitlines())
        return {result["kernel"] for result in results if result["status"] in FAILING}


def comparable(suites: list[str]) -> list[Kernel]:
    kernels = load_suites(suites)
    return [k for k in kernels if k.backend == "c" and not find_op(k.op, k.files).distribution]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--verbose", action="store_true", help="name what allclose misses too")
    options = parser.parse_args()
    faulty_suites = [str(ROOT / "suites" / "faults.toml")]
    right_suites = sorted(map(str, (VERDICTS / "right").glob("*.toml")))
    faulty, right = comparable(faulty_suites), comparable(right_suites)
    theirs = {kernel.name for kernel in (*faulty, *right) if fails_allclose(kernel, options.seed)}
    ours = failed_by_orchestrate(faulty_suites + right_suites, options.seed)

    kinds = {
        name: entry["kind"]
        for path in VERDICTS.glob("faults_*.toml")
        for name, entry in tomllib.loads(path.read_text()).items()
    }
    faults, rights = {kernel.name for kernel in faulty}, {kernel.name for kernel in right}
    rows = {kind: {n for n in faults if kinds[n] == kind} for kind in sorted({*kinds.values()})}
    rows |= {"all faults": faults, "right kernels": rights}
    table = Table("kind", "kernels", "orchestrate fails", "allclose fails")
    for label, names in rows.items():
        if names:
            counts = (len(names), len(names & ours), len(names & theirs))
            table.add_row(label, *map(str, counts))
    Console().print(table)
    print("orchestrate misses:", *sorted(faults - ours) or ["none"])
    print("orchestrate wrongly fails:", *sorted(rights & ours) or ["none"])
    if options.verbose:
        print("allclose misses:", *sorted(faults - theirs) or ["none"])
        print("allclose wrongly fails:", *sorted(rights & theirs) or ["none"])


if __name__ == "__main__":
    main()
