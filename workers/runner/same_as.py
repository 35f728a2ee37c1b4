"""Gives a case of one kernel to the kernel that its `same_as` names, in a form that this takes."""

import dataclasses

import numpy as np
from msgspec.structs import replace

from workers.backends import emulators_of, find_backend
from workers.model.case import DEFAULT_LAYOUT, Shape, Variant
from workers.model.device import CPU, Device
from workers.model.kernel import Kernel
from workers.model.result import Skipped
from workers.oracle.case_data import CaseData


def other_variant(other: Kernel, variant: Variant) -> Variant:
    """The suite's loader has made sure that there is one with these dtypes."""
    alike = [each for each in other.variants if each.dtypes == variant.dtypes]
    return next((each for each in alike if each.mode == variant.mode), alike[0])


def other_device(kernel: Kernel, other: Kernel, device: Device) -> Device:
    """The same device if the other kernel runs there, or else this worker's core."""
    backend = find_backend(other.backend)
    core = replace(device, kind=CPU.name, emulator=None, flushes=frozenset())
    if device.kind == CPU.name and (emulators := emulators_of(other)):
        return device if device.emulator in emulators else core.emulating(emulators[0])
    is_alike = other.backend == kernel.backend
    if device.emulator:
        if is_alike or device.emulator.name in backend.emulates:
            return device
    elif is_alike or device.kind in backend.runs_on:
        return device
    if CPU.name not in backend.runs_on and backend.without_device != "interpret":
        raise Skipped(f"the {other.backend} back end does not run on {device.model}")
    return core


def plainest(case_data: CaseData) -> CaseData:
    """The same values, contiguous, and in a forward case with no broadcasting."""
    case = replace(case_data.case, layout=DEFAULT_LAYOUT)
    if case.shape.operands is None or case.direction != "forward":
        return dataclasses.replace(case_data, case=case)
    sizes = case.shape.sizes
    return dataclasses.replace(
        case_data,
        case=replace(case, shape=Shape(sizes)),
        geometry=case_data.op.geometry(Shape(sizes), case.attrs),
        inputs={name: np.broadcast_to(x, sizes).copy() for name, x in case_data.inputs.items()},
    )


def require_in_domain(other: Kernel, case_data: CaseData) -> None:
    """Raises `Skipped` for values that the other kernel says it does not take."""
    numerics = other.numerics
    for name, stored in case_data.inputs.items():
        if numerics.finite or name in numerics.domain:
            values = stored.astype(np.float64)
            low, high = numerics.domain.get(name, (-np.inf, np.inf))
            inside = (
                (low <= values) & (values <= high) & (np.isfinite(values) | (not numerics.finite))
            )
            if not inside.all():
                raise Skipped(f"its `domain` or `finite` leaves out these values of {name}")
