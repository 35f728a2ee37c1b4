"""A comparison of two runs in words and tables, for the terminal, Markdown and HTML."""

from rich.console import Console
from rich.text import Text

from orchestrator.reports.changes import ChangeKind, RunDiff, SpeedChange
from orchestrator.reports.console import print_lines, print_tables
from orchestrator.reports.overview import identity
from orchestrator.reports.statuses import VERDICTS
from orchestrator.reports.tables import Field, Table
from orchestrator.reports.text import counted, launch_time, listed, one_line
from workers.model.result import Status

_SELECTING_FLAGS = ("-k", "--op", "--backend", "--dtype", "--shard", "--shape", "--failed")
_SECTIONS: dict[ChangeKind, tuple[str, Status | None]] = {
    ChangeKind.BROKE: ("Broke", "fail"),
    ChangeKind.NEW: ("New failures, in cases that did not run before", "fail"),
    ChangeKind.LOST: ("Coverage lost", "xfail"),
    ChangeKind.FIXED: ("Fixed", "pass"),
    ChangeKind.KNOWN: ("Now marked as known failures", "xfail"),
    ChangeKind.STILL: ("Still failing", None),
}


def print_comparison(console: Console, comparison: RunDiff) -> None:
    sides = {"before": comparison.before, "after": comparison.after}
    heads = [f"{label:<8}{identity(side.started)}" for label, side in sides.items()]
    print_lines(console, [Text(head, "dim") for head in heads])
    print_tables(console, change_tables(comparison))
    remarks = [Text(remark, "yellow") for remark in change_remarks(comparison)]
    words = change_in_words(comparison)
    closing = Text(words[0].upper() + words[1:], VERDICTS[comparison.status][1])
    print_lines(console, [Text(), *remarks, closing])


def change_in_words(comparison: RunDiff) -> str:
    parts = {
        "broke": comparison.count(ChangeKind.BROKE),
        "new and failing": comparison.count(ChangeKind.NEW),
        "slower": len(comparison.slower),
        "no longer run": comparison.count(ChangeKind.LOST),
        "fixed": comparison.count(ChangeKind.FIXED),
        "faster": len(comparison.faster),
        "now known to fail": comparison.count(ChangeKind.KNOWN),
        "newly run": comparison.count(ChangeKind.GAINED),
    }
    said = [f"{count:,} {words}" for words, count in parts.items() if count] or ["no change"]
    if still := comparison.count(ChangeKind.STILL):
        said.append(f"{still:,} still failing")
    if steady := len(comparison.timed) - len(comparison.slower) - len(comparison.faster):
        said.append(f"{counted(steady, 'timing')} within the noise")
    return ", ".join(said)


def change_remarks(comparison: RunDiff) -> list[str]:
    """What a reader must know to weigh the changes."""
    remarks = []
    if comparison.models_lost:
        remarks.append(f"Device models that ran then and not now: {listed(comparison.models_lost)}")
    before, after = comparison.before.started, comparison.after.started
    if before and after:
        for name in ("seed", "effort"):
            old, new = getattr(before.settings, name), getattr(after.settings, name)
            if old != new:
                remarks.append(f"The {name} changed from {old} to {new}, and the inputs with it.")
        flags = [word for word in after.argv if word.partition("=")[0] in _SELECTING_FLAGS]
        if flags and comparison.count(ChangeKind.LOST):
            remarks.append(f"The later run chose its cases with {listed(flags)}.")
    if comparison.before.timings and comparison.after.timings and not comparison.timed:
        remarks.append("No case was timed on the same device model in both runs.")
    return [one_line(remark) for remark in remarks]


def change_tables(comparison: RunDiff) -> list[Table]:
    tables = [_cases(comparison, kind) for kind in _SECTIONS]
    tables.insert(2, _speeds("Slower", comparison.slower, "fail"))
    tables.append(_speeds("Faster", comparison.faster, "pass"))
    return [table for table in tables if table.rows]


def _cases(comparison: RunDiff, kind: ChangeKind) -> Table:
    title, status = _SECTIONS[kind]
    rows = [
        [
            Field(one_line(change.kernel), status),
            Field(one_line(change.model)),
            Field(f"{len(change.ids):,}"),
            Field(one_line(f"{change.ids[0]}: {change.why}")),
        ]
        for change in comparison.of_kind(kind)
    ]
    return Table(title, ["kernel", "device", "cases", "such as"], rows)


def _speeds(title: str, pairs: list[SpeedChange], status: Status) -> Table:
    rows = [
        [
            Field(one_line(pair.case_id)),
            Field(launch_time(pair.before.median)),
            Field(launch_time(pair.after.median)),
            Field(f"{max(pair.ratio, 1 / pair.ratio):.2f}x {title.lower()}", status),
            Field(one_line(pair.model)),
        ]
        for pair in sorted(pairs, key=lambda pair: min(pair.ratio, 1 / pair.ratio))
    ]
    return Table(title, ["case", "before", "after", "change", "device"], rows)
