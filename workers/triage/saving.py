"""Saves a case as a folder that reproduces it with only NumPy and the kernel's own tools.

The launches in `case.json` come from running the real callers on a program that records its
arguments and raises, so the script lays memory out exactly as the run did.
"""

import json
import pickle
import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
from msgspec.structs import replace

from workers import formats
from workers.backends import find_backend, structs
from workers.backends.base import ArrayProgram, Arrays, NativeCall, NativeProgram, Number, Region
from workers.backends.build.cache import STAMP
from workers.backends.python import import_scopes
from workers.backends.python.candidates import call_plan
from workers.launch.arena import FarTensor, GuardedTensor
from workers.launch.arrays import ArrayCaller
from workers.launch.caller import LaunchConditions, LaunchRequest, Tensors
from workers.launch.native import NativeCaller
from workers.launch.plans import LaunchPlan
from workers.model.case import Case
from workers.model.dtypes import Array, round_to
from workers.model.function import ITSELF
from workers.model.kernel import Kernel, Step
from workers.model.result import Failure
from workers.model.watchdog import Watchdog
from workers.ops.functions import calls
from workers.ops.functions.op import FunctionOp
from workers.oracle.bounds import Expected
from workers.oracle.case_data import CaseData
from workers.oracle.outputs import written_error
from workers.oracle.quantised_data import StoredData
from workers.oracle.ulps import promised
from workers.runner.case_run import AT_END, AT_START, PADDED
from workers.runner.runner import Runner
from workers.system.environment import HEAP_CHECKS
from workers.system.files import unpack

FORMAT = 1
CASE_FILE = "case.json"
CALL_FILE = "call.pickle"
FORMATS_FOLDER = "quantised_formats"
OWN_NAMES = (
    "repro.py",
    "launcher.py",
    "calls.py",
    "structs.py",
    "kernel",
    "launcher.c",
    "caller.c",
    FORMATS_FOLDER,
)
SCRIPT = Path(__file__).with_name("repro_script.py")
NOT_IN_THE_SCRIPT = (
    *("distribution", "custom", "inconsistent", "fp_mode", "overwrites"),
    *("nondeterministic", "same_as_fails"),
)
"""Checks and causes that take more than comparing elements."""
WELL_WITHIN = 0.5
"""A fraction of the error bound. Reported numbers are rounded, so no finer test is possible."""
JsonObject = dict[str, Any]


def save_case(runner: Runner, case: Case, failure: Failure | None, folder: Path) -> bool:
    """Saves the case. False if its back end has no launcher. Raises `OSError` or `CaseEnded`."""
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
    for name, arrays in _right_answers(runner, case_data, failure).items():
        for kind, array in arrays.items():
            np.save(folder / f"{name}.{kind}.npy", array)
    _copy_sources(runner, folder / "kernel")
    is_native = isinstance(runner.program, NativeProgram)
    all_conditions = (PADDED, AT_END, AT_START) if is_native else (PADDED, AT_END)
    described = _describe(runner, case_data, failure)
    if quantised := _save_quantised(case_data, folder):
        described["quantised"] = quantised
    described["launches"] = [
        record_launch(runner, case_data, given, conditions) for conditions in all_conditions
    ]
    (folder / CASE_FILE).write_text(json.dumps(described, indent=1, default=str) + "\n")
    launcher = find_backend(runner.kernel.backend).repro_launcher()
    if case.layout == "far" and runner.device.emulator:
        return False  # The script would copy all of such a tensor, to a card or to QEMU.
    if not launcher or not _save_call(runner, case_data, folder):
        return False
    shutil.copyfile(SCRIPT, folder / "repro.py")
    own = runner.program.repro_files() if isinstance(runner.program, NativeProgram) else {}
    if any("nesting" in {*launch, *launch.get("setup", ())} for launch in described["launches"]):
        own = own | {"structs.py": Path(structs.__file__)}
    for name, path in ({"launcher.py": launcher} | own).items():
        shutil.copyfile(path, folder / name)
    return True


