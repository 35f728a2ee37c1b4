"""What a kernel declares about itself: its buffers, its use of memory and its numerics."""

import math
from collections.abc import Sequence
from functools import partial

from orchestrator.suite.axes import read_dtype, read_precision
from orchestrator.suite.draft import Draft
from orchestrator.suite.mistakes import MistakeError, choose, folded, suggestion
from orchestrator.suite.quantised import field_keys
from workers.model.case import Variant
from workers.model.kernel import Buffer, MemoryContract, Numerics, Tolerance
from workers.ops.op import Op

SYNONYMS = {
    "rounding": {
        "nearest": ("nearest_even", "to_nearest", "even", "rne", "rn"),
        "toward_zero": ("towards_zero", "truncate", "truncation", "trunc", "zero", "rtz", "rz"),
        "any": ("stochastic", "faithful"),
    },
    "subnormals": {"keep": ("preserve", "ieee"), "flush": ("flush_to_zero", "ftz", "zero")},
}


def read_buffers(draft: Draft, op: Op) -> dict[str, Buffer]:
    taken = {*(t.name for t in op.parsed.tensors), *op.primal_of, *op.parsed.dims, *op.all_attrs}
    buffers = {}
    for name, table in draft.table.buffers.items():
        if not name.isidentifier() or name in taken:
            draft.add(f"a buffer needs an identifier that {op.name} does not use", "buffers", name)
            continue
        dtype = None
        with draft.at("buffers", name, "dtype"):
            dtype = None if table.dtype is None else read_dtype(table.dtype)
        buffers[name] = Buffer(tuple(map(str, table.shape)), dtype, table.init)
    return buffers


def read_memory(draft: Draft, op: Op, variants: Sequence[Variant]) -> MemoryContract:
    table = draft.table
    inputs, outputs = op.read_and_written("forward")
    given, gradients = op.read_and_written("backward")
    inplace: dict[str, str] = {}
    for written, source in table.inplace.items():
        with draft.at("inplace", written):
            if written in inputs and source in outputs:
                raise MistakeError(f'the output comes first: {{ {source} = "{written}" }}')
            output = choose(written, outputs + gradients, f"output of {op.name}")
            readable = given + outputs if output in gradients else inputs
            inplace[output] = choose(source, readable, f"input of {op.name}")
    if table.align & (table.align - 1):
        draft.add(f"it must be a power of two, not {table.align}", "align")
    read = [*given, *outputs, *table.buffers]
    clobbered = partial(choose, choices=read, what=f"input of {op.name}")
    added_to = partial(choose, choices=outputs + gradients, what=f"output of {op.name}")
    return MemoryContract(
        inplace=inplace,
        clobbers=draft.each(table.clobbers, clobbered, "clobbers"),
        accumulates=draft.each(table.accumulates, added_to, "accumulates"),
        overread=table.overread,
        align=max(
            [table.align, *(f.alignment for each in variants for f in each.formats.values())]
        ),
    )


def read_numerics(draft: Draft, op: Op, variants: Sequence[Variant]) -> Numerics:
    table = draft.table
    given = table.tolerance
    if math.isinf(table.ulps):
        draft.add("it must be finite", "ulps")
    if op.distribution and draft.is_own("max_ulps"):
        draft.add(f"a draw of {op.name} has no expected value to be near", "max_ulps")
    outputs = {tensor.name for tensor in op.parsed.outputs}
    if variants and all(outputs.isdisjoint(each.formats) for each in variants):
        for key in filter(draft.is_own, ("ties", "min_scale")):
            draft.add("it is for a quantiser, and no output here has a quantised format", key)
    elif variants and table.max_ulps is not None:
        draft.add("a quantised output has codes, and no ulps", "max_ulps")
    return Numerics(
        max_ulps=None if op.distribution else table.max_ulps,
        compute=_precision(draft, op, "compute"),
        operands=_precision(draft, op, "operands"),
        ulps=table.ulps,
        subnormals=_convention(draft, "subnormals"),  # type: ignore[arg-type]
        finite=table.finite,
        rounding=_convention(draft, "rounding"),  # type: ignore[arg-type]
        saturate=table.saturate,
        domain=_domain(draft, op, variants),
        ties=table.ties,
        min_scale=table.min_scale or None,
        tolerance=None if given is None else Tolerance(given.rtol, given.atol),
    )


def _precision(draft: Draft, op: Op, key: str) -> str | None:
    if (spelling := getattr(draft.table, key)) is not None:
        with draft.at(key):
            precision = read_precision(spelling)
            if precision.kind not in ("float", *op.kinds):
                raise MistakeError(f"{op.name} computes with floats, not {precision.name}")
            return precision.name
    return None


def _convention(draft: Draft, key: str) -> str:
    written = getattr(draft.table, key)
    for name, synonyms in SYNONYMS[key].items():
        if folded(written).replace(" ", "_") in (name, *synonyms):
            return name
    draft.add(f"unknown value `{written}`{suggestion(written, SYNONYMS[key])}", key)
    return next(iter(SYNONYMS[key]))


def _domain(draft: Draft, op: Op, variants: Sequence[Variant]) -> dict[str, tuple[float, float]]:
    """Reads `domain`. A bare range applies to every input but indices and masks."""
    written = draft.table.domain
    inputs = op.parsed.inputs
    domain = {}
    if isinstance(written, list):
        with draft.at("domain"):
            domain = {tensor.name: _ends(written) for tensor in inputs if tensor.dtype is None}
    elif written:
        names = [tensor.name for tensor in inputs if tensor.name not in op.formats]
        names += (key for each in variants for key in field_keys(each.formats) if key not in names)
        for name, ends in written.items():
            with draft.at("domain", name):
                domain[choose(name, names, f"input of {op.name}")] = _ends(ends)
    for name, (low, high) in domain.items():
        if (own := op.domains.get(name)) and (low > own.high or high < own.low):
            message = f"`{name}` of {op.name} lies in [{own.low}, {own.high}], which this excludes"
            draft.add(message, "domain", name)
    return domain


def _ends(ends: list[float]) -> tuple[float, float]:
    if len(ends) != 2 or not ends[0] <= ends[1]:
        raise MistakeError(f"a domain is [low, high], such as [0, 10] or [0, inf], not {ends}")
    return ends[0], ends[1]
