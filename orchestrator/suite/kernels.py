"""One [[kernel]] table, assembled into the `Kernel` that workers receive."""

from pathlib import Path
from typing import NoReturn

from msgspec.structs import replace

from orchestrator.suite.axes import (
    check_size,
    read_axes,
    read_dtype,
    read_variants,
    why_no_backward,
)
from orchestrator.suite.backend import check_keys, read_backend
from orchestrator.suite.conditions import read_where, sample_names, well_formed
from orchestrator.suite.constants import default_constants, read_defines, read_tune
from orchestrator.suite.contracts import read_buffers, read_memory, read_numerics
from orchestrator.suite.draft import Draft
from orchestrator.suite.goldens import read_goldens
from orchestrator.suite.launches import check_buffers, launch_tables, read_entry, read_launch
from orchestrator.suite.rules import read_skip, read_xfail
from orchestrator.suite.shapes import check_spelling
from orchestrator.suite.sources import FileBundle, LocalPath, read_package
from orchestrator.suite.user_ops import read_op
from workers.backends.base import Backend, BuildRequest
from workers.model.kernel import Kernel, Launch
from workers.ops.op import Op


class _UnknownBackend(Backend):
    """Takes the place of a back end that was misspelled, so that the other keys are checked."""

    name, convention = "unknown", "native"

    def build(self, request: BuildRequest) -> NoReturn:
        raise NotImplementedError


def read_kernel(
    draft: Draft,
    contents: dict[Path, bytes],
    named: dict[str, Draft],
    own_op: tuple[Op, str] | None = None,
) -> Kernel | None:
    """None if it has mistakes. `contents` and `named` are shared by the kernels of a run.

    `own_op` is an op that no file declares, and how to refer to it.
    """
    package = read_package(draft, contents)
    backend = read_backend(draft, package)
    op = None
    if "op" not in draft.broken:
        with draft.at("op"):
            folder = draft.place("op").folder
            op, reference = own_op or read_op(draft.table.op, folder, draft.op_files, contents)
    name = draft.table.name or (op and backend and f"{op.name}-{backend.name}")
    if name and "name" not in draft.broken:
        _claim_name(draft, name.strip(), named)
    if backend:
        check_keys(draft, backend)
    if op is None:
        _check_without_op(draft)
        return None
    if isinstance(reference, LocalPath):
        package.collector.add_python(reference.path)
    if backend is None:
        draft.broken |= {"backend", "source", "modes", "backward"}
        backend = _UnknownBackend()
    kernel = _assemble(draft, (name or "").strip(), op, reference, backend, package)
    return None if draft.has_mistakes or draft.broken else kernel


def _claim_name(draft: Draft, name: str, named: dict[str, Draft]) -> None:
    if (first := named.setdefault(name, draft)) is not draft:
        where = first.place("name") if first.is_own("name") else first.place()
        message = f"two kernels are named `{name}` (the other is at {where}); give each a `name`"
        draft.mistakes.add(draft.place() / "name", message)


def _check_without_op(draft: Draft) -> None:
    """The mistakes that show whatever the op is."""
    for index, form in enumerate(draft.table.dtypes or ()):
        for spelling in [form] if isinstance(form, str) else form.values():
            with draft.at("dtypes", index):
                read_dtype(spelling)
    draft.each(draft.table.shapes or (), check_spelling, "shapes")
    for key in ("args", "grid", "block", "where"):
        draft.each(getattr(draft.table, key) or (), well_formed, key)
    read_defines(draft)
    read_tune(draft)


def _assemble(
    draft: Draft,
    name: str,
    op: Op,
    reference: LocalPath | str,
    backend: Backend,
    package: FileBundle,
) -> Kernel:
    table, relative = draft.table, package.relative
    tables = launch_tables(draft, op)
    # An entry can add files, which can move the root that all paths are relative to.
    entries = {d: read_entry(draft, d, t, op, backend, package) for d, t in tables.items()}
    launches = {direction: Launch(relative(entry)) for direction, entry in entries.items()}
    variants = read_variants(draft, op, backend)
    axes = read_axes(draft, op, backend)
    check_size(draft, axes, len(variants))
    tune, restrictions = read_tune(draft)
    kernel = Kernel(
        name=name,
        op=relative(reference),
        backend=backend.name,
        forward=launches["forward"],
        backward=launches.get("backward"),
        variants=variants,
        axes=axes,
        files=package.files(),
        root=str(package.root),
        sources=tuple(map(relative, package.sources)),
        include_dirs=tuple(map(relative, package.include_dirs)),
        libraries=tuple(map(relative, package.libraries)),
        compiler=package.compiler,
        flags=tuple(map(relative, package.flags)),
        defines=read_defines(draft),
        kwargs={} if "kwargs" in backend.unused_keys() else table.kwargs,
        tune=tune,
        restrictions=restrictions,
        buffers=read_buffers(draft, op),
        memory=read_memory(draft, op),
        numerics=read_numerics(draft, op),
        goldens=read_goldens(draft, op, variants, why_no_backward(draft, op, backend)),
        checks=tuple(map(relative, package.checks)),
        timeout=table.timeout,
        requires=tuple(feature.strip().lower() for feature in table.requires),
    )
    if draft.broken & {"defines", "tune", "buffers"}:
        return kernel  # Expressions would be blamed for using the names that these give.
    for direction, written in tables.items():
        launch = read_launch(draft, direction, written, kernel, op, backend)
        kernel = replace(kernel, **{str(direction): launch})
    check_buffers(draft, kernel, op, backend)
    names = sample_names(op, default_constants(kernel))
    names = {name: value for name, value in names.items() if name not in op.primal_of}
    kernel = replace(kernel, where=read_where(draft, names), skip=read_skip(draft, op, names))
    xfail = read_xfail(draft, kernel, op, why_no_backward(draft, op, backend), names)
    return replace(kernel, xfail=xfail)
