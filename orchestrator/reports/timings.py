"""The table of a benchmark: the implementations of each op side by side, fastest first."""

from collections import defaultdict

from orchestrator.events import Timed
from orchestrator.reports.searches import search_tables
from orchestrator.reports.tables import Field, Table
from orchestrator.reports.tally import Tally, labelled
from orchestrator.reports.text import figure, launch_time, listed, one_line, settings_text
from workers.model.case import variant_label
from workers.model.result import Timing

GIGA = 1e9


def timing_tables(tally: Tally) -> list[Table]:
    """One for each op; for a search, its winners."""
    if tally.is_search:
        return search_tables(tally)
    ops: dict[str, dict[str, list[Timed]]] = defaultdict(lambda: defaultdict(list))
    for timed in sorted(tally.timings, key=lambda timed: timed.target.number):
        target = timed.target
        case = timed.case_id.removeprefix(variant_label(target.kernel, target.variant))
        ops[target.op.rpartition(":")[2]][target.variant.dtype + case].append(timed)
    return [_table(op, cases) for op, cases in ops.items()]


def spread(timing: Timing) -> str:
    """The interval, as its further end's distance from the median."""
    furthest = max(timing.high - timing.median, timing.median - timing.low)
    return f"{furthest / timing.median:.0%}" if timing.median > 0 else ""


def _table(op: str, cases: dict[str, list[Timed]]) -> Table:
    places = {(t.target.kernel, t.device.model): None for each in cases.values() for t in each}
    models = {model for _, model in places}
    several = len(places) > len({kernel for kernel, _ in places})
    rows = []
    for case, rivals in cases.items():
        rivals = sorted(rivals, key=lambda timed: timed.timing.median)
        for timed in rivals:
            target, timing = timed.target, timed.timing
            seconds = max(timing.median, 1e-12)
            name = " ".join(filter(None, (labelled(target.kernel, target), target.variant.mode)))
            behind = seconds / max(rivals[0].timing.median, 1e-12)
            remarks = timed.device.model if several else "", settings_text(target.variant.params)
            texts = [
                case if timed is rivals[0] else "",
                name,
                launch_time(timing.median),
                spread(timing),
                figure(timing.bytes_moved / seconds / GIGA),
                figure(timing.flops / seconds / GIGA),
                f"{figure(behind)}x" if len(rivals) > 1 else "",
                " ".join(filter(None, remarks)),
            ]
            rows.append([Field(one_line(text)) for text in texts])
    header = ["case", "kernel", "median", "+/-", "GB/s", "GFLOP/s", "vs best", ""]
    if len(models) == 1:
        return Table(one_line(f"{op} on {listed(models)}"), header, rows)
    legend = "" if several else "; ".join(f"{kernel} on {model}" for kernel, model in places)
    return Table(one_line(op), header, rows, one_line(legend))
