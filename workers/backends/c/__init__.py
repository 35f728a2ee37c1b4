"""C and C++ kernels: built into a shared library by the system's compiler, called by ctypes."""

import ctypes
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from contextlib import nullcontext, suppress
from pathlib import Path
from types import MappingProxyType
from typing import Any

from workers.backends.arguments import c_parameters, entries_of
from workers.backends.base import (
    GRID_KEYS,
    Backend,
    BuildRequest,
    NativeCall,
    NativeProgram,
    Region,
    Timer,
)
from workers.backends.build import libc_names, libraries
from workers.backends.build.compiler import first_error, run
from workers.backends.build.macros import C_TYPES, define_flags
from workers.backends.build.symbols import own_function
from workers.backends.c import entries, gcov, sanitizers, shared_library
from workers.backends.c.fp_mode import KernelFpMode
from workers.backends.c.shared_library import (
    CXX_SUFFIXES,
    LIBRARY,
    LINKED_SUFFIXES,
    BuildPlan,
    find_compiler,
)
from workers.backends.structs import nest
from workers.model.case import Variant
from workers.model.device import Emulator
from workers.model.dtypes import DTYPES
from workers.model.job import Coverage
from workers.model.kernel import Kernel
from workers.model.result import Failed

CC, CXX = "$CC", "$CXX"
"""As tools: the compilers that the environment names, or else the usual ones."""
SANITIZE, COVERAGE = "--sanitize", "--coverage"
"""With a space and a compiler after it, the tool that is what that compiler needs for the flag."""
EMULATE = "--emulate"
"""With a processor and what a kernel needs after it, the tool that is QEMU and a cross compiler."""
_AS_IT_IS = nullcontext()
POINTER = "pointer"
CTYPES: dict[str, Any] = {
    POINTER: ctypes.c_void_p,
    "bool": ctypes.c_bool,
    "float32": ctypes.c_float,
    "float64": ctypes.c_double,
    **{
        f"{sign}int{bits}": getattr(ctypes, f"c_{sign}int{bits}")
        for sign in ("", "u")
        for bits in (8, 16, 32, 64)
    },
}


class CProgram(NativeProgram):
    times_in_place = True
    takes_far = True

    def __init__(self, kernel: Kernel, variant: Variant, folder: Path, plan: BuildPlan) -> None:
        self.build_dir = str(folder)
        self._mode = KernelFpMode()
        self._returned = entries.returned_types(kernel, variant)
        self._prototypes: dict[tuple[str, ...], Callable[..., Any]] = {}
        self._counters: gcov.Counters | None = None
        self._poisons = sanitizers.has_address_sanitizer()
        sanitizers.require_runtime(kernel, folder)
        with self._mode.loading():
            self._libraries = {
                name: libraries.load(folder, name, entries.load_mode(kernel, name))
                for name in plan.libraries
            }
        about = kernel, folder, plan, lambda at, name: own_function(self._libraries[at], name)
        self._entries = {key: entries.find(e, *about) for key, e in entries_of(kernel).items()}

    def launch(self, call: NativeCall) -> None:
        function, values = self._bind(call)
        with sanitizers.poisoning(call) if self._poisons else _AS_IT_IS, self._mode:
            returned = function(*values)
            if self._counters:
                self._counters.save(gcov.RETURNED)
        self._store(call, returned)

    def _store(self, call: NativeCall, returned: Any) -> None:
        if ctype := self._returned.get(call.direction):
            place = call.args[-1]
            assert isinstance(place, Region)
            CTYPES[ctype].from_address(place.address).value = returned

    def measure_coverage(self, folder: Path) -> None:
        if (library := self._libraries.get(LIBRARY)) and hasattr(library, gcov.SAVE):
            self._counters = gcov.Counters(library[gcov.SAVE], folder)

    def save_coverage(self) -> None:
        if self._counters:
            self._counters.save(gcov.CRASHED)

    def launch_facts(self, call: NativeCall) -> dict[str, Any]:
        ctype = self._returned.get(call.direction)
        return {"returns": ctype} if ctype else {}

    def timer(self, call: NativeCall) -> Timer:
        function, values = self._bind(call)

        def timer(launches: int) -> float:
            with self._mode:
                start = time.perf_counter()
                for _ in range(launches):
                    returned = function(*values)
                seconds = time.perf_counter() - start
            if launches:
                self._store(call, returned)
            return seconds

        return timer

    def _bind(self, call: NativeCall) -> tuple[Callable[..., Any], list[Any]]:
        kinds: list[str] = [call.direction]
        values: list[Any] = []
        returned = CTYPES.get(self._returned.get(call.direction, ""))
        for argument in call.args[:-1] if returned else call.args:
            if argument is None or isinstance(argument, Region):
                kinds.append(POINTER)
                values.append(argument and argument.address)
            else:
                kinds.append(argument.ctype)
                values.append(argument.value)
        if call.nesting:
            typed = [CTYPES[kind](value) for kind, value in zip(kinds[1:], values, strict=True)]
            values = nest(call.nesting, typed, lambda value: value)
            prototype = ctypes.CFUNCTYPE(returned, *map(type, values))
            return prototype(self._entries[call.direction]), values
        key = tuple(kinds)
        if key not in self._prototypes:
            prototype = ctypes.CFUNCTYPE(returned, *(CTYPES[kind] for kind in kinds[1:]))
            self._prototypes[key] = prototype(self._entries[call.direction])
        return self._prototypes[key], values


