"""A suite's own checks. One has passed only if it ran, and its answer is plainly a yes."""

import inspect
import reprlib
import sys
import traceback
from collections.abc import Collection, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np

from workers.model.case import Direction
from workers.model.dtypes import Array
from workers.model.result import Failed, Failure
from workers.model.text import abridged
from workers.ops.op import Op
from workers.oracle.case_data import CaseData
from workers.system.imports import find_object, scope_of
from workers.system.tracebacks import (
    MAX_LINE_CHARACTERS,
    RAISED,
    error_line,
    error_text,
    own_traceback,
)

ANSWERS = "a check returns nothing, true or false, an array of those, or a message"


class CustomCheck:
    """A Python function that takes tensors, attrs and dims by name."""

    def __init__(self, files: Mapping[str, bytes], reference: str, op: Op) -> None:
        self.name = reference.rpartition(":")[2]
        self._scope = scope_of(files, reference)
        try:
            self._function = find_object(self._scope, reference)
            parameters = inspect.signature(self._function).parameters.values()
        except RAISED as error:
            raise self._broken(f"does not load: {error_line(error)}", error) from None
        self._named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        self._takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters)
        if parameters and not self._named and not self._takes_all:
            raise self._broken("takes only `*args`, and a check gets its arguments by name")
        self._needs = {p.name for p in self._named if p.default is p.empty}
        self.directions: set[Direction] = set()
        """It runs in a direction that has all it needs, and backward only for a gradient."""
        if self._needs.isdisjoint(op.primal_of):
            self.directions.add("forward")
        needs_output = not self._needs.isdisjoint(op.read_and_written("forward")[1])
        names_gradient = any(p.name in op.primal_of for p in self._named)
        if not self.directions or (names_gradient and not needs_output):
            self.directions.add("backward")

    def require_cases(self, directions: Collection[Direction]) -> None:
        """Raises `Failed` unless it would run in one of the directions that have cases."""
        if self.directions.isdisjoint(directions):
            why = "it names a gradient" if "backward" in self.directions else "it names no gradient"
            raise self._broken(f"never runs: {why}, and there is no {min(self.directions)} case")

    def run(self, offered: Mapping[str, Any]) -> None:
        if unknown := sorted(self._needs - offered.keys()):
            names = ", ".join(sorted(offered))
            raise self._broken(f"takes `{unknown[0]}`; a check can take {names}")
        takes = {p.name for p in self._named}
        keywords = {k: v for k, v in offered.items() if self._takes_all or k in takes}
        leading = [
            keywords.pop(p.name, p.default) for p in self._named if p.kind is p.POSITIONAL_ONLY
        ]
        try:
            with self._scope or nullcontext():
                self._judge(self._function(*leading, **keywords))
        except Failed:
            raise
        except AssertionError as error:
            line = traceback.extract_tb(error.__traceback__)[-1].line or ""
            raise self._failed(" ".join(error_text(error).split()) or line) from None
        except RAISED as error:
            raise self._broken(f"raised {error_line(error)}", error) from None

    def _judge(self, answer: Any) -> None:
        if answer is None:
            if sys.flags.optimize and not self._scope:
                raise self._broken("returned nothing, and Python's -O has removed its asserts")
        elif isinstance(answer, str):
            raise self._failed(answer or "it returned an empty message")
        elif inspect.iscoroutine(answer) or inspect.isgenerator(answer):
            answer.close()
            raise self._broken(f"returned a {type(answer).__name__}, so its body did not run")
        else:
            is_array = isinstance(answer, bool) or hasattr(answer, "__array__")
            if not is_array or np.asarray(answer).dtype != np.bool_:
                raise self._broken(f"returned {reprlib.repr(answer)}; {ANSWERS}")
            if not np.asarray(answer).all():
                raise self._failed("")

    def _failed(self, words: str) -> Failed:
        reason = words and f": {abridged(words, MAX_LINE_CHARACTERS)}"
        return Failed(Failure("custom", self.name, f"the check `{self.name}` failed{reason}"))

    def _broken(self, words: str, error: BaseException | None = None) -> Failed:
        message = f"the check `{self.name}` {words}"
        trace = "" if error is None else own_traceback(error)
        return Failed(Failure("custom", "broken_check", message, output=trace), "error")


def check_custom(
    case_data: CaseData, outputs: dict[str, Array], checks: Sequence[CustomCheck]
) -> None:
    case = case_data.case
    for check in (each for each in checks if case.direction in each.directions):
        # Copies for each, so that one check cannot change what the next one sees.
        tensors = {name: np.array(array) for name, array in (case_data.inputs | outputs).items()}
        groups = {
            "inputs": {name: tensors[name] for name in case_data.inputs},
            "outputs": {name: tensors[name] for name in outputs},
            "attrs": dict(case.attrs),
            "dims": dict(case_data.geometry.dims),
        }
        check.run(
            {**groups, **case_data.random, **case.attrs, **case_data.geometry.dims, **tensors}
        )
