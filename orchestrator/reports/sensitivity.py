"""Prints which wrong outputs a problem catches, for `orchestrate check` with no candidate."""

from rich.text import Text

from orchestrator.reports.console import open_console, print_lines, table_lines
from orchestrator.reports.text import Field, Row, Table
from workers.model.case import Case
from workers.model.kernel import Kernel
from workers.runner.sensitivity import catching_cases


def print_sensitivity(kernel: Kernel, seed: int) -> bool:
    """Returns whether it catches them all."""
    rows: list[Row] = []
    missed = []
    for variant in kernel.variants:
        caught = catching_cases(kernel, variant, seed) or {"any": None}
        rows += [[variant.dtype, kind, _outcome(case)] for kind, case in caught.items()]
        missed += [kind for kind, case in caught.items() if case is None]
    console = open_console()
    verdict = Text("This problem can tell right from wrong.", "bold green")
    if missed:
        verdict = Text(
            f"This problem cannot tell right from wrong: {missed[0]} passes.", "bold red"
        )
    table = Table("Outputs that were made wrong", ["dtype", "output", "verdict"], rows)
    print_lines(console, [*table_lines(console, table), Text(), verdict])
    return not missed


def _outcome(case: Case | None) -> Field:
    if case is None:
        return Field("passes", "fail")
    if case.tier == "example":
        return Field("fails on values like the example's", "pass")
    return Field(f"passes on values like the example's, and fails on `{case.inputs}` ones", "xfail")
