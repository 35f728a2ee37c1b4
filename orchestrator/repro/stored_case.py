"""Looks a case up in the store, with all that it takes to run it: kernel, build and device."""

import socket
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import replace

from orchestrator.errors import OrchestrateError, UsageError, did_you_mean
from orchestrator.events import Target
from orchestrator.reports.tally import FailureGroup, group_key
from orchestrator.run.placement import device_needs, emulator_needs
from orchestrator.store import Store, StoredRun
from orchestrator.store.reading import Found
from orchestrator.suite.emulation import with_emulation
from workers.backends import emulators_of, find_backend
from workers.cases.matrix import Matrix
from workers.model.case import Case, Variant
from workers.model.device import CPU, Device, Emulator
from workers.model.job import Diagnose
from workers.model.kernel import Kernel
from workers.model.result import Diagnosis, Result
from workers.node import describe_node

MAX_SUGGESTED_FROM = 5000


@dataclass
class StoredCase:
    run: StoredRun
    target: Target
    result: Result
    kernel: Kernel
    variant: Variant
    device: Device
    notes: list[tuple[str, str]] = field(default_factory=list)
    """Labelled lines for the user."""


def find_stored_case(
    store: Store,
    case_id: str,
    run_name: str | None,
    device_name: str | None,
    emulate: Sequence[str] = (),
    sanitize: bool = False,
) -> StoredCase:
    """Loads none of the user's code, so that `adopt_environment` can still take effect."""
    run, (target, ran_on, stored) = _look_up(store, case_id.strip(), run_name, device_name)
    kernel = run.kernels()[target.kernel_index]
    if sanitize and (why := find_backend(kernel.backend).cannot_sanitize(kernel)):
        raise UsageError(f"--sanitize cannot check the kernel `{kernel.name}`: {why}")
    kernel = replace(kernel, sanitize=kernel.sanitize or sanitize)
    emulator = ran_on.emulator if ran_on else None
    if emulate:
        offered = emulators_of(with_emulation([replace(kernel, emulate=())], emulate)[0])
        if not offered:
            raise UsageError(f"--emulate {emulate[0]} cannot run the kernel `{kernel.name}`")
        emulator = emulator if emulator in offered else offered[0]
    device = _choose_device(kernel, ran_on, device_name, emulator)
    stored_case = StoredCase(run, target, stored, kernel, target.variant, device)
    if ran_on and ran_on.model != device.model:
        stored_case.notes.append(("note", f"it ran on {ran_on.model}, and this is {device.model}"))
    return stored_case


def choose_case(stored_case: StoredCase, smallest: bool, current: bool) -> Case:
    """The case to run. Updates `stored_case` if it takes another variant or newer sources."""
    matrix = Matrix(stored_case.kernel, stored_case.variant, stored_case.run.settings.effort)
    index = _index_of(matrix, stored_case.result)
    case = matrix[index]
    if smallest:
        stored_case.variant, diagnosis = _stored_diagnosis(stored_case) or _new_diagnosis(
            stored_case, index
        )
        case = diagnosis.case
        other = f" in {stored_case.variant.dtype}" if stored_case.variant != matrix.variant else ""
        stored_case.notes.append(("smallest", diagnosis.label + other))
    if current:
        stored_case.kernel = _current_kernel(stored_case.run, stored_case.kernel)
    elif changed := _changed_files(stored_case.kernel):
        text = f"{', '.join(changed)} changed after the run; `--current` uses what is there now"
        stored_case.notes.append(("note", text))
    return case


def _look_up(
    store: Store, case_id: str, run_name: str | None, device_name: str | None
) -> tuple[StoredRun, Found]:
    def rank(found: Found) -> tuple[bool, bool, bool]:
        _, device, result = found
        is_named = device is not None and device.name == device_name
        return result.failure is not None, is_named, result.status != "skip"

    for run in [store.open(run_name)] if run_name else store.newest_first():
        if found := run.find(case_id):
            return run, max(found, key=rank)
    named = store.open(run_name)
    failed = sorted({each for _, each in named.failed_cases()})[:MAX_SUGGESTED_FROM]
    advice = did_you_mean(case_id, failed, 0.8) or "`orchestrate report` shows the failed ones"
    where = f"run {named.name} has no" if run_name else f"no run in {store.folder} has the"
    raise UsageError(f"{where} case `{case_id}`; {advice}")


