"""Saves a case as a folder that reproduces it with NumPy and the kernel's own tools alone."""

import json
import shutil
from contextlib import suppress
from pathlib import Path

import numpy as np

from workers.backends import find_backend
from workers.backends.base import NativeProgram
from workers.backends.build.cache import STAMP
from workers.model.case import Case
from workers.model.dtypes import Array, round_to
from workers.model.result import Failure
from workers.oracle.bounds import Expected
from workers.oracle.case_data import CaseData
from workers.oracle.outputs import written_error
from workers.runner.case_run import AT_END, AT_START, PADDED
from workers.runner.runner import Runner
from workers.system.environment import HEAP_CHECKS
from workers.system.files import unpack
from workers.triage.recording import JsonObject, record_launch

FORMAT = 1
CASE_FILE = "case.json"
OWN_NAMES = ("repro.py", "launcher.py", "kernel")
SCRIPT = Path(__file__).with_name("repro_script.py")
NOT_IN_THE_SCRIPT = ("distribution", "custom", "inconsistent", "fp_mode", "overwrites")
"""Checks and causes that take more than comparing elements."""
WELL_WITHIN = 0.5
"""Of a bound. A report's numbers are rounded, so they cannot tell more finely."""


def save_case(runner: Runner, case: Case, failure: Failure | None, folder: Path) -> bool:
    """Whether there is a script for this back end. Raises `OSError` or `CaseEnded`."""
    if not (folder / CASE_FILE).exists():
        for name in OWN_NAMES:
            if (folder / name).exists():
                raise FileExistsError(0, f"it already has a `{name}` that is not from `--save`")
    folder.mkdir(parents=True, exist_ok=True)
    case_data = runner.case_data(case)
    (folder / CASE_FILE).write_text("{}\n")
    for name, array in case_data.inputs.items():  # Before a forward launch can crash.
        _save(folder / f"{name}.npy", array)
    given = runner.given(case_data)
    for name in given.keys() - case_data.inputs.keys():
        _save(folder / f"{name}.npy", given[name])
    for name, arrays in _right_answers(runner, case_data).items():
        for kind, array in arrays.items():
            np.save(folder / f"{name}.{kind}.npy", array)
    _copy_sources(runner, folder / "kernel")
    is_native = isinstance(runner.program, NativeProgram)
    all_conditions = (PADDED, AT_END, AT_START) if is_native else (PADDED, AT_END)
    described = _describe(runner, case_data, failure)
    described["launches"] = [
        record_launch(runner, case_data, given, conditions) for conditions in all_conditions
    ]
    (folder / CASE_FILE).write_text(json.dumps(described, indent=1, default=str) + "\n")
    if not (launcher := find_backend(runner.kernel.backend).repro_launcher()):
        return False
    shutil.copyfile(SCRIPT, folder / "repro.py")
    shutil.copyfile(launcher, folder / "launcher.py")
    return True


def _save(path: Path, array: Array) -> None:
    """NumPy has no bfloat16 or float8, so those are saved as their bits."""
    is_known = hasattr(np, array.dtype.name)
    np.save(path, array if is_known else array.view(f"u{array.itemsize}"))


def _describe(runner: Runner, case_data: CaseData, failure: Failure | None) -> JsonObject:
    kernel, case = runner.kernel, case_data.case
    memory, launch = kernel.memory, kernel.launch(case.direction) or kernel.forward
    written = runner.op.read_and_written(case.direction)[1]
    shapes, dtypes = case_data.geometry.own_shapes, runner.variant.dtypes
    backend, aborted = find_backend(kernel.backend), failure and failure.cause == "SIGABRT"
    return {
        "format": FORMAT,
        "id": runner.matrix.id(case),
        "seed": runner.settings.seed,
        "failure": failure and failure.message,
        "checks_that_failure": failure is None or _is_checked(failure),
        "backend": kernel.backend,
        "mode": runner.variant.mode,
        "device": {"kind": runner.device.kind, "model": runner.device.model},
        "environment": backend.environment(runner.device),
        "allocator": HEAP_CHECKS if backend.checks_heap and aborted else {},
        "entry": launch.entry,
        "backward": launch is kernel.backward,
        "sources": kernel.sources,
        "options": [*(f"-I{path}" for path in kernel.include_dirs), *kernel.flags],
        "outputs": {name: {"dtype": dtypes[name], "shape": shapes[name]} for name in written},
        "inplace": memory.inplace,
        "writable": [*memory.inplace.values(), *memory.clobbers, *kernel.buffers],
        **backend.repro_facts(kernel, launch.entry),
    }


