"""Finds where a native entry's parameters disagree with the arguments that it is passed.

The source is read as text, so only plainly written parameters are understood. That is enough for a
hint about a kernel that has failed; no verdict depends on it.
"""

import json
import re
from collections.abc import Iterator
from typing import NamedTuple

from workers.backends import find_backend
from workers.backends.arguments import argument_expressions, as_number
from workers.cases.matrix import Matrix
from workers.cases.scope import case_scope
from workers.model.case import Case
from workers.model.expressions import Expression, ExpressionError, Names, parse
from workers.triage.struct_fields import field_mismatch

_PARAMETER = re.compile(r"([\w\s:]+?)\s*(\*[\w\s]*?)?\b(\w+)\s*(\[\w*\])?")
_REALS = {"float": "float32", "double": "float64"}
_INTEGER = re.compile(r"u?int(\d+_t)?|long|short|unsigned|s?size_t|ptrdiff_t|bool")


class SourceParameter(NamedTuple):
    text: str
    name: str
    kind: str | None
    """`float32`, `float64` or `an integer`: its type, or what it points to. None is any other."""
    is_pointer: bool
    is_const: bool


def parameter_mismatch(matrix: Matrix, case: Case) -> str | None:
    kernel = matrix.kernel
    launch = kernel.launch(case.direction)
    declared = launch and find_backend(kernel.backend).declared_parameters(kernel, launch.entry)
    written = [parse(text) for text in (launch and launch.args) or ()]
    if launch and any(argument.wrapper for argument in written):
        scope = case_scope(kernel, matrix.variant, matrix.op, case)
        pairs = zip(declared or (), written, strict=False)
        found = (field_mismatch(kernel, *pair, scope) for pair in pairs)
        return next((f"`{launch.entry}` {advice}" for advice in found if advice), None)
    if not launch or not declared or (parameters := _parsed(declared)) is None:
        return None
    advice = next(_mismatches(parameters, matrix, case), None)
    return advice and f"`{launch.entry}` {advice}"


def _parsed(declared: list[str]) -> list[SourceParameter] | None:
    """None unless every parameter is plainly written."""
    parameters = []
    for text in declared:
        if not (found := _PARAMETER.fullmatch(text)):
            return None
        words = found[1].replace("std::", "").split()
        last = next((word for word in reversed(words) if word != "const"), "")
        real = None if "long" in words else _REALS.get(last)
        kind = "an integer" if _INTEGER.fullmatch(last) else real
        is_pointer = bool(found[2] or found[4])
        parameters.append(SourceParameter(text, found[3], kind, is_pointer, "const" in words))
    return parameters


def _mismatches(parameters: list[SourceParameter], matrix: Matrix, case: Case) -> Iterator[str]:
    """A hint for each disagreement, the most specific first."""
    kernel, op, dtypes = matrix.kernel, matrix.op, matrix.variant.dtypes
    arguments = argument_expressions(kernel, op, case.direction)
    if (launch := kernel.launch(case.direction)) and launch.returns:
        arguments.pop()
    passed = [argument.text for argument in arguments]
    in_order = f"it is passed ({', '.join(passed)}); give its own arguments in `args`."
    if len(parameters) > len(arguments):
        yield f"has {len(parameters)} parameters, but {in_order}"
    names = [parameter.name.lower() for parameter in parameters]
    displaced = [(own, given) for own, given in zip(names, passed, strict=False) if own != given]
    if swapped := [own for own, given in displaced if own in passed and given in names]:
        yield f"names a parameter `{swapped[0]}` in another place: {in_order}"

    written = op.read_and_written(case.direction)[1]
    scope = case_scope(kernel, matrix.variant, op, case)
    for parameter, argument in zip(parameters, arguments, strict=False):
        name, declares = argument.text, f"declares `{parameter.text}`"
        is_real = parameter.kind in _REALS.values()
        if name in dtypes or name in kernel.buffers:
            is_number = parameter.kind and not parameter.is_pointer
            if is_number or (parameter.is_const and name in written):
                yield f"{declares} in the place of `{name}`: {in_order}"
            elif is_real and dtypes.get(name, parameter.kind) != parameter.kind:
                yield f"{declares}, but `{name}` is {dtypes[name]} here; `DTYPE` follows `dtypes`."
        elif kind := _kind(argument, scope):
            if parameter.is_pointer or (parameter.kind == "an integer" and kind != "an integer"):
                yield f"{declares} in the place of `{name}`: {in_order}"
            elif is_real and parameter.kind != kind:
                cast = [f"{parameter.kind}({text})" if text == name else text for text in passed]
                advice = f"write `args = {json.dumps(cast)}`."
                yield f"{declares}, but `{name}` is passed as {kind}; {advice}"


def _kind(argument: Expression, scope: Names) -> str | None:
    try:
        ctype = as_number(argument, argument(scope)).ctype
    except ExpressionError:
        return None
    return ctype if ctype.startswith("float") else "an integer"
