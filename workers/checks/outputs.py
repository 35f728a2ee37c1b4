"""Every check on the outputs of one launch: goldens, values or distribution, the suite's own."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from workers.checks.bias import share_truncated
from workers.checks.bounds import Expected
from workers.checks.consistency import inconsistent_pair
from workers.checks.custom import CustomCheck
from workers.checks.evidence import Evidence, number_text
from workers.checks.golden import check_golden
from workers.checks.ties import check_shares
from workers.checks.values import compare, rms_excess
from workers.dtypes import Array
from workers.judging.problem import Problem
from workers.judging.reference import widen
from workers.kernel import Golden
from workers.results import Check, Failed, Failure


@dataclass(slots=True)
class Verdict:
    """Of a case that passed."""

    bound_used: float | None = None
    judged: int = 0
    unjudged: int = 0


def check_goldens(problem: Problem, outputs: dict[str, Array], golden: Golden) -> None:
    for values in golden.expect:
        name = values.tensor
        if name not in outputs:
            message = f"the suite has golden values for {name}, which `args` does not pass"
            raise Failed(Failure("golden", "arguments", message, name), "error")
        check_golden(values, outputs[name], problem.dtypes[name], problem.expected.get(name))


def check_values(problem: Problem, outputs: dict[str, Array]) -> Verdict:
    verdict = Verdict(0.0)
    for name, start, expected in problem.stretches(outputs):
        got = outputs[name].reshape(-1)[start : start + expected.value.size]
        used = _check_piece(Evidence(problem, name, got, start), expected)
        unjudged = expected.unjudged
        verdict.bound_used = max(verdict.bound_used or 0.0, used)
        verdict.judged += got.size - unjudged
        verdict.unjudged += unjudged
    if problem.op.shares_ties:
        check_shares(problem, outputs)
    return verdict


def _check_piece(evidence: Evidence, expected: Expected) -> float:
    problem, got, loss = evidence.problem, evidence.got, expected.loss
    check: Check = "value" if problem.case.direction == "forward" else "gradient"
    comparison = compare(got, expected)
    wrong, used = comparison.wrong, comparison.bound_used
    if wrong is not None and loss.also_right:
        wrong = wrong[~loss.also_right(widen(got, expected.dtype, expected.precision.wide))[wrong]]
    if wrong is not None and wrong.size:
        raise evidence.mismatch(check, wrong, expected)
    if loss.typical is not None and used > 0 and _errors_are_independent(problem):
        excess = rms_excess(got, expected)
        if excess > 1:
            raise evidence.imprecise(check, excess, expected)
        used = max(used, excess)
    if problem.op.parsed.form != "elementwise" and _errors_are_independent(problem):
        _check_bias(evidence, expected, check)
    if loss.between is not None or loss.nan_allowed is not False or loss.unjudged is not False:
        _check_consistency(evidence, expected, check)
    return used


def _errors_are_independent(problem: Problem) -> bool:
    case, numerics = problem.case, problem.precision.numerics
    is_drawn = case.inputs == "normal" and case.values is None and case.golden is None
    is_plain = not numerics.domain and not numerics.tolerance and case.layout != "broadcast"
    return is_drawn and is_plain


def _check_bias(evidence: Evidence, expected: Expected, check: Check) -> None:
    shape = evidence.problem.geometry.shapes[evidence.name]
    rows = evidence.got.size // max(shape[-1], 1) if shape else 1
    if check == "value" and (share := share_truncated(evidence.got, expected, rows)):
        message = f"{share:.0%} of the inexact elements of {evidence.name} are too close to zero"
        pattern = f"truncated to {expected.dtype} instead of rounded to nearest"
        raise Failed(Failure(check, "mismatch", message, evidence.name, pattern=pattern))


def _check_consistency(evidence: Evidence, expected: Expected, check: Check) -> None:
    inputs = evidence.inputs()
    if not inputs or evidence.problem.op.law:
        return
    pair = inconsistent_pair(evidence.got, expected, inputs.values(), check == "gradient")
    if pair is None:
        return
    dtypes, first = evidence.problem.dtypes, pair[0]
    given = ", ".join(f"{k} = {number_text(v[first], dtypes[k])}" for k, v in inputs.items())
    one, other = (
        f"{evidence.element(i)} is {number_text(evidence.got[i], expected.dtype)}" for i in pair
    )
    message = f"{one} but {other}, although both are for {given}"
    pattern = "equal inputs get different outputs, as from a vector body and its tail"
    raise Failed(Failure(check, "inconsistent", message, evidence.name, pattern=pattern))


def check_custom(
    problem: Problem, outputs: dict[str, Array], checks: Sequence[CustomCheck]
) -> None:
    """A check runs on the cases that have all that it takes, and in one direction."""
    case = problem.case
    tensors = {name: np.array(array) for name, array in (problem.inputs | outputs).items()}
    offered = {
        "inputs": {name: tensors[name] for name in problem.inputs},
        "outputs": {name: tensors[name] for name in outputs},
        "attrs": dict(case.attrs),
        "dims": dict(problem.geometry.dims),
        **problem.random,
        **case.attrs,
        **problem.geometry.dims,
        **tensors,
    }
    for check in checks:
        is_backward = not check.needs.isdisjoint(problem.op.primal_of)
        if is_backward == (case.direction == "backward"):
            check.require(set(offered))
            check.run(offered)