def _is_checked(failure: Failure) -> bool:
    if failure.check in NOT_IN_THE_SCRIPT or failure.cause in NOT_IN_THE_SCRIPT:
        return False
    # An output can be too imprecise as a whole while even its worst element is within bounds.
    errors = (abs(float(s.got) - float(s.expected)) / float(s.allowed) for s in failure.samples)
    with suppress(ValueError, ZeroDivisionError):
        return not (failure.cause == "mismatch" and max(errors) < WELL_WITHIN)
    return True


def _right_answers(runner: Runner, case_data: CaseData) -> dict[str, dict[str, Array]]:
    answers = {name: _simple_bound(expected) for name, expected in case_data.expected.items()}
    if case_data.case.golden is None:
        return answers
    for golden in runner.kernel.goldens[case_data.case.golden].expect:
        shape = case_data.geometry.own_shapes[golden.tensor]
        anything = {"expected": np.zeros(shape), "allowed": np.full(shape, np.inf)}
        arrays = answers.setdefault(golden.tensor, anything)
        start = int(np.ravel_multi_index(golden.start, shape)) if golden.start else 0
        part = slice(start, start + len(golden.values))
        allowed = np.nan_to_num(arrays["allowed"].flat[part], posinf=0)
        arrays["expected"].flat[part] = golden.values
        arrays["allowed"].flat[part] = allowed + [written_error(each) for each in golden.values]
    return answers


def _simple_bound(expected: Expected) -> dict[str, Array]:
    """The rules for kinks, overflow and flushing, folded into a value and a distance from it."""
    dtype, bound, numerics = expected.dtype, expected.bound, expected.precision.numerics
    value, allowed = expected.value, expected.allowed
    if dtype.kind != "float":
        return {"expected": np.array(round_to(value, dtype)), "allowed": np.array(allowed)}
    with np.errstate(all="ignore"):
        if numerics.saturate:
            value = np.where(np.isinf(value), value, np.clip(value, -dtype.largest, dtype.largest))
        stored = round_to(value, dtype).astype(np.float64)
        value = np.where(np.isfinite(stored), value, stored)
        if bound.between is not None:
            low, high = (np.resize(end, value.shape) for end in bound.between)
            value = np.where(low < high, (low + high) / 2, value)
            allowed = np.where(low < high, allowed + (high - low) / 2, allowed)
        if numerics.subnormals == "flush":
            allowed = np.where(np.abs(value) < dtype.tiny, allowed + np.abs(value), allowed)
    allowed = np.where(np.resize(bound.nan_allowed, value.shape), np.inf, allowed)
    return {"expected": np.array(value), "allowed": np.array(allowed)}


def _copy_sources(runner: Runner, target: Path) -> None:
    """A native build's folder has its commands and generated headers too."""
    files = runner.kernel.files
    built = runner.program.build_dir if isinstance(runner.program, NativeProgram) else None
    source = Path(built) if built else unpack(files)

    def products(folder: str, names: list[str]) -> list[str]:
        made = [name for name in names if name.endswith((".o", ".d", STAMP, "__pycache__"))]
        return [name for name in made if str(Path(folder, name).relative_to(source)) not in files]

    shutil.copytree(source, target, ignore=products, dirs_exist_ok=True)
