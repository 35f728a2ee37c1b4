"""Loads suite files into validated kernels, or reports all of their mistakes at once.

`draft` reads the files and validates them against `format`; `kernels` turns each table into a
`Kernel`, with one module for each group of keys.
"""

import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from orchestrator.errors import UsageError
from orchestrator.suite.conform import conform
from orchestrator.suite.draft import Draft, Layer, SuiteReader
from orchestrator.suite.format import KernelTable
from orchestrator.suite.kernels import read_kernel
from orchestrator.suite.mistakes import Document, Location, MistakeError, Mistakes
from orchestrator.suite.paths import find_file, find_suite
from orchestrator.suite.same_as import joined, read_same_as
from orchestrator.suite.user_ops import read_op
from workers.model.kernel import Kernel
from workers.model.text import encodable
from workers.ops.op import Op

__all__ = ["load_op", "load_suites", "load_table", "with_same_as"]


def load_suites(
    names: Iterable[str | os.PathLike[str]], files: set[Path] | None = None
) -> list[Kernel]:
    """The kernels of these files or bundled suites, in order. Raises `UsageError`.

    Every file that is read is added to `files`, even then.
    """
    mistakes = Mistakes()
    reader = SuiteReader(mistakes)
    written = [os.fspath(name) for name in names]
    for name in written:
        try:
            reader.read(find_suite(name, Path()))
        except MistakeError as mistake:
            mistakes.add_line(str(mistake), Path(name))
    contents: dict[Path, bytes] = {}
    named: dict[str, Draft] = {}
    kernels = [read_kernel(draft, contents, named) for draft in reader.drafts]
    if files is not None:
        files.update(reader.files, contents)
    by_name = dict.fromkeys(named) | {kernel.name: kernel for kernel in kernels if kernel}
    kernels = [
        kernel and read_same_as(draft, kernel, by_name)
        for draft, kernel in zip(reader.drafts, kernels, strict=True)
    ]
    mistakes.raise_if_any()
    if not kernels:
        raise UsageError(
            f"{', '.join(written)}: there is no [[kernel]] table; `orchestrate init` writes one"
        )
    found = [kernel for kernel in kernels if kernel is not None]
    unusable = [each.solution.mistake for each in found if each.solution and each.solution.mistake]
    if len(unusable) == len(found):  # Among others, each is its own kernel's build error.
        raise UsageError("\n".join(unusable))
    return found


def load_table(keys: dict[str, Any], own_op: tuple[Op, str] | None = None) -> Kernel:
    """One [[kernel]] table that Python code gives. Raises `UsageError`."""
    mistakes, location = Mistakes(), Location(Document(Path("keywords").absolute(), ""))
    table = conform(keys, KernelTable, location, mistakes)
    kernel = read_kernel(Draft([Layer(table, location)], (), mistakes), {}, {}, own_op)
    mistakes.raise_if_any()
    assert kernel
    return kernel


def with_same_as(kernel: Kernel, other: Kernel) -> Kernel:
    """For Python code, which has no suite to name the other in. Raises `UsageError`."""
    try:
        return joined(kernel, other)
    except MistakeError as mistake:
        raise UsageError(f"same_as: {mistake}") from None


def load_op(name: str, example: str | None = None, workloads: str | None = None) -> Op:
    """An op of the catalogue, a user's `FILE.py:NAME`, or a reference. Raises `UsageError`."""
    try:
        if name.lower().endswith(".json"):
            from orchestrator.suite.references import find_definition

            named = find_file(workloads, Path()) if workloads else None
            return find_definition(find_file(name, Path()), named, {})
        if workloads:
            raise UsageError("--workloads goes with a definition's JSON")
        if example or name.endswith(".py"):
            from orchestrator.suite.references import find_function

            return find_function(name, example, Path(), Path(), {})
        return read_op(name, Path(), (), {})[0]
    except MistakeError as mistake:
        raise UsageError(str(mistake)) from None


def suite_files(names: Sequence[str]) -> tuple[str, ...]:
    """The real path of each suite that exists, however it is named."""
    found = []
    for name in names:
        with suppress(MistakeError):
            found.append(encodable(str(find_suite(name, Path()))))
    return tuple(found)
