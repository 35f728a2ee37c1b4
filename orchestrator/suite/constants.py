"""A kernel's defines and tuning parameters."""

import itertools
import re

from orchestrator.suite.conditions import checked
from orchestrator.suite.draft import Draft
from orchestrator.suite.mistakes import MistakeError
from workers.model.case import Scalar, Variant
from workers.model.expressions import ExpressionError, parse
from workers.model.kernel import Kernel

MAX_CONFIGURATIONS_TRIED = 1_000_000
_MACRO = re.compile(r"[A-Za-z_]\w*(\([\w\s,.]*\))?", re.ASCII)

Choices = dict[str, tuple[Scalar, ...]]


def default_constants(kernel: Kernel) -> dict[str, Scalar]:
    return kernel.constants(Variant({}, ""))


def read_defines(draft: Draft) -> dict[str, Scalar]:
    for name, value in draft.table.defines.items():
        if not _MACRO.fullmatch(name):
            draft.add(f"`{name}` cannot be the name of a macro", "defines", name)
        elif isinstance(value, str) and "\n" in value:
            draft.add("a macro's value is one line", "defines", name)
    return draft.table.defines


def read_tune(draft: Draft) -> tuple[Choices, tuple[str, ...]]:
    """The parameters and their restrictions, which the first value of each satisfies."""
    tune: Choices = {}
    for name, values in draft.table.tune.items():
        if not name.isidentifier():
            draft.add(f"`{name}` cannot be the name of a parameter", "tune", name)
        elif not values:
            draft.add("give at least one value", "tune", name)
        tune[name] = tuple({repr(value): value for value in values}.values()) or (1,)
    if draft.broken & {"tune", "defines"} or not (tune or draft.is_own("restrictions")):
        return tune, ()
    names = draft.table.defines | {name: values[0] for name, values in tune.items()}
    written = draft.table.restrictions
    restrictions = draft.each(written, lambda text: checked(text, names), "restrictions")
    with draft.at("restrictions"):
        first = _first_allowed(tune, restrictions, names)
        tune = {
            name: tuple(sorted(values, key=lambda value: value is not first[name]))
            for name, values in tune.items()
        }
    return tune, restrictions


def _first_allowed(
    tune: Choices, restrictions: tuple[str, ...], defines: dict[str, Scalar]
) -> dict[str, Scalar]:
    tried = 0
    for values in itertools.islice(itertools.product(*tune.values()), MAX_CONFIGURATIONS_TRIED):
        tried += 1
        names = defines | dict(zip(tune, values, strict=True))
        try:
            if all(parse(text)(names) for text in restrictions):
                return names
        except ExpressionError as error:
            raise MistakeError(str(error)) from None
    raise MistakeError(f"none of the {tried:,} configurations tried satisfies them")
