"""The arguments of a native kernel: the default list, the names they may use, their C types."""

import itertools
import re
from collections.abc import Iterator
from typing import Any, get_args

from workers.backends.base import Number
from workers.backends.structs import Nesting
from workers.model.case import Direction
from workers.model.expressions import (
    INTEGER_CASTS,
    DoesNotFitError,
    Expression,
    ExpressionError,
    parse,
)
from workers.model.kernel import Kernel, Step
from workers.ops.op import Op

RANDOM_ARGS = ("seed", "offset")
_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)


def entries_of(kernel: Kernel) -> dict[Step, str]:
    """In this order, by which a saved case finds its CUDA symbols."""
    steps: tuple[Step, ...] = ("forward", "setup", "backward")
    return {step: launch.entry for step in steps if (launch := kernel.launch(step))}


def without_comments(source: str) -> str:
    return _COMMENT.sub(" ", source)


def c_parameters(kernel: Kernel, entry: str) -> list[str] | None:
    """An entry's parameters as its C source writes them. None unless it has one definition."""
    source = "\n".join(kernel.files[path].decode(errors="replace") for path in kernel.sources)
    found = re.findall(rf"\b{re.escape(entry)}\s*\(([^()#]*)\)\s*\{{", without_comments(source))
    return [" ".join(part.split()) for part in found[0].split(",")] if len(found) == 1 else None


def default_args(op: Op, direction: Direction) -> tuple[str, ...]:
    read, written = op.read_and_written(direction)
    random = RANDOM_ARGS if op.distribution and direction == "forward" else ()
    return (*read, *written, *op.parsed.dims, *op.attrs, *random)


def _default_args_of(kernel: Kernel, op: Op, step: Step) -> tuple[str, ...]:
    if step == "setup":
        return (*op.read_and_written("forward")[0], *kernel.buffers, *op.parsed.dims, *op.attrs)
    return default_args(op, step)


def launch_names(kernel: Kernel, op: Op, step: Step) -> set[str]:
    """The names that `args`, `grid`, `block` and `shared_memory` may use."""
    forward = () if step == "setup" else default_args(op, "forward")
    constants = (*kernel.buffers, *kernel.defines, *kernel.tune, *op.all_attrs)
    return {*forward, *_default_args_of(kernel, op, step), *constants}


def argument_expressions(kernel: Kernel, op: Op, step: Step) -> list[Expression]:
    """The entry's arguments, with structs spread out; then the place for a return value."""
    launch = kernel.launch(step)
    is_default = launch is None or launch.args is None
    texts = _default_args_of(kernel, op, step) if is_default else (launch and launch.args) or ()
    if launch and launch.returns:
        if launch.args is None:
            texts = tuple(text for text in texts if text != launch.returns)
        texts = (*texts, launch.returns)
    return [leaf for text in texts for leaf in parse(text).leaves]


def argument_nesting(kernel: Kernel, step: Step) -> Nesting | None:
    """How those make up the entry's parameters. None if each is one."""
    launch, indices = kernel.launch(step), itertools.count()
    written = [parse(text) for text in (launch and launch.args) or ()]

    def item(expression: Expression) -> Any:
        wrapper = expression.wrapper
        return (wrapper, *map(item, expression.members)) if wrapper else next(indices)

    return tuple(map(item, written)) if any(each.wrapper for each in written) else None


def launch_expressions(kernel: Kernel, step: Step) -> Iterator[Expression]:
    """Every expression that the suite wrote for this launch."""
    if launch := kernel.launch(step):
        shared = (launch.shared_memory,) if launch.shared_memory else ()
        for texts in (launch.args, launch.grid, launch.block, shared):
            yield from map(parse, texts or ())


def takes_strides(kernel: Kernel) -> bool:
    return any(e.strides for step in get_args(Step) for e in launch_expressions(kernel, step))


def as_number(expression: Expression, value: Any) -> Number:
    if not isinstance(value, int | float):
        raise ExpressionError(f"`{expression.text}` is {value!r}, which is not a number or tensor")
    if expression.cast:
        return Number("uint8" if expression.cast == "bool" else expression.cast, value)
    if isinstance(value, float):
        return Number("float64", value)
    ctype = "uint64" if expression.text in RANDOM_ARGS else "int64"
    low, high = INTEGER_CASTS[ctype]
    if not low <= value <= high:
        raise DoesNotFitError(f"{expression.text}: {value} does not fit {ctype}")
    return Number(ctype, int(value))
