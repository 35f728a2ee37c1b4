"""Turns one [[kernel]] table into the `Kernel` that workers receive, and chooses its back end."""

import glob
import os
from collections.abc import Sequence
from functools import partial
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
from orchestrator.suite.conditions import (
    case_spellers,
    condition_names,
    read_condition,
    read_defines,
    read_tune,
    well_formed,
)
from orchestrator.suite.contracts import read_buffers, read_memory, read_numerics
from orchestrator.suite.draft import Draft
from orchestrator.suite.emulation import read_emulate
from orchestrator.suite.features import read_requires
from orchestrator.suite.goldens import read_goldens
from orchestrator.suite.launches import check_buffers, launch_tables, read_entry, read_launch
from orchestrator.suite.mistakes import MistakeError, choose, folded
from orchestrator.suite.modules import Module
from orchestrator.suite.reach import check_reach
from orchestrator.suite.rules import read_skip, read_xfail
from orchestrator.suite.shapes import check_spelling
from orchestrator.suite.sources import FileBundle, LocalPath, read_bundle
from orchestrator.suite.user_ops import read_op
from workers import backends
from workers.backends.base import Backend, BuildRequest
from workers.formats.built_in import DECLARATIONS
from workers.model.case import Variant
from workers.model.function import ITSELF
from workers.model.kernel import Kernel, Launch
from workers.model.text import encodable, not_utf8
from workers.ops import op_of_build
from workers.ops.op import Op
from workers.system.python_text import imported_packages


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
    """The kernel, or None if it has mistakes. A run's kernels share `contents` and `named`.

    `own_op` is an op that no file declares, and how to refer to it.
    """
    bundle = read_bundle(draft, contents)
    op: Op | None = None
    reference: LocalPath | str = ""
    has_reference = _has_reference(draft)
    if has_reference:
        from orchestrator.suite import references  # Most runs do without its imports.

        op = references.read_reference(draft, contents)
        if op and op.spec:
            reference = op.spec.source.reference
            references.fill_in_candidate(draft, op.spec, bundle)
        else:
            draft.broken |= set() if draft.table.source or bundle.sources else {"source"}
    backend = _read_backend(draft, bundle, op)
    if not has_reference and "op" not in draft.broken:
        with draft.at("op"):
            folder = draft.location("op").folder
            op, reference = own_op or read_op(draft.table.op, folder, draft.op_files, contents)
    name = draft.table.name or (op and backend and f"{op.name}-{backend.name}")
    if name and "name" not in draft.broken:
        _claim_name(draft, name.strip(), named)
    if backend:
        _reject_unused_keys(draft, backend)
    if op is None:
        _check_without_op(draft)
        return None
    if isinstance(reference, LocalPath):
        bundle.collector.add_module(Module(reference.path, reference.base))
    if backend is None:
        draft.broken |= {"backend", "source", "modes", "backward", "setup"}
        backend = _UnknownBackend()
    kernel = _assemble(draft, (name or "").strip(), op, reference, backend, bundle)
    if odd := not_utf8(replace(kernel, files=dict.fromkeys(kernel.files, b""))):
        draft.add(f"the name `{odd}` is not UTF-8, so it cannot be sent to a worker; rename it")
    return None if draft.has_mistakes or draft.broken else kernel


def _recordable(folder: Path) -> str:
    """A path that is not UTF-8 may be so only above the working folder."""
    return encodable(os.path.relpath(folder)) if not_utf8(str(folder)) else str(folder)


def _has_reference(draft: Draft) -> bool:
    """Whether the op is a function. Of `op` and `reference`, the kernel's own beats a default."""
    table = draft.table
    is_named = table.reference is not None or "reference" in draft.broken
    if is_named and table.op and draft.is_own("op") == draft.is_own("reference"):
        draft.add("a kernel has either an `op` or a `reference`, not both", "reference")
    has_reference = is_named and (draft.is_own("reference") or not draft.is_own("op"))
    if not has_reference and draft.is_own("example"):
        draft.add("it goes with a `reference`; an `op` has its signature instead", "example")
    if not has_reference and draft.is_own("workloads"):
        draft.add("it goes with a `reference` that is a definition's JSON", "workloads")
    return has_reference


def _claim_name(draft: Draft, name: str, named: dict[str, Draft]) -> None:
    if (first := named.setdefault(name, draft)) is not draft:
        where = first.location("name") if first.is_own("name") else first.location()
        message = f"two kernels are named `{name}` (the other is at {where}); give each a `name`"
        draft.mistakes.add(draft.location() / "name", message)


