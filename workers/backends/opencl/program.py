"""Building an OpenCL program, and finding its entries and what they take."""

import re
import shlex
import warnings
from collections.abc import Sequence
from contextlib import chdir
from functools import cache, partial
from pathlib import Path
from typing import Any

import pyopencl as cl

from workers.backends.base import BuildRequest
from workers.backends.device import POINTER_BYTES, DeviceProgram, Parameter, entries_of, no_entry
from workers.backends.opencl.launch import OpenclKernel, allocate
from workers.backends.opencl.session import Session, open_session, status_name
from workers.building.cache import COMMANDS, LOG, build_error, cached_build
from workers.building.compiler import first_error
from workers.building.macros import macros
from workers.results import Failed, Skipped

MAIN = "orchestrate_main.cl"
TYPES = {
    "float16": "half",
    "bfloat16": "ushort",
    "float32": "float",
    "float64": "double",
    "float8_e4m3fn": "uchar",
    "float8_e5m2": "uchar",
    "int8": "char",
    "int16": "short",
    "int32": "int",
    "int64": "long",
    "uint8": "uchar",
    "bool": "uchar",
}
SIZES = {"char": 1, "short": 2, "int": 4, "long": 8, "half": 2, "float": 4, "double": 8}
FLOATS = ("half", "float", "double")
POCL_BUILTIN_PREFIX = "_cl_"
"""PoCL renames its built-in functions by macros, and with them a kernel called `tanh`."""

_TYPE = re.compile(rf"(?:u|unsigned )?({'|'.join(SIZES)})(\d*)\s*(\*?)")
_HALF_AS_FLOAT = "".join(f"#define half{n} float{n}\n" for n in ("", 2, 3, 4, 8, 16))


class Source:
    """A kernel's sources in their build folder, to be compiled with text before or after."""

    def __init__(self, session: Session, request: BuildRequest, folder: Path) -> None:
        self._session, self.folder = session, folder
        kernel = request.kernel
        includes = [f"-I{path}" for path in (".", *kernel.include_dirs)]
        self.options = ["-cl-kernel-arg-info", *includes, *kernel.flags]
        # By the folder's path, which changes with the files: a driver's cache may not read them.
        self._text = "".join(f'#include "{folder / path}"\n' for path in (MAIN, *kernel.sources))
        self.log = ""

    def compile(self, before: str = "", after: str = "") -> Any:
        program = cl.Program(self._session.context, before + self._text + after)
        # Options cannot hold a space, so paths in them are relative to the folder.
        with warnings.catch_warnings(action="ignore"), chdir(self.folder):
            program.get_info(
                cl.program_info.NUM_DEVICES
            )  # Creates it, so that a failure has a log.
            status = None
            try:
                program.build(self.options)
            except cl.Error as error:
                status = status_name(error)
        log = program.get_build_info(self._session.device, cl.program_build_info.LOG)
        self.log = log.replace(f"{self.folder}/", "")
        if status:
            message = f"does not compile: {first_error(self.log) or status}"
            raise build_error("compile", message, self.log, self.folder)
        return program


def build_program(request: BuildRequest) -> DeviceProgram:
    session = open_session(request.device.index)
    if "float64" in request.variant.dtypes.values() and "cl_khr_fp64" not in session.extensions:
        raise Skipped("the device has no float64 (cl_khr_fp64)")
    files = {**request.kernel.files, MAIN: _preamble(session, request).encode()}
    # The driver caches what it compiles, so the folder is for includes and for reading.
    source = Source(session, request, cached_build(files, ["opencl"], lambda folder: None))
    program = _compile(session, request, source)
    entries, alignment = {}, 1
    for direction, name in entries_of(request.kernel).items():
        kernel = _find(program, name, source.folder)
        parameters, takes_local = _parameters(session, kernel, source)
        entries[direction] = OpenclKernel(
            session, name, kernel, parameters, takes_local, request.watch
        )
        alignment = max(alignment, _vector_alignment(kernel))
    return DeviceProgram(entries, partial(allocate, session), str(source.folder), alignment)


def _preamble(session: Session, request: BuildRequest) -> str:
    extensions = sorted(session.extensions & {"cl_khr_fp16", "cl_khr_fp64"})
    defined = macros(request.kernel, request.variant, request.op, TYPES)
    return "".join(
        [f"#pragma OPENCL EXTENSION {name} : enable\n" for name in extensions]
        + [f"#define {name} {text}\n" for name, text in sorted(defined.items())]
    )


