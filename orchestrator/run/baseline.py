"""Known failures, in a text file that is fit for review in git. `HEADER` gives its format."""

import fnmatch
import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from orchestrator.atomic import replace_file
from orchestrator.errors import OrchestrateError, UsageError
from orchestrator.events import Event, ResultsArrived
from orchestrator.run.globs import GlobIndex, is_glob
from workers.model.case import ascii_id
from workers.model.result import Expectation, Result

HEADER = """\
# Known failures, one a line:  ID [STATUS] [on MODEL] [# reason]
# An id and a model may have the wildcards * and ?. With no status, any failure is expected.
"""
STATUSES = ("fail", "crash", "timeout", "error", "flaky")
_LINE = re.compile(r"(?P<id>\S+)(?:\s+(?!on\s)(?P<status>\S+))?(?:\s+on\s+(?P<model>.+))?")


class BaselineEntry(NamedTuple):
    pattern: str
    status: str = ""
    model: str = ""
    reason: str = ""
    above: tuple[str, ...] = ()
    """The comment lines that come before it."""

    def applies_to(self, model: str) -> bool:
        return self.model in ("", model) or fnmatch.fnmatchcase(model, self.model)

    def expects(self, status: str) -> bool:
        return self.status in ("", "flaky", status) or status == "flaky"

    def __str__(self) -> str:
        words = self.pattern, self.status, self.model and f"on {self.model}"
        line = " ".join(filter(None, words)) + (self.reason and f"  # {self.reason}")
        return "\n".join((*self.above, line))


class Baseline:
    def __init__(self, text: str = "", source: str = "the baseline") -> None:
        """Raises `UsageError` with every line that is wrong."""
        self.text = text
        self.entries, self.closing = _parse(text, source)
        self._exact: dict[str, list[BaselineEntry]] = defaultdict(list)
        self._globs = [entry for entry in self.entries if is_glob(entry.pattern)]
        self._index = GlobIndex([entry.pattern for entry in self._globs])
        for entry in self.entries:
            if not is_glob(entry.pattern):
                self._exact[entry.pattern].append(entry)

    @classmethod
    def read(cls, path: Path) -> "Baseline":
        try:
            return cls(path.read_text(encoding="utf-8-sig"), str(path))
        except OSError as error:
            raise UsageError(
                f"cannot read the baseline {path}: {error.strerror}. --write-baseline makes one"
            ) from None
        except UnicodeDecodeError:
            raise UsageError(f"the baseline {path} is not UTF-8 text") from None

    def apply(self, event: ResultsArrived) -> None:
        """Attaches the entry that covers each failure, or that lists by id a case that passed."""
        model = event.device.model if event.device else ""
        for result in event.results if self.entries else ():
            for case_id in _spellings(event, result):
                if entry := self._entry_for(case_id, result.status, model):
                    result.expected = Expectation("baseline", entry.reason)

    def _entry_for(self, case_id: str, status: str, model: str) -> BaselineEntry | None:
        if status in STATUSES:
            return self.expecting(case_id, status, model)
        listed = self._exact.get(case_id, ()) if status == "pass" else ()
        return next((e for e in listed if e.status != "flaky" and e.applies_to(model)), None)

    def expecting(self, case_id: str, status: str, model: str) -> BaselineEntry | None:
        globs = (self._globs[number] for number in self._index.matching(case_id))
        entries = chain(self._exact.get(case_id, ()), globs)
        return next((e for e in entries if e.applies_to(model) and e.expects(status)), None)


def _spellings(event: ResultsArrived, result: Result) -> tuple[str, ...]:
    kernel = event.target.kernel
    return (result.id,) if kernel.isascii() else (result.id, ascii_id(kernel, result.id))


