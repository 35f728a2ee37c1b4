"""Each device model: how far it is, how much fails on it, and what its workers are doing."""

from collections import Counter, defaultdict
from math import ceil

from rich.cells import cell_len

from orchestrator.events import Target, WorkerChanged
from orchestrator.reports.dashboard.drawing import (
    INDENT,
    RUNNING,
    Glyphs,
    Line,
    fit,
    rounded,
    short_model,
    span,
)
from orchestrator.reports.dashboard.progress import Progress
from orchestrator.reports.text import counted
from workers.model.device import Device

JOB_COLUMNS = 30
"""About what the name of a job takes."""
BAR_COLUMNS = 8
BAR_FROM = 100
"""The screen width from which a model has a bar."""


class Workers:
    def __init__(self, glyphs: Glyphs, progress: Progress) -> None:
        self._glyphs, self._progress = glyphs, progress
        self._models: dict[str, dict[Device, WorkerChanged]] = defaultdict(dict)

    def change(self, event: WorkerChanged) -> None:
        self._models[event.device.model][event.device] = event

    @property
    def count(self) -> int:
        return sum(map(len, list(self._models.values())))

    def _all(self) -> list[WorkerChanged]:
        return [worker for workers in self._models.values() for worker in workers.values()]

    def running(self) -> list[Target]:
        return list({w.target.number: w.target for w in self._all() if w.target}.values())

    def draw(self, width: int, height: int) -> list[Line]:
        """The number of lines follows the number of workers, and not what they do."""
        glyphs, found = self._glyphs, self._all()
        states = Counter(worker.state for worker in found)
        nodes = len({worker.device.node for worker in found})
        remark = ", ".join(f"{count:,} {state}" for state, count in sorted(states.items()))
        remark += f" on {nodes:,} nodes" if nodes > 1 else ""
        failing_first = sorted(self._models, key=lambda m: not self._progress.models[m].failing)
        models = sorted(failing_first[: max(height - 1, 0)])
        if hidden := len(self._models) - len(models):
            remark += f"; no room for {counted(hidden, 'model')}"
        lines = [glyphs.rule("Workers", remark, width)]
        name = min(max((cell_len(short_model(model)) for model in models), default=0), width // 6)
        for model in models:
            lines += self._model(model, name, width, max(height // 2 // len(models), 1))
        return lines

    def _model(self, model: str, name_columns: int, width: int, most_rows: int) -> list[Line]:
        glyphs, workers = self._glyphs, self._models[model].values()
        tile, states = self._progress.models[model], Counter(worker.state for worker in workers)
        line = [span(f"{INDENT}{glyphs.text(short_model(model), name_columns)} ")]
        if len(self._models) > 1:
            share = tile.done / tile.planned if tile.planned else 0
            bar = glyphs.bar(share, BAR_COLUMNS * (width >= BAR_FROM), "none")
            progress = [*bar, span(f" {int(share * 100):3}%")]
            line += progress if tile.planned else []
            failing = f"  {glyphs.mark(tile.status)} {rounded(tile.failing)}"
            line += fit([span(failing, "bold red")] if tile.failing else [], 9)
        digits = len(str(max(map(len, self._models.values()))))
        line.append(span(f"{states['busy']:>{digits}}/{len(workers):<{digits}} busy  ", "dim"))
        indent = sum(segment.cell_length for segment in line)
        jobs = [span(f"! {states['lost']} lost", "bold red")] if states["lost"] else []
        for doing, count in Counter(w.doing for w in workers if w.state == "busy").items():
            times = f" x{count}" if count > 1 else ""
            jobs.append(span(f"{glyphs.busy} {glyphs.text(doing)}{times}", RUNNING))
        rows = min(ceil(len(workers) / max((width - indent) // JOB_COLUMNS, 1)), most_rows)
        first, *rest = glyphs.flow(jobs, width - indent, rows)
        return [line + first, *([span(" " * indent), *more] for more in rest)]
