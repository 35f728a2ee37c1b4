"""Quantised formats in a suite: finding one by its name, and where one may stand."""

from collections.abc import Mapping
from pathlib import Path

from orchestrator.suite.mistakes import MistakeError, choose, folded
from orchestrator.suite.paths import find_file
from orchestrator.suite.user_ops import load_module
from workers.formats.built_in import DECLARATIONS, built_in
from workers.formats.declaration import Format
from workers.model.case import Variant
from workers.model.dtypes import DTYPES, SPELLINGS
from workers.ops.op import Op
from workers.ops.signature import Tensor
from workers.system.imports import find_object

LIVE = "orchestrator.api.kernels:"
"""Starts the reference to an object that was given to the Python API."""


def find_format(spelling: str, folder: Path) -> Format | None:
    """The format that is built in, or named as `FILE.py:NAME`."""
    if folded(spelling) in DECLARATIONS:
        return built_in(folded(spelling))
    if spelling.startswith(LIVE):
        found = find_object(None, spelling)
        return _own(found) if isinstance(found, Format) else None
    origin, _, name = spelling.strip().rpartition(":")
    if not origin:
        return None
    members = vars(load_module(find_file(origin, folder), {})[0]).items()
    if not (declared := {key: value for key, value in members if type(value) is Format}):
        raise MistakeError(f"`{origin}` has no `orchestrator.Format`")
    return _own(declared[choose(name, declared, f"format of {origin}")])


def _own(format: Format) -> Format:
    is_built_in = format.name in DECLARATIONS and built_in(format.name) != format
    if is_built_in or format.name in SPELLINGS:
        raise MistakeError(f"`{format.name}` is the name of a built-in type; give yours another")
    return format


def field_keys(formats: Mapping[str, Format]) -> list[str]:
    """How `dtypes` and `domain` name the fields of quantised tensors."""
    return [f"{name}_{field.name}" for name, format in formats.items() for field in format.fields]


def check_formats(variant: Variant, op: Op) -> None:
    """Raises `MistakeError` for a format on a tensor that cannot have it."""
    signature = op.parsed
    taken = {*(tensor.name for tensor in signature.tensors), *signature.dims, *op.all_attrs}
    for tensor in (each for each in signature.tensors if each.name in variant.formats):
        format = variant.formats[tensor.name]
        names = (tensor.name + part.suffix for part in format.parts[1:])
        clash = next((f"it would need the name `{name}`" for name in names if name in taken), None)
        if reason := clash or _why_not(tensor, format, op):
            raise MistakeError(f"`{tensor.name}` of {op.name} cannot be {format}: {reason}")


def _why_not(tensor: Tensor, format: Format, op: Op) -> str | None:
    if op.spec or op.distribution:
        return "a format needs an op with a signature and a reference"
    if not tensor.sizes or tensor.sizes[-1].startswith("*"):
        return "blocks need a last axis with a size, as in `x[*m,k]`; see the op `quantize`"
    if format.spans_rows and len(tensor.sizes) < 2:
        return "that format is for a matrix"
    if tensor.dtype in DTYPES and DTYPES[tensor.dtype].kind != "float":
        return f"it holds {tensor.dtype}"
    if tensor in op.parsed.outputs:
        lacking = [field.name for field in format.in_rule_order if not field.rule]
        return f"a quantiser needs a `rule` for `{lacking[0]}`" if lacking else None
    if tensor.name in op.domains:
        return "codes that are drawn as bits would leave its domain"
    if tensor.name not in op.decodes:
        return "its bound does not allow for decoding; use a quantized_ op, or one of your own"
    return None