def _compiler_for(tool: str) -> tuple[str, ...]:
    return find_compiler(None if tool in (CC, CXX) else tool, tool == CXX)


def _instrumented(kernel: Kernel) -> Kernel:
    if (machine := os.uname().machine) in CBackend.emulates:
        from workers.backends.c.cross.toolchain import with_default_flags

        kernel = with_default_flags(machine, kernel)
    return gcov.with_counters(sanitizers.with_sanitizers(kernel))


class CBackend(Backend):
    name = "c"
    aliases = ("c++", "cpp")
    convention = "native"
    returnable = tuple(name for name in CTYPES if name in DTYPES)
    structs = "any"
    emulates = ("aarch64", "riscv64")
    checks_heap = True
    optional_tools = MappingProxyType({flag: f"{flag} {CC}" for flag in (SANITIZE, COVERAGE)})
    layouts = (*Backend.layouts, "far")
    loads_driver = False
    compiles_at_launch = False
    declared_parameters = staticmethod(c_parameters)
    suffixes = (".c", *CXX_SUFFIXES, ".so", *LINKED_SUFFIXES)

    def missing(self) -> str | None:
        return self.missing_tool(CC)

    def self_test(self) -> str | None:
        return self.test_tool(CC)

    def tools(self, kernel: Kernel) -> tuple[str | None, ...]:
        usual = (CXX if cxx else None for cxx in shared_library.languages(kernel))
        compilers = tuple({kernel.compiler or tool: None for tool in usual})
        flags = [SANITIZE] * kernel.sanitize + [COVERAGE] * kernel.coverage
        return (*compilers, *(f"{flag} {each or CC}" for flag in flags for each in compilers))

    def missing_tool(self, tool: str) -> str | None:
        """Only a compiler that nobody named can be missing. Any other is broken."""
        if tool.startswith(EMULATE):
            from workers.backends.c.cross import toolchain

            return toolchain.missing(*tool.split(" ", 2)[1:])
        if tool not in (CC, CXX) or os.environ.get(tool[1:], "").strip():
            return None
        if shutil.which(compiler := find_compiler(None, tool == CXX)[0]):
            return None
        language = "C++" if tool == CXX else "C"
        advice = f"install gcc or clang, or name one in {tool[1:]}"
        return f"there is no {language} compiler `{compiler}`: {advice}"

    def test_tool(self, tool: str) -> str | None:
        flag, _, named = tool.partition(" ")
        if flag == EMULATE:
            from workers.backends.c.cross import toolchain

            return toolchain.self_test(*named.split(" ", 1))
        if flag in (SANITIZE, COVERAGE):
            with suppress(Failed):  # The compiler's own test says so.
                test = sanitizers.what_is_missing if flag == SANITIZE else gcov.what_is_missing
                return test(_compiler_for(named))
            return None
        compiler = _compiler_for(tool)
        if not shutil.which(compiler[0]):
            origin = tool[1:] if tool in (CC, CXX) else "`compiler`"
            return f"there is no compiler `{compiler[0]}`, which {origin} names"
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            (folder / "test.c").write_text("#include <stdint.h>\nint32_t one(void) { return 1; }\n")
            try:
                status, said = run(
                    [*compiler, "-shared", "-fPIC", "test.c", "-o", "test.so"], folder
                )
            except Failed as error:
                return str(error)
            if status:
                words = first_error(said) or f"it ended with status {status}"
                return f"a trivial kernel, given to `{compiler[0]}`, does not compile: {words}"
            return None if (folder / "test.so").exists() else f"`{compiler[0]}` writes no output"

    def emulators(self, name: str, kernel: Kernel) -> list[Emulator]:
        from workers.backends.c.cross.processors import PROCESSORS, models

        return models(PROCESSORS[name], kernel)

    def emulator_tools(self, name: str, kernel: Kernel | None) -> tuple[str | None, ...]:
        from workers.backends.c.cross.toolchain import needs

        return tuple(f"{EMULATE} {name} {need}" for need in needs(name, kernel))

    def implied_features(self, kernel: Kernel) -> tuple[str, ...]:
        from workers.backends.c.cross.processors import implied_features

        return implied_features(kernel)

    def versions(self) -> dict[str, str]:
        with suppress(Failed):
            said = run([*find_compiler(None, cxx=False), "--version"])[1]
            return {"cc": said.strip().partition("\n")[0]}
        return {}

    def tool_identity(self, kernel: Kernel) -> str:
        return shared_library.compiler_identity(_instrumented(kernel))

    def unused_keys(self) -> tuple[str, ...]:
        return (*super().unused_keys(), *GRID_KEYS)

    def repro_facts(self, kernel: Kernel, entry: str) -> dict[str, Any]:
        loaded = shared_library.plan(kernel, ()).libraries
        return {"libraries": loaded, "renamed": libc_names.PREFIX + entry}

    def read_coverage(self, kernel: Kernel, folder: Path, build_dir: str | None) -> Coverage:
        return gcov.read_counts(kernel, folder, Path(build_dir)) if build_dir else {}

    def has_sanitizer(self, kernel: Kernel) -> bool:
        return sanitizers.is_compiled_in(sanitizers.with_sanitizers(kernel))

    def preloads(self, kernel: Kernel) -> tuple[str, ...]:
        return sanitizers.preloads(sanitizers.with_sanitizers(kernel))

    def cannot_sanitize(self, kernel: Kernel) -> str | None:
        if any(path.endswith((".c", *CXX_SUFFIXES)) for path in kernel.sources):
            return None
        return "it has no C or C++ source; build its files with -fsanitize=address,undefined"

    def prepare(self, kernel: Kernel) -> None:
        shared_library.compiler_identity(_instrumented(kernel), keep=True)

    def prepare_emulated(self, kernel: Kernel, emulator: Emulator) -> None:
        from workers.backends.c.cross.program import prepare

        prepare(kernel, emulator)

    def build(self, request: BuildRequest) -> NativeProgram:
        if emulator := request.device.emulator:
            from workers.backends.c.cross.program import CrossProgram

            return CrossProgram(request, emulator)
        kernel = _instrumented(request.kernel)
        defines = define_flags(kernel, request.variant, request.op, C_TYPES)
        recipe = shared_library.plan(kernel, defines)
        program = CProgram(kernel, request.variant, shared_library.build(kernel, recipe), recipe)
        if request.coverage:
            program.measure_coverage(request.coverage)
        return program


BACKEND = CBackend()
