"""The tables of a search for tuning parameters: its winners, and what it passed over."""

from collections import defaultdict

from orchestrator.events import Searched
from orchestrator.reports.details import headline
from orchestrator.reports.groups import Example
from orchestrator.reports.tables import Field, Table
from orchestrator.reports.tally import Tally, build_label
from orchestrator.reports.text import counted, launch_time, one_line, settings_text
from workers.model.case import variant_label

MAX_PASSED_OVER = 30


def search_in_words(tally: Tally) -> str:
    won = sum(search.best is not None for search in tally.searches.values())
    lost = len(tally.searches) - won
    without = f", {counted(lost, 'case')} without one" if lost else ""
    passed_over = len(_rejections(tally))
    return f"{counted(won, 'winner')}{without}, {counted(passed_over, 'configuration')} passed over"


def search_tables(tally: Tally) -> list[Table]:
    by_model: dict[str, list[Searched]] = defaultdict(list)
    for search in tally.searches.values():
        by_model[search.target.slot].append(search)
    header = ["case", "median", "vs default", "tried", "configuration"]
    winners = [
        Table(one_line(f"Winners on {model}"), header, list(map(_winner, searches)))
        for model, searches in by_model.items()
    ]
    return [table for table in (_passed_over(tally), *winners) if table.rows]


def _winner(search: Searched) -> list[Field]:
    case, tried = Field(one_line(search.case_id)), Field(f"{search.tried:,}")
    best, default = search.best, search.default
    if best is None:
        return [case, Field(""), Field(""), tried, Field("none passed", "fail")]
    gain = f"{default.median / best.median:.2f}x" if default and best.median else "rejected"
    params = Field(one_line(settings_text(search.target.variant.params)), "pass")
    return [case, Field(launch_time(best.median)), Field(gain), tried, params]


def _rejections(tally: Tally) -> list[Example]:
    """One failure of each configuration that has any."""
    found: dict[tuple[str, ...], Example] = {}
    for group in tally.failures:
        for example in group.examples.values():
            target = example.target
            build = variant_label(target.kernel, target.variant)
            if example.result.status != "xpass":
                found.setdefault((build, target.slot, repr(target.variant.params)), example)
    return sorted(
        found.values(), key=lambda example: (example.target.kernel, example.target.number)
    )


def _passed_over(tally: Tally) -> Table:
    rejections = _rejections(tally)
    several = len({example.target.slot for example in rejections}) > 1
    rows = []
    for target, _, result in rejections[:MAX_PASSED_OVER]:
        building = result.failure is not None and result.failure.check == "build"
        case = result.id.removeprefix(f"{variant_label(target.kernel, target.variant)}/")
        why = headline(result) + ("" if building else f" in {case}")
        rows.append(
            [
                Field(one_line(f"{target.kernel} {build_label(target)}")),
                Field(one_line(settings_text(target.variant.params))),
                Field(one_line(f"{why} on {target.slot}" if several else why), result.status),
            ]
        )
    extra = len(rejections) - MAX_PASSED_OVER
    more = f"and {extra:,} more: `orchestrate report --jsonl FILE` has them" if extra > 0 else ""
    return Table("Passed over", ["kernel", "configuration", "why"], rows, more)
