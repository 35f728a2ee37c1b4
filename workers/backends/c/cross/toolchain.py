"""Finds the cross compiler and QEMU on the `PATH`, and builds the launcher with them."""

import os
import re
import shlex
import shutil
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from workers.backends.build.cache import Inputs, cached_build
from workers.backends.build.compiler import IDENTITIES, run, run_commands, search_path
from workers.backends.c.cross.processors import (
    AARCH64,
    PROCESSORS,
    RISCV64,
    Processor,
    architecture_flags,
    models,
    vector_bits,
)
from workers.backends.c.cross.qemu_process import Ended, QemuProcess
from workers.backends.c.shared_library import find_compiler, languages
from workers.model.kernel import Kernel
from workers.model.result import Failed
from workers.system.environment import HEAP_CHECKS

LAUNCHER = Path(__file__).with_name("launcher.c")
USUAL, CXX, RECENT = "$CC", "$CXX", "$RECENT"
"""What a kernel asks of the toolchain, unless it names a compiler. `RECENT` is for RISC-V, whose
compilers have had RVV intrinsics and `_Float16` since these versions:
"""
RECENT_GCC, RECENT_CLANG = 13, 16
QEMU_WITH_MAX_RISCV = (8, 2)
_TOOLCHAIN_FLAGS = ("--sysroot=", "--gcc-toolchain=", "--gcc-install-dir=", "-fuse-ld=")


class Toolchain(NamedTuple):
    processor: Processor
    compiler: tuple[str, ...]

    def build(self, source: bytes, *flags: str) -> Path:
        """Compiles and links one C file of ours. Raises `Failed`."""
        command = [*self.compiler, "-O1", "-fPIC", "-x", "c", "source.c", *flags, "-o", "built"]

        def make(folder: Path) -> Inputs:
            run_commands([command], folder)
            return Inputs([self._file("libc.so.6")])

        return cached_build({"source.c": source}, command, make, tools=self._identity()) / "built"

    def command(self, bits: int) -> list[str]:
        """Starts the launcher on a model with vectors of that length. Raises `Failed`."""
        launcher = self.build(LAUNCHER.read_bytes(), "-funwind-tables", "-ldl", "-lm")
        return [*self.runner(bits), str(launcher)]

    def runner(self, bits: int) -> list[str]:
        """Runs a program that this compiler built, with the libraries that came with it."""
        libraries = map(self._file, ("libc.so.6", "libgcc_s.so.1", "libstdc++.so.6"))
        folders = [*search_path("LD_LIBRARY_PATH"), *(str(Path(p).parent) for p in libraries if p)]
        folders = list(dict.fromkeys(folders))
        loader = [self._file(self.processor.loader), "--library-path", ":".join(folders)]
        if checks := self._file(HEAP_CHECKS["LD_PRELOAD"]):
            loader += ["--preload", checks]
        return [_qemu(self.processor), "-cpu", _cpu(self.processor, bits), *loader]

    def prepare(self, bits: int) -> None:
        """Asks the tools all that `command` needs to know. Raises `Failed`."""
        self._identity(keep=True)
        self.runner(bits)

    def _identity(self, keep: bool = False) -> str:
        return IDENTITIES.of([*self.compiler, "-###", "-x", "c", os.devnull], keep)

    def _file(self, name: str) -> str:
        said = _answer(*self.compiler, f"-print-file-name={name}").rpartition("\n")[2]
        return str(Path(said).parent.resolve() / name) if said.startswith("/") else ""


def toolchain_of(processor: Processor, kernel: Kernel) -> Toolchain:
    own = (flag for flag in kernel.flags if flag.startswith(_TOOLCHAIN_FLAGS))
    return Toolchain(processor, (*_compiler(processor, _need(processor, kernel)), *own))


def for_processor(processor: Processor, kernel: Kernel) -> Kernel:
    """The kernel with the compiler and the flags that build it for this processor."""
    more = ["zfh"] * _has_half(kernel)  # An older libgcc for RISC-V cannot convert a half.
    own = {path: _not_native(flags) for path, flags in kernel.source_flags.items()}
    if (portable := replace(kernel, flags=_not_native(kernel.flags), source_flags=own)) != kernel:
        kernel = portable
        more = [name for name in processor.extensions if not name.startswith("zv")]
    compiler = shlex.join(_compiler(processor, _need(processor, kernel)))
    return with_default_flags(processor.name, replace(kernel, compiler=compiler), *more)


def with_default_flags(name: str, kernel: Kernel, *features: str) -> Kernel:
    """Adds the flags that a kernel needs on this processor, whether real or emulated."""
    processor = PROCESSORS[name]
    # Without unwind tables, a crash in the C library cannot be traced to a line of the kernel.
    flags = ["-fasynchronous-unwind-tables", *architecture_flags(processor, kernel, *features)]
    if _has_half(kernel) and processor is AARCH64 and True in languages(kernel):
        compiler = find_compiler(kernel.compiler, cxx=True)
        if not _is_clang(compiler) and _major(*compiler) < RECENT_GCC:
            flags.append("-D_Float16=__fp16")  # Which is all that its C++ has.
    return replace(kernel, flags=(*flags, *kernel.flags))


def needs(name: str, kernel: Kernel | None) -> tuple[str, ...]:
    """What to ask `missing` and `self_test` about."""
    processor = PROCESSORS[name]
    if kernel is None:
        return (USUAL, CXX, RECENT) if processor is RISCV64 else (USUAL, CXX)
    return _need(processor, kernel), *[CXX] * (True in languages(kernel) and not kernel.compiler)


