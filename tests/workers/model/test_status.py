"""A status follows from what was observed and what was expected."""

import pytest

from workers.model.case import Case, Shape
from workers.model.result import Expectation, Verdict

RULE, LISTED = Expectation("rule", "NaN is lost"), Expectation("baseline", "vendor bug")


@pytest.mark.parametrize(
    ("verdict", "expected", "status", "without_baseline", "reason"),
    [
        (Verdict("pass"), None, "pass", "pass", None),
        (Verdict("crash"), None, "crash", "crash", None),
        (Verdict("fail", None, "again", True), None, "flaky", "flaky", "again"),
        (Verdict("crash"), RULE, "xfail", "xfail", "NaN is lost"),
        (Verdict("pass"), RULE, "xpass", "xpass", "NaN is lost"),
        (Verdict("crash"), LISTED, "xfail", "crash", "in the baseline as `crash`: vendor bug"),
        (Verdict("fail", None, "again", True), LISTED, "xfail", "flaky", "as `flaky`: vendor bug"),
        (Verdict("pass"), LISTED, "xpass", "pass", "take it out of the baseline"),
    ],
)
def test_status_and_reason(verdict, expected, status, without_baseline, reason):
    result = verdict.result(Case(Shape((1,))), 0, "k/float32/1")
    result.expected = expected
    assert (result.status, result.status_without_baseline) == (status, without_baseline)
    assert result.reason is None if reason is None else result.reason.endswith(reason)


def test_a_status_cannot_be_assigned():
    with pytest.raises(AttributeError):
        Verdict("fail").result(Case(Shape((1,))), 0, "k/float32/1").status = "pass"
