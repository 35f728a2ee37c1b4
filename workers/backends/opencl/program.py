"""Compiles a kernel's OpenCL sources, and finds its entries and their parameters."""

import re
import shlex
import warnings
from collections.abc import Iterable
from contextlib import chdir
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import pyopencl as cl

from workers.backends.arguments import entries_of
from workers.backends.base import BuildRequest
from workers.backends.build.cache import (
    COMMANDS,
    LOG,
    Inputs,
    build_error,
    cached_build,
    keep_text,
    read_stamp,
)
from workers.backends.build.compiler import check_room, first_error
from workers.backends.build.inputs import InputList
from workers.backends.build.macros import OPENCL_TYPES, macros
from workers.backends.device import no_entry
from workers.backends.device.program import POINTER_BYTES, DeviceProgram, Parameter
from workers.backends.opencl.driver import (
    CopiedAllocation,
    HostAllocation,
    OpenclContext,
    OpenclKernel,
    open_context,
    open_oclgrind,
    status_name,
    works_in_place,
)
from workers.backends.opencl.oclgrind_program import OclgrindProgram, create_on_oclgrind
from workers.model.result import Failed, Skipped
from workers.system.files import digest

PRELUDE = "orchestrate_prelude.cl"
FIXED_WIDTH = {
    f"{sign}int{bits}_t": sign + name
    for sign in ("", "u")
    for bits, name in ((8, "char"), (16, "short"), (32, "int"), (64, "long"))
}
"""OpenCL C has no <stdint.h>, yet the calling convention is written in its types."""
_OWN_FIXED_WIDTH = re.compile(rb"(?:typedef\s[\w\s]*\s(?=\w+\s*;)|#\s*define\s+)(u?int\d+_t)\b")
_HALF_AS_FLOAT = "".join(f"#define half{n} float{n}\n" for n in ("", 2, 3, 4, 8, 16))
SIZES = {"char": 1, "short": 2, "int": 4, "long": 8, "half": 2, "float": 4, "double": 8}
FLOATS = ("half", "float", "double")
POCL_BUILTIN_PREFIX = "_cl_"
"""PoCL renames its built-in functions by macros, and with them a kernel called `tanh`."""

_SCALARS = "|".join(SIZES)
_TYPE = re.compile(rf"(?:u|unsigned )?({_SCALARS})(\d*)\s*\*?")
_VECTOR_POINTER = re.compile(rf"\b(u?(?:{_SCALARS})(?:2|3|4|8|16))\s*(?:const\s*)?\*")


class OpenclSource:
    """A kernel's sources in their build folder."""

    def __init__(self, context: OpenclContext, request: BuildRequest) -> None:
        self.context, self._request = context, request
        kernel = request.kernel
        files = {**kernel.files, PRELUDE: _prelude(context, request).encode()}
        includes = [f"-I{path}" for path in kernel.include_dirs]
        self._options = ["-cl-kernel-arg-info", *includes, *kernel.flags, "-I."]
        if context.is_oclgrind and not any(flag.startswith("-O") for flag in kernel.flags):
            # Optimised code has instructions that Oclgrind lacks, and speculative loads.
            self._options.append("-cl-opt-disable")
        self._paths = (PRELUDE, *kernel.sources)

        def make(folder: Path) -> Inputs:
            inputs = InputList(folder)
            inputs.add_text(self._paths, self._options)
            return inputs.result()

        # The driver caches what it compiles, so the folder is for includes and for reading.
        self.folder = cached_build(files, ["opencl", *self._options], make, kernel.folders)
        stamp = read_stamp(self.folder)
        outside = sorted((path, s.content) for path, s in stamp.outside.items()) if stamp else []
        self._version = digest({"": ascii(outside).encode()})
        self._log = ""

    def build(self) -> Any:
        """The program, with its command and log kept. Raises `Failed` or `Skipped`."""
        command = shlex.join([*self._options, *self._paths])
        keep_text(self.folder / COMMANDS, f"# clBuildProgram {command}\n")
        try:
            try:
                return self.compile()
            finally:
                keep_text(self.folder / LOG, self._log)
        except Failed:
            check_room(self.folder, self._log)
            if self._only_lacks_half():
                raise Skipped(
                    "the device has no float16 arithmetic (cl_khr_fp16); "
                    "vload_half and vstore_half work without it"
                ) from None
            raise

    def compile(self, before: str = "", after: str = "") -> Any:
        # A driver's cache may not read what is included, so this text changes with all of that.
        text = "".join(f'#include "{self.folder / path}"\n' for path in self._paths)
        text += f"#define ORCHESTRATE_INPUTS_{self._version}\n"
        program = cl.Program(self.context.handle, before + text + after)
        status = None
        # Options cannot hold a space, so paths in them are relative to the folder.
        with warnings.catch_warnings(action="ignore"), chdir(self.folder):
            program.get_info(cl.program_info.NUM_DEVICES)  # Creates it, so a failure has a log.
            try:
                program.build(self._options)
            except cl.Error as error:
                status = status_name(error)
        log = program.get_build_info(self.context.device, cl.program_build_info.LOG)
        self._log = log.replace(f"{self.folder}/", "")
        if status:
            message = f"does not compile: {first_error(self._log) or status}"
            raise build_error("compile", message, self._log, self.folder)
        return program

    def _only_lacks_half(self) -> bool:
        """Whether it would compile on a device with float16 arithmetic."""
        has_half = "float16" in self._request.variant.dtypes.values()
        if not has_half or "cl_khr_fp16" in self.context.extensions:
            return False
        try:
            self.compile(before=_HALF_AS_FLOAT)
        except Failed:
            return False
        return True


