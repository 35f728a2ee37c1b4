"""Plans and runs the commands that build C and C++ sources into a shared library."""

import os
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from workers.backends.arguments import entries_of
from workers.backends.build import libc_names
from workers.backends.build.cache import cached_build
from workers.backends.build.compiler import identity, outside_dependencies, run_commands
from workers.model.kernel import Kernel
from workers.model.result import Failed

C_SUFFIXES = (".c", ".s", ".S")
CXX_SUFFIXES = (".cpp", ".cc", ".cxx", ".c++", ".C")
LINKED_SUFFIXES = (".o", ".a")
DEFAULT_FLAGS = ("-O2", "-g", "-fPIC")
"""The kernel's own flags come later, and so override these."""
SEARCH_VARIABLES = ("CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH", "LIBRARY_PATH")
LIBRARY = "built-kernel.so"
_SHARED_OBJECT = re.compile(r"\.so(\.\d+)*$")


@dataclass(frozen=True)
class BuildPlan:
    files: dict[str, bytes]
    attempts: list[list[list[str]]]
    """Lists of commands. A later one is tried if an earlier one fails."""
    libraries: list[str]
    """What to load, in order. The entry is in one of them."""


def find_compiler(chosen: str | None, cxx: bool) -> tuple[str, ...]:
    variable, usual = ("CXX", "c++") if cxx else ("CC", "cc")
    command = chosen or os.environ.get(variable, "").strip() or usual
    return (command,) if os.access(command, os.X_OK) else tuple(shlex.split(command))


def compiler_identities(kernel: Kernel) -> list[str]:
    languages = {path.endswith(CXX_SUFFIXES) for path in (*_compiled(kernel), *_linked(kernel))}
    return [
        identity(find_compiler(kernel.compiler, cxx), kernel.flags) for cxx in sorted(languages)
    ]


def plan(kernel: Kernel, defines: Sequence[str]) -> BuildPlan:
    """Plans a build. It names neither kernel nor entry, so kernels with equal sources share it."""
    files = {path: content for path, content in kernel.files.items() if not path.endswith(".py")}
    prebuilt = [path for path in (*kernel.libraries, *kernel.sources) if _is_prebuilt(path)]
    if not _compiled(kernel) and not _linked(kernel):
        return BuildPlan(files, [[]], prebuilt)
    variations: list[list[str]] = [[]]
    texts = (content for path, content in files.items() if not _is_prebuilt(path))
    if header := libc_names.renaming_header(texts, entries_of(kernel).values()):
        files[libc_names.HEADER] = header
        # The header is at odds with a source that works around the clash by itself.
        variations = [["-include", libc_names.HEADER], ["-fno-builtin"]]
    attempts = [_commands(kernel, [*extra, *defines], prebuilt) for extra in variations]
    return BuildPlan(files, attempts, [*prebuilt, LIBRARY])


def build(kernel: Kernel, recipe: BuildPlan) -> Path:
    """Builds, or finds in the cache, the folder with the libraries. Raises `Failed`."""

    def make(folder: Path) -> list[Path]:
        _run_until_one_works(recipe.attempts, folder)
        rules = [folder / f"{path}.d" for path in _compiled(kernel)]
        headers = [path for rule in rules for path in outside_dependencies(rule)]
        return [*headers, *_outside_archives(kernel)]

    search = [os.environ.get(name, "") for name in SEARCH_VARIABLES]
    key = [repr(recipe.attempts), *search, *compiler_identities(kernel)]
    return cached_build(recipe.files, key, make)


def _run_until_one_works(attempts: list[list[list[str]]], folder: Path) -> None:
    for commands in attempts:
        try:
            return run_commands(commands, folder)
        except Failed:
            if len(attempts) == 1:
                raise
    # Once more, so that the error and the log are those of the usual way.
    return run_commands(attempts[0], folder)


