"""Every check on the outputs of one launch: goldens, values or distribution, the suite's own."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from workers.checks.bias import share_truncated
from workers.checks.bounds import Expected
from workers.checks.consistency import inconsistent_pair
from workers.checks.custom import CustomCheck
from workers.checks.evidence import MismatchReport, number_text
from workers.checks.golden import check_golden
from workers.checks.ties import check_shares
from workers.checks.values import compare, rms_excess
from workers.dtypes import Array
from workers.judging.problem import CaseData
from workers.judging.reference import widen
from workers.kernel import Golden
from workers.results import Check, Failed, Failure


@dataclass(slots=True)
class Accuracy:
    """Of a case that passed."""

    bound_used: float | None = None
    judged: int = 0
    unjudged: int = 0


def check_goldens(case_data: CaseData, outputs: dict[str, Array], golden: Golden) -> None:
    for values in golden.expect:
        name = values.tensor
        if name not in outputs:
            message = f"the suite has golden values for {name}, which `args` does not pass"
            raise Failed(Failure("golden", "arguments", message, name), "error")
        check_golden(values, outputs[name], case_data.dtypes[name], case_data.expected.get(name))


def check_values(case_data: CaseData, outputs: dict[str, Array]) -> Accuracy:
    verdict = Accuracy(0.0)
    for name, start, expected in case_data.stretches(outputs):
        got = outputs[name].reshape(-1)[start : start + expected.value.size]
        used = _check_piece(MismatchReport(case_data, name, got, start), expected)
        unjudged = expected.unjudged
        verdict.bound_used = max(verdict.bound_used or 0.0, used)
        verdict.judged += got.size - unjudged
        verdict.unjudged += unjudged
    if case_data.op.shares_ties:
        check_shares(case_data, outputs)
    return verdict


def _check_piece(report: MismatchReport, expected: Expected) -> float:
    case_data, got, loss = report.case_data, report.got, expected.loss
    check: Check = "value" if case_data.case.direction == "forward" else "gradient"
    comparison = compare(got, expected)
    wrong, used = comparison.wrong, comparison.bound_used
    if wrong is not None and loss.also_right:
        wrong = wrong[~loss.also_right(widen(got, expected.dtype, expected.precision.wide))[wrong]]
    if wrong is not None and wrong.size:
        raise report.mismatch(check, wrong, expected)
    if loss.typical is not None and used > 0 and _errors_are_independent(case_data):
        excess = rms_excess(got, expected)
        if excess > 1:
            raise report.imprecise(check, excess, expected)
        used = max(used, excess)
    if case_data.op.parsed.form != "elementwise" and _errors_are_independent(case_data):
        _check_bias(report, expected, check)
    if loss.between is not None or loss.nan_allowed is not False or loss.unjudged is not False:
        _check_consistency(report, expected, check)
    return used


def _errors_are_independent(case_data: CaseData) -> bool:
    case, numerics = case_data.case, case_data.precision.numerics
    is_drawn = case.inputs == "normal" and case.values is None and case.golden is None
    is_plain = not numerics.domain and not numerics.tolerance and case.layout != "broadcast"
    return is_drawn and is_plain


def _check_bias(report: MismatchReport, expected: Expected, check: Check) -> None:
    shape = report.case_data.geometry.shapes[report.name]
    rows = report.got.size // max(shape[-1], 1) if shape else 1
    if check == "value" and (share := share_truncated(report.got, expected, rows)):
        message = f"{share:.0%} of the inexact elements of {report.name} are too close to zero"
        pattern = f"truncated to {expected.dtype} instead of rounded to nearest"
        raise Failed(Failure(check, "mismatch", message, report.name, pattern=pattern))


def _check_consistency(report: MismatchReport, expected: Expected, check: Check) -> None:
    inputs = report.inputs()
    if not inputs or report.case_data.op.distribution:
        return
    pair = inconsistent_pair(report.got, expected, inputs.values(), check == "gradient")
    if pair is None:
        return
    dtypes, first = report.case_data.dtypes, pair[0]
    given = ", ".join(f"{k} = {number_text(v[first], dtypes[k])}" for k, v in inputs.items())
    one, other = (
        f"{report.element(i)} is {number_text(report.got[i], expected.dtype)}" for i in pair
    )
    message = f"{one} but {other}, although both are for {given}"
    pattern = "equal inputs get different outputs, as from a vector body and its tail"
    raise Failed(Failure(check, "inconsistent", message, report.name, pattern=pattern))


def check_custom(
    case_data: CaseData, outputs: dict[str, Array], checks: Sequence[CustomCheck]
) -> None:
    """A check runs on the cases that have all that it takes, and in one direction."""
    case = case_data.case
    tensors = {name: np.array(array) for name, array in (case_data.inputs | outputs).items()}
    offered = {
        "inputs": {name: tensors[name] for name in case_data.inputs},
        "outputs": {name: tensors[name] for name in outputs},
        "attrs": dict(case.attrs),
        "dims": dict(case_data.geometry.dims),
        **case_data.random,
        **case.attrs,
        **case_data.geometry.dims,
        **tensors,
    }
    for check in checks:
        is_backward = not check.needs.isdisjoint(case_data.op.primal_of)
        if is_backward == (case.direction == "backward"):
            check.require(set(offered))
            check.run(offered)
