"""Every case as compact JSON, from which the page draws only the rows that are asked for."""

import json
import math
from collections import Counter, defaultdict

from orchestrator.events import Event, ResultsArrived, Target
from orchestrator.reports.changes import ChangeKind, RunDiff
from orchestrator.reports.details import message
from orchestrator.reports.tally import ANY_SLOT, grid_dtype, model_of
from orchestrator.reports.text import one_line
from workers.model.case import variant_label
from workers.model.result import FAILING, Status

MAX_LISTED = 200_000
"""Of failing cases, and of the others. The grid and the totals count all."""

Row = tuple[int, str, Status, float | None, float, int]
"""The index, the end of the id, the status, the bound used, milliseconds, the message's number."""


class CaseList:
    def __init__(self) -> None:
        self.unlisted = 0
        self._targets: dict[int, Target] = {}
        self._rows: dict[tuple[int, str], list[Row]] = defaultdict(list)
        self._messages = {"": 0}
        self._listed: Counter[bool] = Counter()

    def handle(self, event: Event) -> None:
        if not isinstance(event, ResultsArrived):
            return
        target = self._targets[event.target.number] = event.target
        rows, prefix = self._rows[target.number, model_of(event)], _prefix(target)
        for result in event.results:
            self._listed[failing := result.status in FAILING] += 1
            if self._listed[failing] > MAX_LISTED:
                self.unlisted += 1
                continue
            text = "" if result.status == "pass" else one_line(message(result))
            used = result.bound_used
            rows.append(
                (
                    result.index,
                    one_line(result.id.removeprefix(prefix)),
                    result.status,
                    round(used, 3) if used is not None and math.isfinite(used) else None,
                    round(result.seconds * 1000, 2),
                    self._messages.setdefault(text, len(self._messages)),
                )
            )

    def as_json(self, comparison: RunDiff | None) -> str:
        """Safe inside a `script` element."""
        changed = {
            (change.model, case_id): change.kind.value
            for change in (comparison.changes if comparison else ())
            if change.kind in (ChangeKind.BROKE, ChangeKind.NEW, ChangeKind.FIXED)
            for case_id in change.ids
        }
        groups = []
        for (number, model), rows in sorted(self._rows.items()):
            target, prefix = self._targets[number], _prefix(self._targets[number])
            cases = []
            for _, *row in sorted(rows):
                case_id = f"{prefix}{row[0]}"
                change = changed.get((model, case_id)) or changed.get((ANY_SLOT, case_id))
                cases.append([*row, change] if change else row)
            facts = {"kernel": target.kernel, "backend": target.backend, "model": model}
            facts |= {"dtype": grid_dtype(target), "prefix": prefix}
            groups.append({name: one_line(text) for name, text in facts.items()} | {"cases": cases})
        data = {"groups": groups, "messages": list(self._messages)}
        return json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")


def _prefix(target: Target) -> str:
    return f"{variant_label(target.kernel, target.variant)}/"
