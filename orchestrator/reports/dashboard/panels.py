"""The dashboard's parts above and below the grid: progress, workers and failures."""

from collections import Counter
from itertools import islice
from math import ceil

from rich.segment import Segment

from orchestrator.events import WorkerChanged
from orchestrator.reports.dashboard.drawing import RUNNING, Glyphs, Line, beside, fit, span
from orchestrator.reports.details import message
from orchestrator.reports.statuses import STATUS_STYLES, present
from orchestrator.reports.tally import Tally
from orchestrator.reports.text import counted, listed

WORKER_ROWS = 8
FAILURE_ROWS = 4
WORKER_COLUMNS = 38
KERNEL_COLUMNS = 24
NOTICES_SHOWN = 2
FIGURES_COLUMNS = 50
_STATE_STYLES = {"lost": "bold red", "starting": "yellow", "idle": "dim", "busy": RUNNING}


def progress(
    glyphs: Glyphs, tally: Tally, width: int, elapsed: float, rate: float | None
) -> list[Line]:
    run = tally.started
    about = f"{run.command} {listed(run.suites)}" if run else ""
    clock = span((f"seed {run.settings.seed}  " if run else "") + _clock(elapsed), "dim")
    title = [span("orchestrate ", "bold"), span(glyphs.text(about))]
    lines = [[*fit(title, width - clock.cell_length - 1), span(" "), clock]]
    if not tally.planned:
        return [*lines, [span("Starting workers", "dim")], []]
    share = tally.done / tally.planned
    figures = f" {int(share * 100):3}%  {tally.done:,}/{tally.planned:,}"
    if rate and tally.done < tally.planned:
        figures += f"  {rate:,.{0 if rate >= 10 else 1}f}/s"
        figures += f"  {_clock(ceil((tally.planned - tally.done) / rate))} left"
    colour = "red" if tally.groups and not tally.is_search else "green"
    bar = glyphs.bar(share, max(width - FIGURES_COLUMNS, 8), colour)
    counts = [
        span(
            f"{glyphs.mark(status)} {tally.counts[status]:,} {status}  ",
            STATUS_STYLES[status].style,
        )
        for status in present(tally.counts)
    ]
    if tally.timings:
        counts.append(span(f"{len(tally.timings):,} timed", RUNNING))
    return [*lines, [*bar, span(figures)], *_flow(counts, width)]


def _flow(segments: list[Segment], width: int) -> list[Line]:
    lines: list[Line] = [[]]
    for segment in segments:
        if Segment.get_line_length([*lines[-1], segment]) > width + 2:
            lines.append([])
        lines[-1].append(segment)
    return lines


def _clock(seconds: float) -> str:
    minutes, rest = divmod(int(max(seconds, 0)), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{rest:02}" if hours else f"{minutes}:{rest:02}"


def workers(glyphs: Glyphs, found: list[WorkerChanged], width: int, height: int) -> list[Line]:
    states = Counter(worker.state for worker in found)
    nodes = len({worker.device.node for worker in found})
    remark = ", ".join(f"{count:,} {state}" for state, count in sorted(states.items()))
    title = glyphs.rule("Workers", remark + (f" on {nodes:,} nodes" if nodes > 1 else ""), width)
    rows = height - 1
    if rows < 1 or not found:
        return [title][:height]
    if len(found) > rows * max(width // WORKER_COLUMNS, 1):
        return [title, *_many_workers(glyphs, found, width, rows)]
    blocks = ceil(len(found) / rows)
    depth, columns = ceil(len(found) / blocks), width // blocks
    found = sorted(found, key=lambda w: (w.device.node, w.device.kind, w.device.index))
    names = [f"{w.device.node} {w.device.name}" if nodes > 1 else w.device.name for w in found]
    name_columns = min(max(map(len, names)), columns // 2)
    lines = [
        [
            span(f"  {_state_mark(glyphs, worker.state)} ", _STATE_STYLES[worker.state]),
            span(glyphs.text(name, name_columns) + " ", "dim"),
            span(glyphs.text(worker.doing or worker.state, columns - name_columns - 5)),
        ]
        for worker, name in zip(found, names, strict=True)
    ]
    return [title, *beside([lines[n : n + depth] for n in range(0, len(lines), depth)], columns)]


def _state_mark(glyphs: Glyphs, state: str) -> str:
    return {"busy": glyphs.busy, "idle": glyphs.waiting, "starting": "s", "lost": "!"}[state]


def _many_workers(glyphs: Glyphs, found: list[WorkerChanged], width: int, rows: int) -> list[Line]:
    """Draws a mark for each worker or few workers, and then what most of them are doing."""
    room = max(width - 2, 1)
    each = ceil(len(found) / (room * max(rows // 2, 1)))
    marks = []
    for start in range(0, len(found), each):
        states = Counter(worker.state for worker in found[start : start + each])
        state = "lost" if states["lost"] else states.most_common(1)[0][0]
        marks.append(span(_state_mark(glyphs, state), _STATE_STYLES[state]))
    lines = [[span("  "), *marks[n : n + room]] for n in range(0, len(marks), room)]
    jobs = Counter(worker.doing for worker in found if worker.state == "busy")
    for doing, count in jobs.most_common(rows - len(lines)):
        lines.append([span(f"  {count:>4} on ", "dim"), span(glyphs.text(doing, width - 10))])
    return lines


def failures(glyphs: Glyphs, tally: Tally, width: int, height: int) -> list[Line]:
    """Draws the newest notices, and under them the newest causes of failure."""
    groups = tally.groups
    title = "Passed over" if tally.is_search else "Failures"
    lines = [glyphs.rule(title, counted(len(groups), "cause") if groups else "none", width)]
    for notice in tally.notices[-(NOTICES_SHOWN if height > FAILURE_ROWS + 1 else 1) :]:
        lines.append([span("  " + glyphs.text(notice, width - 2), "yellow")])
    newest = list(islice(reversed(groups.values()), max(height - len(lines), 0)))
    kernel_columns = min(
        max((len(group.example.target.kernel) for group in newest), default=0), KERNEL_COLUMNS
    )
    for group in newest:
        target, _, result = group.example
        status = result.status
        line = [
            span(f"  {glyphs.mark(status)} {status:<7} ", STATUS_STYLES[status].style),
            span(glyphs.text(target.kernel, kernel_columns), "bold"),
            span(f" {counted(group.count, 'case'):>10}  ", "dim"),
        ]
        rest = width - Segment.get_line_length(line)
        lines.append([*line, span(glyphs.text(message(result), rest))])
    return lines[: max(height, 0)]
