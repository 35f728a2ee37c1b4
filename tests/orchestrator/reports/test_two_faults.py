"""Two faults of one kernel are two entries in every report of a real run."""

import re

import junitparser
import pytest

from tests.suite_files import write_suite
from tests.support import orchestrate, output_of, with_results
from tests.workers.real_worker import from_file

PATTERNS = ("only when an input is NaN", "only when n > 256")
FILES = {"--junit": "r.xml", "--html": "r.html", "--markdown": "r.md"}
# Triage has the most time at this effort, and stops when it is done.
RUN = "run", "suite.toml", "--no-ray", "-j", "1", "--effort", "thorough"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("two")
    axes = {"shapes": [["3..32"], [300]], "inputs": ["normal", "special"], "seeds": 1}
    write_suite(folder, {"two": from_file("wrong.c", "narrow_index_loses_nan", **axes)})
    finished = orchestrate(folder, *RUN, *(word for pair in FILES.items() for word in pair))
    assert finished.status == 1
    return folder, finished.text


def test_each_report_has_both(run):
    folder, text = run
    assert "FAILED (2 causes)" in text
    pages = [(folder / name).read_text().replace("&gt;", ">") for name in FILES.values()]
    for report in (text, output_of(folder, "report"), output_of(folder, "history"), *pages):
        assert all(pattern in " ".join(report.split()) for pattern in PATTERNS), report


def test_a_test_case_has_the_pattern_of_its_own_fault(run):
    (suite,) = junitparser.JUnitXml.fromfile(str(run[0] / "r.xml"))
    texts = {case.name: case.result[0].text for case in suite if case.result}
    assert len({case.name for case in suite}) == len(list(suite)) == suite.tests
    assert PATTERNS[1] in texts["two/float32/300"]
    assert PATTERNS[0] in texts["two/float32/3/special"]


def test_repro_takes_the_smallest_case_of_the_right_fault(run):
    for case, size in (("300", 257), ("3/special", 1)):
        replayed = orchestrate(run[0], "repro", f"two/float32/{case}", "--smallest")
        assert replayed.status == 1 and f"shape [{size}]" in replayed.text, replayed.text


def test_crashes_at_two_lines_are_two_entries(tmp_path):
    axes = {"shapes": [[3], [8], [50]], "inputs": ["normal"], "seeds": 1}
    write_suite(tmp_path, {"two": from_file("wrong.c", "crashes_at_two_lines", **axes)})
    text = orchestrate(tmp_path, *RUN).text
    assert "FAILED (2 causes)" in text and len(set(re.findall(r"wrong\.c:\d+", text))) == 2


def test_exceptions_at_two_lines_are_two_entries(tmp_path):
    source = "def relu6(x):\n    assert x.size > 3\n    assert x.size < 40\n    return x.clip(0, 6)"
    (tmp_path / "k.py").write_text(source)
    axes = {"shapes": [[3], [8], [50]], "inputs": ["normal"], "seeds": 1}
    write_suite(tmp_path, {"two": {"source": "k.py", **axes}})
    finished = with_results(tmp_path, *RUN)
    assert "FAILED (2 causes)" in finished.text
    assert {each["place"] for each in finished.with_status("error")} == {"k.py:2", "k.py:3"}
