"""The registry of back ends: find one by name, by a kernel's sources, or by a kind of device.

Looking up a built-in back end or the CPU imports no other back end, nor `importlib.metadata`,
so a run of C kernels pays for none of them.
"""

import os
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import cache
from importlib import import_module
from typing import cast

from workers.backends.base import Backend
from workers.model.device import CPU, Device, DeviceKind, Emulator
from workers.model.kernel import Kernel
from workers.system.environment import NO_GPU
from workers.system.imports import SHARED

ENTRY_POINT_GROUP = "orchestrate.backends"
FRAMEWORKS = ("triton", "torch", "jax", "paddle", "tvm")
"""The back ends that have the name of the package whose arrays they pass."""
BUILT_IN = ("c", "python", "opencl", "cuda", *FRAMEWORKS)

SHARED.update(FRAMEWORKS)


def backend_names() -> list[str]:
    from importlib.metadata import entry_points

    return [*BUILT_IN, *sorted(entry_points(group=ENTRY_POINT_GROUP).names - set(BUILT_IN))]


@cache
def find_backend(name: str) -> Backend:
    """Imports the back end of that name. Raises `KeyError` if there is none."""
    if name in BUILT_IN:
        return cast(Backend, import_module(f"{__name__}.{name}").BACKEND)
    from importlib.metadata import entry_points

    return cast(Backend, entry_points(group=ENTRY_POINT_GROUP)[name].load())


@cache
def all_backends() -> dict[str, Backend]:
    """Every back end that loads, the built-in ones first."""
    loaded = {}
    for name in backend_names():
        with suppress(Exception):  # A plug-in's module can raise anything; `devices` reports it.
            loaded[name] = find_backend(name)
    return loaded


def backend_for_alias(alias: str) -> str | None:
    """The back end that has this among its `aliases`, or the built-in one of this name."""
    if alias in BUILT_IN:
        return alias
    if alias in find_backend("c").aliases:
        return "c"
    return next((name for name, each in all_backends().items() if alias in each.aliases), None)


def backend_for_imports(packages: Collection[str]) -> str:
    """The back end of a Python kernel that imports these top-level packages."""
    backends = all_backends() if packages else {}  # Loading them all takes a tenth of a second.
    matching = [name for name, each in backends.items() if set(each.imports) & set(packages)]
    return max(matching, key=lambda name: backends[name].precedence, default="python")


def backend_for_sources(sources: Sequence[str]) -> str | None:
    """The back end that these files' suffixes choose. C comes last: it may be only host code."""
    host = find_backend("c").suffixes
    others = [name for name in sources if not name.endswith(host) and ".so." not in name]
    for name, backend in all_backends().items() if others else ():
        if any(other.endswith(backend.suffixes) for other in others):
            return name
    return "c" if len(others) < len(sources) else None


@cache
def find_kind(name: str) -> DeviceKind:
    """The first declaration of that kind of device, or the defaults if no back end has one."""
    if name == CPU.name:
        return CPU
    declared = (kind for backend in all_backends().values() for kind in backend.device_kinds)
    return next((kind for kind in declared if kind.name == name), DeviceKind(name))


def emulator_names() -> list[str]:
    return sorted({name for backend in all_backends().values() for name in backend.emulates})


def emulators_of(kernel: Kernel) -> list[Emulator]:
    """Those that are asked for, and have all that the kernel requires."""
    backend, required = find_backend(kernel.backend), required_features(kernel)
    offered = (each for name in kernel.emulate for each in backend.emulators(name, kernel))
    return [each for each in offered if required <= each.features]


def required_features(kernel: Kernel) -> frozenset[str]:
    implied = find_backend(kernel.backend).implied_features(kernel) if kernel.emulate else ()
    return frozenset(name.lower() for name in (*kernel.requires, *implied))


def kernel_environment(backend: Backend, device: Device) -> dict[str, str]:
    """The variables to set for a kernel's process, so that it sees its own device and no other."""
    variables = backend.environment(device)
    if device.kind == CPU.name:
        selectors = filter(None, (find_kind(kind).selector for kind in backend.runs_on))
        return variables | NO_GPU | dict.fromkeys(selectors, "")
    if not (selector := find_kind(device.kind).selector):
        return variables
    visible = os.environ.get(selector, "").replace(",", " ").split()
    if len(visible) == 1:  # Ray has chosen already.
        return variables
    return variables | {selector: visible[device.index] if visible else str(device.index)}
