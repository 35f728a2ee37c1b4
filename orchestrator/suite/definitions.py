"""Reads a FlashInfer-Bench or SOL-ExecBench definition, and its workloads with their tensors."""

import ast
import functools
import hashlib
import io
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import numpy as np
from msgspec import Struct, msgpack

from orchestrator.suite.mistakes import MistakeError, shown, suggestion
from orchestrator.suite.paths import is_file, read_bytes
from orchestrator.suite.sources import MAX_FILE_BYTES
from workers.model.case import shell_safe
from workers.model.dtypes import DTYPES, Array
from workers.model.function import WORKLOAD, FunctionSource
from workers.ops.functions.definitions import format as travelling
from workers.ops.functions.definitions.axes import Axes, size_of
from workers.ops.functions.definitions.format import Definition, Number, Problem, Size
from workers.ops.functions.definitions.integers import stated
from workers.ops.functions.tensors import BadReference
from workers.ops.signature import ShapeError

T = TypeVar("T")

TRACE_FOLDER = "FLASHINFER_TRACE_DIR"
LFS_POINTER = b"version https://git-lfs"
UUID = re.compile(r"[0-9a-f]{8}-?[0-9a-f-]{24,}")
STORED_DTYPES = {"BF16": "bfloat16", "F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2"}
STORED_DTYPES |= {
    f"{kind[0].upper()}{bits}": f"{kind}{bits}"
    for kind in ("float", "int", "uint")
    for bits in (8, 16, 32, 64)
}


class RandomInput(Struct, tag="random"):
    pass


class ScalarInput(Struct, tag="scalar"):
    value: Number


class StoredInput(Struct, tag="safetensors"):
    path: str
    tensor_key: str


class CustomInput(Struct, tag="custom"):
    pass


INPUT = RandomInput | ScalarInput | StoredInput | CustomInput
ENTRIES = {
    "axes": travelling.ConstAxis | travelling.VarAxis | travelling.ExprAxis,
    "inputs": travelling.TensorSpec,
    "outputs": travelling.TensorSpec,
}


class WorkloadLine(Struct):
    axes: dict[str, Size] = {}
    inputs: dict[str, INPUT] = {}
    uuid: str = ""


@contextmanager
def within(place: str) -> Iterator[None]:
    """Starts the block's messages with a file's name, or with a field's."""
    try:
        yield
    except (MistakeError, BadReference, ShapeError) as error:
        raise MistakeError(f"{place}: {error}") from None


def text_of(data: bytes) -> str:
    try:
        return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except UnicodeDecodeError:
        raise MistakeError("this is not UTF-8 text; save it as UTF-8") from None