def _save_call(runner: Runner, case_data: CaseData, folder: Path) -> bool:
    """Saves how a candidate is called as its reference is. False if that cannot be saved."""
    op, launch = runner.op, runner.kernel.launch(case_data.case.direction) or runner.kernel.forward
    (folder / CALL_FILE).unlink(missing_ok=True)
    is_adapted = launch is runner.kernel.forward and launch.args is None
    if (
        not isinstance(op, FunctionOp)
        or not is_adapted
        or isinstance(runner.program, NativeProgram)
    ):
        return True
    if launch.entry == ITSELF or (runner.kernel.solution and runner.kernel.solution.extension):
        return False
    try:
        (folder / CALL_FILE).write_bytes(
            pickle.dumps(tuple(call_plan(runner.kernel, op, case_data.geometry.dims)))
        )
    except (
        pickle.PicklingError,
        AttributeError,
        TypeError,
    ):  # An argument of the user's own class.
        return False
    shutil.copyfile(calls.__file__, folder / "calls.py")
    return True


def _save_quantised(case_data: CaseData, folder: Path) -> JsonObject:
    """A quantised output has many right answers, so the script gets the code that judges it."""
    if not isinstance(case_data, StoredData) or not case_data.op.quantised_outputs:
        return {}
    source, skipped = Path(formats.__file__).parent, shutil.ignore_patterns("__pycache__")
    shutil.copytree(source, folder / FORMATS_FOLDER, ignore=skipped, dirs_exist_ok=True)
    described = {}
    for name, format in case_data.op.quantised_outputs.items():
        with np.errstate(all="ignore"):
            values, slack = case_data.before_quantising(name)
        np.save(folder / f"{name}.values.npy", values)
        np.save(folder / f"{name}.slack.npy", slack)
        described[name] = {
            "format": asdict(format),
            "conventions": asdict(case_data.conventions),
            "tensors": [name + part.suffix for part in format.parts],
        }
    return described


def _save(path: Path, array: Array) -> None:
    """Saves an array. NumPy has no bfloat16 or float8, so those are saved as their bits."""
    is_known = hasattr(np, array.dtype.name)
    np.save(path, array if is_known else array.view(f"u{array.itemsize}"))


def _describe(runner: Runner, case_data: CaseData, failure: Failure | None) -> JsonObject:
    kernel, case = runner.kernel, case_data.case
    memory, launch = kernel.memory, kernel.launch(case.direction) or kernel.forward
    written = runner.op.read_and_written(case.direction)[1]
    shapes, dtypes = case_data.geometry.own_shapes, runner.variant.dtypes
    backend, aborted = find_backend(kernel.backend), failure and failure.cause == "SIGABRT"
    # The script has QEMU and no other emulator, so it is for the device that one stood in for.
    device = replace(runner.device, kind=runner.device.apparent_kind, emulator=None)
    is_checked = failure is None or _is_checked(failure, runner.program)
    if failure and device.kind != runner.device.kind and failure.check in ("race", "memory"):
        is_checked = False
    allocator = HEAP_CHECKS if backend.checks_heap and aborted else {}
    is_sanitized = not runner.device.emulator and backend.has_sanitizer(kernel)
    if is_sanitized and (preloads := backend.preloads(kernel)):
        allocator = {"LD_PRELOAD": ":".join(preloads), "ASAN_OPTIONS": "detect_leaks=0"}
    return {
        "format": FORMAT,
        "id": runner.matrix.id(case),
        "seed": runner.settings.seed,
        "failure": failure and failure.message,
        "checks_that_failure": is_checked,
        "backend": kernel.backend,
        "mode": runner.variant.mode,
        "device": {"kind": device.kind, "model": device.model},
        "environment": backend.environment(device),
        "allocator": allocator,
        "entry": launch.entry,
        "modules": _modules(kernel, case.direction),
        "backward": launch is kernel.backward,
        "sources": kernel.sources,
        "options": [*(f"-I{path}" for path in kernel.include_dirs), *kernel.flags],
        "outputs": {name: {"dtype": dtypes[name], "shape": shapes[name]} for name in written},
        "inplace": memory.inplace,
        "writable": [*memory.inplace.values(), *memory.clobbers, *kernel.buffers],
        **backend.repro_facts(kernel, launch.entry),
        **_describe_setup(kernel, case),
    }