def _parse(text: str, source: str) -> tuple[list[BaselineEntry], list[str]]:
    entries, mistakes = [], []
    comments: list[str] = []
    for number, written in enumerate(text.splitlines(), 1):
        line, _, reason = (part.strip() for part in written.partition("#"))
        if not line:
            if written.strip() and written not in HEADER.splitlines():
                comments.append(written.rstrip())
            continue
        found = _LINE.fullmatch(line)
        if found is None or (found["status"] or "fail") not in STATUSES:
            mistakes.append(
                f"{source}:{number}: write ID [STATUS] [on MODEL] [# reason], with one of "
                f"{', '.join(STATUSES)} as the status"
            )
            continue
        status, model = found["status"] or "", found["model"] or ""
        entries.append(BaselineEntry(found["id"], status, model, reason, tuple(comments)))
        comments = []
    if mistakes:
        raise UsageError("\n".join(mistakes))
    return entries, comments


class BaselineWriter:
    """`--write-baseline`: merges this run's failures into the file. Patterns, comments and the
    entries of cases that did not run are kept.
    """

    def __init__(self, path: Path, fallback: Baseline) -> None:
        """With no file yet, it starts from `fallback`."""
        self._path = path
        self._old = Baseline.read(path) if path.is_file() else fallback
        self._listed = {entry.pattern for entry in self._old.entries}
        self._outcomes: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
        """For each case that failed or is listed, its statuses on each device model."""
        self._models: dict[tuple[str, str], set[str]] = defaultdict(set)

    def handle(self, event: Event) -> None:
        if not isinstance(event, ResultsArrived) or event.device is None:
            return
        for result in event.results:
            status = result.status_without_baseline
            spellings = _spellings(event, result)
            case_id = next((each for each in spellings if each in self._listed), result.id)
            if status in STATUSES or (status == "pass" and case_id in self._listed):
                self._outcomes[case_id][event.device.model].add(status)
        if any(result.status != "skip" for result in event.results):
            for case_id in _spellings(event, event.results[0]):
                self._models[_build_of(case_id)].add(event.device.model)

    def write(self) -> None:
        kept = [entry for entry in self._old.entries if self._still_holds(entry)]
        known = Baseline("\n".join(map(str, kept)))
        entries = sorted({*kept, *self._new_entries(known)})
        lines = [*map(str, entries), *self._old.closing]
        try:
            replace_file(self._path, (HEADER + "".join(f"{line}\n" for line in lines)).encode())
        except OSError as error:
            raise OrchestrateError(
                f"cannot write {self._path}, which is as it was: {error.strerror}. With "
                "--resume, --write-baseline writes it from the stored run"
            ) from None

    def _still_holds(self, entry: BaselineEntry) -> bool:
        if is_glob(entry.pattern) or entry.status == "flaky":
            return True
        models = self._outcomes.get(entry.pattern, {})
        seen = {s for model, found in models.items() if entry.applies_to(model) for s in found}
        return all(status != "pass" and entry.expects(status) for status in seen)

    def _new_entries(self, known: Baseline) -> Iterator[BaselineEntry]:
        old = {entry.pattern: entry for entry in self._old.entries}
        for case_id, models in self._outcomes.items():
            statuses = {model: _one_status(found) for model, found in models.items()}
            everywhere = models.keys() >= self._models[_build_of(case_id)]
            alike = everywhere and len(set(statuses.values())) == 1
            for model, status in statuses.items():
                if status != "pass" and not known.expecting(case_id, status, model):
                    entry = old.get(case_id, BaselineEntry(case_id))
                    yield entry._replace(status=status, model="" if alike else _literal(model))


def _one_status(found: set[str]) -> str:
    """Devices of one model that disagree make the case flaky."""
    return next(iter(found)) if len(found) == 1 else "flaky"


def _build_of(case_id: str) -> tuple[str, str]:
    kernel, dtype, _ = case_id.split("/", 2)
    return kernel, dtype


def _literal(model: str) -> str:
    """A `#` would begin a comment, and `[` a set of characters."""
    return "".join("?" if c in "#[" or not c.isprintable() else c for c in model.strip())
