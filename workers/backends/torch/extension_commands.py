"""The commands that build a torch extension for the emulated GPU, with torch's own flags."""

import re
import shlex
import sysconfig
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch.utils import cpp_extension

from workers.backends.cuda import stand_in_runtime
from workers.backends.torch import extension_headers as headers

_OPTIMISATION = re.compile(r"-O\w?")
_STANDARD = ("-std", "--std")
is_cuda = cpp_extension._is_cuda_file


class ExtensionCommands:
    def __init__(
        self, nvcc: str, architecture: int, given: Mapping[str, Any], folders: list[Path]
    ) -> None:
        """`given` has the arguments of `load`, and `folders` the user's headers."""
        self.nvcc, self._given = nvcc, given
        self._start = [nvcc, *stand_in_runtime.nvcc_flags(architecture), "-Xcompiler=-fPIC"]
        self.of_torch = ["-DTORCH_API_INCLUDE_EXTENSION_H", "-w"]
        self.of_torch.append(f"-D_GLIBCXX_USE_CXX11_ABI={torch._C._GLIBCXX_USE_CXX11_ABI:d}")
        for folder in (*cpp_extension.include_paths(), sysconfig.get_path("include")):
            self.of_torch += ["-isystem", folder]
        self.of_user = [f"-DTORCH_EXTENSION_NAME={given['name']}", *map("-I{}".format, folders)]

    def flags(self, path: str) -> list[str]:
        """The user's for this source, with torch's C++ standard unless they name one."""
        own = self._words("extra_cuda_cflags" if is_cuda(path) else "extra_cflags")
        return own if any(flag.startswith(_STANDARD) for flag in own) else [*own, _standard()]

    def compile(self, path: str, *more: str) -> list[str]:
        if is_cuda(path):
            own = ["-lineinfo", *cpp_extension.COMMON_NVCC_FLAGS, *self.flags(path)]
        else:
            own = [f"-Xcompiler={flag}" for flag in self.flags(path)]
        return [*self._start, *more, *self.of_user, *self.of_torch, *own, *output_flags(path)]

    def link(self, parts: Iterable[str]) -> list[str]:
        libraries = cpp_extension.TORCH_LIB_PATH
        link = ["-shared", *parts, f"-L{libraries}", f"-Xlinker=-rpath={libraries}"]
        link += ["-Xlinker=-Bsymbolic", "-lc10", "-ltorch_cpu", "-ltorch", "-ltorch_python"]
        link += ["-forward-unknown-to-host-compiler", *self._words("extra_ldflags")]
        return [*self._start, *link, "-o", f"{self._given['name']}.so"]

    def whole(self, sources: Mapping[str, bytes]) -> list[list[str]]:
        """Each source as it is. Those in CUDA come first, since they more often have a mistake."""
        ours = "-DAT_PER_OPERATOR_HEADERS", f"-I{headers.FOLDER}"
        commands = [
            self.compile(path, *ours, *[headers.BINDS] * headers.binds(sources[path]))
            for path in sorted(sources, key=is_cuda, reverse=True)
        ]
        return [*commands, self.link([*(f"{path}.o" for path in sources), stand_in_runtime.SOURCE])]

    def _words(self, key: str) -> list[str]:
        words = (word for flag in self._given[key] or () for word in shlex.split(flag))
        return stand_in_runtime.without_card(w for w in words if not _OPTIMISATION.fullmatch(w))


def output_flags(path: str) -> list[str]:
    return ["-MD", "-MF", f"{path}.d", "-c", path, "-o", f"{path}.o"]


def _standard() -> str:
    """The C++ standard that this torch builds extensions with."""
    named = re.findall(r"-std=c\+\+\d+", Path(cpp_extension.__file__).read_text("utf-8"))
    return str(max(named))