def _describe_setup(kernel: Kernel, case: Case) -> JsonObject:
    """The keys of `case.json` that differ for the setup's entry."""
    if kernel.setup is None or case.direction != "forward":
        return {}
    entry = kernel.setup.entry
    facts = find_backend(kernel.backend).repro_facts(kernel, entry)
    return {
        "setup": {"entry": entry, "modules": _modules(kernel, "setup"), "is_setup": True, **facts}
    }


def _modules(kernel: Kernel, step: Step) -> JsonObject | None:
    is_array = find_backend(kernel.backend).convention == "array"
    scope = import_scopes(kernel)[step] if is_array else None
    return {"own": sorted(scope.names), "installed": sorted(scope.installed)} if scope else None


def _is_checked(failure: Failure, program: NativeProgram | ArrayProgram) -> bool:
    if failure.check == "memory" and isinstance(program, ArrayProgram) and program.copies:
        return False  # The launchers copy an array without its canaries.
    if failure.check in NOT_IN_THE_SCRIPT or failure.cause in NOT_IN_THE_SCRIPT:
        return False
    if failure.cause == "same_as":  # The script compares numbers, to which both zeros are one.
        return any(
            sample.got.lstrip("-") != "0" or sample.expected.lstrip("-") != "0"
            for sample in failure.samples
        )
    # An output can be too imprecise as a whole while even its worst element is within bounds.
    errors = (abs(float(s.got) - float(s.expected)) / float(s.allowed) for s in failure.samples)
    with suppress(ValueError, ZeroDivisionError):
        return not (failure.cause == "mismatch" and max(errors) < WELL_WITHIN)
    return True


def _right_answers(
    runner: Runner, case_data: CaseData, failure: Failure | None
) -> dict[str, dict[str, Array]]:
    limit = runner.kernel.numerics.max_ulps if case_data.case.direction == "forward" else None
    answers = {name: _simple_bound(promised(e, limit)) for name, e in case_data.expected.items()}
    if failure and failure.cause == "same_as":
        for name, array in runner.other_outputs(case_data).items():
            exact = array if hasattr(np, array.dtype.name) else array.astype(np.float32)
            answers[name] = {"expected": exact, "allowed": np.zeros(array.shape)}
        return answers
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
    """Folds the rules for kinks, overflow and flushing into a value and a distance from it."""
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
    is_open = np.resize(bound.nan_allowed, value.shape) | bound.any_non_finite & ~np.isfinite(value)
    allowed = np.where(is_open, np.inf, allowed)
    return {"expected": np.array(value), "allowed": np.array(allowed)}


def _copy_sources(runner: Runner, target: Path) -> None:
    """Copies the sources; for a native kernel, with its build commands and generated headers."""
    files = runner.kernel.files
    built = runner.program.build_dir if isinstance(runner.program, NativeProgram) else None
    source = Path(built) if built else unpack(files)

    def products(folder: str, names: list[str]) -> list[str]:
        made = [name for name in names if name.endswith((".o", ".d", STAMP, "__pycache__"))]
        return [name for name in made if str(Path(folder, name).relative_to(source)) not in files]

    shutil.copytree(source, target, symlinks=True, ignore=products, dirs_exist_ok=True)


class _Recorded(BaseException):
    """Ends a launch before the kernel runs. No caller takes it for the kernel's error."""

    def __init__(self, arguments: Arrays, **facts: Any) -> None:
        self.arguments, self.facts = arguments, facts

    def described(self, names: dict[int, str]) -> JsonObject:
        return {"arguments": [_argument(value, names) for value in self.arguments], **self.facts}


class _NativeRecorder(NativeProgram):
    def __init__(self, real: NativeProgram) -> None:
        self._real, self.alignment, self.copies = real, real.alignment, real.copies
        self.setup: _Recorded | None = None

    def launch(self, call: NativeCall) -> None:
        nested = {"nesting": call.nesting} if call.nesting else {}
        recorded = _Recorded(call.args, **nested, **self._real.launch_facts(call))
        if call.direction != "setup":
            raise recorded
        self.setup = recorded


