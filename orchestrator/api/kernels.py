"""Turns a function or source file, with a suite's keys as keywords, into a kernel and a device."""

import inspect
import itertools
import os
import platform
from collections.abc import Callable, Mapping
from contextlib import ContextDecorator
from functools import cache, partial
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np
from msgspec.structs import replace

from orchestrator.errors import OrchestrateError, UsageError
from orchestrator.suite import load_table, with_same_as
from workers.backends import backend_for_imports, emulators_of, find_backend
from workers.formats.declaration import Format
from workers.model.device import Device
from workers.model.kernel import Kernel
from workers.model.result import MachineError
from workers.node import cpu_devices, describe_node
from workers.ops.op import Op

KernelSource = Callable[..., Any] | str | os.PathLike[str]

live = SimpleNamespace()
"""Functions and ops of this process, under names that a kernel can refer to."""
_numbers = itertools.count()


class documented_errors(ContextDecorator):
    """Lets the machine's trouble out of the Python API as an `OrchestrateError`."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if isinstance(error, MachineError):
            raise OrchestrateError(str(error)) from None


@documented_errors()
def make_kernel(subject: KernelSource, op: str | Op | None, keys: Mapping[str, Any]) -> Kernel:
    """Builds a kernel through the suite loader. Raises `UsageError`."""
    table: dict[str, Any]
    if keys.get("same_as") is not None:
        kernel = make_kernel(subject, op, {**keys, "same_as": None})
        return with_same_as(kernel, _other_kernel(keys["same_as"], op, keys))
    if isinstance(subject, Op):
        raise UsageError(f"{subject.name} is an op: pass the kernel first, and the op as `op`")
    if callable(subject):
        name = str(getattr(subject, "__name__", "kernel")).strip("<>")
        backend = backend_for_imports(_packages_of(subject))
        table = {"name": name, "entry": subject}
        table |= (
            {"backend": backend} if backend != backend_for_imports(()) or op is not None else {}
        )
    else:
        table = {"source": subject}
    table |= {key: value for key, value in keys.items() if value is not None}
    if op is None:
        if "reference" not in table:
            raise UsageError("say what the kernel computes: pass an `op`, or a `reference`")
        kernel = load_table(_as_in_a_suite(table))
        if "directions" not in table and callable(subject) and _has_backward(subject):
            return replace(kernel, axes=replace(kernel.axes, directions=None))
        return kernel
    if isinstance(op, Op):
        return load_table(_as_in_a_suite(table), (op, _reference(op)))
    if callable(op):
        raise UsageError(
            f"`op` is the function `{getattr(op, '__name__', op)}`, and not yet an op: put "
            '`@orchestrator.op(SIGNATURE)` above it, with a signature such as "x -> y", '
            "or pass it as `reference` with an `example`"
        )
    return load_table(_as_in_a_suite({**table, "op": op}))


def _other_kernel(given: Any, op: str | Op | None, keys: Mapping[str, Any]) -> Kernel:
    """`same_as` is a function, a source file, or the keys of a kernel with one of the two."""
    own = dict(given) if isinstance(given, Mapping) else {"source": given}
    subject = own.pop("source", None) or own.pop("entry", None)
    if not (callable(subject) or isinstance(subject, str | os.PathLike)):
        raise UsageError(
            "`same_as` is a function, a source file, or keys such as "
            f'{{"source": "plain.c", "entry": "plain"}}, not {given!r}'
        )
    shared = {key: keys.get(key) for key in ("reference", "example", "workloads", "dtypes")}
    try:
        return make_kernel(subject, op, shared | own)
    except UsageError as error:
        raise UsageError(f"same_as: {error}") from None


def function_keys(reference: KernelSource | None, example: Any) -> dict[str, Any]:
    """The keys `reference` and `example`. The example's tensors must stay as they are."""
    if isinstance(reference, Op):
        raise UsageError(f"{reference.name} has a signature already: pass it as `op`")
    is_named = example is None or isinstance(example, str)
    return {"reference": reference, "example": example if is_named else _reference(example)}


