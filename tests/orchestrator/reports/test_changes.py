"""What `diff` makes of two runs, and `history` of many."""

import pytest

from orchestrator.errors import ExitStatus
from orchestrator.reports.changes import ChangeKind, Outcomes, RunDiff
from orchestrator.reports.history import find_streaks
from orchestrator.run.selection import Selection
from orchestrator.store import Store
from orchestrator.store.previous import run_before
from tests.orchestrator.reports.streams import Stream, device
from tests.support import orchestrate


def run_with(**statuses_by_model):
    stream = Stream()
    for model, statuses in statuses_by_model.items():
        stream.kernel("sum-c", statuses.split(), slot=model, reason="why")
    return stream.end()


def timed(median, width=0.01, model="H100"):
    stream = Stream(command="bench")
    target = stream.kernel("sum-c", ["pass"], slot=model)
    for each in median if isinstance(median, list) else [median]:
        stream.timed(target, each, width)
    return stream.end(ExitStatus.OK)


def compare(*streams):
    sides = Outcomes(), Outcomes()
    for stream, side in zip(streams, sides, strict=True):
        stream.play(side)
    return RunDiff(*sides)


@pytest.mark.parametrize(
    ("before", "after", "kind"),
    [
        ("pass", "pass", None),
        ("pass", "crash", ChangeKind.BROKE),
        ("pass", "flaky", ChangeKind.BROKE),
        ("built", "error", ChangeKind.BROKE),
        ("skip", "fail", ChangeKind.NEW),
        ("", "fail", ChangeKind.NEW),
        ("fail", "pass", ChangeKind.FIXED),
        ("xfail", "xpass", ChangeKind.FIXED),
        ("error", "built", ChangeKind.FIXED),
        ("fail", "timeout", ChangeKind.STILL),
        ("fail", "xfail", ChangeKind.KNOWN),
        ("xfail", "xfail", None),
        ("fail", "skip", ChangeKind.LOST),
        ("fail", "", ChangeKind.LOST),
        ("pass", "built", ChangeKind.LOST),
        ("built", "skip", ChangeKind.LOST),
        ("skip", "", None),
        ("skip", "pass", ChangeKind.GAINED),
    ],
)
def test_each_change_of_status_has_its_kind(before, after, kind):
    changes = compare(run_with(H100=before), run_with(H100=after)).changes
    assert [change.kind for change in changes] == ([kind] if kind else [])


def test_a_device_model_that_is_gone_is_coverage_lost():
    comparison = compare(run_with(H100="pass fail", A100="pass pass"), run_with(A100="pass pass"))
    assert comparison.models_lost == ["H100"]
    assert (comparison.count(ChangeKind.LOST), comparison.count(ChangeKind.FIXED)) == (2, 0)
    assert comparison.status == ExitStatus.INCOMPLETE


def test_cases_that_ran_on_any_device_are_compared_across_models():
    after = Stream()
    after.kernel("sum-c", ["pass", "fail"], slot="any", on=device("A100"))
    (change,) = compare(run_with(H100="pass pass"), after.end()).changes
    assert (change.kind, change.ids) == (ChangeKind.BROKE, ["sum-c/float32/2"])


@pytest.mark.parametrize(
    ("before", "after", "slower", "faster"),
    [
        (timed(1.0), timed(1.5), 1, 0),
        (timed(1.5), timed(1.0), 0, 1),
        (timed(1.0), timed(1.05), 0, 0),
        (timed(1.0, width=0.3), timed(1.5, width=0.3), 0, 0),
        (timed([1.0, 1.0, 1.6]), timed([1.5, 1.5, 1.5]), 0, 0),
        (timed(1.0), timed(9.0, model="A100"), 0, 0),
    ],
)
def test_a_slowdown_counts_only_beyond_the_noise_on_one_model(before, after, slower, faster):
    comparison = compare(before, after)
    assert (len(comparison.slower), len(comparison.faster)) == (slower, faster)


def test_a_run_is_compared_with_the_last_one_of_its_command_suite_and_selection(tmp_path):
    first = Stream().end().store(tmp_path)
    Stream(suites=("other.toml",)).end().store(tmp_path)
    Stream().end().store(tmp_path, Selection(patterns=("sum",)))
    Stream(command="bench").end().store(tmp_path)
    Stream().end().store(tmp_path)
    store = Store(tmp_path)
    assert run_before(store, store.open()).name == first


def test_a_failure_began_after_its_last_pass_on_that_model(tmp_path):
    nights = [
        run_with(H100="fail pass"),
        run_with(H100="pass pass"),
        run_with(H100="fail pass"),
        run_with(H100="skip skip", A100="pass pass"),
        run_with(H100="fail fail"),
    ]
    names = [night.store(tmp_path) for night in nights]
    (streak,) = find_streaks(Store(tmp_path).runs())
    assert (streak.last_passed.name, streak.began.name, streak.runs) == (names[1], names[2], 2)


def test_diff_names_a_slowdown_and_can_fail_a_job(tmp_path):
    timed(1e-3).store(tmp_path / ".orchestrate")
    alone = orchestrate(tmp_path, "diff")
    assert alone.status == 2 and "nothing to compare" in alone.text
    timed(2e-3).store(tmp_path / ".orchestrate")
    finished = orchestrate(tmp_path, "diff", "--exit-code")
    assert finished.status == 1
    assert "sum-c/float32/1024  1.00 ms  2.00 ms  2.00x slower  H100" in finished.text
