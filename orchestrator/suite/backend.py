"""The back end of a kernel: named, or shown by its source. And the keys that it has no use for."""

from orchestrator.suite.dependencies import imported_packages
from orchestrator.suite.draft import Draft
from orchestrator.suite.mistakes import MistakeError, choose, folded
from orchestrator.suite.sources import FileBundle
from workers.backends import (
    BUILT_IN,
    all_backends,
    backend_for_imports,
    backend_for_sources,
    backend_names,
    find_backend,
)
from workers.backends.base import Backend


def read_backend(draft: Draft, package: FileBundle) -> Backend | None:
    """None if a mistake that is on record hides it."""
    if "backend" in draft.broken:
        return None
    with draft.at("backend"):
        written = draft.table.backend
        name = _inferred(draft, package) if written is None else _named(written)
        return None if name is None else _load(name)
    return None


def check_keys(draft: Draft, backend: Backend) -> None:
    """Defaults may be meant for other kernels, so only a kernel's own keys are held to this."""
    unused = backend.unused_keys()
    places: list[tuple[str, ...]] = [(key,) for key in unused if draft.is_own(key)]
    places += [
        ("backward", key) for key in unused if getattr(draft.table.backward, key, None) is not None
    ]
    for keys in places:
        if draft.is_own(*keys):
            draft.add(f"the {backend.name} back end has no use for it", *keys)


def _named(written: str) -> str:
    if folded(written) in BUILT_IN:
        return folded(written)
    aliased = (name for name, each in all_backends().items() if folded(written) in each.aliases)
    return next(aliased, None) or choose(written, backend_names(), "back end")


def _load(name: str) -> Backend:
    try:
        return find_backend(name)
    except Exception as error:  # A third party's module can raise anything.
        reason = f"{type(error).__name__}: {error}"
        raise MistakeError(f"the {name} back end does not load: {reason}") from None


def _inferred(draft: Draft, package: FileBundle) -> str | None:
    sources, entry = draft.table.source, draft.table.entry or ""
    if any(source.endswith(".py") for source in sources):
        texts = (package.collector.files[path] for path in package.sources)
        return backend_for_imports({name for text in texts for name in imported_packages(text)})
    if sources:
        if name := backend_for_sources(sources):
            return name
        for name in (known := backend_names()):
            _load(name)  # A plug-in that does not load may be the one for this suffix.
        raise MistakeError(f"it cannot be told from `{sources[0]}`; choose from {', '.join(known)}")
    if ":" in entry:
        return backend_for_imports([entry.partition(":")[0].partition(".")[0]])
    if not draft.broken & {"source", "entry"}:
        draft.add('it is missing; name a file, or give an `entry` such as "numpy:exp"', "source")
    return None