def _prelude(context: OpenclContext, request: BuildRequest) -> str:
    extensions = sorted(context.extensions & {"cl_khr_fp16", "cl_khr_fp64"})
    own = _OWN_FIXED_WIDTH.findall(b"\n".join(request.kernel.files.values()))
    defined = {name: text for name, text in FIXED_WIDTH.items() if name.encode() not in own}
    defined |= macros(request.kernel, request.variant, request.op, OPENCL_TYPES)
    return "".join(
        [f"#pragma OPENCL EXTENSION {name} : enable\n" for name in extensions]
        + [f"#define {name} {text}\n" for name, text in sorted(defined.items())]
    )


class ArgumentInfo(NamedTuple):
    """A parameter, as the driver describes it."""

    type_name: str
    name: str
    space: int


def build_program(request: BuildRequest) -> DeviceProgram:
    context = open_oclgrind() if request.device.emulator else open_context(request.device.index)
    if "float64" in request.variant.dtypes.values() and "cl_khr_fp64" not in context.extensions:
        raise Skipped("the device has no float64 (cl_khr_fp64)")
    source = OpenclSource(context, request)
    program = source.build()
    texts = [content.decode(errors="replace") for content in request.kernel.files.values()]
    entries = {}
    for direction, name in entries_of(request.kernel).items():
        kernel = _find(program, name, source.folder, context.is_oclgrind)
        declared = _declared(kernel)
        texts += [each.type_name for each in declared]
        local = {
            position: _size(each.type_name) or max(SIZES.values())
            for position, each in enumerate(declared)
            if each.space == cl.kernel_arg_address_qualifier.LOCAL
        }
        given = [_parameter(each, source) for at, each in enumerate(declared) if at not in local]
        entries[direction] = OpenclKernel(context, name, kernel, given, local, request.watch)
    if context.is_oclgrind:
        return OclgrindProgram(request, entries, context, str(source.folder))
    copies = not works_in_place(context)
    allocate = partial(CopiedAllocation if copies else HostAllocation, context)
    return DeviceProgram(request, entries, allocate, str(source.folder), _alignment(texts), copies)


def _find(program: Any, entry: str, folder: Path, is_oclgrind: bool) -> Any:
    symbols = filter(None, program.kernel_names.split(";"))
    names = {symbol.removeprefix(POCL_BUILTIN_PREFIX): symbol for symbol in symbols}
    if entry not in names:
        raise no_entry("kernel", entry, names, folder)
    return create_on_oclgrind(program, entry) if is_oclgrind else cl.Kernel(program, names[entry])


def _declared(kernel: Any) -> list[ArgumentInfo]:
    keys = cl.kernel_arg_info
    facts = (keys.TYPE_NAME, keys.NAME, keys.ADDRESS_QUALIFIER)
    return [
        ArgumentInfo(*(kernel.get_arg_info(position, fact) for fact in facts))
        for position in range(kernel.num_args)
    ]


def _size(type_name: str) -> int | None:
    """The size of a built-in type, or of what it points to. None for any other type."""
    if not (known := _TYPE.fullmatch(type_name)):
        return None
    width = int(known[2] or 1)
    return SIZES[known[1]] * (4 if width == 3 else width)


def _parameter(declared: ArgumentInfo, source: OpenclSource) -> Parameter:
    type_name, text = declared.type_name, f"{declared.type_name} {declared.name}"
    if declared.space != cl.kernel_arg_address_qualifier.PRIVATE:
        return Parameter(text, ("pointer",), POINTER_BYTES)
    if size := _size(type_name):
        is_float = type_name.startswith(FLOATS)
    elif source.context.is_pocl:  # Other drivers check the size of a typedef's argument themselves.
        size, is_float = _probe_type(type_name, source)
    else:
        return Parameter(text, ("integer", "float"), None)
    return Parameter(text, ("float" if is_float else "integer",), size)


@cache
def _probe_type(type_name: str, source: OpenclSource) -> tuple[int, bool]:
    """A type's size, and whether it is a float."""
    # The one constant that a host can read without a launch is a required work-group size.
    kind = f"_Generic(*({type_name} *)0, float: 2, double: 2, default: 1)"
    attribute = f"__attribute__((reqd_work_group_size(sizeof({type_name}), {kind}, 1)))"
    probe = source.compile(after=f"{attribute} kernel void orchestrate_probe(void) {{}}\n")
    size, code, _ = cl.Kernel(probe, "orchestrate_probe").get_work_group_info(
        cl.kernel_work_group_info.COMPILE_WORK_GROUP_SIZE, source.context.device
    )
    return size, code == 2


def _alignment(texts: Iterable[str]) -> int:
    """The alignment of the widest vector pointer in the source, which OpenCL would provide."""
    vectors = {name for text in texts for name in _VECTOR_POINTER.findall(text)}
    return max((_size(name) or 1 for name in vectors), default=1)
