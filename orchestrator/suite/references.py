"""The `reference` and `example` keys: a function or a problem file in place of an op."""

import contextlib
import functools
import hashlib
import re
import sys
import textwrap
from importlib.metadata import distributions
from pathlib import Path

from msgspec import DecodeError, msgpack
from msgspec.structs import replace

from orchestrator.atomic import replace_file
from orchestrator.suite.definitions import definition_name, definition_source
from orchestrator.suite.draft import Draft
from orchestrator.suite.mistakes import MistakeError, shown, suggestion
from orchestrator.suite.paths import find_file
from orchestrator.suite.solutions import read_solution
from orchestrator.suite.sources import FileBundle, FileCollector, function_named
from workers.model.function import FRAMEWORKS, ITSELF, FunctionSource, FunctionSpec
from workers.model.kernel import Kernel
from workers.model.result import MachineError
from workers.ops import functions
from workers.ops.functions.definitions.findings import describe
from workers.ops.functions.definitions.reference import DefinitionReference
from workers.ops.functions.inference import infer
from workers.ops.functions.op import FunctionOp, function_op, load_reference
from workers.ops.functions.tensors import BadReference
from workers.system.files import cache_dir, digest
from workers.system.tracebacks import error_line, own_traceback

CANDIDATE_CLASS = "ModelNew"
_HAS_GRADIENT = re.compile(rb"def backward\b|register_autograd|Function\.apply|\.def[vj]{2}p\b")
_DEFINITION = re.compile(r"^(?:def|class) (\w+)", re.MULTILINE)

_specs: dict[str, FunctionSpec | MistakeError] = {}


def read_reference(draft: Draft, contents: dict[Path, bytes]) -> FunctionOp | None:
    """The op, or None after a mistake has been recorded."""
    table = draft.table
    if not draft.broken & {"reference", "example", "workloads"}:
        if (table.reference or "").strip().lower().endswith(".json"):
            return _read_definition(draft, contents)
        if draft.is_own("workloads") or (table.workloads and not draft.is_own("reference")):
            draft.add("it goes with a `reference` that is a definition's JSON", "workloads")
        with draft.at("reference"):
            folders = draft.location("reference").folder, draft.location("example").folder
            return find_function(table.reference or "", table.example, *folders, contents)
    return None


def _read_definition(draft: Draft, contents: dict[Path, bytes]) -> FunctionOp | None:
    table, workloads = draft.table, None
    if table.example and (draft.is_own("example") or not draft.is_own("reference")):
        draft.add("a definition has `workloads` in its place", "example")
    with draft.at("workloads"):
        if table.workloads:
            workloads = find_file(table.workloads, draft.location("workloads").folder)
        with draft.at("reference"):
            path = find_file((table.reference or "").strip(), draft.location("reference").folder)
            return find_definition(path, workloads, contents)
    return None


def find_definition(path: Path, workloads: Path | None, contents: dict[Path, bytes]) -> FunctionOp:
    """Raises `MistakeError`. Its many solutions share one reading, which `contents` keeps."""
    if (key := path / f"with {workloads}") not in contents:
        contents[key] = _spec(definition_source(path, workloads), shown(path)).digest.encode()
    spec = _specs[contents[key].decode()]
    assert isinstance(spec, FunctionSpec)
    return function_op(spec)


def find_function(
    reference: str,
    example: str | None,
    folder: Path,
    example_folder: Path,
    contents: dict[Path, bytes],
) -> FunctionOp:
    """Raises `MistakeError`."""
    reference, collector = reference.strip(), FileCollector(contents)
    if reference.endswith(".py"):
        path = find_file(reference, folder)
        defined = _DEFINITION.findall(collector.add(path).decode(errors="replace"))
        if "get_inputs" not in defined and "Model" not in defined:
            first = next(iter(defined), "NAME")
            raise MistakeError(
                f"`{reference}` is no KernelBench problem, which has `Model`, `get_inputs` and "
                f"`get_init_inputs`; name a function in it, as in {reference}:{first}"
            )
        found = collector.add_python(path, f":{path.stem.replace(':', '_')}")
        bundle = FileBundle(found.path.parent, collector)
        source = FunctionSource("kernelbench", bundle.relative(found), "", bundle.files())
        return function_op(_spec(source, reference))
    if not example:
        raise MistakeError(
            f"`{reference}` needs an `example`: a function, as FILE.py:NAME, that returns a list "
            "of arguments for it"
        )
    if (example := example.strip()).isidentifier() and ":" in reference:
        example, example_folder = f"{reference.rpartition(':')[0]}:{example}", folder
    named = [
        function_named(collector, folder, reference),
        function_named(collector, example_folder, example),
    ]
    bundle = FileBundle(next(iter(collector.files), folder / "_").parent, collector)
    function, arguments = map(bundle.relative, named)
    source = FunctionSource("function", function, arguments, bundle.files())
    return function_op(_spec(source, reference))