def is_live(kernel: Kernel) -> bool:
    """Whether it refers to objects that no other process has."""
    launches = filter(None, (kernel.forward, kernel.backward, kernel.setup))
    references = (kernel.op, *kernel.checks, *(launch.entry for launch in launches))
    references += (kernel.function.source.example,) if kernel.function else ()
    if kernel.same_as and is_live(kernel.same_as):
        return True
    return any(reference.startswith(f"{__name__}:") for reference in references)


def _reference(value: object) -> str:
    name = getattr(value, "__name__", type(value).__name__ if hasattr(value, "forward") else "")
    holder = f"n{next(_numbers)}"
    name = name if name.isidentifier() else "anonymous"
    setattr(live, holder, SimpleNamespace(**{name: value}))
    return f"{__name__}:live.{holder}.{name}"


def _as_in_a_suite(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _as_in_a_suite(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [_as_in_a_suite(item) for item in value]
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, np.dtype) or (isinstance(value, type) and issubclass(value, np.generic)):
        return np.dtype(value).name
    if type(value).__name__ == "dtype":  # A framework's, such as torch.float16.
        return str(value).rpartition(".")[2]
    return _reference(value) if callable(value) or isinstance(value, Format) else value


def _named_by(function: Callable[..., Any]) -> list[Any]:
    """The function, its classes, and the objects that it or its `forward` names."""
    while isinstance(function, partial):
        function = function.func
    objects = [function, getattr(function, "__self__", None), *type(function).__mro__]
    if inspect.isfunction(
        inner := inspect.unwrap(
            getattr(type(function), "forward", None) or getattr(function, "forward", function)
        )
    ):
        named = inspect.getclosurevars(inner)
        objects += [*named.globals.values(), *named.nonlocals.values()]
    return objects


def _packages_of(function: Callable[..., Any]) -> set[str]:
    homes = (
        each.__name__ if isinstance(each, ModuleType) else getattr(each, "__module__", "")
        for each in _named_by(function)
    )
    return {str(home).partition(".")[0] for home in homes}


def _has_backward(function: Callable[..., Any]) -> bool:
    """Whether it names an autograd function."""
    classes = (each for each in _named_by(function) if isinstance(each, type))
    return any("backward" in vars(each) and hasattr(each, "apply") for each in classes)


def device_for(kernel: Kernel, kind: str | None) -> Device:
    """As `find_device`, but a core if the kernel is to be emulated."""
    if not emulators_of(kernel):
        return find_device(kernel.backend, kind)
    if missing := find_backend(kernel.backend).missing():
        raise OrchestrateError(f"the {kernel.backend} back end {missing}")
    return cpu_devices(platform.node())[0]


@cache
def find_device(backend: str, kind: str | None) -> Device:
    """The first local device that the back end runs on: a CPU if possible, unless `kind` is set."""
    found, node = find_backend(backend), platform.node()
    if missing := found.missing():
        raise OrchestrateError(f"the {backend} back end {missing}")
    kinds = [*found.runs_on, *(["cpu"] if found.without_device == "interpret" else [])]
    if kind is not None and kind not in kinds:
        raise UsageError(f"the {backend} back end runs on {' or '.join(kinds)}, not on `{kind}`")
    kinds = [kind] if kind else ["cpu"] if "cpu" in found.runs_on else kinds
    if len(kinds) > 1:
        kinds.sort(key=lambda each: bool(found.cannot_use(each)))
    devices = cpu_devices(node) if kinds == ["cpu"] else describe_node(node, [backend]).devices
    for wanted in kinds:
        for device in devices:
            if device.kind == wanted:
                if why := found.cannot_use(wanted):
                    raise OrchestrateError(
                        f"the {backend} back end cannot use {device.model}: {why}"
                    )
                return device
    raise OrchestrateError(f"this machine has no {kinds[0]} device; see `orchestrate devices`")
