"""From a kernel to an OpenCL program: its entries, and what they take."""

import re
from collections.abc import Iterable
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import pyopencl as cl

from workers.backends.arguments import entries_of
from workers.backends.base import BuildRequest
from workers.backends.device.errors import no_entry
from workers.backends.device.parameters import POINTER_BYTES, Parameter
from workers.backends.device.program import DeviceProgram
from workers.backends.opencl.launch import (
    CopiedAllocation,
    HostAllocation,
    OpenclKernel,
    works_in_place,
)
from workers.backends.opencl.session import open_session
from workers.backends.opencl.source import Source
from workers.model.result import Skipped

SIZES = {"char": 1, "short": 2, "int": 4, "long": 8, "half": 2, "float": 4, "double": 8}
FLOATS = ("half", "float", "double")
POCL_BUILTIN_PREFIX = "_cl_"
"""PoCL renames its built-in functions by macros, and with them a kernel called `tanh`."""

_SCALARS = "|".join(SIZES)
_TYPE = re.compile(rf"(?:u|unsigned )?({_SCALARS})(\d*)\s*\*?")
_VECTOR_POINTER = re.compile(rf"\b(u?(?:{_SCALARS})(?:2|3|4|8|16))\s*(?:const\s*)?\*")


class ArgumentInfo(NamedTuple):
    """A parameter, as the driver describes it."""

    type_name: str
    name: str
    space: int


def build_program(request: BuildRequest) -> DeviceProgram:
    session = open_session(request.device.index)
    if "float64" in request.variant.dtypes.values() and "cl_khr_fp64" not in session.extensions:
        raise Skipped("the device has no float64 (cl_khr_fp64)")
    source = Source(session, request)
    program = source.build()
    texts = [content.decode(errors="replace") for content in request.kernel.files.values()]
    entries = {}
    for direction, name in entries_of(request.kernel).items():
        kernel = _find(program, name, source.folder)
        declared = _declared(kernel)
        texts += [each.type_name for each in declared]
        local = {
            position: _size(each.type_name) or max(SIZES.values())
            for position, each in enumerate(declared)
            if each.space == cl.kernel_arg_address_qualifier.LOCAL
        }
        given = [_parameter(each, source) for at, each in enumerate(declared) if at not in local]
        entries[direction] = OpenclKernel(session, name, kernel, given, local, request.watch)
    copies = not works_in_place(session)
    allocate = partial(CopiedAllocation if copies else HostAllocation, session)
    return DeviceProgram(request, entries, allocate, str(source.folder), _alignment(texts), copies)


def _find(program: Any, entry: str, folder: Path) -> Any:
    symbols = filter(None, program.kernel_names.split(";"))
    names = {symbol.removeprefix(POCL_BUILTIN_PREFIX): symbol for symbol in symbols}
    if entry not in names:
        raise no_entry("kernel", entry, names, folder)
    return cl.Kernel(program, names[entry])


def _declared(kernel: Any) -> list[ArgumentInfo]:
    keys = cl.kernel_arg_info
    facts = (keys.TYPE_NAME, keys.NAME, keys.ADDRESS_QUALIFIER)
    return [
        ArgumentInfo(*(kernel.get_arg_info(position, fact) for fact in facts))
        for position in range(kernel.num_args)
    ]


def _size(type_name: str) -> int | None:
    """Of a built-in type, or of what it points to."""
    if not (known := _TYPE.fullmatch(type_name)):
        return None
    width = int(known[2] or 1)
    return SIZES[known[1]] * (4 if width == 3 else width)


def _parameter(declared: ArgumentInfo, source: Source) -> Parameter:
    type_name, text = declared.type_name, f"{declared.type_name} {declared.name}"
    if declared.space != cl.kernel_arg_address_qualifier.PRIVATE:
        return Parameter(text, ("pointer",), POINTER_BYTES)
    if size := _size(type_name):
        is_float = type_name.startswith(FLOATS)
    elif source.session.is_pocl:  # Other drivers check the size of a typedef's argument themselves.
        size, is_float = _probe_type(type_name, source)
    else:
        return Parameter(text, ("integer", "float"), None)
    return Parameter(text, ("float" if is_float else "integer",), size)


@cache
def _probe_type(type_name: str, source: Source) -> tuple[int, bool]:
    """A type's size, and whether it is a float."""
    # The one constant that a host can read without a launch is a required work-group size.
    kind = f"_Generic(*({type_name} *)0, float: 2, double: 2, default: 1)"
    attribute = f"__attribute__((reqd_work_group_size(sizeof({type_name}), {kind}, 1)))"
    probe = source.compile(after=f"{attribute} kernel void orchestrate_probe(void) {{}}\n")
    size, code, _ = cl.Kernel(probe, "orchestrate_probe").get_work_group_info(
        cl.kernel_work_group_info.COMPILE_WORK_GROUP_SIZE, source.session.device
    )
    return size, code == 2


def _alignment(texts: Iterable[str]) -> int:
    """OpenCL aligns every buffer for any type, so a `float4 *` into one needs no `align` key."""
    vectors = {name for text in texts for name in _VECTOR_POINTER.findall(text)}
    return max((_size(name) or 1 for name in vectors), default=1)
