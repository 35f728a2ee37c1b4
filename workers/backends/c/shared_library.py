"""Plans and runs the commands that build C and C++ sources into a shared library."""

import os
import shlex
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from workers.backends.arguments import entries_of
from workers.backends.build import libc_names, libraries
from workers.backends.build.cache import Inputs, cached_build
from workers.backends.build.compiler import IDENTITIES, run, run_commands
from workers.backends.build.inputs import ASK_LINKER, InputList
from workers.backends.build.libraries import is_shared, library_argument
from workers.model.kernel import Kernel
from workers.model.result import Failed

C_SUFFIXES = (".c", ".s", ".S")
CXX_SUFFIXES = (".cpp", ".cc", ".cxx", ".c++", ".C")
LINKED_SUFFIXES = (".o", ".a")
DEFAULT_FLAGS = ("-O2", "-g", "-fPIC")
"""The kernel's own flags come later, and so override these."""
LIBRARY = "built-kernel.so"
OUTPUT_WORDS = 7
"""How many words at the end of a compilation's command name its source and its products."""


@dataclass(frozen=True)
class BuildPlan:
    files: dict[str, bytes]
    attempts: list[list[list[str]]]
    """Lists of commands. A later one is tried if an earlier one fails."""
    libraries: list[str]
    """What to load, in order."""
    holders: list[str]
    """Those of them that are the kernel's sources, and so may hold its entry."""


def find_compiler(chosen: str | None, cxx: bool) -> tuple[str, ...]:
    variable, usual = ("CXX", "c++") if cxx else ("CC", "cc")
    command = chosen or os.environ.get(variable, "").strip() or usual
    words = [command] if os.access(command, os.X_OK) else shlex.split(command)
    # A build runs in a folder of its own.
    return tuple(
        str(Path(w).absolute()) if "/" in w and os.access(w, os.F_OK) else w for w in words
    )


def main_compiler(kernel: Kernel) -> tuple[str, ...]:
    """The one that links it."""
    return find_compiler(kernel.compiler, cxx=any(languages(kernel)))


@cache
def is_clang(compiler: tuple[str, ...]) -> bool:
    """Raises `Failed` if it does not run."""
    return "clang" in run([*compiler, "--version"])[1]


def languages(kernel: Kernel) -> list[bool]:
    """For each compiler that the kernel needs, whether it is the one for C++."""
    found = {path.endswith(CXX_SUFFIXES) for path in _compiled(kernel)}
    return sorted(found or ({False} if _linked(kernel) else ()))


def compiler_identity(kernel: Kernel, keep: bool = False) -> str:
    # Files that travel are not there yet, and their contents name the build anyway.
    flags = [flag for flag in kernel.flags if flag.partition("specs=")[2] not in kernel.files]
    questions = (
        [*find_compiler(kernel.compiler, cxx), *_flags(flags, cxx), "-###", "-shared", *_empty(cxx)]
        for cxx in languages(kernel)
    )
    return " ".join(IDENTITIES.of(question, keep) for question in questions)


def _empty(cxx: bool) -> list[str]:
    return ["-x", "c++" if cxx else "c", os.devnull]


def plan(kernel: Kernel, defines: Sequence[str]) -> BuildPlan:
    """Plans a build. It names neither kernel nor entry, so kernels with equal sources share it."""
    files = {path: content for path, content in kernel.files.items() if not path.endswith(".py")}
    prebuilt = [path for path in (*kernel.libraries, *kernel.sources) if is_shared(path)]
    loaded = libraries.load_order(kernel, prebuilt)
    holders = [path for path in prebuilt if path in kernel.sources or not kernel.sources]
    if not languages(kernel):
        return BuildPlan(files, [[]], loaded, holders)
    variations: list[list[str]] = [[]]
    texts = (content for path, content in files.items() if not is_shared(path))
    if header := libc_names.renaming_header(texts, entries_of(kernel).values()):
        files[libc_names.HEADER] = header
        # The header is at odds with a source that works around the clash by itself.
        variations = [["-include", libc_names.HEADER], ["-fno-builtin"]]
    attempts = [_commands(kernel, [*extra, *defines], prebuilt) for extra in variations]
    return BuildPlan(files, attempts, [*loaded, LIBRARY], [*holders, LIBRARY])


