"""The checks on a launch's outputs: against goldens and the reference."""

from collections.abc import Mapping
from dataclasses import dataclass
from decimal import Decimal

import numpy as np
from msgspec.structs import replace

from workers.model.dtypes import Array, Dtype, round_to
from workers.model.kernel import Golden, GoldenValues
from workers.model.result import ESTIMATED, Check, Failed, Failure, Sample
from workers.oracle.bounds import Expected
from workers.oracle.case_data import CaseData, widen
from workers.oracle.comparison import compare, inconsistent_pair, rms_excess, share_truncated
from workers.oracle.mismatch import MAX_SAMPLES, MismatchReport, element_text, number_text, unravel
from workers.oracle.wide_bounds import admits_scaled, count_too_wide

ROUNDED_FROM_DIGITS = 4
"""A value written with this many digits is taken to be rounded. A shorter one is exact."""

ROUNDINGS = 4


def _check_golden(
    golden: GoldenValues, got: Array, dtype: Dtype, expected: Expected | None
) -> None:
    """Compares one tensor with its golden values, exactly unless `expected` supplies a bound."""
    start = int(np.ravel_multi_index(golden.start, got.shape)) if golden.start else 0
    part = slice(start, start + len(golden.values))
    stored, written = got.reshape(-1)[part], np.array(golden.values)
    right = stored == round_to(written, dtype)
    allowed = np.zeros(written.size)
    if dtype.kind == "float":
        allowed += [written_error(value) for value in golden.values]
        if expected:
            allowed = allowed + np.nan_to_num(expected.allowed_at(part), posinf=0)
        wide = stored.astype(np.float64)
        right |= (np.abs(wide - written) <= allowed) | (np.isnan(wide) & np.isnan(written))
    wrong = np.flatnonzero(~right)
    if not wrong.size:
        return
    samples = tuple(
        Sample(
            unravel(start + at, got.shape),
            number_text(stored[at], dtype),
            str(golden.values[at]),
            f"{float(allowed[at]):.2g}",
        )
        for at in wrong[:MAX_SAMPLES].tolist()
    )
    first = samples[0]
    message = (
        f"{element_text(golden.tensor, first.index)} is {first.got}, but the suite's golden value "
        f"is {first.expected} ({wrong.size:,} of {written.size:,} differ)"
    )
    raise Failed(Failure("golden", "mismatch", message, golden.tensor, samples))


def written_error(value: float) -> float:
    """The error that a golden value may have from being written with few digits."""
    _, digits, exponent = Decimal(repr(value)).normalize().as_tuple()
    is_rounded = isinstance(exponent, int) and exponent < 0 and len(digits) >= ROUNDED_FROM_DIGITS
    return 0.5 * 10.0 ** int(exponent) if is_rounded else 0.0


def _check_tied_gradients(case_data: CaseData, gradients: Mapping[str, Array]) -> None:
    """Checks that the two gradients add up to dy at a tie, where each alone may be 0 or dy."""
    first, second = case_data.op.differentiable
    names = [f"d{first}", f"d{second}"]
    numerics = case_data.precision.numerics
    if case_data.case.shape.operands or numerics.tolerance or not gradients.keys() >= set(names):
        return
    tied = np.flatnonzero(case_data.flat_input(first) == case_data.flat_input(second))
    shares = [gradients[name].reshape(-1)[tied].astype(np.float64) for name in names]
    upstream = case_data.flat_input("dy")[tied].astype(np.float64)
    coarsest = max((case_data.dtypes[name] for name in names), key=lambda dtype: dtype.unit)
    slack = ROUNDINGS * (1 + numerics.ulps) * (coarsest.unit * np.abs(upstream) + coarsest.tiny)
    wrong = np.flatnonzero(np.abs(sum(shares) - upstream) > slack)
    if not wrong.size:
        return
    at = int(wrong[0])
    parts = " and ".join(
        f"{MismatchReport(case_data, name, share).element(int(tied[at]))} = "
        f"{number_text(share[at], case_data.dtypes[name])}"
        for name, share in zip(names, shares, strict=True)
    )
    total = number_text(upstream[at], case_data.dtypes["dy"])
    message = f"{first} equals {second}, so {parts} should add up to dy = {total}"
    raise Failed(Failure("gradient", "mismatch", message, names[0], pattern="only at ties"))


@dataclass(slots=True)
class Accuracy:
    """How close a passing case came to its bound, and how many of its elements were judged."""

    bound_used: float | None = None
    judged: int = 0
    unjudged: int = 0
    too_wide: int = 0
    """How many of the unjudged have a bound that says nothing. The op leaves the others open."""
    estimate: str | None = None
    """Says so if a bound is only an estimate."""