def _index_of(matrix: Matrix, stored: Result) -> int:
    """The case's index in this matrix. Another version may have numbered the cases differently."""
    if 0 <= stored.index < len(matrix) and matrix.id(matrix[stored.index]) == stored.id:
        return stored.index
    for index, case in enumerate(matrix):
        if matrix.id(case) == stored.id:
            return index
    raise UsageError(f"{stored.id} is not among the cases that this version makes for its kernel")


def _choose_device(
    kernel: Kernel, ran_on: Device | None, name: str | None, emulator: Emulator | None
) -> Device:
    backend = find_backend(kernel.backend)
    needs = emulator_needs(kernel, emulator) if emulator else device_needs(kernel)
    report = describe_node(socket.gethostname(), needs.probes)
    if fault := next(iter((report.missing | report.broken).values()), None):
        what = f"--emulate {emulator.name}" if emulator else f"the {backend.name} back end"
        raise OrchestrateError(f"{what} does not work here: {fault}")
    for core in report.devices if emulator else ():
        if core.kind == CPU.name and name in (None, core.name):
            return core.emulating(emulator)
    fallback = () if backend.without_device == "skip" else ("cpu",)
    able = [device for device in report.devices if device.kind in (*backend.runs_on, *fallback)]
    if not able:
        raise OrchestrateError(f"this machine has no {' or '.join(backend.runs_on)} device")
    if name is not None:
        if named := [device for device in able if device.name == name]:
            return named[0]
        listed = ", ".join(device.name for device in able)
        raise UsageError(f"--device {name}: this kernel can run on {listed}")
    required = {feature.lower() for feature in kernel.requires}

    def likeness(device: Device) -> tuple[bool, ...]:
        suits = required <= {feature.lower() for feature in device.features}
        like = ran_on or device
        same = (device.kind == like.kind, device.model == like.model, device.index == like.index)
        return (suits, *same, device.kind in backend.runs_on)

    chosen = max(able, key=likeness)
    if not likeness(chosen)[0] and chosen.kind in backend.runs_on:
        raise OrchestrateError(f"no device here has {', '.join(kernel.requires)}")
    return chosen


def _stored_diagnosis(stored_case: StoredCase) -> tuple[Variant, Diagnosis] | None:
    """The diagnosis of the case's group of failures, which the report showed."""
    wanted = group_key(stored_case.target, stored_case.result)
    for event in stored_case.run.diagnoses():
        if event.target.kernel == stored_case.target.kernel:
            found = stored_case.run.find(event.case_id)
            if any(group_key(target, result) == wanted for target, _, result in found):
                group = FailureGroup()
                group.add(stored_case.target, None, stored_case.result)
                group.diagnosed(event)
                return event.target.variant, group.parts()[0].diagnosis or event.diagnosis
    return None


def _new_diagnosis(stored_case: StoredCase, index: int) -> tuple[Variant, Diagnosis]:
    from workers.worker import Worker

    stored = stored_case.result
    if stored.failure is None or stored.failure.check == "build":
        raise UsageError(f"{stored.id} ended as `{stored.status}`, so there is nothing to shrink")
    job = Diagnose(0, stored_case.variant, [index], hangs=stored.status == "timeout")
    kernel = stored_case.kernel
    if stored.status == "xfail":  # The rules stay, since their examples are among the cases.
        kernel = replace(kernel, xfail=tuple(replace(rule, elements=None) for rule in kernel.xfail))
    with closing(Worker(stored_case.device, [kernel], stored_case.run.settings)) as worker:
        if diagnosis := worker.run(job).diagnosis:
            return stored_case.variant, diagnosis
    raise OrchestrateError(f"{stored.id} does not fail here, so it cannot be shrunk")


def _current_kernel(run: StoredRun, stored: Kernel) -> Kernel:
    from orchestrator.suite import load_suites

    for kernel in load_suites(run.start.suites):
        if kernel.name == stored.name:
            return replace(kernel, sanitize=stored.sanitize)
    raise UsageError(f"{', '.join(run.start.suites)} no longer has the kernel `{stored.name}`")


def _changed_files(kernel: Kernel) -> list[str]:
    changed = []
    for path, content in kernel.files.items():
        with suppress(OSError):
            if Path(kernel.root, path).read_bytes() != content:
                changed.append(path)
    return changed
