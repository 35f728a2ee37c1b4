"""Splits a CUDA source of a torch extension in two, so that nvcc need not parse torch's headers.

nvcc gets the kernels. The C++ compiler gets the rest, with each kernel only declared, and reaches
them through nvcc's stubs as if they were in another file. What the split gets wrong fails to build.
"""

import re
from collections.abc import Iterable

from workers.backends.cuda.declarations import ON_DEVICE, Declaration, Sources, without_comments
from workers.backends.cuda.device_code import device_declarations, without_includes

_OF_TORCH = ("torch/", "ATen/", "c10/", "pybind11/", "THC/", "Python.h", "iostream", "vector")
_FOR_THE_DEVICE = ("mma.h", "cooperative_groups", "cub/", "cuda_pipeline", "cuda/")
_DEVICE_NAMESPACES = {"nvcuda", "wmma", "cooperative_groups", "cg", "cub", "cuda"}
_STANDARD = ("cassert", "cmath", "cstdint", "cstdio", "limits", "cuda_fp16.h", "cuda_bf16.h")
"""What torch's headers would have brought. They do not bring `cfloat`."""
_TORCH_TYPES = ("ATen/AccumulateType.h", "ATen/OpMathType.h", "ATen/core/TensorAccessor.h")
_LAUNCH = re.compile(r"<<<(.*?)>>>(?!>)", re.DOTALL)
_NAME_BACKWARDS = re.compile(r"[\s\\]*\w+(?:[\s\\]*(?:##|::)[\s\\]*\w+)*")


class Parts:
    def __init__(self, path: str, text: bytes, is_alone: bool) -> None:
        """`is_alone` says that no other source has kernels, whose names could collide."""
        self._path, self._sources = path, Sources({path: text})
        if is_alone:
            self._sources = Sources({path: self._with_external_kernels().encode("latin-1")})
        everything = self._sources.declarations
        self._kernels = [each for each in everything if "__global__" in each.marks]
        self.kernel_names = {name for each in self._kernels for name in each.names}
        self._on_host = self._host_declarations()
        variables = (each for each in self._on_host if self._is_device_variable(each))
        self._variables = sorted(name for each in variables for name in each.names)

    def host(self) -> bytes:
        everything = self._sources.declarations
        spans = [(each.start, each.end) for each in everything if each not in self._on_host]
        kernels = [each for each in self._kernels if each in self._on_host]
        spans += [(each.body, each.end) for each in kernels]
        text = list(self._sources.without(self._path, spans))
        for each in kernels:
            # Any other `__global__`, as in a header or a macro, is defined to be an error.
            if (
                at := self._sources.code[self._path].find("__global__", each.start, each.body)
            ) >= 0:
                text[at : at + len("__global__")] = " " * len("__global__")
            text[each.end - 1] = ";"
        lines = [f'#line 1 "{self._path}"', _with_plain_launches("".join(text))]
        for name in self._variables:
            lines.append(f'extern "C" void *orchestrate_{name}();')
            lines.append(
                f"static int alias_{name} = orchestrate_alias(&{name}, orchestrate_{name}());"
            )
        return without_includes("\n".join([*lines, ""]), _FOR_THE_DEVICE).encode("latin-1")

    def device(self, wanted: Iterable[str]) -> bytes:
        """`wanted` has the demangled symbols that the host code uses and does not define."""
        instances = [each for each in self.kernels_among(wanted) if each.startswith("void ")]
        words = {word for each in instances for word in re.findall(r"\w+", each)}
        kept = device_declarations(self._sources, words)
        words = words.union(*(each.words for each in kept))
        included = [*_STANDARD, *("algorithm", "array", "type_traits") * ("std" in words)]
        lines = [f"#include <{name}>" for name in included]
        if words & {"at", "c10", "torch"}:
            lines += [f"#include <{name}>" for name in _TORCH_TYPES]
            lines.append("namespace torch { using namespace at; }")
        text = without_includes(self._sources.only(self._path, kept), _OF_TORCH)
        lines += [f'#line 1 "{self._path}"', text]
        lines += [f"template __global__ {each};" for each in instances]
        for name in self._variables:
            lines.append(f'extern "C" void *orchestrate_{name}() {{ return (void *)&{name}; }}')
        return "\n".join([*lines, ""]).encode("latin-1")

    def kernels_among(self, symbols: Iterable[str]) -> list[str]:
        """Only a template's instance is demangled with its `void`."""
        named = ((each, re.match(r"(?:void )?(?:\w+::)*(\w+)", each)) for each in symbols)
        return [each for each, found in named if found and found[1] in self.kernel_names]

    def _with_external_kernels(self) -> str:
        code, spans = self._sources.code[self._path], []
        for each in self._sources.declarations:
            if "__global__" in each.marks:
                words = re.compile(r"\b(?:static|inline)\b").finditer(code, each.start, each.body)
                spans += [word.span() for word in words]
        text = self._sources.without(self._path, spans)
        for found in reversed(list(re.finditer(r"\bnamespace(?=\s*\{)", code))):
            text = f"{text[: found.start()]}inline namespace unnamed{text[found.end() :]}"
        return text

    def _host_declarations(self) -> set[Declaration]:
        def is_root(each: Declaration) -> bool:
            if "__global__" in each.marks:  # But for an explicit instance.
                return not re.match(r"\s*template\s*\w", self._code(each))
            is_alias = not each.is_function and each.words & {"using", "namespace", "typedef"}
            return not each.marks & ON_DEVICE and not (is_alias and each.words & _DEVICE_NAMESPACES)

        def may_keep(each: Declaration) -> bool:
            if each.is_function:
                return "__host__" in each.marks
            return not each.marks & {"__shared__", "__managed__"}

        # A kernel's body names much that the host has no use for.
        roots = set(filter(is_root, self._sources.declarations))
        kernels = roots.intersection(self._kernels)
        heads = {word for each in kernels for word in each.marks}
        return kernels | self._sources.needed_by(roots - kernels, may_keep, heads)

    def _is_device_variable(self, each: Declaration) -> bool:
        is_type = re.search(r"\b(?:struct|class|union)\b[^=]*\{", self._code(each))
        return not each.is_function and not is_type and bool(each.marks & ON_DEVICE)

    def _code(self, each: Declaration) -> str:
        return self._sources.code[self._path][each.start : each.end]


def _with_plain_launches(text: str) -> str:
    """`k<<<how>>>(…)` becomes what nvcc makes of it, in macros too."""
    code = without_comments(text)
    for launch in reversed(list(_LAUNCH.finditer(code))):
        start = _callee_before(code, launch.start())
        callee, how = text[start : launch.start()], text[slice(*launch.span(1))]
        push = f"__cudaPushCallConfiguration({how}) ? (void)0 : {callee}"
        text = text[:start] + push + text[launch.end() :]
    return text


def _callee_before(code: str, end: int) -> int:
    """Where a name with its template arguments starts."""
    at, depth = len(code[:end].rstrip(" \t\r\n\\")), 0
    while at and (depth or code[at - 1] == ">"):
        at -= 1
        depth += (code[at] == ">") - (code[at] == "<")
    name = _NAME_BACKWARDS.match(code[:at][::-1])
    return at - name.end() if name else at
