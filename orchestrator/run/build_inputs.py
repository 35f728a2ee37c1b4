"""Holds a run to one version of what its builds read besides the files that were sent."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from orchestrator.store.schema import NodeInputs
from orchestrator.suite.paths import is_file
from workers.backends import find_backend
from workers.backends.build.cache import file_state, version
from workers.model.job import BuildReport
from workers.model.kernel import Kernel
from workers.model.result import Failed, Failure


class InputLedger:
    def __init__(self, kernels: Sequence[Kernel], stored: Sequence[NodeInputs]) -> None:
        self._kernels = {kernel.name: kernel for kernel in kernels}
        self._files = {(s.node, path): text for s in stored for path, text in s.files.items()}
        self._tools = {(s.node, name): text for s in stored for name, text in s.tools.items()}
        self._own_tools = _OwnTools()

    def change(self, node: str, report: BuildReport) -> str | None:
        """What this build found to be other than an earlier one on that node did."""
        for path, state in report.outside.items():
            if self._files.get((node, path), state.content) != state.content:
                return path
        if self._tools.get((node, _name(report)), report.tools) != report.tools:
            return _compiler_of(_name(report))
        return None

    def add(self, node: str, report: BuildReport) -> NodeInputs | None:
        """What is new in the report, to be stored."""
        new = {p: state for p, state in report.outside.items() if (node, p) not in self._files}
        files, tools = {path: state.content for path, state in new.items()}, {}
        shared = [path for path, state in new.items() if version(path) == state.version]
        self._files.update(((node, path), text) for path, text in files.items())
        name = _name(report)
        if report.tools and (node, name) not in self._tools:
            tools[name] = self._tools[node, name] = report.tools
            if not report.processor and self._own_tools.of(self._kernels[name]) == report.tools:
                shared.append(name)
        return NodeInputs(node, files, tools, tuple(shared)) if files or tools else None

    def unsent(self, report: BuildReport) -> Failure | None:
        """The error of a build that lacked a file which it would have read on the driver."""
        root = self._kernels[report.kernel].root
        for path in report.missed if root else ():
            if is_file(Path(root, path)):
                message = (
                    f"the build would read {Path(root, path)}, which was not sent to the worker"
                )
                return Failure("build", "not_sent", f"{message}: name it in `files`")
        return None


class _OwnTools:
    """The identities of the driver's compilers. Most kernels of a suite share one."""

    def __init__(self) -> None:
        self._known: dict[tuple[object, ...], str] = {}

    def of(self, kernel: Kernel) -> str:
        backend = find_backend(kernel.backend)
        if (key := (backend.name, backend.tools(kernel), kernel.flags)) not in self._known:
            self._known[key] = ""
            with suppress(Failed):
                self._known[key] = backend.tool_identity(kernel)
        return self._known[key]


def changed_here(stored: Sequence[NodeInputs], kernels: Sequence[Kernel]) -> Iterator[str]:
    """What a run's builds read, and the driver sees to have changed since."""
    by_name, own_tools = {kernel.name: kernel for kernel in kernels}, _OwnTools()
    files = {(key, s.files[key]) for s in stored for key in s.shared if key in s.files}
    tools = {(key, s.tools[key]) for s in stored for key in s.shared if key in s.tools}
    yield from (path for path, content in sorted(files) if file_state(path).content != content)
    for name, identity in sorted(tools):
        if name in by_name and own_tools.of(by_name[name]) != identity:
            yield _compiler_of(name)


def unconfirmed_kernels(stored: Sequence[NodeInputs], kernels: Sequence[Kernel]) -> set[str]:
    """Those whose builds read what has changed since, or what the driver cannot see."""
    files = {(key, text, key in s.shared) for s in stored for key, text in s.files.items()}
    tools = {(key, text, key in s.shared) for s in stored for key, text in s.tools.items()}
    # Which build read which file is not stored.
    has_same_files = all(seen and file_state(path).content == text for path, text, seen in files)
    by_name, own_tools, found = {kernel.name: kernel for kernel in kernels}, _OwnTools(), set()
    for key, identity, seen in tools:
        name = key if key in by_name else key.rpartition(" for ")[0]
        if name in by_name and not (
            has_same_files and seen and own_tools.of(by_name[name]) == identity
        ):
            found.add(name)
    return found


def _name(report: BuildReport) -> str:
    return f"{report.kernel} for {report.processor}" if report.processor else report.kernel


def _compiler_of(kernel: str) -> str:
    return f"the compiler of {kernel} (or its environment)"
