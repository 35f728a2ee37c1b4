"""The back end of a kernel: named, or shown by its source. And the keys that it has no use for."""

from collections.abc import Iterable

from orchestrator.suite.dependencies import imported_packages
from orchestrator.suite.draft import Draft
from orchestrator.suite.mistakes import MistakeError, choose, folded
from orchestrator.suite.sources import FileBundle
from workers.backends import BUILT_IN, backend_names, find_backend
from workers.backends.base import Backend

ALIASES = {"c++": "c", "cpp": "c", "numpy": "python", "pytorch": "torch", "paddlepaddle": "paddle"}
FRAMEWORKS = ("triton", "tvm", "paddle", "jax", "torch")
"""In order of precedence: a Triton kernel imports torch too."""

GRID_KEYS = ("grid", "block", "shared_memory")
BUILD_KEYS = ("flags", "include_dirs", "libraries", "compiler")


def read_backend(draft: Draft, package: FileBundle) -> Backend | None:
    """None if a mistake that is on record hides it."""
    if "backend" in draft.broken:
        return None
    with draft.at("backend"):
        written = draft.table.backend
        name = _inferred(draft, package) if written is None else _named(written)
        return None if name is None else _load(name)
    return None


def unused_keys(backend: Backend) -> tuple[str, ...]:
    if backend.convention == "native":
        return ("kwargs", *(GRID_KEYS if backend.name == "c" else ()))
    return (*GRID_KEYS, *(BUILD_KEYS if backend.name in BUILT_IN else ()))


def check_keys(draft: Draft, backend: Backend) -> None:
    """Defaults may be meant for other kernels, so only a kernel's own keys are held to this."""
    unused = unused_keys(backend)
    places: list[tuple[str, ...]] = [(key,) for key in unused if draft.is_own(key)]
    places += [
        ("backward", key) for key in unused if getattr(draft.table.backward, key, None) is not None
    ]
    for keys in places:
        if draft.is_own(*keys):
            draft.add(f"the {backend.name} back end has no use for it", *keys)


def _named(written: str) -> str:
    name = ALIASES.get(folded(written), folded(written))
    return name if name in BUILT_IN else choose(written, backend_names(), "back end")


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
        return _framework(name for text in texts for name in imported_packages(text))
    if sources:
        return _by_suffix(sources)
    if ":" in entry:
        return _framework([entry.partition(":")[0].partition(".")[0]])
    if not draft.broken & {"source", "entry"}:
        draft.add('it is missing; name a file, or give an `entry` such as "numpy:exp"', "source")
    return None


def _framework(packages: Iterable[str]) -> str:
    imported = set(packages)
    return next((name for name in FRAMEWORKS if name in imported), "python")


def _by_suffix(sources: list[str]) -> str:
    """A device's source decides, since its host code may be C."""
    host = _load("c").suffixes
    others = [name for name in sources if not name.endswith(host) and ".so." not in name]
    candidates = backend_names() if others else []
    for name in (name for name in candidates if name not in ("c", "python", *FRAMEWORKS)):
        if any(other.endswith(_load(name).suffixes) for other in others):
            return name
    if len(others) < len(sources):
        return "c"
    known = ", ".join(backend_names())
    raise MistakeError(f"it cannot be told from `{sources[0]}`; choose from {known}")