def missing(name: str, need: str) -> str | None:
    processor = PROCESSORS[name]
    packages = {_qemu(processor): "qemu-user"}
    if need in (USUAL, CXX, RECENT) or _is_clang(_compiler(processor, need)):
        packages[f"{processor.triple}-gcc"] = f"gcc-{processor.triple}"
    if need == CXX:
        packages[f"{processor.triple}-g++"] = f"g++-{processor.triple}"
    if absent := [program for program in packages if not shutil.which(program)]:
        advice = " ".join(packages[program] for program in absent)
        return (
            f"there is no {' or '.join(f'`{p}`' for p in absent)}; on Debian: apt install {advice}"
        )
    if need == RECENT and not _recent_compiler(processor):
        return (
            f"RVV intrinsics and float16 need gcc {RECENT_GCC} or clang {RECENT_CLANG} at least; "
            "on Debian: apt install clang-19"
        )
    return None


def self_test(name: str, need: str) -> str | None:
    """What goes wrong when the launcher is built, and started on a model with vectors."""
    processor = PROCESSORS[name]
    toolchain = Toolchain(processor, _compiler(processor, need))
    try:
        made_for = _answer(*toolchain.compiler, "-dumpmachine")
        if not made_for.replace("arm64", AARCH64.name).startswith(name):
            return f"`{toolchain.compiler[0]}`, which `compiler` names, builds for {made_for}"
        QemuProcess(toolchain.command(256), 256, quietly=True).close()
    except (Failed, OSError) as error:
        return str(error)
    except Ended as ended:
        return f"`{_qemu(processor)}` does not run a trivial program: {ended}"
    return None


def _not_native(flags: Sequence[str]) -> tuple[str, ...]:
    return tuple(flag for flag in flags if flag not in ("-march=native", "-mcpu=native"))


def _need(processor: Processor, kernel: Kernel) -> str:
    if kernel.compiler or processor is not RISCV64:
        return kernel.compiler or USUAL
    is_vector = any(map(vector_bits, models(processor, kernel)))
    return RECENT if is_vector or _has_half(kernel) else USUAL


def _has_half(kernel: Kernel) -> bool:
    return any("float16" in variant.dtypes.values() for variant in kernel.variants)


def _compiler(processor: Processor, need: str) -> tuple[str, ...]:
    usual = f"{processor.triple}-gcc"
    if need in (USUAL, CXX, RECENT):
        need = (need == RECENT and _recent_compiler(processor)) or usual
    words = tuple(_cross_name(processor, word) for word in find_compiler(need, cxx=False))
    if not _is_clang(words):
        return words
    is_aimed = any(word.startswith(("--target=", "-target")) for word in words)
    # On RISC-V, DWARF 5 has relocations on which GNU ld before 2.41 crashes.
    return (*words, *[f"--target={processor.triple}"] * (not is_aimed), "-gdwarf-4")


def _cross_name(processor: Processor, word: str) -> str:
    name = word.removeprefix("/usr/bin/")  # As CMake records the system's compiler.
    name = {"cc": "gcc", "c++": "g++"}.get(name, name)
    return f"{processor.triple}-{name}" if re.fullmatch(r"g(cc|\+\+)(-\d+)?", name) else word


def _is_clang(words: Sequence[str]) -> bool:
    return any(Path(word).name.startswith("clang") for word in words)


def _recent_compiler(processor: Processor) -> str | None:
    """The cross gcc if it is recent enough, or else the latest versioned or plain one that is."""
    gcc = f"{processor.triple}-gcc"
    if _major(gcc) >= RECENT_GCC:
        return gcc
    for name, least in ((gcc, RECENT_GCC), ("clang", RECENT_CLANG)):
        paths = (path for folder in os.get_exec_path() for path in Path(folder).glob(f"{name}-*"))
        suffixes = (path.name.removeprefix(f"{name}-") for path in paths if path.exists())
        if (latest := max(map(int, filter(str.isdigit, suffixes)), default=0)) >= least:
            return f"{name}-{latest}"
    return "clang" if _major("clang") >= RECENT_CLANG else None


def _major(*compiler: str) -> int:
    with suppress(Failed, ValueError):
        return int(_answer(*compiler, "-dumpversion").partition(".")[0])
    return 0


def _qemu(processor: Processor) -> str:
    usual, static = f"qemu-{processor.name}", f"qemu-{processor.name}-static"
    return static if not shutil.which(usual) and shutil.which(static) else usual


def _cpu(processor: Processor, bits: int) -> str:
    if processor is AARCH64:
        vectors = f"sve-default-vector-length={bits // 8}" if bits else "sve=off"
        return f"max,pauth=off,{vectors}"
    said = re.search(r"version (\d+)\.(\d+)", _answer(_qemu(processor), "--version"))
    is_old = said and (int(said[1]), int(said[2])) < QEMU_WITH_MAX_RISCV
    if not bits:
        return "rv64,Zfh=true" if is_old else "rv64,zfh=true"
    # Lanes that an instruction leaves undefined become all ones, as they may on a chip.
    vectors = f"vlen={bits},vext_spec=v1.0,rvv_ta_all_1s=true,rvv_ma_all_1s=true"
    return f"rv64,Zfh=true,v=true,{vectors}" if is_old else f"max,{vectors}"


def _answer(*question: str) -> str:
    """What a tool says, asked once for each file that the `PATH` has for it. Raises `Failed`."""
    return _cached_answer(question, shutil.which(question[0]))


@cache
def _cached_answer(question: tuple[str, ...], program: str | None) -> str:
    return run(question)[1].strip()
