"""JSONL, JUnit and Markdown, each read back by a parser that is not ours."""

import json
from itertools import pairwise
from pathlib import Path

import junitparser
import pytest
from markdown_it import MarkdownIt

from orchestrator.errors import ExitStatus, OrchestrateError, UsageError
from orchestrator.reports.files import open_file_reports
from orchestrator.reports.statuses import STATUS_STYLES
from orchestrator.store import Store
from tests.orchestrator.reports.streams import MARKUP, Stream, with_markup_everywhere


def one_of_each():
    stream = Stream()
    stream.kernel("relu6-cuda", list(STATUS_STYLES), reason="because")
    return stream.end()


def read_junit(stream, tmp_path):
    stream.write(tmp_path / "report.xml")
    return junitparser.JUnitXml.fromfile(str(tmp_path / "report.xml"))


def test_jsonl_has_the_public_fields_and_nothing_but_results(tmp_path):
    records = list(map(json.loads, one_of_each().write(tmp_path / "r.jsonl").splitlines()))
    always = "id kernel op backend direction dtype shape node device device_model attempts seconds"
    assert [record["status"] for record in records] == list(STATUS_STYLES)
    for record in records:
        assert set(always.split()) <= set(record)
        assert ({"message", "check"} <= set(record)) == (record["status"] != "pass")


def test_jsonl_keeps_text_exactly_and_each_record_on_one_line(tmp_path):
    stream = Stream()
    stream.kernel("é-c", ["skip"], reason="a\u2028b\n\x00\udc80")
    (line,) = stream.end().write(tmp_path / "r.jsonl").splitlines()
    assert line.isascii() and json.loads(line)["message"] == "a\u2028b\n\x00\udc80"


def test_junit_counts_only_a_pass_as_passed(tmp_path):
    report = read_junit(one_of_each(), tmp_path)
    (suite,) = report
    kinds = {each.type: type(each).__name__ for case in suite for each in case.result}
    assert kinds == {
        **dict.fromkeys(["fail", "flaky", "xpass"], "Failure"),
        **dict.fromkeys(["crash", "timeout", "error"], "Error"),
        **dict.fromkeys(["skip", "built", "xfail"], "Skipped"),
    }
    assert (suite.tests, suite.failures, suite.errors, suite.skipped) == (10, 3, 3, 3)
    assert (report.tests, report.failures, report.errors) == (10, 3, 3)
    assert sum(case.is_passed for case in suite) == 1


def test_junit_names_a_case_once_for_each_model_and_explains_its_failure(tmp_path):
    stream = Stream()
    stream.kernel("sum-c", ["fail"] * 100, slot="Xeon 2.2GHz")
    stream.kernel("sum-c", ["pass"] * 100, slot="EPYC")
    cases = [case for suite in read_junit(stream.end(), tmp_path) for case in suite]
    assert len({(case.classname, case.name) for case in cases}) == len(cases) == 200
    assert cases[0].classname == "sum-c.Xeon 2_2GHz"
    assert "orchestrate repro sum-c/float32/1" in cases[0].result[0].text


def test_junit_of_an_incomplete_run_is_not_green(tmp_path):
    stream = Stream()
    stream.results(stream.target("sum-c", 5), ["pass"])
    report = read_junit(stream.end(ExitStatus.INCOMPLETE, ("the head was lost",)), tmp_path)
    (error,) = [each for suite in report for case in suite for each in case.result]
    assert report.errors == 1 and "the head was lost" in error.message


def test_names_and_output_stay_text_in_junit(tmp_path):
    suite, *_ = read_junit(with_markup_everywhere(), tmp_path)
    (failure,) = [each for case in suite for each in case.result]
    assert suite.name.startswith(MARKUP) and failure.message.startswith(MARKUP)


def test_names_and_output_stay_text_in_markdown(tmp_path):
    text = with_markup_everywhere().write(tmp_path / "r.md")
    tokens = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(text)
    inline = [child for token in tokens for child in token.children or ()]
    assert {token.type for token in inline} == {"text", "strong_open", "strong_close"}
    assert not any(token.type == "html_block" for token in tokens)
    assert sum(token.type == "fence" for token in tokens) == 1
    cells = [
        b.children[0].content for a, b in pairwise(tokens) if a.type == "td_open" and b.children
    ]
    assert any(cell.startswith(MARKUP) for cell in cells)


def test_markdown_says_what_changed_and_stays_small(tmp_path):
    before, after = Stream(), Stream()
    for number in range(2000):
        before.kernel(f"op{number}-c", ["pass"])
        after.kernel(f"op{number}-c", ["fail"])
    name = before.end(ExitStatus.OK).store(tmp_path)
    text = after.end().write(tmp_path / "r.md", Store(tmp_path).open())
    assert f"### Since {name}: 2,000 broke" in text
    assert "1,975 more causes" in text and len(text) < 100_000


@pytest.mark.parametrize(
    ("name", "why"), [("missing/r.xml", "does not exist"), (".", "Is a directory")]
)
def test_a_path_that_cannot_be_written_is_refused_and_other_files_are_kept(tmp_path, name, why):
    (kept := tmp_path / "r.jsonl").write_text("last night")
    with pytest.raises(UsageError, match=f"--junit .*{why}"):
        open_file_reports(jsonl=kept, junit=tmp_path / name).__enter__()
    assert kept.read_text() == "last night"


def test_a_suite_is_never_taken_for_the_report(tmp_path):
    (suite := tmp_path / "suite.toml").write_text("[[kernel]]")
    with pytest.raises(UsageError, match="would overwrite"):
        open_file_reports(html=suite).__enter__()
    assert suite.read_text() == "[[kernel]]"


def test_two_reports_cannot_share_a_file(tmp_path):
    with pytest.raises(UsageError, match="--junit and --html both name"):
        open_file_reports(junit=tmp_path / "r", html=tmp_path / "r").__enter__()


def test_a_full_disk_stops_neither_the_run_nor_the_other_reports(tmp_path):
    with (
        pytest.raises(OrchestrateError, match="No space left") as raised,
        open_file_reports(jsonl=Path("/dev/full"), markdown=tmp_path / "r.md") as listeners,
    ):
        one_of_each().play(*listeners)
    assert raised.value.status == ExitStatus.FAILED
    assert (tmp_path / "r.md").read_text().startswith("## FAILED")
