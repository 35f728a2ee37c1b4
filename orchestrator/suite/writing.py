"""Writes the suite that `orchestrate check` runs: one reference, and a kernel per candidate."""

import hashlib
import json
import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from orchestrator.atomic import replace_file
from orchestrator.errors import UsageError, file_error
from orchestrator.suite import load_suites
from orchestrator.suite.mistakes import MistakeError
from workers.backends import backend_for_sources
from workers.model.case import shell_safe
from workers.model.kernel import Kernel
from workers.system.python_text import imported_packages

HEADER = "# Written by `orchestrate check`. Edit it, and run it with `orchestrate run`.\n"
FOLDER = "checks"


class CheckRequest(NamedTuple):
    reference: str
    candidates: Sequence[str]
    example: str | None
    keys: Mapping[str, Any]
    """Further keys of every kernel. Empty ones are left out."""
    workloads: str | None = None


class _Named(NamedTuple):
    """`FILE`, `FILE:NAME` or `MODULE:NAME`."""

    path: Path | None
    name: str
    text: str

    @classmethod
    def parse(cls, text: str) -> "_Named":
        origin, _, name = text.rpartition(":")
        if not origin or os.path.lexists(text):
            origin, name = text, ""
        for path in (Path(origin), *([Path(f"{origin}.py")] if name else [])):
            if os.path.lexists(path):
                return cls(path, name, text)
        if name and not re.search(r"/|\.(py|c|cc|cpp|cu|cl)$", origin):
            return cls(None, name, text)
        raise UsageError(f"there is no file `{origin}`")

    def origin(self, folder: Path) -> str:
        assert self.path
        return os.path.relpath(self.path.parent.resolve() / self.path.name, folder)

    def written(self, folder: Path) -> str:
        return self.origin(folder) + f":{self.name}" * bool(self.name) if self.path else self.text


def save_suite(request: CheckRequest, path: Path | None, store: Path) -> tuple[Path, list[Kernel]]:
    """Without a path it goes into the store, where `--failed` and `repro` find it again.

    Raises `UsageError`, worded without the file, which the user has not seen.
    """
    folder = path.parent if path else store / FOLDER
    text = _suite_text(request, folder.resolve())
    if path is None:
        stem = shell_safe(Path(request.reference.rpartition(":")[2]).stem)
        path = folder / f"{stem}-{hashlib.sha256(os.fsencode(text)).hexdigest()[:6]}.toml"
    elif (
        path.is_file() and path.stat().st_size and not path.read_bytes().startswith(HEADER.encode())
    ):
        raise UsageError(f"--write-suite would overwrite {path}, which `check` did not write")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        replace_file(path, os.fsencode(text))
    except OSError as error:
        raise file_error(f"cannot write {path}: {error.strerror}", error) from None
    try:
        return path, load_suites([path])
    except UsageError as error:
        place = rf"^\S*{re.escape(path.name)}:\d+: (?:defaults\.|kernel\[\d+\]\.)?"
        message = re.sub(place, "", str(error), flags=re.MULTILINE)
        up = os.path.relpath(Path.cwd(), folder.resolve())
        raise UsageError(message.replace(f"`{up}/", "`")) from None


def _suite_text(request: CheckRequest, folder: Path) -> str:
    reference = _Named.parse(request.reference)
    example = request.example
    if example and reference.path and example.isidentifier():
        example = f"{reference.path}:{example}"
    defaults = {
        "reference": reference.written(folder),
        "example": example and _Named.parse(example).written(folder),
        "workloads": request.workloads and _Named.parse(request.workloads).written(folder),
        **request.keys,
    }
    found = [each for text in request.candidates for each in _expanded(text, reference)]
    found = list({(each.path, each.name): each for each in found}.values())
    tables = [_table("[defaults]", defaults)]
    for candidate, name in zip(found, _distinct_names(found), strict=True):
        keys = (
            {"source": candidate.origin(folder), "entry": candidate.name}
            if candidate.path
            else {"entry": candidate.text}
        )
        tables.append(_table("[[kernel]]", {"name": name, **keys}))
    return "\n".join([HEADER, *tables, *([] if found else ["[[kernel]]\n"])])


def _expanded(text: str, reference: _Named) -> Iterator[_Named]:
    """A folder's candidates: its source files, but for the reference and what others import."""
    named = _Named.parse(text)
    if text.endswith(".jsonl"):
        raise UsageError(f"`{text}` is no candidate; give workloads as --workloads {text}")
    if not (named.path and named.path.is_dir()):
        yield named
        return
    files = [
        path
        for path in sorted(named.path.rglob("*"))
        if not any(part.startswith((".", "_")) for part in path.relative_to(named.path).parts)
        and path.is_file()
        and (path.suffix in (".py", ".json") or backend_for_sources([path.name]))
        and not (reference.path and path.samefile(reference.path))
    ]
    documents = [path for path in files if path.suffix == ".json"]
    if solutions := _solutions(documents, reference):
        yield from (_Named(path, named.name, text) for path in solutions)
        return
    files = [path for path in files if path not in documents]
    texts = {path: path.read_bytes() for path in files if path.suffix == ".py"}
    imported = {
        p.parent / f"{name}.py" for p in texts for name in imported_packages(texts[p]) - {p.stem}
    }
    chosen = [path for path in texts or files if path not in imported]
    if not chosen:
        raise UsageError(f"the folder `{text}` holds no candidate")
    yield from (_Named(path, named.name, text) for path in chosen)


def _solutions(documents: list[Path], reference: _Named) -> list[Path]:
    if not (reference.path and reference.path.suffix.lower() == ".json"):
        return []
    from orchestrator.suite.definitions import read_definition
    from orchestrator.suite.solutions import solutions_among

    try:
        return solutions_among(documents, read_definition(reference.path).name)
    except MistakeError as mistake:
        raise UsageError(str(mistake)) from None


def _distinct_names(candidates: Sequence[_Named]) -> list[str]:
    """The function's name, or else the file's stem, with enough of the path to differ."""

    def choices(each: _Named) -> list[str]:
        function = each.name if each.name != "ModelNew" else ""
        if each.path is None:
            return [function, each.text, each.text]
        stem, whole = each.path.stem, str(each.path)
        return [function or stem, *("-".join(filter(None, (p, function))) for p in (stem, whole))]

    options = list(map(choices, candidates))
    counts = [Counter(column) for column in zip(*options, strict=True)]
    return [
        next((name for name, count in zip(own, counts, strict=True) if count[name] == 1), own[-1])
        for own in options
    ]


def _table(header: str, keys: Mapping[str, Any]) -> str:
    lines = (f"{key} = {json.dumps(v, ensure_ascii=False)}\n" for key, v in keys.items() if v)
    return f"{header}\n{''.join(lines)}"
