"""Format 1 kept only the derived status. Reading it recovers the facts behind that."""

from orchestrator.events import ResultsArrived
from orchestrator.store import Store
from orchestrator.store.schema import details_in_format_1
from tests.support import REPOSITORY


def test_what_was_observed_and_expected_is_recovered():
    runs = Store(REPOSITORY / "tests/release/fixtures/store").runs()
    batches = [event for event in runs[-1].events() if isinstance(event, ResultsArrived)]
    facts = {
        (r.status, r.observed, r.intermittent, r.expected and r.expected.source)
        for batch in batches
        for r in batch.results
        if r.status != r.observed
    }
    assert facts == {
        ("flaky", "fail", True, None),
        ("xfail", "fail", False, "rule"),
        ("xfail", "fail", False, "baseline"),
        ("xpass", "pass", False, "rule"),
    }


def test_a_pass_that_the_baseline_lists_is_recovered():
    reason = "the baseline lists it, and it passes now: take it out of the baseline"
    details = details_in_format_1("xpass", reason)
    assert (details.observed, details.expected.source) == ("pass", "baseline")
