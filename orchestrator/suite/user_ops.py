"""Finding the op that a kernel names: in the catalogue, or in a Python file of the user's."""

import contextlib
import os
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

from orchestrator.suite.mistakes import MistakeError, choose, folded, shown, suggestion
from orchestrator.suite.paths import find_file
from orchestrator.suite.sources import FileCollector, LocalPath
from workers.ops import all_ops
from workers.ops.op import Op
from workers.system.files import import_file, unpack


def read_op(
    written: str, folder: Path, op_files: Sequence[Path], contents: dict[Path, bytes]
) -> tuple[Op, LocalPath | str]:
    """The op, and how a worker will refer to it."""
    written = written.strip()
    if not written:
        raise MistakeError("it is missing; `orchestrate ops` lists them")
    origin, _, name = written.rpartition(":")
    if origin:
        path = find_file(origin if "." in origin else f"{origin}.py", folder)
        declared = _declared(path, contents)
        if not declared:
            raise MistakeError(f"`{origin}` has no op: put `@orchestrator.op(SIGNATURE)` above one")
        name = choose(name, declared, f"op of {origin}")
        return declared[name], LocalPath(path, suffix=f":{name}")
    own_names: list[str] = []
    for path in reversed(op_files):
        for name, op in _declared(path, contents).items():
            if folded(written) in (folded(name), folded(op.name)):
                return op, LocalPath(path, suffix=f":{name}")
            own_names.append(name)
    letters = folded(written).replace("_", "")  # LayerNorm is layer_norm.
    for op in all_ops().values():
        if op.name.replace("_", "") == letters:
            return op, op.name
    hint = suggestion(written, [*own_names, *all_ops()]) or "; `orchestrate ops` lists them"
    raise MistakeError(f"unknown op `{written}`{hint}")


def _declared(path: Path, contents: dict[Path, bytes]) -> dict[str, Op]:
    module = _import(path, contents)
    return {name: value for name, value in vars(module).items() if isinstance(value, Op)}


def _import(path: Path, contents: dict[Path, bytes]) -> ModuleType:
    """Imports from a copy, as a worker does, so that a file missing from the bundle shows here."""
    collector = FileCollector(contents)
    collector.add_python(path)
    root = Path(os.path.commonpath([file.parent for file in collector.files]))
    files = {file.relative_to(root).as_posix(): text for file, text in collector.files.items()}
    copy = unpack(files) / path.relative_to(root)
    try:
        with contextlib.redirect_stdout(sys.stderr):  # Standard output may be a list of ids.
            return import_file(copy)
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == str(copy)]
        line = lines[-1] if lines else getattr(error, "lineno", None)
        reason = error.msg if isinstance(error, SyntaxError) else error
        where = f"{shown(path)}:{line}" if line else shown(path)
        raise MistakeError(f"{where} does not load: {type(error).__name__}: {reason}") from None