def _check_without_op(draft: Draft) -> None:
    """Records the mistakes that can be found without knowing the op."""
    for index, form in enumerate(draft.table.dtypes or ()):
        for spelling in [form] if isinstance(form, str) else form.values():
            with draft.at("dtypes", index):
                if folded(spelling) not in DECLARATIONS and ":" not in spelling:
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
    bundle: FileBundle,
) -> Kernel:
    table, relative = draft.table, bundle.relative
    tables = launch_tables(draft, op, backend)
    # An entry can add files, which can move the root that all paths are relative to.
    entries = {d: read_entry(draft, d, t, op, backend, bundle) for d, t in tables.items()}
    launches = {direction: Launch(relative(entry)) for direction, entry in entries.items()}
    variants = read_variants(draft, op, backend)
    op = _common_op(op, variants)
    axes = read_axes(draft, op, backend)
    check_size(draft, axes, len(variants))
    tune, restrictions = read_tune(draft)
    kernel = Kernel(
        name=name,
        op=relative(reference),
        solution=bundle.solution,
        backend=backend.name,
        forward=launches["forward"],
        backward=launches.get("backward"),
        setup=launches.get("setup"),
        variants=variants,
        axes=axes,
        tier=table.tier or "extremes",
        files=bundle.files(),
        folders=bundle.folders(),
        root=_recordable(bundle.root),
        sources=tuple(map(relative, bundle.sources)),
        include_dirs=tuple(map(relative, bundle.include_dirs)),
        libraries=tuple(map(relative, bundle.libraries)),
        compiler=bundle.compiler,
        flags=bundle.relative_flags(),
        source_flags=bundle.relative_source_flags(),
        defines=read_defines(draft),
        kwargs={} if "kwargs" in backend.unused_keys() else table.kwargs,
        tune=tune,
        restrictions=restrictions,
        buffers=read_buffers(draft, op),
        broadcast=table.broadcast,
        deterministic=table.deterministic,
        memory=read_memory(draft, op, variants),
        numerics=read_numerics(draft, op, variants),
        goldens=read_goldens(draft, op, variants, why_no_backward(draft, op, backend)),
        checks=tuple(map(relative, bundle.checks)),
        timeout=table.timeout,
        requires=read_requires(draft, backend),
        emulate=read_emulate(draft, backend),
        sanitize=table.sanitize,
    )
    # A default may be meant for other kernels, and the run's summary names those that it missed.
    is_asked = table.sanitize and draft.is_own("sanitize") and not draft.broken
    if is_asked and (why := backend.cannot_sanitize(kernel)):
        draft.add(why, "sanitize")
    if op.spec:
        from orchestrator.suite.references import with_function

        kernel = with_function(draft, kernel, op.spec)
    if draft.broken & {"defines", "tune", "buffers"}:
        return kernel  # Expressions would be blamed for using the names that these give.
    for direction, written in tables.items():
        launch = read_launch(draft, direction, written, kernel, op, backend)
        kernel = replace(kernel, **{str(direction): launch})
    check_buffers(draft, kernel, op, backend)
    names = condition_names(kernel, op, backend)
    spellers = case_spellers(kernel, op, backend)
    read = partial(read_condition, names=names, spellers=spellers)
    where = draft.each(table.where, read, "where")
    kernel = replace(kernel, where=where, skip=read_skip(draft, names, spellers))
    xfail = read_xfail(draft, kernel, op, why_no_backward(draft, op, backend), names, spellers)
    kernel = replace(kernel, xfail=xfail)
    if not draft.has_mistakes and not draft.broken:
        check_reach(draft, kernel, op)
    return kernel


def _common_op(op: Op, variants: Sequence[Variant]) -> Op:
    """The op whose tensors the keys may name: of formats, that with the fewest and the smallest."""

    def demands(each: Op) -> tuple[int, int]:
        return len(each.parsed.tensors), sum(sum(f.multiples) for f in each.formats.values())

    return min((op_of_build(op, variant) for variant in variants), key=demands, default=op)


def _read_backend(draft: Draft, bundle: FileBundle, op: Op | None) -> Backend | None:
    """The back end that is named or inferred. None if a recorded mistake prevents that."""
    if "backend" in draft.broken:
        return None
    with draft.at("backend"):
        written = draft.table.backend
        if written is None:
            plain = backends.backend_for_imports(())
            name = plain if draft.table.entry == ITSELF else _inferred_backend(draft, bundle)
            if name == plain and op and op.spec:  # It may use its tensors' methods alone.
                name = backends.backend_for_imports([op.spec.framework])
        else:
            name = backends.backend_for_alias(folded(written))
            name = name or choose(written, backends.backend_names(), "back end")
        return None if name is None else _load_backend(name)
    return None


def _reject_unused_keys(draft: Draft, backend: Backend) -> None:
    """Rejects keys that the back end ignores, except defaults: they may be for other kernels."""
    for key in backend.unused_keys():
        steps = [
            s
            for s in ("backward", "setup")
            if getattr(getattr(draft.table, s), key, None) is not None
        ]
        for keys in [(key,), *((step, key) for step in steps)]:
            if draft.is_own(*keys):
                draft.add(f"the {backend.name} back end has no use for it", *keys)


def _load_backend(name: str) -> Backend:
    try:
        return backends.find_backend(name)
    except Exception as error:  # A third party's module can raise anything.
        reason = f"{type(error).__name__}: {error}"
        raise MistakeError(f"the {name} back end does not load: {reason}") from None


def _inferred_backend(draft: Draft, bundle: FileBundle) -> str | None:
    sources, entry = draft.table.source, draft.table.entry or ""
    if not sources or any(glob.escape(source) != source for source in sources):
        sources = [path.name for path in bundle.sources]
        if not sources and draft.has_mistakes and ":" not in entry:
            return None
    if sources and sources[0].lower().endswith(".json"):
        if draft.has_mistakes:
            return None
        raise MistakeError(f"`{sources[0]}` can be a solution only if `reference` is a definition")
    if any(source.endswith(".py") for source in sources):
        texts = (bundle.collector.files[path] for path in bundle.sources)
        return backends.backend_for_imports(
            {name for text in texts for name in imported_packages(text)}
        )
    if sources:
        if name := backends.backend_for_sources(sources):
            return name
        for name in (known := backends.backend_names()):
            _load_backend(name)  # A plug-in that does not load may be the one for this suffix.
        raise MistakeError(f"it cannot be told from `{sources[0]}`; choose from {', '.join(known)}")
    if ":" in entry:
        return backends.backend_for_imports([entry.partition(":")[0].partition(".")[0]])
    if not draft.broken & {"source", "entry"}:
        draft.add('it is missing; name a file, or give an `entry` such as "numpy:exp"', "source")
    return None
