"""Compiling a kernel's OpenCL sources."""

import re
import shlex
import warnings
from contextlib import chdir
from typing import Any

import pyopencl as cl

from workers.backends.base import BuildRequest
from workers.backends.build.cache import COMMANDS, LOG, build_error, cached_build
from workers.backends.build.compiler import first_error
from workers.backends.build.macros import macros
from workers.backends.opencl.session import OpenclContext, status_name
from workers.model.result import Failed, Skipped

PRELUDE = "orchestrate_prelude.cl"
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
FIXED_WIDTH = {
    f"{sign}int{bits}_t": sign + name
    for sign in ("", "u")
    for bits, name in ((8, "char"), (16, "short"), (32, "int"), (64, "long"))
}
"""OpenCL C has no <stdint.h>, yet the calling convention is written in its types."""
_OWN_FIXED_WIDTH = re.compile(rb"(?:typedef\s[\w\s]*\s(?=\w+\s*;)|#\s*define\s+)(u?int\d+_t)\b")
_HALF_AS_FLOAT = "".join(f"#define half{n} float{n}\n" for n in ("", 2, 3, 4, 8, 16))


class Source:
    """A kernel's sources in their build folder."""

    def __init__(self, session: OpenclContext, request: BuildRequest) -> None:
        self.session, self._request = session, request
        kernel = request.kernel
        files = {**kernel.files, PRELUDE: _prelude(session, request).encode()}
        # The driver caches what it compiles, so the folder is for includes and for reading.
        self.folder = cached_build(files, ["opencl", *kernel.flags], lambda folder: None)
        includes = [f"-I{path}" for path in (".", *kernel.include_dirs)]
        self._options = ["-cl-kernel-arg-info", *includes, *kernel.flags]
        self._paths = (PRELUDE, *kernel.sources)
        self._log = ""

    def build(self) -> Any:
        """The program, with its command and log kept. Raises `Failed` or `Skipped`."""
        command = shlex.join([*self._options, *self._paths])
        (self.folder / COMMANDS).write_text(f"# clBuildProgram {command}\n", "utf-8")
        try:
            try:
                return self.compile()
            finally:
                (self.folder / LOG).write_text(self._log, "utf-8")
        except Failed:
            if self._only_lacks_half():
                raise Skipped(
                    "the device has no float16 arithmetic (cl_khr_fp16); "
                    "vload_half and vstore_half work without it"
                ) from None
            raise

    def compile(self, before: str = "", after: str = "") -> Any:
        # By the folder's path, which changes with the files: a driver's cache may not read them.
        text = "".join(f'#include "{self.folder / path}"\n' for path in self._paths)
        program = cl.Program(self.session.context, before + text + after)
        status = None
        # Options cannot hold a space, so paths in them are relative to the folder.
        with warnings.catch_warnings(action="ignore"), chdir(self.folder):
            program.get_info(cl.program_info.NUM_DEVICES)  # Creates it, so a failure has a log.
            try:
                program.build(self._options)
            except cl.Error as error:
                status = status_name(error)
        log = program.get_build_info(self.session.device, cl.program_build_info.LOG)
        self._log = log.replace(f"{self.folder}/", "")
        if status:
            message = f"does not compile: {first_error(self._log) or status}"
            raise build_error("compile", message, self._log, self.folder)
        return program

    def _only_lacks_half(self) -> bool:
        """Tells a kernel that the device cannot take from one with a mistake in it."""
        has_half = "float16" in self._request.variant.dtypes.values()
        if not has_half or "cl_khr_fp16" in self.session.extensions:
            return False
        try:
            self.compile(before=_HALF_AS_FLOAT)
        except Failed:
            return False
        return True


def _prelude(session: OpenclContext, request: BuildRequest) -> str:
    extensions = sorted(session.extensions & {"cl_khr_fp16", "cl_khr_fp64"})
    own = _OWN_FIXED_WIDTH.findall(b"\n".join(request.kernel.files.values()))
    defined = {name: text for name, text in FIXED_WIDTH.items() if name.encode() not in own}
    defined |= macros(request.kernel, request.variant, request.op, TYPES)
    return "".join(
        [f"#pragma OPENCL EXTENSION {name} : enable\n" for name in extensions]
        + [f"#define {name} {text}\n" for name, text in sorted(defined.items())]
    )
