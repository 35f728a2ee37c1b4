"""Line coverage of a C kernel, by the compiler's `--coverage` and its gcov.

gcov derives most counts from a few, on the premise that every function returned. The counts of a
launch that crashed are therefore kept apart, where they cannot cancel those of the others.
"""

import os
import re
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path

from msgspec.structs import replace

from workers.backends.arguments import entries_of
from workers.backends.build import libc_names
from workers.backends.build.compiler import first_error, run
from workers.backends.c.shared_library import CXX_SUFFIXES, is_clang, main_compiler
from workers.backends.coverage import merge
from workers.model.job import Coverage, LineState
from workers.model.kernel import Kernel
from workers.model.result import Failed

FLAGS = ("--coverage", "-fprofile-update=atomic", "-ffunction-sections", "-fdata-sections")
SAVE = "orchestrate_save_coverage"
RETURNED, CRASHED = "returned", "crashed"
"""The folders for the counts of launches that ended so."""

# The runtime's functions are hidden in the library, and linked only if something calls them.
_SAVER = f"""\
#ifdef __cplusplus
extern "C" {{
#endif
void __gcov_dump(void);
void __gcov_reset(void);
__attribute__((visibility("default"))) void {SAVE}(void);
void {SAVE}(void) {{ __gcov_dump(); __gcov_reset(); }}
#ifdef __cplusplus
}}
#endif
"""
_ROW = re.compile(r" *(-|#+|=+|-?\d+)\*?: *(\d+):(?:Source:(.*))?")
_DISASSEMBLED_LINE = re.compile(r"^(\S.*):(\d+)(?: \(discriminator \d+\))?$", re.MULTILINE)
_GENERATED = re.compile(r"^\w+ <(?:_sub_[ID]_|_GLOBAL__|__llvm_|asan\.).*\n(?:.+\n)*", re.MULTILINE)
"""The functions that start the runtimes. They borrow the last line of their file."""

Place = tuple[str, int]


def with_counters(kernel: Kernel) -> Kernel:
    """The kernel as it is built for `--coverage`. Raises `Failed` if its compiler does not run."""
    compiled = [path for path in kernel.sources if path.endswith((".c", *CXX_SUFFIXES))]
    if not (kernel.coverage and compiled):
        return kernel
    saver = SAVE + Path(compiled[0]).suffix
    files, sources = kernel.files | {saver: _SAVER.encode()}, (*kernel.sources, saver)
    # GCC would inline small functions before it counts, and then not list them as functions.
    late = () if is_clang(main_compiler(kernel)) else ("-fno-early-inlining",)
    return replace(kernel, files=files, sources=sources, flags=(*FLAGS, *late, *kernel.flags))


class Counters:
    """Moves a loaded library's counts to files. Its runtime does so too if it calls `exit`."""

    def __init__(self, save: Callable[[], object], folder: Path) -> None:
        self._save, self._folder = save, folder
        os.environ.update(GCOV_PREFIX=f"{folder}/{CRASHED}", GCOV_PREFIX_STRIP="0")

    def save(self, ending: str) -> None:
        os.putenv("GCOV_PREFIX", f"{self._folder}/{ending}")
        self._save()
        os.putenv("GCOV_PREFIX", f"{self._folder}/{CRASHED}")


@cache
def _find_gcov(compiler: tuple[str, ...]) -> tuple[str, ...] | None:
    """The one of the compiler's version, since each reads only its own format."""
    if is_clang(compiler):
        found = shutil.which(run([*compiler, "-print-prog-name=llvm-cov"])[1].strip())
        return (found, "gcov") if found else None
    major = run([*compiler, "-dumpversion"])[1].strip().partition(".")[0]
    real = Path(shutil.which(compiler[-1]) or compiler[-1]).resolve()
    sibling = real.with_name(re.sub(r"gcc|g\+\+|c\+\+|cc", "gcov", real.name, count=1))
    names = [*([str(sibling)] if sibling != real else []), f"gcov-{major}", "gcov"]
    return next(((found,) for name in names if (found := shutil.which(name))), None)