def _commands(kernel: Kernel, defines: list[str], prebuilt: list[str]) -> list[list[str]]:
    includes = [f"-I{folder}" for folder in kernel.include_dirs]
    common = [*DEFAULT_FLAGS, *includes, *defines]
    commands, objects = [], []
    for path in map(_as_argument, _compiled(kernel)):
        cxx = path.endswith(CXX_SUFFIXES)
        flags = [flag for flag in kernel.flags if _suits_language(flag, cxx)]
        types = ["-include", "stdint.h"] if _takes_integer_types(kernel, path) else []
        output = ["-MD", "-MF", f"{path}.d", "-c", path, "-o", f"{path}.o"]
        commands.append([*find_compiler(kernel.compiler, cxx), *common, *types, *flags, *output])
        objects.append(f"{path}.o")
    return [*commands, _link_command(kernel, objects, prebuilt)]


def _takes_integer_types(kernel: Kernel, path: str) -> bool:
    """Whether to include <stdint.h> for `DTYPE`. No header may precede a `#define _GNU_SOURCE`."""
    return not path.endswith((".s", ".S")) and b"_SOURCE" not in kernel.files.get(path, b"")


def _link_command(kernel: Kernel, objects: list[str], prebuilt: list[str]) -> list[str]:
    cxx = any(path.endswith(CXX_SUFFIXES) for path in kernel.sources)
    # -Bsymbolic: a call to the kernel's own function never goes to a namesake in this process.
    command = [*find_compiler(kernel.compiler, cxx), "-shared", "-Wl,-Bsymbolic", *objects]
    if linked := _linked(kernel):
        command += ["-Wl,--whole-archive", *map(_as_argument, linked), "-Wl,--no-whole-archive"]
    for path in map(PurePosixPath, prebuilt):
        where = PurePosixPath("$ORIGIN") / path.parent
        command += [f"-L{path.parent}", f"-l:{path.name}", "-Xlinker", f"-rpath={where}"]
    command += [flag for flag in kernel.flags if not flag.startswith("-std=")]
    command += [_library_argument(name) for name in kernel.libraries if name not in prebuilt]
    command += [f"-Wl,-rpath,{folder}" for folder in _library_folders(kernel)]
    # A `compiler` such as clang compiles C++ by its suffix, but links as for C.
    runtime = ["-lstdc++"] if cxx and kernel.compiler else []
    return [*command, *runtime, "-lm", "-o", LIBRARY]


def _library_folders(kernel: Kernel) -> list[str]:
    return [word[2:] for word in (*kernel.flags, *kernel.libraries) if word.startswith("-L/")]


def _outside_archives(kernel: Kernel) -> list[Path]:
    """The static libraries outside the build. A change to one calls for a new build."""
    words = [*kernel.flags, *map(_library_argument, kernel.libraries)]
    named = [f"lib{word[2:]}.a" for word in words if word.startswith("-l")]
    searched = [Path(folder, name) for folder in _library_folders(kernel) for name in named]
    return [*searched, *(Path(word) for word in words if word.startswith("/"))]


def _library_argument(name: str) -> str:
    is_path = "/" in name or name.endswith(LINKED_SUFFIXES)
    return name if is_path or name.startswith("-") else f"-l{name}"


def _suits_language(flag: str, cxx: bool) -> bool:
    return not flag.startswith("-std=") or ("++" in flag) == cxx


def _as_argument(path: str) -> str:
    return f"./{path}" if path.startswith(("-", "@")) else path


def _compiled(kernel: Kernel) -> list[str]:
    return [path for path in kernel.sources if path.endswith(C_SUFFIXES + CXX_SUFFIXES)]


def _linked(kernel: Kernel) -> list[str]:
    return [path for path in kernel.sources if path.endswith(LINKED_SUFFIXES)]


def _is_prebuilt(path: str) -> bool:
    return not path.startswith("-") and bool(_SHARED_OBJECT.search(path))
