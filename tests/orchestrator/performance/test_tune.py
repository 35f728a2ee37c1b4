"""`orchestrate tune`, with the real compiler."""

import json
import signal
import subprocess
import time
from collections import Counter

import pytest

from orchestrator.errors import UsageError
from orchestrator.performance.request import TimingRequest, TimingScope
from orchestrator.performance.tune import Tune
from orchestrator.store import Store
from tests.orchestrator.performance.kernels import (
    QUICKLY,
    command,
    timed_events,
    winners,
    write_timed_suite,
)
from tests.support import COMMAND, orchestrate, run_suite


def test_a_faster_configuration_that_is_wrong_only_on_a_ragged_tail_is_rejected(tmp_path):
    write_timed_suite(
        tmp_path, 'defines = { DELAY = 20000 }\ntune = { KIND = ["drops_tail", "right"] }'
    )
    finished = command(tmp_path, "tune")
    assert finished.status == 0, finished.text
    fastest = min(timed_events(tmp_path), key=lambda timed: timed.timing.median)
    assert fastest.target.variant.params == {"KIND": "drops_tail"}
    failures = finished.with_status("fail")
    assert failures and all(each["params"] == {"KIND": "drops_tail"} for each in failures)
    assert all(each["shape"] != [4096] for each in failures)
    (winner,) = winners(tmp_path)
    assert (winner["params"], winner["shape"]) == ({"KIND": "right"}, [4096])
    assert "KIND=drops_tail  leaves output unwritten" in finished.text

    tuned = run_suite(tmp_path, "suite.toml", "-j", "1", "--tuned", "tuned.json")
    assert (tuned.status, tuned.statuses) == (0, {"pass"})
    assert {each["params"]["KIND"] for each in tuned.results} == {"right"}
    again = orchestrate(tmp_path, "report", Store(tmp_path / ".orchestrate").runs()[0].name)
    assert again.status == 0
    assert "KIND=right" in again.text and "1 winner, 1 configuration passed over" in again.text


def test_what_does_not_build_crashes_or_hangs_is_recorded_and_passed_over(tmp_path):
    kinds = '["does_not_build", "crashes", "hangs", "wrong", "right"]'
    write_timed_suite(
        tmp_path, f"timeout = 2\ndefines = {{ DELAY = 0 }}\ntune = {{ KIND = {kinds} }}"
    )
    finished = command(tmp_path, "tune")
    assert finished.status == 0, finished.text
    assert {(each["params"]["KIND"], each["status"]) for each in finished.results} == {
        ("does_not_build", "error"),
        ("crashes", "crash"),
        ("hangs", "timeout"),
        ("wrong", "fail"),
        ("right", "pass"),
    }
    assert winners(tmp_path)[0]["params"] == {"KIND": "right"}


def test_with_no_right_configuration_there_is_no_winner(tmp_path):
    write_timed_suite(
        tmp_path, 'defines = { DELAY = 0 }\ntune = { KIND = ["drops_tail", "wrong"] }'
    )
    finished = command(tmp_path, "tune")
    assert finished.status == 1 and "none passed" in finished.text
    assert "orchestrate repro" in finished.text
    assert winners(tmp_path) == []


@pytest.mark.slow
def test_an_interrupted_search_resumes_and_repeats_nothing(tmp_path):
    delays = [40000, 40001, 40002, 40003, 0]
    write_timed_suite(tmp_path, f'defines = {{ KIND = "right" }}\ntune = {{ DELAY = {delays} }}')
    search = [*COMMAND, "tune", "suite.toml", *QUICKLY]
    with subprocess.Popen(search, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as process:
        while not (Store(tmp_path / ".orchestrate").runs() and timed_events(tmp_path)):
            assert process.poll() is None
            time.sleep(0.05)
        process.send_signal(signal.SIGINT)
        assert "--resume" in process.communicate()[0] and process.returncode == 130
    before = timed_events(tmp_path)
    assert not (tmp_path / "tuned.json").exists()

    assert command(tmp_path, "tune", "--resume", "--seed", "5").status == 2
    finished = command(tmp_path, "tune", "--resume")
    assert finished.status == 0, finished.text
    assert winners(tmp_path)[0]["params"] == {"DELAY": 0}
    after = timed_events(tmp_path)
    rounds = Counter(timed.target.variant.params["DELAY"] for timed in after)
    assert after[: len(before)] == before and set(rounds) == set(delays)
    assert set(rounds.values()) <= {1, 3}
    cases = [(each["id"], json.dumps(each["params"])) for each in finished.results]
    assert len(cases) == len(set(cases)) > 0


@pytest.mark.parametrize(
    ("keys", "scope", "said"),
    [
        ("", TimingScope(), "has parameters to search"),
        ("tune = { A = [1, 2] }", TimingScope(output="missing/tuned.json"), "does not exist"),
        (
            "tune = { A = [1, 2] }",
            TimingScope(output="relu6.c"),
            "not a file from `orchestrate tune`",
        ),
        ("tune = { A = [1, 2] }", TimingScope(shapes=("3xq",)), "not a size"),
    ],
)
def test_a_mistake_is_refused_before_the_search(tmp_path, monkeypatch, keys, scope, said):
    write_timed_suite(tmp_path, keys)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UsageError, match=said):
        Tune(TimingRequest(suites=("suite.toml",), scope=scope))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["relu6.c", "suite.toml"]