def parsed_json(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise MistakeError(f"invalid JSON: {error}") from None


def converted(value: Any, kind: type[T], entries: dict[str, Any] = {}) -> T:  # noqa: B006
    """Validates a value. msgspec does not name a dict's keys, so `entries` go one by one."""
    for field, each in entries.items():
        table = value.get(field) if isinstance(value, dict) else None
        for key, entry in table.items() if isinstance(table, dict) else ():
            _converted(entry, each, f"{field}.{key}")
    found: T = _converted(value, kind, "")
    return found


def _converted(value: Any, kind: Any, field: str) -> Any:
    try:
        return msgspec.convert(value, kind, strict=False)
    except (msgspec.ValidationError, UnicodeError) as error:
        message, _, inner = str(error).partition(" - at `$")
        field = (field + inner.rstrip("`")).lstrip(".")
        message = message.replace("Object missing", "it lacks the")
        raise MistakeError(f"{field}: " * bool(field) + message[0].lower() + message[1:]) from None


def read_definition(path: Path) -> Definition:
    data = read_bytes(path, MAX_FILE_BYTES)
    with within(shown(path)):
        written = parsed_json(text_of(data))
        if isinstance(written, dict) and "sources" in written and "axes" not in written:
            raise MistakeError("this is a solution; its definition goes first, as the reference")
        _add_types(written, "axes", {"value": "const", "expression": "expr"}, "var")
        definition = converted(written, Definition, ENTRIES)
        for side in ("inputs", "outputs"):
            for name, tensor in getattr(definition, side).items():
                if tensor.dtype not in DTYPES:
                    raise MistakeError(
                        f"{side}.{name}.dtype: `{tensor.dtype}` is not supported; "
                        f"the dtypes are {', '.join(DTYPES)}"
                    )
        try:
            statements = ast.parse(definition.reference).body
        except (SyntaxError, ValueError) as error:
            raise MistakeError(f"reference: it is not Python: {error}") from None
        Axes(definition)
    for run in (s for s in statements if isinstance(s, ast.FunctionDef) and s.name == "run"):
        order = [each.arg for each in (*run.args.posonlyargs, *run.args.args)]
        if sorted(order) == sorted(definition.inputs):  # A tool may have sorted the JSON's keys.
            definition.inputs = {name: definition.inputs[name] for name in order}
    return definition


def _add_types(written: Any, field: str, by_key: dict[str, str], otherwise: str) -> None:
    """Both harnesses let `type` be left out."""
    table = written.get(field) if isinstance(written, dict) else None
    for entry in table.values() if isinstance(table, dict) else ():
        if isinstance(entry, dict):
            entry.setdefault("type", next((by_key[k] for k in by_key if k in entry), otherwise))


def definition_source(path: Path, workloads: Path | None) -> FunctionSource:
    """Raises `MistakeError`."""
    definition = read_definition(path)
    reader = _WorkloadReader(definition, path)
    if workloads:
        reader.read(workloads)
    by_name = not reader.has_traces and definition.tags is None  # Only FlashInfer-Bench has those.
    files = reader.files | {
        travelling.CODE: definition.reference.encode(),
        travelling.PROBLEM: msgpack.encode(Problem(definition, reader.workloads, by_name)),
    }
    return FunctionSource("definition", f"{travelling.CODE}:run", "", files)


def definition_name(source: FunctionSource) -> str:
    return msgpack.decode(source.files[travelling.PROBLEM], type=Problem).definition.name


class _WorkloadReader:
    def __init__(self, definition: Definition, path: Path) -> None:
        self._definition, self._starts = definition, [path]
        self._tensors_in = functools.lru_cache(maxsize=4)(_tensors_in)
        self._seen: set[bytes] = set()
        self.workloads: list[travelling.Workload] = []
        self.files: dict[str, bytes] = {}
        self.has_traces = False

    def read(self, path: Path) -> None:
        self._starts.insert(0, path)
        data, own, others = read_bytes(path, MAX_FILE_BYTES), self._definition.name, []
        with within(shown(path)):
            text = text_of(data)
            is_list = text.lstrip().startswith("[")
            lines = list(map(json.dumps, parsed_json(text))) if is_list else text.split("\n")
        for number, line in enumerate(lines, 1):
            with within(f"{shown(path)}:{number}"):
                if not line.strip():
                    continue
                written = parsed_json(line)
                if isinstance(written, dict) and "workload" in written:
                    self.has_traces = True
                    if written.get("definition", own) != own:
                        others.append(written["definition"])
                        continue
                    written = written["workload"]
                if isinstance(written, dict) and not written.keys() & {"axes", "inputs"}:
                    raise MistakeError("this is no workload, which has `axes` and `inputs`")
                _add_types(written, "inputs", {"value": "scalar", "path": "safetensors"}, "random")
                self._add(converted(written, WorkloadLine, {"axes": Size, "inputs": INPUT}), number)
        if not self.workloads:
            whose = f" of `{own}`, only of `{others[0]}`" if others else ""
            raise MistakeError(f"{shown(path)}: it has no workload{whose}")

    def _add(self, line: WorkloadLine, number: int) -> None:
        if (key := msgpack.encode(line)) in self._seen:  # Traces repeat it for each solution.
            return
        self._seen.add(key)
        workload = travelling.Workload(self._profile(line.uuid, number), self._sizes(line))
        for name, given in line.inputs.items():
            with within(f"inputs.{name}"):
                if name not in self._definition.inputs:
                    hint = suggestion(name, self._definition.inputs)
                    raise MistakeError(f"the definition has no such input{hint}")
                self._add_input(workload, name, given)
        self.workloads.append(workload)

    def _profile(self, uuid: str, number: int) -> str:
        label = shell_safe(uuid[:8] if UUID.fullmatch(uuid) else uuid)
        is_taken = any(each.profile == WORKLOAD + label for each in self.workloads)
        return WORKLOAD + (f"{label}-line{number}".lstrip("-") if is_taken or not uuid else label)

    def _sizes(self, line: WorkloadLine) -> dict[str, int]:
        axes = Axes(self._definition, [line.axes])
        for axis in axes.dims:
            if axis not in line.axes:
                raise MistakeError(f"axes: it lacks `{axis}`{suggestion(axis, line.axes)}")
        sizes = axes.values(axes.free(line.axes))
        for axis in line.axes.keys() & sizes.keys():
            if line.axes[axis] != sizes[axis]:
                raise MistakeError(
                    f"axes.{axis}: it is {line.axes[axis]}, but by the definition it must be "
                    + " = ".join(dict.fromkeys((axes.sizes[axis], str(sizes[axis]))))
                )
        return sizes

    def _add_input(self, workload: travelling.Workload, name: str, given: INPUT) -> None:
        spec = self._definition.inputs[name]
        if isinstance(given, ScalarInput):
            kind = DTYPES[spec.dtype].kind
            if not abs(given.value) < 2**1023 or (kind != "float" and given.value % 1):
                raise MistakeError(f"{given.value} is not a finite {spec.dtype}")
            workload.scalars[name] = {"float": float, "bool": bool}.get(kind, int)(given.value)
        elif isinstance(given, CustomInput):
            if not self._definition.custom_inputs_entrypoint:
                raise MistakeError("the definition has no `custom_inputs_entrypoint` to make it")
            workload.custom.append(name)
        elif isinstance(given, StoredInput):
            shape = [
                workload.axes.get(str(a)) if a in workload.axes else int(a)
                for a in spec.shape or ()
            ]
            data = self._stored(given, spec.dtype, shape)
            if spec.shape is None:
                number = np.frombuffer(data, DTYPES[spec.dtype].numpy).item()
                return self._add_input(workload, name, ScalarInput(number))
            self._check_end(workload, name, np.frombuffer(data, DTYPES[spec.dtype].numpy))
            file = workload.stored[name] = f"{hashlib.sha256(data).hexdigest()[:16]}.tensor"
            self.files[file] = data
            if sum(map(len, self.files.values())) > MAX_FILE_BYTES:
                raise MistakeError(
                    f"the stored tensors so far pass {MAX_FILE_BYTES >> 20} MiB, which is the "
                    "most that travels with a kernel; split the workloads into several files"
                )
        return None

    def _check_end(self, workload: travelling.Workload, name: str, values: Array) -> None:
        axes = Axes(self._definition, [workload.axes])
        for part, how, limit in stated(axes, name) if values.size else ():
            if (part, how) == ("[-1]", "==") and values[-1] != size_of(
                limit, axes.free(workload.axes)
            ):
                raise MistakeError(f"it ends at {values[-1]}, but a constraint says at `{limit}`")

    def _stored(self, given: StoredInput, dtype: str, shape: list[Any]) -> bytes:
        tensors = self._tensors_in(path := self._find(given.path))
        if (tensor := tensors.get(given.tensor_key)) is None:
            raise MistakeError(
                f"`{shown(path)}` has no tensor `{given.tensor_key}`, only {', '.join(tensors)}"
            )
        found = STORED_DTYPES.get(tensor["dtype"], tensor["dtype"].lower())
        if (found, list(tensor["shape"])) != (dtype, shape):
            raise MistakeError(
                f"`{given.tensor_key}` in `{shown(path)}` is {found}{list(tensor['shape'])}, "
                f"but the definition has {dtype}{shape}"
            )
        return bytes(tensor["data"])

    def _find(self, name: str) -> Path:
        """A data set's paths start at its root, or at a folder above it that may have moved."""
        folders = [folder for path in self._starts for folder in path.parents]
        folders += [Path.cwd(), *map(Path, filter(None, [os.environ.get(TRACE_FOLDER)]))]
        parts = Path(name.replace("\\", "/")).parts
        for start in range(len(parts)):
            for folder in folders:
                if is_file(path := folder.joinpath(*parts[start:])):
                    return path
        raise MistakeError(
            f"there is no file `{name}` in a folder above the workloads or the definition; "
            f"set {TRACE_FOLDER} to the data set's root, or check without `workloads`"
        )


def _tensors_in(path: Path) -> dict[str, Any]:
    if not find_spec("safetensors"):
        raise MistakeError("to read safetensors files, pip install '.[safetensors]' in a checkout")
    safetensors = import_module("safetensors")

    data = read_bytes(path, MAX_FILE_BYTES)
    if data.startswith(LFS_POINTER):
        raise MistakeError(f"`{shown(path)}` is only a Git LFS pointer; run `git lfs pull`")
    try:
        return dict(safetensors.deserialize(data))
    except safetensors.SafetensorError as error:
        raise MistakeError(f"`{shown(path)}` is not a safetensors file: {error}") from None
