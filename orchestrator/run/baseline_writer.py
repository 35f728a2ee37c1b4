"""`--write-baseline`: this run's failures, merged into what the file already says."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from orchestrator.errors import OrchestrateError
from orchestrator.events import Event, ResultsArrived
from orchestrator.run.baseline import (
    HEADER,
    STATUSES,
    Baseline,
    BaselineEntry,
    status_without_baseline,
)
from orchestrator.run.selection import is_glob


class BaselineWriter:
    """A listener. Keeps patterns, comments, and the entries of cases that did not run."""

    def __init__(self, path: Path, fallback: Baseline) -> None:
        """With no file yet, it starts from `fallback`."""
        self._path = path
        self._old = Baseline.read(path) if path.is_file() else fallback
        self._listed = {entry.pattern for entry in self._old.entries}
        self._outcomes: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
        """Of the cases that failed or are listed: their statuses on each model."""
        self._models: dict[tuple[str, str], set[str]] = defaultdict(set)

    def handle(self, event: Event) -> None:
        if not isinstance(event, ResultsArrived) or event.device is None:
            return
        for result in event.results:
            status = status_without_baseline(result)
            if status in STATUSES or (status == "pass" and result.id in self._listed):
                self._outcomes[result.id][event.device.model].add(status)
        if any(result.status != "skip" for result in event.results):
            self._models[_build_of(event.results[0].id)].add(event.device.model)

    def write(self) -> None:
        kept = [entry for entry in self._old.entries if self._still_holds(entry)]
        known = Baseline("\n".join(map(str, kept)))
        entries = sorted({*kept, *self._new_entries(known)})
        lines = [*map(str, entries), *self._old.closing]
        try:
            self._path.write_text(HEADER + "".join(f"{line}\n" for line in lines), encoding="utf-8")
        except OSError as error:
            raise OrchestrateError(f"cannot write {self._path}: {error.strerror}") from None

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
