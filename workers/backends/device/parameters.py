"""Checking a launch's arguments against the parameters that the kernel declares."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from workers.backends.arguments import RANDOM_ARGS, argument_expressions, as_number
from workers.backends.base import Argument, BuildRequest, Number
from workers.backends.device.errors import launch_error
from workers.model.case import MAX_RANK, Direction
from workers.model.expressions import ExpressionError, TensorFacts

POINTER_BYTES = 8

Kind = Literal["pointer", "integer", "float"]


class Parameter(NamedTuple):
    """One of a kernel's parameters, as far as its compiler tells."""

    text: str
    kinds: tuple[Kind, ...]
    size: int | None


def check_arguments(name: str, parameters: Sequence[Parameter], args: Sequence[Argument]) -> None:
    """Drivers read as many bytes as the kernel declares, whatever they were given."""
    given = [_describe(arg) for arg in args]
    if len(given) != len(parameters):
        raise launch_error(
            "arguments",
            f"`{name}` takes {len(parameters)} arguments ({_texts(parameters)}) but is given "
            f"{len(given)} ({_texts(given)}); list its own in `args`",
        )
    for position, (wanted, arg) in enumerate(zip(parameters, given, strict=True), 1):
        if arg.kinds[0] not in wanted.kinds or wanted.size not in (None, arg.size):
            raise launch_error(
                "arguments",
                f"argument {position} of `{name}` is {wanted.text} but is given {arg.text}; "
                "`args` sets the order and the types, as in `int32(n)` or `float32(eps)`",
            )


def check_unlaunched(
    request: BuildRequest, direction: Direction, name: str, parameters: Sequence[Parameter]
) -> None:
    """With no device, made-up sizes still show the number and the types of the arguments."""
    kernel, op, sizes = request.kernel, request.op, (1,) * MAX_RANK
    tensors = (*request.variant.dtypes, *kernel.buffers)
    scope: dict[str, Any] = dict.fromkeys((*op.parsed.dims, *RANDOM_ARGS), 1)
    scope |= {each: TensorFacts(each, 1, sizes, sizes) for each in tensors}
    scope |= op.default_attrs | kernel.constants(request.variant)
    args: list[Argument] = []
    try:
        for expression in argument_expressions(kernel, op, direction):
            value = expression(scope)
            is_pointer = value is None or isinstance(value, TensorFacts)
            args.append(None if is_pointer else as_number(expression, value))
    except ExpressionError:  # Perhaps only for these sizes.
        return
    check_arguments(name, parameters, args)


def _describe(arg: Argument) -> Parameter:
    if not isinstance(arg, Number):
        return Parameter("pointer", ("pointer",), POINTER_BYTES)
    dtype = np.dtype(arg.ctype)
    return Parameter(arg.ctype, ("float" if dtype.kind == "f" else "integer",), dtype.itemsize)


def _texts(parameters: Sequence[Parameter]) -> str:
    return ", ".join(parameter.text for parameter in parameters)
