"""The axes that a kernel names: dtypes, modes, shapes, attrs, inputs, layouts and directions."""

import math
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

from msgspec.structs import replace

from orchestrator.suite.draft import Draft
from orchestrator.suite.format import DtypeForm
from orchestrator.suite.mistakes import MistakeError, choose, folded, suggestion
from orchestrator.suite.quantised import check_formats, field_keys, find_format
from orchestrator.suite.shapes import read_shapes
from workers.backends.base import Backend
from workers.cases.edits import EDITS, editable, near
from workers.cases.profiles import parse_distribution, profile_names
from workers.formats.built_in import DECLARATIONS
from workers.formats.declaration import Format
from workers.model.case import MAX_CASES, Direction, Inputs, Layout, Scalar, Variant
from workers.model.dtypes import DTYPES, SPELLINGS, Dtype
from workers.model.kernel import Axes
from workers.ops import all_ops
from workers.ops.op import DtypeRefused, Op, Storage

AXIS_KEYS = ("dtypes", "modes", "shapes", "inputs", "layouts", "directions")
MODE_SYNONYMS = (("eager", "dynamic"), ("compiled", "jit", "static"))
"""Equivalent mode names, so that one list in [defaults] serves every framework."""

Value = TypeVar("Value")


def read_precision(spelling: str) -> Dtype:
    """The dtype that a spelling names. Unlike `read_dtype`, it accepts tf32."""
    name = folded(spelling).removeprefix("torch.").removeprefix("np.")
    if name not in SPELLINGS:
        hint = suggestion(name, [*SPELLINGS, *DECLARATIONS]) or suggestion(name, DTYPES)
        if name in DECLARATIONS:
            raise MistakeError(f"{name} is a quantised format, and this takes a plain dtype")
        if "," in name:
            hint = '; write a list, such as ["float16", "float32"]'
        raise MistakeError(f"unknown dtype `{spelling}`{hint}")
    return SPELLINGS[name]


def read_dtype(spelling: str) -> str:
    name = read_precision(spelling).name
    if name not in DTYPES:
        raise MistakeError(f'no tensor is stored as {name}; use float32 and `operands = "{name}"`')
    return name


def read_variant(form: DtypeForm, op: Op, folder: Path = Path()) -> Variant:
    """The path of a file that declares a format starts in `folder`."""
    op = op.logical or op

    def read(spelling: str) -> Storage:
        return find_format(spelling, folder) or read_dtype(spelling)

    try:
        chosen = read(form) if isinstance(form, str) else {k: read(v) for k, v in form.items()}
        return _variant(chosen, op)
    except DtypeRefused as error:
        raise MistakeError(f"the reference does not run in these dtypes: {error}") from None


def _variant(form: Storage | dict[str, Storage], op: Op) -> Variant:
    if op.spec and isinstance(form, str) and DTYPES[form].kind != "float":
        raise MistakeError(f"it casts the example's float tensors, so it cannot be {form}")
    tensors = op.parsed.tensors
    if isinstance(form, Format) and not op.usual_formats:
        raise MistakeError(f'say which tensor is {form}, as in {{ {tensors[-1].name} = "{form}" }}')
    given = form.items() if isinstance(form, dict) else ()
    formats = op.usual_formats | {folded(k): v for k, v in given if isinstance(v, Format)}
    if op.spec and (formats or isinstance(form, Format)):
        raise MistakeError("a quantised format needs an `op`, not a `reference`")
    if isinstance(form, dict):
        names = [*(tensor.name for tensor in tensors), *op.primal_of, *field_keys(formats)]
        form = {choose(key, names, f"tensor of {op.name}"): each for key, each in form.items()}
    try:
        variant = op.variant(form)
    except ValueError as error:  # A field cannot have that type.
        raise MistakeError(str(error)) from None
    check_formats(variant, op)
    tensors = tuple(tensor for tensor in tensors if tensor.name not in variant.formats)
    free = [tensor.name for tensor in tensors if tensor.dtype is None]
    if free and not op.spec and DTYPES[variant.dtypes[free[0]]].kind not in op.kinds:
        kinds = " or ".join(op.kinds)
        raise MistakeError(f"{op.name} takes {kinds} dtypes, not {variant.dtypes[free[0]]}")
    for tensor in (each for each in tensors if each in op.parsed.inputs):
        dtype, own = DTYPES[variant.dtypes[tensor.name]], DTYPES.get(tensor.dtype or "")
        if own and own.kind == "int" and dtype.kind != "int":
            raise MistakeError(f"`{tensor.name}` of {op.name} holds integers, not {dtype.name}")
    return variant


def read_variants(draft: Draft, op: Op, backend: Backend) -> tuple[Variant, ...]:
    forms, folder = draft.table.dtypes, draft.location("dtypes").folder
    builds = (op.variant(op.default_dtype),)
    if forms is not None:
        builds = draft.each(forms, partial(read_variant, op=op, folder=folder), "dtypes")  # type: ignore[assignment]
    elif op.usual_formats:
        with draft.at("op"):
            check_formats(builds[0], op)
    modes: tuple[str | None, ...] = (None,)
    applies = "modes" not in draft.broken and (backend.modes or draft.is_own("modes"))
    if draft.table.modes is not None and applies:
        modes = draft.each(draft.table.modes, partial(read_mode, backend=backend), "modes")
    return tuple(
        replace(each, mode=mode) for each in _distinct(builds) for mode in _distinct(modes)
    )


