"""Steps in when a kernel has torch build a CUDA extension, with `load` or `load_inline`."""

import inspect
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from workers.backends.framework import swapped
from workers.model.kernel import Kernel
from workers.model.result import Skipped

NEEDS_GPU = "its torch extension has CUDA sources, so it needs a GPU, or `--emulate cuda` and nvcc"
_NAMES_CUDA = re.compile(rb"cuda_sources|with_cuda|__global__|\.cu\b")

BuildExtension = Callable[[Mapping[str, Any]], Any]
"""Takes the arguments of `load` by name, and returns what that does."""


def builds_cuda_extension(kernel: Kernel) -> bool:
    """Whether its text suggests so. Only running it can tell for certain."""
    if kernel.solution and (extension := kernel.solution.extension):
        return extension.binding == "torch" and bool(kernel.solution.gpu_language)
    texts = kernel.files.values()
    return any(b"cpp_extension" in text for text in texts) and any(map(_NAMES_CUDA.search, texts))


@contextmanager
def building_with(build: BuildExtension) -> Iterator[None]:
    """An extension with no CUDA source is left to torch."""
    from torch.utils import cpp_extension

    usual, usual_folder = cpp_extension._jit_compile, cpp_extension._get_build_directory
    drafts: list[tempfile.TemporaryDirectory[str]] = []

    def own_folder(*_: Any, **__: Any) -> str:
        """Torch's goes by the extension's name alone, which several candidates may share."""
        drafts.append(tempfile.TemporaryDirectory())
        return drafts[-1].name

    def compile_and_load(*args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(usual).bind(*args, **kwargs).arguments
        if given["with_cuda"] or any(map(cpp_extension._is_cuda_file, given["sources"])):
            return build(given)
        if any(given["build_directory"] == each.name for each in drafts):
            given["build_directory"] = folder = usual_folder(given["name"], False)
            given["sources"] = [
                _kept(source, drafts[-1].name, folder) for source in given["sources"]
            ]
        return usual(**given)

    try:
        with swapped(cpp_extension, _jit_compile=compile_and_load, _get_build_directory=own_folder):
            yield
    finally:
        for each in drafts:
            each.cleanup()


def _kept(source: str, draft: str, folder: str) -> str:
    """Where torch would have written an inline source. It rebuilds only if that changes."""
    from torch.utils import cpp_extension

    if not str(source).startswith(draft):
        return source
    cpp_extension._maybe_write(path := source.replace(draft, folder), Path(source).read_text())
    return path


@contextmanager
def without_gpu() -> Iterator[None]:
    """Raises `Skipped` if a CUDA extension is asked for, even if the kernel then falls back."""
    asked = []

    def refuse(given: Mapping[str, Any]) -> None:
        asked.append(given)
        raise Skipped(NEEDS_GPU)

    try:
        with building_with(refuse):
            yield
    finally:
        if asked:
            raise Skipped(NEEDS_GPU) from None
