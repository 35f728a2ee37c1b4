"""JUnit files that outgrow GitLab's limit, which is scaled down here."""

import re
from collections import Counter

import junitparser
import pytest
from msgspec.structs import replace

from orchestrator.events import Diagnosed, ResultsArrived
from orchestrator.reports import junit
from tests.orchestrator.reports.streams import MARKUP, MISMATCH, Stream
from workers.model.case import Case, Shape
from workers.model.result import Diagnosis, Fault

LIMIT = 100_000
WORDY = replace(MISMATCH, message=f"é{MARKUP}", output="a line of the kernel's output\n" * 20)


@pytest.fixture
def read(tmp_path, monkeypatch):
    """Writes a stream's file, checks its size and counts, and returns its test cases."""
    monkeypatch.setattr(junit, "MOST_BYTES", LIMIT)

    def read(stream):
        stream.end().write(path := tmp_path / "r.xml")
        assert path.stat().st_size < LIMIT
        *suites, note = report = junitparser.JUnitXml.fromfile(str(path))
        cases = [case for suite in suites for case in suite]
        assert len({(case.classname, case.name) for case in cases}) == len(cases) == report.tests
        assert report.failures + report.errors == len(failing(cases))
        assert all(suite.tests == len(list(suite)) for suite in suites)
        ran = Counter(result.status for _, result in results(stream))
        stood_for = Counter()
        for case in cases:
            stood_for[case.result[0].type if case.result else "pass"] += stands_for(case)
        assert stood_for == ran
        assert {(each, str(n)) for each, n in ran.items()} < {
            (each.name, each.value) for each in note.properties()
        }
        return cases

    return read


def results(stream):
    arrivals = (event for event in stream.events if isinstance(event, ResultsArrived))
    return [(event.target.slot, result) for event in arrivals for result in event.results]


def stands_for(case):
    more = re.search(r" and ([\d,]+) more$", case.name)
    return 1 + int(more[1].replace(",", "")) if more else 1


def failing(cases):
    return [case for case in cases if not case.is_passed and not case.is_skipped]


def failing_ids(cases):
    ids = []
    for case in failing(cases):
        listed = re.search(r"Each id is (\S+) .*?:\n(.*)", case.result[0].text or "", re.DOTALL)
        ids += [listed[1] + line for line in listed[2].splitlines()] if listed else [case.name]
    return sorted(ids)


def run_with(failures):
    stream = Stream()
    for model in ("H100", "L4"):
        stream.kernel("relu-c", ["pass"] * 1000 + ["skip", "xfail"] * 9, reason="why", slot=model)
    stream.kernel("sum-c", ["fail"] * failures + ["pass"], WORDY)
    stream.kernel("exp-c", ["crash"] * 2, replace(MISMATCH, cause="SIGSEGV", message="stopped"))
    ids = [f"sum-c/float32/{n + 1}" for n in range(failures)]
    return stream, sorted([*ids, "exp-c/float32/1", "exp-c/float32/2"])


def test_passes_and_skips_are_folded_first(read):
    stream, ids = run_with(failures=50)
    cases = read(stream)
    assert sorted(case.name for case in failing(cases)) == ids
    assert sum("orchestrate repro" in case.result[0].text for case in failing(cases)) == 22
    assert [(case.classname, case.name) for case in cases[:2]] == [
        ("relu-c.H100", "relu-c/float32/1 and 999 more"),
        ("relu-c.H100", "relu-c/float32/1001 and 8 more"),
    ]


def test_details_are_shortened_before_a_failure_is_folded(read):
    stream, ids = run_with(failures=350)
    cases = failing(read(stream))
    assert sorted(case.name for case in cases) == ids
    assert sum("orchestrate repro" in (case.result[0].text or "") for case in cases) == 2


def test_failures_without_room_for_a_test_case_are_listed(read):
    stream, ids = run_with(failures=5000)
    cases = read(stream)
    assert failing_ids(cases) == ids and len(failing(cases)) > 250
    assert {"exp-c/float32/1", "exp-c/float32/2"} < {case.name for case in cases}


def test_ids_without_room_are_counted_and_no_cause_is_lost(read):
    many, few = (case.result[0] for case in failing(read(run_with(failures=22_000)[0])))
    listed = len(re.findall(r"^\d+$", many.text, re.MULTILINE))
    assert listed > 17_000 and many.text.endswith(f"{22_000 - listed:,} ids are left out.")
    assert many.message == WORDY.message and "orchestrate repro exp-c/float32/1" in few.text


@pytest.mark.parametrize("everywhere", ["pass", "fail"])
def test_hundreds_of_slots_are_counted_together(read, everywhere):
    stream = Stream()
    for index in range(600):
        stream.kernel("relu-c", [everywhere] * 3, slot=f"node-{index} cuda:0")
    stream.kernel("relu-c", ["crash"], slot="the last")
    crash = next(case for case in failing(read(stream)) if case.result[0].type == "crash")
    assert (crash.classname, crash.name) == ("relu-c.the last", "relu-c/float32/1")


@pytest.mark.parametrize("failures", [1000, 22_000])
def test_a_second_fault_among_the_last_cases_has_its_details(read, failures):
    stream = Stream()
    target = stream.target("sum-c", failures)
    *usual, last = stream.results(target, ["fail"] * failures, WORDY)
    faults = tuple(
        Fault((each.id,), each, Diagnosis(Case(Shape((1,))), "shape [1]", WORDY, pattern))
        for each, pattern in ((usual[0], "only when n < 9"), (last, "only when n > 9"))
    )
    stream.events.append(Diagnosed(target, usual[0].id, faults[0].diagnosis, faults))
    text = "".join(case.result[0].text or "" for case in read(stream))
    assert text.count("only when n < 9") == text.count("only when n > 9") == 1