def build(kernel: Kernel, recipe: BuildPlan) -> Path:
    """Builds, or finds in the cache, the folder with the libraries. Raises `Failed`."""

    def make(folder: Path) -> Inputs:
        inputs = InputList(folder)
        if languages(kernel):
            commands, said = _run_until_one_works(recipe.attempts, folder)
            for path, command in zip(_compiled(kernel), commands, strict=False):
                empty = _empty(path.endswith(CXX_SUFFIXES))
                question = [*command[:-OUTPUT_WORDS], "-v", "-E", *empty, "-o", os.devnull]
                inputs.add_compilation(path, command, run(question, folder)[1])
            inputs.add_link(commands[-1], said)
            objects = [*(f"{path}.o" for path in _compiled(kernel)), *_linked(kernel)]
            libraries.note_definitions(kernel, objects, folder)
        inputs.add_loading(recipe.libraries)
        return inputs.result()

    key = [repr(recipe.attempts), *recipe.libraries]
    return cached_build(recipe.files, key, make, kernel.folders, compiler_identity(kernel))


def _run_until_one_works(
    attempts: list[list[list[str]]], folder: Path
) -> tuple[list[list[str]], str]:
    """The commands that worked, and what their linker said that it read."""
    # The first comes once more, so that the error and the log are those of the usual way.
    for commands in attempts if len(attempts) > 1 else ():
        with suppress(Failed):
            return commands, _run_asking(commands, folder)
    return attempts[0], _run_asking(attempts[0], folder)


def _run_asking(commands: list[list[str]], folder: Path) -> str:
    def asking(command: list[str]) -> list[str]:
        """GNU as lists what it read. Clang's own assembler refuses the flag."""
        compiler, rule = command[: command.index(DEFAULT_FLAGS[0])], command[-1][:-1] + "s.d"
        is_gcc = "Free Software Foundation" in run([*compiler, "--version"])[1]
        return [*command, "-Xassembler", f"--MD={rule}"] if is_gcc else command

    return run_commands([*map(asking, commands[:-1]), commands[-1]], folder, _linker(ASK_LINKER))


def _commands(kernel: Kernel, defines: list[str], prebuilt: list[str]) -> list[list[str]]:
    includes = [f"-I{folder}" for folder in kernel.include_dirs]
    common = [*DEFAULT_FLAGS, *includes, *defines]
    commands, objects = [], []
    for source in _compiled(kernel):
        path, cxx = _as_argument(source), source.endswith(CXX_SUFFIXES)
        flags = _flags([*kernel.source_flags.get(source, ()), *kernel.flags], cxx)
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
    command += libraries.shared_arguments(prebuilt)
    command += [flag for flag in kernel.flags if not flag.startswith("-std=")]
    command += [library_argument(name) for name in kernel.libraries if name not in prebuilt]
    command += _linker(libraries.run_path(command))
    # A `compiler` such as clang compiles C++ by its suffix, but links as for C.
    runtime = ["-lstdc++"] if cxx and kernel.compiler else []
    return [*command, *runtime, "-lm", "-o", LIBRARY]


def _linker(flags: Sequence[str]) -> list[str]:
    return [word for flag in flags for word in ("-Xlinker", flag)]


def _flags(flags: Sequence[str], cxx: bool) -> list[str]:
    """The flags for one language. With `-MMD` the list of what was read would be incomplete."""
    suitable = (flag for flag in flags if not flag.startswith("-std=") or ("++" in flag) == cxx)
    return [flag for flag in suitable if flag != "-MMD"]


def _as_argument(path: str) -> str:
    return f"./{path}" if path.startswith(("-", "@")) else path


def _compiled(kernel: Kernel) -> list[str]:
    return [path for path in kernel.sources if path.endswith(C_SUFFIXES + CXX_SUFFIXES)]


def _linked(kernel: Kernel) -> list[str]:
    return [path for path in kernel.sources if path.endswith(LINKED_SUFFIXES)]