class _ArrayRecorder(ArrayProgram):
    def __init__(self, real: ArrayProgram) -> None:
        self._real = real
        self.setup: _Recorded | None = None

    def to_device(self, array: Array) -> Array:
        return array

    def to_host(self, array: Any) -> NoReturn:
        raise AssertionError("nothing is launched, so nothing comes back")

    def call(self, direction: Step, arrays: Arrays, keywords: JsonObject) -> None:
        recorded = _Recorded(arrays, **self._real.launch_facts(direction, keywords))
        if direction != "setup":
            raise recorded
        self.setup = recorded

    def differentiate(
        self, inputs: Arrays, upstream: Arrays, wanted: Sequence[int], keywords: dict[str, Any]
    ) -> NoReturn:
        facts = self._real.launch_facts("forward", keywords)
        raise _Recorded([*inputs, *upstream], **facts, wanted=wanted, inputs=len(inputs))


class _RecordingNativeCaller(NativeCaller):
    guarded: list[GuardedTensor]

    def _filled(self, *arguments: Any, **keywords: Any) -> LaunchPlan:
        plan = super()._filled(*arguments, **keywords)
        self.guarded = list(plan.distinct)
        return plan


class _RecordingArrayCaller(ArrayCaller):
    guarded: list[GuardedTensor]

    def _guard(self, *arguments: Any, **keywords: Any) -> dict[str, GuardedTensor]:
        guarded = super()._guard(*arguments, **keywords)
        self.guarded = list(guarded.values())
        return guarded


def record_launch(
    runner: Runner, case_data: CaseData, given: Tensors, conditions: LaunchConditions
) -> JsonObject:
    """Describes one launch as `repro_script.py` reads it. Raises `CaseEnded`."""
    context = (runner.kernel, runner.variant, runner.op)
    caller: _RecordingNativeCaller | _RecordingArrayCaller
    recorder: _NativeRecorder | _ArrayRecorder
    if isinstance(runner.program, NativeProgram):
        recorder = _NativeRecorder(runner.program)
        caller = _RecordingNativeCaller(*context, recorder, Watchdog())
    else:
        recorder = _ArrayRecorder(runner.program)
        caller = _RecordingArrayCaller(*context, recorder, Watchdog())
    try:
        caller.launch(
            LaunchRequest(case_data, conditions, case_data.case.direction, given, case_data.random)
        )
    except _Recorded as recorded:
        names = {each.address: each.name for each in caller.guarded}
        side = {"spot": conditions.guard_side}
        return {
            **side,
            "tensors": {each.name: _placement(each, given) for each in caller.guarded},
            **recorded.described(names),
            **({"setup": side | recorder.setup.described(names)} if recorder.setup else {}),
        }
    raise AssertionError("a recorder ends every launch")


def _placement(guarded: GuardedTensor, given: Tensors) -> JsonObject:
    lowest, span = guarded.span.address, guarded.span.nbytes
    before = lowest - (guarded.address - guarded.start)
    placement = {
        "dtype": guarded.dtype.name,
        "shape": guarded.bits.shape,
        "strides": guarded.bits.strides,
        "start": guarded.start,
        "bytes": guarded.image.size,
        "canary": int(guarded.image[0 if before else -1]) if guarded.image.size > span else 0,
    }
    if isinstance(guarded, FarTensor):
        windows = guarded.windows
        first = windows.ctypes.data - guarded.image.ctypes.data
        placement["windows"] = {"shape": windows.shape, "offset": first, "strides": windows.strides}
        placement["canary"] = int(windows[0, 0])
    if guarded.name not in given:
        placement["fill"] = int(guarded.bits.flat[0]) & 0xFF if guarded.bits.size else 0
    return placement


def _argument(value: Any, names: dict[int, str]) -> Any:
    """A tensor's name, a C type with its number, or a plain value."""
    if isinstance(value, Region):
        return {"tensor": names[value.address]}
    if isinstance(value, Number):
        return {"type": value.ctype, "value": value.value}
    if hasattr(value, "ctypes"):
        return {"tensor": names[value.ctypes.data]}
    return value