def read_axes(draft: Draft, op: Op, backend: Backend) -> Axes:
    table = draft.table
    for key in AXIS_KEYS:
        if getattr(table, key) == []:
            scalar = "; a scalar is [[]]" if key == "shapes" else ""
            draft.add(f"an empty list leaves no cases; remove the key for the default{scalar}", key)
    attrs = _attrs(draft, op)
    inputs = draft.each(table.inputs or (), partial(_inputs, op=op), "inputs")
    return Axes(
        shapes=read_shapes(draft, op, attrs),
        attrs=attrs,
        inputs=_distinct(inputs) or None,
        layouts=_layouts(draft, backend),
        directions=_directions(draft, op, backend),
        seeds=table.seeds,
    )


def check_size(draft: Draft, axes: Axes, variants: int) -> None:
    """Rejects a kernel whose named axes alone multiply to too many cases."""
    named = (axes.shapes, axes.inputs, axes.layouts, axes.directions, *axes.attrs.values())
    count = variants * axes.seeds * math.prod(len(values) for values in named if values)
    if count > MAX_CASES:
        message = f"this makes at least {count:,} cases; the limit is {MAX_CASES:,} a run"
        draft.add(message, "seeds" if axes.seeds > 1 else "shapes")


def read_attr(op: Op, name: str, value: Scalar) -> Scalar:
    """A value in its attr's own type, so that `1` and `1.0` are one case with one id."""
    default = op.all_attrs[name].default
    if isinstance(default, bool):
        wanted, fits = "true or false", value in (0, 1)
    elif isinstance(default, int):
        wanted, fits = "a whole number", not isinstance(value, str | bool) and value % 1 == 0
    elif isinstance(default, float):
        wanted, fits = "a number", not isinstance(value, str | bool) and not math.isnan(value)
    else:
        wanted, fits = "a string", isinstance(value, str)
    if not fits:
        raise MistakeError(f"`{name}` of {op.name} is {wanted}, not {value!r}")
    return type(default)(value)


def _attrs(draft: Draft, op: Op) -> dict[str, tuple[Scalar, ...]]:
    attrs = {}
    for written, values in draft.table.attrs.items():
        is_for_others = written not in op.all_attrs and not draft.is_own("attrs", written)
        if is_for_others and any(written in other.all_attrs for other in all_ops().values()):
            continue
        with draft.at("attrs", written):
            name = choose(written, op.all_attrs, f"attr of {op.name}")
            if not values:
                raise MistakeError("an empty list leaves no cases")
            if read := draft.each(values, partial(read_attr, op, name), "attrs", written):
                attrs[name] = _distinct(read)
    return attrs


def _inputs(form: str | dict[str, Scalar], op: Op) -> Inputs:
    op = op.logical or op
    names = [tensor.name for tensor in op.parsed.inputs]
    if isinstance(form, str):
        name, _, argument = (part.strip() for part in form.partition("="))
        if argument and name.lower() in EDITS:
            return _edit(name.lower(), argument, op)
        if "(" not in form:
            return choose(form, profile_names(op), "input profile")
        generated = [name for name in names if not getattr(op.domains.get(name), "make", None)]
        form = dict.fromkeys(generated, form)
    names += [f"d{tensor.name}" for tensor in op.upstream]
    inputs = {}
    for written, value in form.items():
        text = value.strip().lower() if isinstance(value, str) else f"constant({value + 0})"
        try:
            parse_distribution(text)
        except ValueError as error:
            raise MistakeError(str(error)) from None
        inputs[choose(written, names, f"input of {op.name}")] = text
    if not inputs:
        raise MistakeError('name an input and its distribution, as in { x = "normal(1, 0.3)" }')
    return inputs


def _edit(name: str, argument: str, op: Op) -> str:
    if name != "near":
        return f"{name}={choose(argument, editable(op), f'input of {op.name}')}"
    with suppress(ValueError):
        if 0 < (number := abs(float(argument))) < math.inf:
            return near(number)
    raise MistakeError(f"`near` takes a finite number other than 0, not `{argument}`")


def read_mode(name: str, backend: Backend) -> str | None:
    synonyms = next((words for words in MODE_SYNONYMS if folded(name) in words), ())
    if folded(name) not in backend.modes:
        name = next((mode for mode in backend.modes if mode in synonyms), name)
    mode = choose(name, backend.modes, f"mode of the {backend.name} back end")
    return None if mode == backend.modes[0] else mode


def _layouts(draft: Draft, backend: Backend) -> tuple[Layout, ...] | None:
    layouts = draft.table.layouts or []
    for index, layout in enumerate(layouts):
        if layout not in backend.layouts and draft.is_own("layouts"):
            known = ", ".join(backend.layouts)
            draft.add(f"{backend.name} has no `{layout}` arrays; it has {known}", "layouts", index)
    return _distinct(layout for layout in layouts if layout in backend.layouts) or None


def _directions(draft: Draft, op: Op, backend: Backend) -> tuple[Direction, ...] | None:
    directions = _distinct(draft.table.directions or ())
    if "backward" in directions and (reason := why_no_backward(draft, op, backend)):
        if draft.is_own("directions") or directions == ("backward",):
            draft.add(reason, "directions")
        return ("forward",)
    return directions or None


def why_no_backward(draft: Draft, op: Op, backend: Backend) -> str | None:
    if not op.differentiable:
        return f"{op.name} has no gradient"
    if draft.table.backward is not None or "backward" in draft.broken:
        return None
    if not backend.autodiff:
        return f"{backend.name} kernels have no autodiff; name the gradient function in `backward`"
    if draft.table.setup is not None:
        return "autodiff does not go through `setup`; name the gradient function in `backward`"
    return None


def _distinct(values: Iterable[Value]) -> tuple[Value, ...]:
    """Drops repeats, which would make two cases with one id."""
    seen = {repr(sorted(v.items()) if isinstance(v, dict) else v): v for v in values}
    return tuple(seen.values())