def what_is_missing(compiler: Sequence[str]) -> str | None:
    """Why this compiler cannot serve `--coverage`. Raises `Failed` if it does not run."""
    clang = is_clang(tuple(compiler))
    if not _find_gcov(tuple(compiler)):
        tool, package = ("llvm-cov", "llvm") if clang else ("gcov", "gcc")
        return f"--coverage needs the {tool} of `{compiler[0]}`: install it (Debian: {package})"
    with tempfile.TemporaryDirectory() as name:
        Path(name, "test.c").write_text(_SAVER)
        status, said = run([*compiler, *FLAGS, "-shared", "-fPIC", "test.c"], Path(name))
    advice = "; install its runtime (Debian: libclang-rt-dev)" * clang
    return f"`{compiler[0]}` refuses --coverage: {first_error(said)}{advice}" if status else None


def read_counts(kernel: Kernel, folder: Path, build: Path) -> Coverage:
    """The lines of the kernel's files, from the counts in `folder` of the build in `build`."""
    found: Coverage = {}
    with suppress(Failed):
        gcov = _find_gcov(main_compiler(kernel))
        for prefix in (folder / RETURNED, folder / CRASHED):
            if gcov and (counts := _with_their_graphs(prefix)):
                listing = run([*gcov, "-t", "-b", *counts], build)[1]
                merge(found, _states(kernel, build, list(functions_in(listing))))
    return found


def _with_their_graphs(prefix: Path) -> list[str]:
    """The files of counts. gcov wants each beside the graph that the compiler left in the build."""
    counts = [path for path in prefix.rglob("*.gcda") if not path.name.startswith(SAVE)]
    for graph in (path.with_suffix(".gcno") for path in counts):
        if not graph.is_symlink():
            graph.symlink_to("/" / graph.relative_to(prefix))
    return list(map(str, counts))


def functions_in(listing: str) -> Iterator[dict[Place, bool]]:
    """For each function in `gcov -t -b`, whether each of its lines with code was reached.

    A template's lines come once for all instances, and then under the name of each.
    """
    reached: dict[Place, bool] = defaultdict(bool)
    function_of: dict[Place, int] = {}
    path, function = "", 0
    for text in listing.split("\n"):
        row = _ROW.match(text)
        if row and row[2] == "0" and row[3]:
            path, function = row[3], function + 1
        elif row and row[1] != "-":
            reached[path, int(row[2])] |= row[1].isdigit() and 0 < int(row[1]) < 2**63
            function_of[path, int(row[2])] = function
        function += text.startswith("function ")
    functions: dict[int, dict[Place, bool]] = defaultdict(dict)
    for place, function in function_of.items():
        functions[function][place] = reached[place]
    return iter(functions.values())


def _states(
    kernel: Kernel, build: Path, functions: list[dict[Place, bool]]
) -> Iterator[tuple[str, int, LineState]]:
    own = {_real(build, path): path for path in kernel.files}
    entries = tuple(entries_of(kernel).values())
    linked = _linked_lines(build, kernel.sources, entries)
    for lines in functions:
        places = {(_real(build, path), line): hit for (path, line), hit in lines.items()}
        is_kernels = not linked or any(places.values()) or not linked.isdisjoint(places)
        missed = LineState.MISSED if is_kernels else LineState.UNRELATED
        for (path, line), is_reached in places.items():
            if path in own:
                yield own[path], line, LineState.REACHED if is_reached else missed


@lru_cache(maxsize=4096)
def _real(build: Path, path: str) -> str:
    return os.path.realpath(build / path)


@lru_cache(maxsize=64)
def _linked_lines(build: Path, sources: tuple[str, ...], entries: tuple[str, ...]) -> set[Place]:
    """The lines of the code that the entries can reach, as the linker sees it. Empty if unknown.

    A file often holds many kernels, and the lines of one say nothing about another.
    """
    objects = [f"./{path}.o" for path in sources if (build / f"{path}.o").exists()]
    roots = [f"-u{prefix}{entry}" for entry in entries for prefix in ("", libc_names.PREFIX)]
    with suppress(Failed), tempfile.TemporaryDirectory() as name:
        kept = str(Path(name, "kept"))
        link = ["ld", "--gc-sections", "--unresolved-symbols=ignore-all", "--entry=0"]
        if not run([*link, *roots, *objects, "-o", kept], build)[0]:
            listing = _GENERATED.sub("", run(["objdump", "-d", "-l", kept], build)[1])
            found = _DISASSEMBLED_LINE.findall(listing)
            return {(_real(build, path), int(line)) for path, line in found}
    return set()
