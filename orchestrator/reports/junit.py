"""JUnit XML: a test suite for each kernel and device slot, and a test case for each case."""

from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from html import escape
from typing import BinaryIO

from orchestrator.errors import ExitStatus
from orchestrator.events import Event, ResultsArrived, RunEnded, Target
from orchestrator.reports import overview
from orchestrator.reports.details import case_details, in_plain_text, message
from orchestrator.reports.tally import Example, Tally, group_key
from orchestrator.reports.text import one_line, printable, settings_text
from workers.model.result import FAILING, Result, Status

IN_FULL_PER_CAUSE = 20
"""Later cases of a cause get only their message: GitLab refuses a file of over 30 MB."""

_ELEMENTS: dict[Status, str] = {
    **dict.fromkeys(("fail", "flaky", "xpass"), "failure"),
    **dict.fromkeys(("crash", "timeout", "error"), "error"),
    **dict.fromkeys(("skip", "built", "xfail"), "skipped"),
}
_OPENING = "    <testcase "


@dataclass
class _Suite:
    elements: Counter[str] = field(default_factory=Counter)
    seconds: float = 0.0
    batches: dict[tuple[int, int], str] = field(default_factory=dict)
    """Test cases as XML that lacks only `classname`, by target and first case."""
    failures: list[Example] = field(default_factory=list)
    """The cases to write in full at the end, when their causes have been diagnosed."""


class JUnit:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._tally = Tally()
        self._suites: dict[tuple[str, str], _Suite] = {}
        self._seen: Counter[Hashable] = Counter()

    def handle(self, event: Event) -> None:
        self._tally.handle(event)
        if isinstance(event, ResultsArrived) and event.results:
            self._add(event)
        elif isinstance(event, RunEnded):
            self._file.writelines(text.encode() for text in self._document(event))

    def _add(self, event: ResultsArrived) -> None:
        target = event.target
        suite = self._suites.setdefault((target.kernel, target.slot), _Suite())
        cases = []
        for result in event.results:
            suite.elements[_ELEMENTS.get(result.status, "")] += 1
            suite.seconds += result.seconds
            if result.status in FAILING:
                self._seen[key := group_key(target, result)] += 1
                if self._seen[key] <= IN_FULL_PER_CAUSE:
                    suite.failures.append(Example(target, event.device, result))
                    continue
            cases.append(_case(target, result, "" if result.status == "pass" else message(result)))
        suite.batches[target.number, event.results[0].index] = "".join(cases)

    def _document(self, ended: RunEnded) -> Iterator[str]:
        unfinished = self._unfinished(ended)
        suites = sorted(self._suites.items(), key=lambda item: min(item[1].batches))
        total = sum((suite.elements for _, suite in suites), Counter(error=bool(unfinished)))
        yield '<?xml version="1.0" encoding="UTF-8"?>\n'
        yield f'<testsuites name="orchestrate" {_counts(total)} time="{ended.seconds:.3f}">\n'
        slots = Counter(kernel for kernel, _ in self._suites)
        for (kernel, slot), suite in suites:
            # Jenkins reads a dot as the end of a package's name.
            names = (kernel, slot or "none") if slots[kernel] > 1 else (kernel,)
            name = _quoted(".".join(part.replace(".", "_") for part in names))
            yield from self._suite(name, slot, suite)
        yield unfinished
        yield "</testsuites>\n"

    def _suite(self, name: str, slot: str, suite: _Suite) -> Iterator[str]:
        run, skipped = self._tally.started, suite.elements["skipped"]
        began = datetime.fromtimestamp(run.started if run else 0, UTC)
        yield (
            f'  <testsuite name={name} {_counts(suite.elements)} skipped="{skipped}" '
            f'time="{suite.seconds:.3f}" timestamp="{began:%Y-%m-%dT%H:%M:%S}">\n'
        )
        facts = {"run": run.name, "seed": str(run.settings.seed), "device": slot} if run else {}
        properties = (f'<property name="{k}" value={_quoted(v)}/>' for k, v in facts.items())
        yield f"    <properties>{''.join(properties)}</properties>\n"
        batches = (batch for _, batch in sorted(suite.batches.items()))
        for cases in (*map(self._in_full, suite.failures), *batches):
            yield cases.replace(_OPENING, f"{_OPENING}classname={name} ")
        yield "  </testsuite>\n"

    def _in_full(self, example: Example) -> str:
        target, device, result = example
        group = self._tally.groups[group_key(target, result)]
        details = in_plain_text(case_details(example, self._tally.started, group, name_run=True))
        place = f"On {device.model} ({device.node} {device.name})." if device else ""
        return _case(target, result, "\n".join(filter(None, (message(result), place, details))))

    def _unfinished(self, ended: RunEnded) -> str:
        """An extra test in error for an incomplete run, which would otherwise look green."""
        stopped = ended.status in (ExitStatus.INCOMPLETE, ExitStatus.INTERRUPTED)
        if not stopped and not ended.incomplete:
            return ""
        why = "; ".join(ended.incomplete) or overview.verdict(self._tally).lower()
        text = f"The run is incomplete: {why} ({overview.totals(self._tally)})"
        return (
            '  <testsuite name="orchestrate" tests="1" failures="0" errors="1" skipped="0">\n'
            f'{_OPENING}classname="orchestrate" name="every case ran" time="0">'
            f"{_outcome('error', 'incomplete', text, text)}</testcase>\n  </testsuite>\n"
        )


def _case(target: Target, result: Result, body: str) -> str:
    # The configurations of a search share their ids, and GitLab drops a repeated name.
    params = target.variant.params
    name = f"{result.id} [{settings_text(params)}]" if params else result.id
    opening = f'{_OPENING}name={_quoted(name)} time="{result.seconds:.6f}"'
    if result.status == "pass":
        return f"{opening}/>\n"
    element = _ELEMENTS[result.status]
    if element == "skipped":
        body = (result.reason or "") if result.failure else ""
    inner = _outcome(element, result.status, message(result), body)
    return f"{opening}>{inner}</testcase>\n"


def _outcome(element: str, kind: str, summary: str, body: str) -> str:
    text = escape(printable(body), quote=False)
    return f'<{element} type="{kind}" message={_quoted(summary)}>{text}</{element}>'


def _counts(elements: Counter[str]) -> str:
    failures, errors = elements["failure"], elements["error"]
    return f'tests="{elements.total()}" failures="{failures}" errors="{errors:d}"'


def _quoted(text: str) -> str:
    return f'"{escape(one_line(text))}"'