def _compile(session: Session, request: BuildRequest, source: Source) -> Any:
    sources = shlex.join([*source.options, MAIN, *request.kernel.sources])
    (source.folder / COMMANDS).write_text(f"# clBuildProgram {sources}\n", "utf-8")
    try:
        return source.compile()
    except Failed:
        half = "float16" in request.variant.dtypes.values()
        if half and "cl_khr_fp16" not in session.extensions and _builds_without_half(source):
            raise Skipped(
                "the device has no float16 arithmetic (cl_khr_fp16); "
                "vload_half and vstore_half work without it"
            ) from None
        raise
    finally:
        (source.folder / LOG).write_text(source.log, "utf-8")


def _builds_without_half(source: Source) -> bool:
    """Tells a kernel that the device cannot take from one with a mistake in it."""
    log = source.log
    try:
        source.compile(before=_HALF_AS_FLOAT)
    except Failed:
        return False
    finally:
        source.log = log
    return True


def _find(program: Any, entry: str, folder: Path) -> Any:
    symbols = filter(None, program.kernel_names.split(";"))
    names = {symbol.removeprefix(POCL_BUILTIN_PREFIX): symbol for symbol in symbols}
    if entry not in names:
        raise no_entry("kernel", entry, names, folder)
    return cl.Kernel(program, names[entry])


def _each(kernel: Any, fact: str) -> list[Any]:
    key = getattr(cl.kernel_arg_info, fact)
    return [kernel.get_arg_info(position, key) for position in range(kernel.num_args)]


def _parameters(session: Session, kernel: Any, source: Source) -> tuple[Sequence[Parameter], bool]:
    """Those that `args` fills, and whether a `__local` one for `shared_memory` follows them."""
    spaces = cl.kernel_arg_address_qualifier
    columns = [_each(kernel, fact) for fact in ("TYPE_NAME", "NAME", "ADDRESS_QUALIFIER")]
    facts = list(zip(*columns, strict=True))
    takes_local = bool(facts) and facts[-1][2] == spaces.LOCAL
    parameters = []
    for type_name, name, space in facts[:-1] if takes_local else facts:
        text = f"{type_name} {name}"
        if space == spaces.LOCAL:
            message = f"`{text}` is __local, which only a kernel's last parameter can be"
            raise build_error("local_parameter", message, folder=source.folder)
        if space != spaces.PRIVATE:
            parameters.append(Parameter(text, ("pointer",), POINTER_BYTES))
        else:
            parameters.append(_number(session, type_name, text, source))
    return parameters, takes_local


def _number(session: Session, type_name: str, text: str, source: Source) -> Parameter:
    if known := _TYPE.fullmatch(type_name):
        size, is_float = SIZES[known[1]] * int(known[2] or 1), known[1] in FLOATS
    elif session.is_pocl:  # Other drivers check the size of a typedef's argument themselves.
        size, is_float = _probe_type(session, type_name, source)
    else:
        return Parameter(text, ("integer", "float"), None)
    return Parameter(text, ("float" if is_float else "integer",), size)


@cache
def _probe_type(session: Session, type_name: str, source: Source) -> tuple[int, bool]:
    """A type's size, and whether it is a float."""
    # The one constant that a host can read without a launch is a required work-group size.
    kind = f"_Generic(*({type_name} *)0, float: 2, double: 2, default: 1)"
    attribute = f"__attribute__((reqd_work_group_size(sizeof({type_name}), {kind}, 1)))"
    probe = source.compile(after=f"{attribute} kernel void orchestrate_probe(void) {{}}\n")
    size, code, _ = cl.Kernel(probe, "orchestrate_probe").get_work_group_info(
        cl.kernel_work_group_info.COMPILE_WORK_GROUP_SIZE, session.device
    )
    return size, code == 2


def _vector_alignment(kernel: Any) -> int:
    """A `float4 *` parameter may rely on its type's alignment, as a buffer's start would give."""
    types = filter(None, map(_TYPE.fullmatch, _each(kernel, "TYPE_NAME")))
    widths = [(SIZES[found[1]], int(found[2])) for found in types if found[2] and found[3]]
    return max((size * (4 if width == 3 else width) for size, width in widths), default=1)
