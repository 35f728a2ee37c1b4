"""The three lines at the top: whether anything is wrong, how far the run is, and the counts."""

from math import ceil

from rich.segment import Segment

from orchestrator.reports.dashboard.drawing import RUNNING, Glyphs, Line, fit, span
from orchestrator.reports.statuses import STATUS_STYLES, failing, present
from orchestrator.reports.tally import Tally
from orchestrator.reports.text import listed

FIGURES_COLUMNS = 50


def header(
    glyphs: Glyphs, tally: Tally, verdict: Segment, width: int, elapsed: float, rate: float | None
) -> list[Line]:
    run = tally.started
    seed = f"seed {run.settings.seed}  " if run else ""
    clock = span(f" {seed}{_clock(elapsed)}", "dim")
    about = glyphs.text(f"{run.command} {listed(run.suites)}" if run else "")
    about = glyphs.cut(about, width - clock.cell_length - verdict.cell_length - 15)
    left = [span("orchestrate ", "bold"), span(f"{about}   "), verdict]
    title = [*fit(left, width - clock.cell_length), clock]
    if not tally.planned:
        return [title, [span("Starting workers", "dim")], []]
    share = tally.done / tally.planned
    figures = f" {tally.done:,}/{tally.planned:,}"
    if rate and tally.done < tally.planned:
        figures += f"  {rate:,.{0 if rate >= 10 else 1}f}/s"
        figures += f"  {_clock(ceil((tally.planned - tally.done) / rate))} left"
    colour = "red" if failing(tally.counts) and not tally.is_search else "green"
    bar = glyphs.bar(share, max(width - FIGURES_COLUMNS, 8), colour)
    counts = [
        span(f"{glyphs.mark(each)} {tally.counts[each]:,} {each}", STATUS_STYLES[each].style)
        for each in present(tally.counts)
    ]
    if tally.timings:
        counts.append(span(f"{len(tally.timings):,} timed", RUNNING))
    percent = span(f" {int(share * 100):3}% ", "bold")
    return [title, [*bar, percent, span(figures)], *glyphs.flow(counts, width)]


def _clock(seconds: float) -> str:
    minutes, rest = divmod(int(max(seconds, 0)), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{rest:02}" if hours else f"{minutes}:{rest:02}"
