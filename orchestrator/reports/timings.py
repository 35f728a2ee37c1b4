"""The tables of `bench` (each op's kernels, fastest first) and `tune` (winners and rejects)."""

from collections import defaultdict

from orchestrator.events import Searched, Timed
from orchestrator.reports.details import headline
from orchestrator.reports.tally import Example, Tally, build_label, labelled
from orchestrator.reports.text import (
    Field,
    Row,
    Table,
    counted,
    figure,
    launch_time,
    listed,
    settings_text,
)
from workers.model.result import Timing

GIGA = 1e9

MAX_PASSED_OVER = 30


def timing_tables(tally: Tally) -> list[Table]:
    """A table for each op; for a search, the rejected configurations and the winners."""
    if tally.is_search:
        return _search_tables(tally)
    ops: dict[str, dict[str, list[Timed]]] = defaultdict(lambda: defaultdict(list))
    for timed in sorted(tally.timings, key=lambda timed: timed.target.number):
        target = timed.target
        case = timed.case_id.removeprefix(target.label)
        ops[target.op.rpartition(":")[2]][target.variant.dtype + case].append(timed)
    return [_table(op, cases) for op, cases in ops.items()]


def _spread(timing: Timing) -> str:
    """The larger distance from the median to an end of its interval, as a percentage."""
    furthest = max(timing.high - timing.median, timing.median - timing.low)
    return f"{furthest / timing.median:.0%}" if timing.median > 0 else ""


def _table(op: str, cases: dict[str, list[Timed]]) -> Table:
    places = {(t.target.kernel, t.device.model): None for each in cases.values() for t in each}
    models = {model for _, model in places}
    several = len(places) > len({kernel for kernel, _ in places})
    all_cold = all(timed.timing.cold_cache for each in cases.values() for timed in each)
    rows, cache = [], ", cold cache" if all_cold else ""
    for case, timings in cases.items():
        timings = sorted(timings, key=lambda timed: timed.timing.median)
        for timed in timings:
            target, timing = timed.target, timed.timing
            seconds = max(timing.median, 1e-12)
            name = " ".join(filter(None, (labelled(target.kernel, target), target.variant.mode)))
            slowdown = seconds / max(timings[0].timing.median, 1e-12)
            remarks = [timed.device.model if several else "", settings_text(target.variant.params)]
            remarks.append("(with host time)" if timing.includes_host else "")
            remarks.append("(after setup)" if timing.after_setup else "")
            remarks.append("(cold cache)" if timing.cold_cache and not all_cold else "")
            time = launch_time(timing.median), _spread(timing)
            moved, flops = (figure(n / seconds / GIGA) for n in (timing.bytes_moved, timing.flops))
            rates = moved, "" if (share := timing.share_of_copy) is None else f"{share:.0%}", flops
            ratio = f"{figure(slowdown)}x" if len(timings) > 1 else ""
            label = case if timed is timings[0] else ""
            rows.append([label, name, *time, *rates, ratio, " ".join(filter(None, remarks))])
    header = ["case", "kernel", "median", "+/-", "GB/s", "of copy", "GFLOP/s", "vs best", ""]
    if len(models) == 1:
        return Table(f"{op} on {listed(models)}{cache}", header, rows)
    legend = "" if several else "; ".join(f"{kernel} on {model}" for kernel, model in places)
    return Table(op + cache, header, rows, legend)


def search_in_words(tally: Tally) -> str:
    won = sum(search.best is not None for search in tally.searches.values())
    lost = len(tally.searches) - won
    without = f", {counted(lost, 'case')} without one" if lost else ""
    passed_over = len(_rejections(tally))
    return f"{counted(won, 'winner')}{without}, {counted(passed_over, 'configuration')} passed over"


def _search_tables(tally: Tally) -> list[Table]:
    by_model: dict[str, list[Searched]] = defaultdict(list)
    for search in tally.searches.values():
        by_model[search.target.slot].append(search)
    header = ["case", "median", "vs default", "tried", "configuration"]
    winners = [Table(f"Winners on {m}", header, map(_winner, each)) for m, each in by_model.items()]
    return [table for table in (_passed_over(tally), *winners) if table.rows]


def _winner(search: Searched) -> Row:
    best, default, tried = search.best, search.default, f"{search.tried:,}"
    if best is None:
        return [search.case_id, "", "", tried, Field("none passed", "fail")]
    gain = f"{default.median / best.median:.2f}x" if default and best.median else "rejected"
    params = Field(settings_text(search.target.variant.params), "pass")
    return [search.case_id, launch_time(best.median), gain, tried, params]


def _rejections(tally: Tally) -> list[Example]:
    """One failure of each configuration that has any."""
    found: dict[tuple[str, ...], Example] = {}
    for group in tally.failures:
        for example in group.examples.values():
            target = example.target
            build = target.label
            if example.result.status != "xpass":
                found.setdefault((build, target.slot, repr(target.variant.params)), example)
    return sorted(found.values(), key=lambda each: (each.target.kernel, each.target.number))


def _passed_over(tally: Tally) -> Table:
    rejections = _rejections(tally)
    several = len({example.target.slot for example in rejections}) > 1
    rows: list[Row] = []
    for target, _, result in rejections[:MAX_PASSED_OVER]:
        building = result.failure is not None and result.failure.check == "build"
        case = result.id.removeprefix(f"{target.label}/")
        why = headline(result) + ("" if building else f" in {case}")
        kernel = f"{target.kernel} {build_label(target)}"
        reason = Field(f"{why} on {target.slot}" if several else why, result.status)
        rows.append([kernel, settings_text(target.variant.params), reason])
    extra = len(rejections) - MAX_PASSED_OVER
    more = f"and {extra:,} more: `orchestrate report --jsonl FILE` has them" if extra > 0 else ""
    return Table("Passed over", ["kernel", "configuration", "why"], rows, more)
