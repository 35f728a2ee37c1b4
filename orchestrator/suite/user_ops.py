"""Finding the op that a kernel names: in the catalogue, or in a Python file of the user's."""

import contextlib
import re
import sys
import textwrap
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from types import ModuleType

from orchestrator.suite.mistakes import MistakeError, choose, folded, shown, suggestion
from orchestrator.suite.paths import find_file
from orchestrator.suite.sources import FileBundle, FileCollector, LocalPath
from workers.ops import all_ops
from workers.ops.op import Op
from workers.system.imports import find_module, scope_of
from workers.system.tracebacks import error_line, own_traceback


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
        return declared[choose(name, declared, f"op of {origin}")]
    own_names: list[str] = []
    for path in reversed(op_files):
        for name, (op, reference) in _declared(path, contents).items():
            if folded(written) in (folded(name), folded(op.name)):
                return op, reference
            own_names.append(name)
    letters = folded(written).replace("_", "")  # LayerNorm is layer_norm.
    for op in all_ops().values():
        if op.name.replace("_", "") == letters:
            return op, op.name
    hint = suggestion(written, [*own_names, *all_ops()]) or "; `orchestrate ops` lists them"
    raise MistakeError(f"unknown op `{written}`{hint}")


def load_module(path: Path, contents: dict[Path, bytes]) -> tuple[ModuleType, LocalPath]:
    """Imports from a copy, as a worker does, so that a file missing from the bundle shows here."""
    bundle = FileBundle(path.parent, FileCollector(contents))
    file = bundle.collector.add_python(path, ":")
    reference = bundle.relative(file)
    scope = scope_of(bundle.files(), reference)
    try:
        with contextlib.redirect_stdout(sys.stderr):  # Standard output may be a list of ids.
            return find_module(scope, reference), file
    except KeyboardInterrupt:
        raise
    except BaseException as error:
        trace = own_traceback(error).rstrip()
        lines = re.findall(rf'File "{re.escape(bundle.relative(file.path))}", line (\d+)', trace)
        where = ":".join([shown(path), *lines[-1:]])
        message = f"{where} does not load: {error_line(error)}\n{textwrap.indent(trace, '    ')}"
        raise MistakeError(message) from None


def _declared(path: Path, contents: dict[Path, bytes]) -> dict[str, tuple[Op, LocalPath]]:
    module, file = load_module(path, contents)
    ops = {name: value for name, value in vars(module).items() if issubclass(type(value), Op)}
    return {name: (op, replace(file, suffix=f":{name}")) for name, op in ops.items()}
