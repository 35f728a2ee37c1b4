"""JUnit XML: a test suite for each kernel and device slot, and a test case for each case.

If that is more than GitLab accepts, `fitting` decides what is folded.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from itertools import accumulate
from typing import BinaryIO

from orchestrator.errors import ExitStatus
from orchestrator.events import Event, ResultsArrived, RunEnded, Target
from orchestrator.reports import overview
from orchestrator.reports.details import case_details, command, in_plain_text, message
from orchestrator.reports.junit import elements as xml
from orchestrator.reports.junit.elements import ELEMENTS
from orchestrator.reports.junit.fitting import SuiteKey, fitted
from orchestrator.reports.junit.folds import Fold, packed, unpacked
from orchestrator.reports.tally import Example, Tally, group_key
from workers.model.device import Device
from workers.model.result import FAILING, Result

MOST_BYTES = 30_000_000
"""GitLab's limit. A test case takes over 60 bytes, so its limit of 500,000 cases holds too."""
IN_FULL_PER_CAUSE = 20
"""Later cases of a cause get only their message."""


@dataclass
class _Suite:
    order: tuple[int, int]
    elements: Counter[str] = field(default_factory=Counter)
    seconds: float = 0.0
    batches: dict[tuple[int, int], str] = field(default_factory=dict)
    """Test cases by target and first case, until they are too many to write."""
    failures: list[tuple[int, Target, Device | None, bytes]] = field(default_factory=list)
    """The results to write in full once their causes are diagnosed, each with its rank in that."""
    folds: dict[tuple[int, Hashable], Fold] = field(default_factory=dict)
    """By target, and status or cause."""


