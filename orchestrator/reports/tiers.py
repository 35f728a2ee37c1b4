"""Says how far each kernel is right: the last tier that it passed whole, and what is wrong."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from orchestrator.reports.statuses import Counts, failing
from orchestrator.reports.tally import Cell, Tally, build_label
from orchestrator.reports.text import Field, Row, Table, counted, listed
from workers.model.case import TIERS, Tier

PLACES: dict[Tier, str] = {
    "example": "on the example",
    "values": "on other values",
    "shapes": "at other shapes",
    "extremes": "at the extremes",
}
MAX_NAMED = 3
"""Kernels that are right equally far share a row if there are more than this."""


def tiers_table(tally: Tally) -> Table:
    """Kernels with a `reference` are all named, since a run may be there to rank them."""
    if not tally.started or tally.started.command != "run":
        return Table("", [], [])
    rows: list[Row] = []
    alike: dict[Field, list[str]] = defaultdict(list)
    for kernel, cells in tally.kernels.items():
        builds: dict[str, list[Cell]] = defaultdict(list)
        for cell in cells:
            builds[build_label(cell.target)].append(cell)
        verdicts: dict[Field, list[str]] = defaultdict(list)
        for build, own in builds.items():
            verdicts[_verdict(tally, own)].append(build)
        for verdict, labels in verdicts.items():
            if verdict.text:
                name = kernel if len(verdicts) == 1 else f"{kernel} {listed(labels)}"
                if verdict.status == "fail" or cells[0].target.has_example:
                    rows.append([name, verdict])
                else:
                    alike[verdict].append(name)
    for verdict, names in alike.items():
        rows += (
            [[n, verdict] for n in names]
            if len(names) <= MAX_NAMED
            else [[counted(len(names), "kernel"), verdict]]
        )
    return Table("How far each kernel is right", ["kernel", "verdict"], rows)


def _verdict(tally: Tally, cells: Sequence[Cell]) -> Field:
    """Empty if nothing was judged."""
    counts: dict[Tier, Counts] = {tier: Counter() for tier in TIERS}
    for cell in cells:
        for (tier, status), count in cell.tiers.items():
            if tier:
                counts[tier][status] += count
    is_wrong = {
        tier: bool(failing(each) - each["xpass"] or each["xfail"]) for tier, each in counts.items()
    }
    first_wrong = next((tier for tier in TIERS if is_wrong[tier]), None)
    before = TIERS[: TIERS.index(first_wrong)] if first_wrong else TIERS
    right = [PLACES[tier] for tier in before if counts[tier]["pass"]]
    untried = [PLACES[tier] for tier in before if counts[tier] and not counts[tier]["pass"]]
    if not right and not first_wrong:
        return Field("")
    is_whole = all(tally.unlaunched.is_finished(cell.target) for cell in cells)
    judged = [cell for cell in cells if cell.counts["pass"]] or cells
    is_emulated = all(cell.target.note == "emulated" for cell in judged)
    how = f"{'emulated, ' * is_emulated}right {'' if is_whole else 'so far '}"
    parts = [how + _joined(right)] if right else []
    parts += [f"not judged {_joined(untried)}"] if untried else []
    if first_wrong is None:
        return Field("; ".join(parts), "pass")
    parts.append("emulated, " * (is_emulated and not right) + _wrong(tally, cells, first_wrong))
    return Field("; ".join(parts), "fail" if failing(counts[first_wrong]) else "xfail")


def _wrong(tally: Tally, cells: Sequence[Cell], tier: Tier) -> str:
    for cell in cells:
        if result := cell.first_failures.get(tier):
            if result.failure and result.failure.check == "build":
                return "it does not build"
            if result.failure and result.failure.cause == "reference":
                return f"its reference fails {PLACES[tier]}"
            diagnosis = tally.group_of(cell.target, result).diagnosis
            pattern = diagnosis.pattern if diagnosis and tier != "example" else None
            return f"wrong {PLACES[tier]}" + (
                f": {pattern.replace(' mod ', ' % ')}" if pattern else ""
            )
    return f"known to be wrong {PLACES[tier]}"


def _joined(places: Sequence[str]) -> str:
    return " and ".join(filter(None, (", ".join(places[:-1]), places[-1])))
