"""`xfail` rules with `elements`: a known fault excuses those elements, and hides no other."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from workers.cases.scope import holds
from workers.launch.caller import Tensors
from workers.model.dtypes import Array, round_to
from workers.model.expressions import Names
from workers.model.kernel import Rule
from workers.model.result import Expectation, Failed, Failure
from workers.oracle.bounds import Expected
from workers.oracle.case_data import CaseData
from workers.oracle.comparison import compare
from workers.oracle.outputs import Accuracy


class KnownFailure(Failed):
    """A failure of which `xfail` rules cover every wrong element."""

    def __init__(self, failure: Failure, rules: Sequence[Rule]) -> None:
        super().__init__(failure)
        self.expected = Expectation("rule", "; ".join(rule.reason for rule in rules))


@dataclass(slots=True)
class KnownElements:
    """The rules with `elements` that apply to one case, and the names that they may use."""

    case_data: CaseData
    rules: Sequence[Rule]
    scope: Names

    def excuse(
        self, failure: Failure, outputs: Tensors, judge: Callable[[Tensors], Accuracy]
    ) -> KnownFailure:
        """Corrects the covered elements and judges again. Raises what still fails."""
        rules = [rule for rule in self.rules if rule.expects(failure.check)]
        left = Failed(failure)
        # Equal inputs with unequal outputs, or too large an RMS error, leave no element wrong.
        for only_wrong in (True, False) if failure.check in ("value", "gradient") else (True,):
            mended = {name: np.array(array, order="C") for name, array in outputs.items()}
            used = [rule for rule in rules if self._mend(mended, rule, only_wrong)]
            if used:
                try:
                    judge(mended)
                    return KnownFailure(failure, used)
                except Failed as again:
                    left = again
        raise left

    def _mend(self, outputs: Tensors, rule: Rule, only_wrong: bool) -> bool:
        """Corrects the elements that the rule covers, and returns whether there were any."""
        covers_any = False
        for name, start, expected in self.case_data.pieces_of(outputs):
            got = outputs[name].reshape(-1)[start : start + expected.value.size]
            asked = compare(got, expected).wrong if only_wrong else np.arange(got.size)
            if asked is None:
                continue
            scope = {**self.scope, "tensor": name, "epsilon": 2 * expected.dtype.unit}
            covered = [
                position
                for position, values in self._elements(name, start, got, expected, asked)
                if holds(rule.elements or "false", scope | values)
            ]
            got[covered] = round_to(expected.target()[covered], expected.dtype)
            covers_any |= bool(covered)
        return covers_any

    def _elements(
        self, name: str, start: int, got: Array, expected: Expected, asked: Array
    ) -> Iterator[tuple[int, dict[str, Any]]]:
        """Each position with its names for the rule. A broadcast input's gradient comes once per
        term.
        """
        case_data, columns = self.case_data, {}
        if case_data.op.parsed.form == "elementwise":
            own, full = case_data.geometry.own_shapes[name], case_data.case.shape.sizes
            terms = start + asked
            if own != full:
                sums = np.broadcast_to(np.arange(got.size).reshape(own), full).reshape(-1)
                terms = np.flatnonzero(np.isin(sums, asked))
                asked = sums[terms]
            columns = {each: case_data.flat_input(each)[terms] for each in case_data.inputs}
        columns |= {"got": got[asked], "expected": expected.target()[asked]}
        rows = zip(*map(_numbers, columns.values()), strict=True)
        for position, row in zip(asked.tolist(), rows, strict=True):
            yield position, dict(zip(columns, row, strict=True))


def _numbers(array: Array) -> list[Any]:
    numbers: list[Any] = (array if array.dtype.kind in "iub" else array.astype(float)).tolist()
    return numbers