class JUnit:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._tally = Tally()
        self._suites: dict[SuiteKey, _Suite] = {}
        self._seen: Counter[Hashable] = Counter()
        self._characters = 0

    def handle(self, event: Event) -> None:
        self._tally.handle(event)
        if isinstance(event, ResultsArrived) and event.results:
            self._add(event)
        elif isinstance(event, RunEnded):
            self._suites = dict(sorted(self._suites.items(), key=lambda item: item[1].order))
            for group in self._tally.groups.values():
                for part in group.parts() if len(group.parts()) > 1 else ():
                    self._put_first(*part.example)
            fits = self._characters < MOST_BYTES and _fits(self._whole(event))
            document = self._whole(event) if fits else self._folded(event)
            self._file.writelines(text.encode() for text in document)

    def _add(self, event: ResultsArrived) -> None:
        target, order = event.target, (event.target.number, event.results[0].index)
        suite = self._suites.setdefault((target.kernel, target.slot), _Suite(order))
        suite.order = min(suite.order, order)
        plain, alike = [], defaultdict(list)
        for result in event.results:
            status = result.status
            suite.elements[ELEMENTS[status]] += 1
            suite.seconds += result.seconds
            key = group_key(target, result) if status in FAILING else status
            alike[key].append(result)
            if status in FAILING and (rank := self._seen[key]) < IN_FULL_PER_CAUSE:
                self._seen[key] += 1
                suite.failures.append((rank, target, event.device, packed(result)))
            else:
                plain.append(result)
        for key, results in alike.items():
            fold = suite.folds.setdefault((target.number, key), Fold.of(target, results[0]))
            fold.add(target, results)
        if self._characters < MOST_BYTES:
            suite.batches[order] = "".join(_case(target, result) for result in plain)
            self._characters += len(suite.batches[order])
            if self._characters >= MOST_BYTES:
                for each in self._suites.values():
                    each.batches.clear()

    def _put_first(self, target: Target, device: Device | None, result: Result) -> None:
        """Has a fault's example written in full. It was told from others only after it arrived."""
        suite = self._suites[target.kernel, target.slot]
        for at, (_, its_target, its_device, data) in enumerate(suite.failures):
            if its_target.number == target.number and unpacked(data).id == result.id:
                suite.failures[at] = 0, target, its_device, data
                return
        suite.failures.append((0, target, device, packed(result)))
        for order, batch in suite.batches.items():
            suite.batches[order] = xml.without(batch, xml.case_name(target, result))

    def _whole(self, ended: RunEnded) -> Iterator[str]:
        yield self._opening(ended, (suite.elements for suite in self._suites.values()))
        names = _classnames(self._suites)
        for key, suite in self._suites.items():
            yield self._suite_opening(names[key], key[1], suite.elements, suite.seconds)
            for target, result, details in self._in_full(suite, IN_FULL_PER_CAUSE):
                yield xml.classified(_case(target, result, details), names[key])
            for _, batch in sorted(suite.batches.items()):
                yield xml.classified(batch, names[key])
            yield "  </testsuite>\n"
        yield f"{self._unfinished(ended)}</testsuites>\n"

    def _folded(self, ended: RunEnded) -> Iterator[str]:
        def examples(per_cause: int) -> Iterator[tuple[SuiteKey, str, str]]:
            for key, suite in self._suites.items():
                for target, result, details in self._in_full(suite, per_cause):
                    yield key, xml.case_name(target, result), details

        closing = f"{self._explanation()}{self._unfinished(ended)}</testsuites>\n"
        most = Counter(dict.fromkeys(ELEMENTS.values(), self._tally.done))
        opening = self._suite_opening("", "", most, 1e9, cases=most.total())
        plan = fitted(
            {key: suite.folds for key, suite in self._suites.items()},
            (examples(IN_FULL_PER_CAUSE), examples(1)),
            MOST_BYTES - xml.size(self._opening(ended, [most]) + closing) - 1,
            xml.size(f"{opening}  </testsuite>\n"),
        )
        # The counts come before the cases, so those are made twice and not kept.
        written = {key: Counter(e for e, _ in plan.test_cases(key)) for key in plan.suites}
        yield self._opening(ended, written.values())
        names = _classnames(plan.suites)
        for key, folds in plan.suites.items():
            seconds, cases = sum(fold.seconds for fold in folds), sum(fold.count for fold in folds)
            yield self._suite_opening(names[key], key[1], written[key], seconds, cases)
            yield from (xml.classified(case, names[key]) for _, case in plan.test_cases(key))
            yield "  </testsuite>\n"
        yield closing

    def _opening(self, ended: RunEnded, suites: Iterable[Counter[str]]) -> str:
        total = sum(suites, Counter(error=bool(self._unfinished(ended))))
        return (
            '<?xml version="1.0" encoding="UTF-8"?>\n'
            f'<testsuites name="orchestrate" {xml.counts(total)} time="{ended.seconds:.3f}">\n'
        )

    def _suite_opening(
        self, name: str, slot: str, elements: Counter[str], seconds: float, cases: int = 0
    ) -> str:
        run = self._tally.started
        began = datetime.fromtimestamp(run.started if run else 0, UTC)
        facts = {"run": run.name, "seed": str(run.settings.seed), "device": slot} if run else {}
        return (
            f"  <testsuite name={xml.quoted(name)} {xml.counts(elements)} "
            f'skipped="{elements["skipped"]}" time="{seconds:.3f}" '
            f'timestamp="{began:%Y-%m-%dT%H:%M:%S}">\n'
        ) + xml.properties(facts | ({"cases": str(cases)} if cases else {}))

    def _in_full(self, suite: _Suite, per_cause: int) -> Iterator[tuple[Target, Result, str]]:
        for rank, target, device, data in suite.failures:
            if rank < per_cause:
                result = unpacked(data)
                group = self._tally.group_of(target, result)
                example = Example(target, device, result)
                details = case_details(example, self._tally.started, group, name_run=True)
                place = f"On {device.model} ({device.node} {device.name})." if device else ""
                lines = message(result), place, in_plain_text(details)
                yield target, result, "\n".join(filter(None, lines))

    def _explanation(self) -> str:
        """A suite with no tests, which says that the file is folded and has the run's counts."""
        tally, run = self._tally, self._tally.started
        everything = command(run, "report", *([run.name] if run else []), "--jsonl", "FILE")
        text = (
            f"The run has too many cases for one test case each: {overview.totals(tally)}. "
            'A test case named "ID and N more" stands for cases of one status, and if they '
            "failed, of one cause. The counts of a suite are of test cases; its property `cases` "
            f"is of cases. For every case, use `{everything}`."
        )
        facts = [("cases", tally.done), *((status, tally.counts[status]) for status in ELEMENTS)]
        return (
            '  <testsuite name="folded" tests="0" failures="0" errors="0" skipped="0">\n'
            f"{xml.properties({name: str(count) for name, count in facts})}"
            f"    <system-out>{xml.escaped(text)}</system-out>\n  </testsuite>\n"
        )

    def _unfinished(self, ended: RunEnded) -> str:
        """An extra test in error for an incomplete run, which would otherwise look green."""
        stopped = ended.status in (ExitStatus.INCOMPLETE, ExitStatus.INTERRUPTED)
        if not stopped and not ended.incomplete:
            return ""
        why = "; ".join(ended.incomplete) or overview.verdict(self._tally).lower()
        text = f"The run is incomplete: {why} ({overview.totals(self._tally)})"
        return (
            '  <testsuite name="orchestrate" tests="1" failures="0" errors="1" skipped="0">\n'
            '    <testcase classname="orchestrate" name="every case ran" time="0">'
            f"{xml.outcome('error', 'incomplete', text, text)}</testcase>\n  </testsuite>\n"
        )


def _case(target: Target, result: Result, details: str = "") -> str:
    summary = message(result)
    body = details or summary
    if ELEMENTS[result.status] == "skipped":
        body = (result.reason or "") if result.failure else ""
    return xml.case(xml.case_name(target, result), result.seconds, result.status, summary, body)


def _classnames(suites: Iterable[SuiteKey]) -> dict[SuiteKey, str]:
    slots = Counter(kernel for kernel, _ in suites)
    return {key: xml.classname(*key, with_slot=slots[key[0]] > 1) for key in suites}


def _fits(document: Iterable[str]) -> bool:
    return all(total < MOST_BYTES for total in accumulate(map(xml.size, document)))
