"""A FlashInfer-Bench or SOL-ExecBench solution as a kernel's `source`.

Its files are bundled as if the JSON file were their folder, so a traceback names both.
"""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Annotated, Literal

from msgspec import Meta, Struct

from orchestrator.suite.definitions import converted, parsed_json, text_of, within
from orchestrator.suite.draft import Draft
from orchestrator.suite.mistakes import MistakeError, shown, suggestion
from orchestrator.suite.paths import is_file, read_bytes
from orchestrator.suite.sources import MAX_FILE_BYTES, FileBundle, LocalPath
from workers import backends
from workers.model.function import Extension, Solution
from workers.model.text import encodable
from workers.system.python_text import imported_packages, imports_in

Language = Literal[
    "python", "pytorch", "triton", "tilelang", "cute_dsl", "cutile", "cudnn_frontend",
    "cpp", "cuda", "cuda_cpp", "cutlass", "cudnn", "cublas",
]  # fmt: skip
WITHOUT_A_GPU = {"python", "pytorch", "triton", "cpp"}
COMPILED = (".cu", ".cpp", ".cc", ".cxx", ".c")
HEADERS = (".h", ".hpp", ".cuh")


class SourceFile(Struct):
    path: str
    content: str | None = None
    """If there is none, the file lies beside the solution."""


class CompileOptions(Struct):
    cflags: tuple[str, ...] = ()
    cuda_cflags: tuple[str, ...] = ("-O3", "--use_fast_math")
    ld_flags: tuple[str, ...] = ("-lcuda",)


class BuildSpec(Struct):
    entry_point: str
    language: Language | None = None
    languages: list[Language] = []
    destination_passing_style: bool = True
    binding: Literal["torch", "tvm-ffi"] | None = None
    compile_options: CompileOptions | None = None
    dependencies: list[str] | None = None


class SolutionFile(Struct):
    spec: BuildSpec
    sources: Annotated[list[SourceFile], Meta(min_length=1)]
    definition: str | None = None


def read_solution(draft: Draft, bundle: FileBundle, definition: str) -> None:
    """Puts the solution's own files in place of its JSON.

    What is wrong with it becomes the kernel's build error, so that the other solutions still run.
    """
    path, table = bundle.sources[0], draft.table
    data = bundle.collector.files.pop(path)
    bundle.sources = []
    table.name = table.name or path.stem
    try:
        with within(shown(path)):
            written = converted(parsed_json(text_of(data)), SolutionFile)
            if written.definition not in (None, definition):
                raise MistakeError(
                    f"definition: it is for `{written.definition}`, not `{definition}`"
                )
            backend = _bundle(written, path, bundle, table.entry)
    except MistakeError as mistake:
        bundle.solution, backend = Solution(mistake=encodable(str(mistake))), "torch"
        bundle.collector.files[path] = data
        bundle.entry = LocalPath(path, suffix=":run")
    table.backend = table.backend or backend


def _bundle(written: SolutionFile, path: Path, bundle: FileBundle, function: str | None) -> str:
    """Returns the back end."""
    spec, files = written.spec, _files(written, path)
    file, _, name = spec.entry_point.partition("::")
    if not name.isidentifier():
        raise MistakeError(f"spec.entry_point: `{spec.entry_point}` is not FILE::FUNCTION")
    if (entry := PurePosixPath(file)) not in files:
        hint = suggestion(file, list(map(str, files)))
        raise MistakeError(f"spec.entry_point: `{file}` is not among the `sources`{hint}")
    if entry.suffix not in (".py", *COMPILED, *HEADERS):
        raise MistakeError(f"spec.entry_point: `{file}` is neither Python, C++ nor CUDA")
    languages = {*spec.languages, *filter(None, [spec.language])}
    needs = sorted(languages - WITHOUT_A_GPU) or ["cuda"] * any(f.suffix == ".cu" for f in files)
    texts = [text for each, text in files.items() if each.suffix == ".py"]
    extension, base = None, None
    if entry.suffix != ".py":
        options = spec.compile_options or CompileOptions((), (), ())
        extension = Extension(
            spec.binding or ("torch" if spec.languages else "tvm-ffi"),
            options.cflags,
            options.cuda_cflags,
            options.ld_flags,
            tuple(spec.dependencies or ()),
        )
        bundle.sources = [path / each for each in files if each.suffix in COMPILED]
        bundle.include_dirs.append(LocalPath(path))
    elif any(level for text in texts for level, _ in imports_in(text)):
        base = path.parent  # FlashInfer-Bench imports the sources as one package.
    elif len(entry.parts) > 1:
        base = path  # SOL-ExecBench puts their folder on the path.
    bundle.collector.files |= {path / each: text for each, text in files.items()}
    bundle.collector.anchors.add(path.parent)
    bundle.entry = LocalPath(path / entry, suffix=f":{function or name}", base=base)
    bundle.solution = Solution(spec.destination_passing_style, next(iter(needs), None), extension)
    imported = {package for text in texts for package in imported_packages(text)}
    return backends.backend_for_imports({"torch", *({"triton"} & imported)})


def _files(written: SolutionFile, path: Path) -> dict[PurePosixPath, bytes]:
    files: dict[PurePosixPath, bytes] = {}
    for number, source in enumerate(written.sources):
        with within(f"sources[{number}].path"):
            inner = PurePosixPath(source.path)
            if inner.is_absolute() or ".." in inner.parts:
                raise MistakeError(f"`{source.path}` leaves the solution's folder")
            if not inner.parts or not source.path.isprintable() or len(source.path.encode()) > 255:
                raise MistakeError(f"{source.path!r} is not a file's name")
            if any(inner.is_relative_to(other) or other.is_relative_to(inner) for other in files):
                raise MistakeError(f"`{source.path}` is taken by an earlier source")
            if not source.content and is_file(beside := path.parent / inner):
                files[inner] = read_bytes(beside, MAX_FILE_BYTES)
            elif source.content is None:
                raise MistakeError(f"`{source.path}` has no `content`, and no file of that name")
            else:
                files[inner] = source.content.encode(errors="backslashreplace")
    return files


def solutions_among(paths: Sequence[Path], definition: str) -> list[Path]:
    """The solutions among a folder's JSON files, less the folders of other definitions.

    A file that cannot be read stays, so that it is reported.
    """
    named: dict[Path, object] = {}
    for path in paths:
        written = {"sources": None}
        with suppress(MistakeError):
            written = parsed_json(text_of(read_bytes(path, MAX_FILE_BYTES)))
        if isinstance(written, dict) and written.keys() & {"sources", "spec"}:
            named[path] = written.get("definition")
    folders = {path.parent for path, name in named.items() if name in (None, definition)}
    return [path for path in named if path.parent in folders] or list(named)
