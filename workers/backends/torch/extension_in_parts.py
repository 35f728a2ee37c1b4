"""The quick build of an extension: its host code against precompiled headers, its kernels alone."""

import os
import re
import shlex
from collections.abc import Mapping
from pathlib import Path

import torch
from torch.utils import cpp_extension

from workers.backends.build.cache import COMMANDS, build_error, cached_build, write_files
from workers.backends.build.compiler import IDENTITIES, run, run_commands
from workers.backends.build.symbols import binutil
from workers.backends.cuda import stand_in_runtime
from workers.backends.torch import extension_headers as headers
from workers.backends.torch.extension_commands import ExtensionCommands, is_cuda, output_flags
from workers.backends.torch.extension_split import Parts

PRECOMPILED = "orchestrate_torch.h"
_PRELUDE = Path(__file__).with_name("host_prelude.h")
_SHARED_STUBS = "--static-global-template-stub"
_INCLUDES_TORCH = re.compile(rb'#\s*include\s*[<"](?:torch|ATen|c10)/')
# After such a source another may follow in one unit, and gains nothing that it did not include.
_OTHER_DIRECTIVE = re.compile(
    rb"(?m)^\s*#(?!\s*include\s*<(?:torch/extension\.h|vector)>)|\busing\b"
)


def build_in_parts(
    commands: ExtensionCommands,
    sources: Mapping[str, bytes],
    needs_front_end: bool,
    tools: str,
    folder: Path,
) -> None:
    """Raises `Failed`, which says nothing about the sources: they may only be hard to split."""
    if not any(map(_INCLUDES_TORCH.search, sources.values())):
        raise build_error("compile", "it has no use for torch's headers")
    in_cuda = list(filter(is_cuda, sources))
    plain = [path for path in in_cuda if not _INCLUDES_TORCH.search(sources[path])]
    split = {p: Parts(p, sources[p], len(in_cuda) == 1) for p in in_cuda if p not in plain}
    units = {path: text for path, text in sources.items() if path not in in_cuda}
    for path, parts in split.items():
        units[path] = f'#include "{_PRELUDE.name}"\n'.encode() + parts.host()
    first, last = next(iter(units)), next(reversed(units))
    is_plain = not _OTHER_DIRECTIVE.search(units[first]) and first not in split
    if len(units) == 2 and last in split and is_plain:  # Each unit has a fixed cost of seconds.
        units = {last: b"%s\n%s" % (units[first], units[last])}

    compiler = [*shlex.split(cpp_extension.get_cxx_compiler()), "-fPIC", *commands.of_torch]
    compiler += [headers.BINDS, *_toolkit_includes(commands.nvcc)]
    done: list[list[str]] = []

    def do(*more: list[str]) -> None:
        done.extend(more)
        run_commands(more, folder)

    objects = []
    for path, text in units.items():
        flags = commands.flags(path)
        standard = ["-" + flag.lstrip("-") for flag in flags if flag.lstrip("-").startswith("std=")]
        if path in split:
            flags = [*cpp_extension.COMMON_NVCC_FLAGS, *flags]
            flags = [flag for flag in flags if flag.startswith(("-D", "-U", "-I"))]
        shared = _precompiled([*compiler, *standard], needs_front_end, tools)
        ours = ["-include", str(shared / PRECOMPILED), f"-I{shared / headers.FOLDER}"]
        write_files(folder, {(unit := f"{path}.host.cpp"): text})
        do([*compiler, *standard, *ours, *commands.of_user, *flags, *output_flags(unit)])
        objects.append(f"{unit}.o")

    listing = binutil("nm", "--undefined-only", "--demangle", *(str(folder / o) for o in objects))
    wanted = sorted(set(re.findall(r"(?m)^ +U (.+)", listing)))
    stubs = [f"{_SHARED_STUBS}=false"] * (_SHARED_STUBS in run([commands.nvcc, "--help"])[1])
    for path, parts in split.items():
        write_files(folder, {(unit := f"{path}.device.cu"): parts.device(wanted)})
        do(commands.compile(unit, *stubs))
        objects.append(f"{unit}.o")
        # Both parts define what is `__host__ __device__`.
        defined = re.findall(r"(?m) [TDBR] (\S+)$", binutil("nm", str(folder / objects[-1])))
        do(["objcopy", *(f"--weaken-symbol={name}" for name in defined), objects[-1]])
    for path in plain:
        do(commands.compile(path, f"-I{shared / headers.FOLDER}", headers.BINDS))
        objects.append(f"{path}.o")
    do(link := commands.link([*objects, str(shared / f"{stand_in_runtime.SOURCE}.o")]))
    (folder / COMMANDS).write_text("".join(f"{shlex.join(command)}\n" for command in done))

    listing = binutil("nm", "--dynamic", "--undefined-only", "--demangle", str(folder / link[-1]))
    if any(each.kernels_among(re.findall(r"(?m)^ +\w (.+)", listing)) for each in split.values()):
        raise build_error("compile", "a kernel was lost between the host and the device code")


def _precompiled(compiler: list[str], needs_front_end: bool, tools: str) -> Path:
    """The folder of what every extension's build shares."""
    files = headers.stand_ins() | ({} if needs_front_end else headers.without_front_end())
    files |= stand_in_runtime.FILES | {PRECOMPILED: b"#include <torch/extension.h>\n"}
    files[f"{headers.FOLDER}/{_PRELUDE.name}"] = _PRELUDE.read_bytes()

    def make(folder: Path) -> None:
        header = [f"-I{folder / headers.FOLDER}", "-x", "c++-header", PRECOMPILED]
        runtime = ["-c", stand_in_runtime.SOURCE, "-o", f"{stand_in_runtime.SOURCE}.o"]
        run_commands([[*compiler, *header], [*compiler, *runtime]], folder)

    tools += IDENTITIES.of([compiler[0], "-###", "-E", "-x", "c++", os.devnull], keep=True)
    return cached_build(files, [torch.__version__, *compiler], make, tools=tools)


def _toolkit_includes(nvcc: str) -> list[str]:
    said = run([nvcc, "--dryrun", "-c", "-x=cu", os.devnull])[1]
    return [word for line in re.findall(r"INCLUDES=(.*)", said) for word in shlex.split(line)]
