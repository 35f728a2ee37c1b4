"""The device code of files that were written for nvcc, so that NVRTC can compile it."""

import re
from collections.abc import Collection, Iterable, Mapping

from workers.backends.build.cache import HEADER_SUFFIXES
from workers.backends.cuda.declarations import ON_DEVICE, Declaration, Sources
from workers.backends.cuda.headers import FROM_LIBCUXX

INCLUDE = re.compile(r"""^[ \t]*#[ \t]*include[ \t]*[<"]([^>"\n]+)[>"]""", re.MULTILINE)
_SUFFIXES = (".cu", ".c", ".cc", ".cpp", ".cxx", *HEADER_SUFFIXES)
_FOR_THE_HOST = ("thrust/", "cub/device/", "nvtx3/", "cupti", "cuda_gl", "cuda_profiler_api.h")
"""Headers that the toolkit has and NVRTC cannot compile."""
_HOST_NAMESPACES = {"at", "c10", "torch", "thrust", "pybind11", "py", "chrono"}


def device_declarations(sources: Sources, words: Iterable[str] = ()) -> set[Declaration]:
    """What runs on the device, and the types, constants and namespaces that it or `words` need."""

    def is_root(each: Declaration) -> bool:
        is_open = not each.is_function and {"using", "namespace"} <= each.words
        return bool(each.marks & ON_DEVICE) or (is_open and not each.words & _HOST_NAMESPACES)

    def may_keep(each: Declaration) -> bool:
        return not each.is_function or "constexpr" in each.marks

    return sources.needed_by(filter(is_root, sources.declarations), may_keep, set(words))


def without_host_code(
    files: Mapping[str, bytes], entries: Collection[str], words: Collection[str]
) -> tuple[dict[str, bytes], set[str]]:
    """Each source with spaces for what these kernels do not need, and the included headers."""
    sources = Sources({path: text for path, text in files.items() if path.endswith(_SUFFIXES)})
    kept = device_declarations(sources, words)
    kernels = {each for each in kept if "__global__" in each.marks}
    # The other kernels would take most of the time. With a wrong entry, they are listed.
    if all(any(name in each.names for each in kernels) for name in entries):
        named = set(entries).union(*(each.words - each.names for each in kept))
        kept -= {each for each in kernels if each.names.isdisjoint(named)}
    texts = {
        path: without_includes(sources.only(path, kept), _FOR_THE_HOST) for path in sources.texts
    }
    if "std" not in set(words).union(*(each.words for each in kept)):
        texts = {path: INCLUDE.sub(_without_libcuxx, text) for path, text in texts.items()}
    included = {name for text in texts.values() for name in INCLUDE.findall(text)}
    return {path: text.encode("latin-1") for path, text in texts.items()}, included


def without_includes(text: str, prefixes: tuple[str, ...]) -> str:
    return INCLUDE.sub(lambda found: "" if found[1].startswith(prefixes) else found[0], text)


def _without_libcuxx(include: re.Match[str]) -> str:
    """NVRTC takes seconds over each of these headers. A source may count on their `FLT_MAX`."""
    is_slow = include[1] in FROM_LIBCUXX and include[0].endswith(">")
    return "#include <float.h>" if is_slow else include[0]