def _spec(source: FunctionSource, written: str) -> FunctionSpec:
    key = hashlib.sha256(msgpack.encode((source, _versions()))).hexdigest()[:24]
    if key not in _specs:
        try:
            _specs[key] = _stored_or_inferred(source, key, written)
        except MistakeError as mistake:
            _specs[key] = mistake
    if isinstance(spec := _specs[key], MistakeError):
        raise spec
    return spec


@functools.cache
def _versions() -> list[str]:
    """What else the findings depend on: the frameworks, and the code that makes them."""
    folder = Path(functions.__file__).parent
    own = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*.py")}
    return [digest(own), *(d.version for n in FRAMEWORKS for d in distributions(name=n))]


def _stored_or_inferred(source: FunctionSource, key: str, written: str) -> FunctionSpec:
    """With stored findings, the driver need not even import the framework."""
    path = cache_dir() / "references" / key
    is_in_files = all(".py:" in each for each in (source.reference, source.example) if each)
    with contextlib.suppress(OSError, DecodeError):
        if is_in_files:
            return msgpack.decode(path.read_bytes(), type=FunctionSpec)
    try:
        with contextlib.redirect_stdout(sys.stderr):  # Standard output may be a list of ids.
            loaded = load_reference(source)
            is_declared = isinstance(loaded, DefinitionReference)
            spec = describe(loaded, key) if is_declared else infer(loaded, key)  # type: ignore[arg-type]
    except BadReference as error:
        raise MistakeError(f"`{written}` cannot be a reference: {error}") from None
    except (KeyboardInterrupt, MachineError):
        raise
    except BaseException as error:
        trace = textwrap.indent(own_traceback(error).rstrip(), "    ")
        message = f"`{written}` does not run on its example: {error_line(error)}\n{trace}"
        raise MistakeError(message) from None
    with contextlib.suppress(OSError):
        if is_in_files:
            path.parent.mkdir(parents=True, exist_ok=True)
            replace_file(path, msgpack.encode(spec))
    return spec


def fill_in_candidate(draft: Draft, spec: FunctionSpec, bundle: FileBundle) -> None:
    """Gives `entry` and `name` the defaults that go with a reference."""
    table = draft.table
    if spec.source.kind == "definition" and any(
        p.suffix.lower() == ".json" for p in bundle.sources
    ):
        if len(bundle.sources) > 1:
            draft.add("a solution has all of its sources; give each one a [[kernel]]", "source")
        else:
            read_solution(draft, bundle, definition_name(spec.source))
        return
    texts = [bundle.collector.files[path] for path in bundle.sources if path.suffix == ".py"]
    named = (table.entry or "").rpartition(":")[2].strip()
    if not (table.source or bundle.sources or table.entry):
        table.entry, named = ITSELF, f"{spec.name}-reference"
    elif not table.entry and texts and spec.source.kind == "kernelbench":
        is_problem = (
            CANDIDATE_CLASS.encode() not in texts[0] and texts[0] in spec.source.files.values()
        )
        table.entry = "Model" if is_problem else CANDIDATE_CLASS
    elif not table.entry and texts:
        usual = "run" if spec.source.kind == "definition" else spec.name
        table.entry = named = _only_function(texts, usual, draft)
    if named in ("", CANDIDATE_CLASS) or (named, spec.source.kind) == ("run", "definition"):
        origin = table.source[0] if table.source else (table.entry or "").rpartition(":")[0]
        named = Path(origin).stem
    table.name = table.name or named


def _only_function(texts: list[bytes], usual: str, draft: Draft) -> str:
    """The function that is named like the reference, or else the only one that could be meant."""
    text = b"\n".join(texts).decode(errors="replace")
    defined = _DEFINITION.findall(re.sub(r"^@triton\.jit.*\n(@.*\n)*def ", "", text, flags=re.M))
    public = [name for name in defined if not name.startswith("_")]
    if CANDIDATE_CLASS in public or (usual not in defined and len(public) == 1):
        return CANDIDATE_CLASS if CANDIDATE_CLASS in public else public[0]
    if public and not re.search(
        rf"^{usual}\b|^(def|class) {usual}\b|import .*\b{usual}\b", text, re.M
    ):
        draft.add(f"it is missing; name the function to check{suggestion(usual, public)}", "entry")
    return usual


def with_function(draft: Draft, kernel: Kernel, spec: FunctionSpec) -> Kernel:
    """Adds what follows from the reference. Gradients are checked if somebody has written one."""
    axes = kernel.axes
    has_gradient = any(map(_HAS_GRADIENT.search, kernel.files.values()))
    is_wanted = spec.wants_gradient or (has_gradient and spec.source.kind == "function")
    if axes.directions is None and not (kernel.backward or is_wanted):
        axes = replace(axes, directions=("forward",))
    return replace(
        kernel,
        function=spec,
        tier=draft.table.tier or "shapes",
        axes=axes,
        memory=replace(
            kernel.memory,
            inplace=spec.changed | kernel.memory.inplace,
            clobbers=(*spec.clobbered, *kernel.memory.clobbers),
        ),
    )