def check_goldens(case_data: CaseData, outputs: dict[str, Array], golden: Golden) -> None:
    for values in golden.expect:
        name = values.tensor
        if name not in outputs:
            message = f"the suite has golden values for {name}, which `args` does not pass"
            raise Failed(Failure("golden", "arguments", message, name), "error")
        _check_golden(values, outputs[name], case_data.dtypes[name], case_data.expected.get(name))


def check_values(case_data: CaseData, outputs: dict[str, Array]) -> Accuracy:
    """Compares the outputs with the reference. Raises `Failed`."""
    if case_data.op.logical:
        return _check_stored(case_data, outputs)
    accuracy = Accuracy(0.0)
    for name, start, expected in case_data.pieces_of(outputs):
        got = outputs[name].reshape(-1)[start : start + expected.value.size]
        if expected.bound.estimated:
            accuracy.estimate = f"{ESTIMATED} {', '.join(expected.bound.estimated)}"
        try:
            used = _check_piece(MismatchReport(case_data, name, got, start), expected)
        except Failed as failed:
            pattern = "; ".join(filter(None, (failed.failure.pattern, accuracy.estimate)))
            raise Failed(replace(failed.failure, pattern=pattern or None), failed.status) from None
        too_wide = _count_too_wide(case_data, expected)
        unjudged = expected.unjudged + too_wide
        accuracy.bound_used = max(accuracy.bound_used or 0.0, used)
        accuracy.judged += got.size - unjudged
        accuracy.unjudged += unjudged
        accuracy.too_wide += too_wide
    if accuracy.too_wide and not any(array.any() for array in outputs.values()):
        # Zeros have just met every bound, so an output that should be 0 shows nothing either.
        accuracy.unjudged += accuracy.judged
        accuracy.too_wide += accuracy.judged
        accuracy.judged = 0
    if case_data.op.shares_ties:
        _check_tied_gradients(case_data, outputs)
    return accuracy


def _check_stored(case_data: CaseData, outputs: dict[str, Array]) -> Accuracy:
    from workers.oracle import quantised_data, quantised_outputs  # Most runs do without them.

    assert isinstance(case_data, quantised_data.StoredData)
    quantised = case_data.op.quantised_outputs
    plain = {name: array for name, array in outputs.items() if name not in quantised}
    try:
        accuracy = check_values(case_data.decoded, plain)
    except Failed as failed:
        failure = quantised_outputs.with_fields(failed.failure, case_data, outputs)
        raise Failed(failure, failed.status) from None
    for name in quantised:
        is_open = quantised_outputs.check_quantised(case_data, name, outputs)
        accuracy.unjudged += (count := int(np.count_nonzero(is_open)))
        accuracy.judged += is_open.size - count
    return accuracy


def _count_too_wide(case_data: CaseData, expected: Expected) -> int:
    """Counts none where the test of the typical error applies, and would refuse zeros."""
    if case_data.op.spec and admits_scaled(expected, case_data):
        return expected.value.size - expected.unjudged
    count = count_too_wide(expected, case_data)
    if count and expected.bound.typical is not None and case_data.errors_are_independent:
        zeros = np.zeros(expected.value.size, expected.dtype.numpy)
        return 0 if rms_excess(zeros, expected) > 1 else count
    return count


def _check_piece(report: MismatchReport, expected: Expected) -> float:
    case_data, got, bound = report.case_data, report.got, expected.bound
    check: Check = "value" if case_data.case.direction == "forward" else "gradient"
    comparison = compare(got, expected)
    wrong, used = comparison.wrong, comparison.bound_used
    if wrong is not None and bound.also_right:
        wrong = wrong[~bound.also_right(widen(got, expected.dtype, expected.precision.wide))[wrong]]
    if wrong is not None and wrong.size:
        raise report.mismatch(check, wrong, expected)
    if bound.typical is not None and used > 0 and case_data.errors_are_independent:
        excess = rms_excess(got, expected)
        if excess > 1:
            raise report.imprecise(check, excess, expected)
        used = max(used, excess)
    is_normal = case_data.errors_are_independent and case_data.case.inputs == "normal"
    if case_data.op.parsed.form != "elementwise" and is_normal:
        _check_bias(report, expected, check)
    if bound.between is not None or bound.nan_allowed is not False or bound.unjudged is not False:
        _check_consistency(report, expected, check)
    return used


def _check_bias(report: MismatchReport, expected: Expected, check: Check) -> None:
    shape = report.case_data.geometry.shapes[report.name]
    rows = report.got.size // max(shape[-1], 1) if shape else 1
    has_graph = report.case_data.op.analyse is not None
    if check == "value" and (share := share_truncated(report.got, expected, rows, has_graph)):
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
