"""`orchestrate list`: the cases of a suite, without running them."""

import json
import sys
from typing import TYPE_CHECKING, Annotated

from typer import Option

from orchestrator.cli.options import Backends, Dtypes, EffortOption, Ops, Patterns, Shard, Suites
from orchestrator.errors import UsageError

if TYPE_CHECKING:
    from orchestrator.run.selection import Build


def list_cases(
    suites: Suites,
    patterns: Patterns = None,
    ops: Ops = None,
    backends: Backends = None,
    dtypes: Dtypes = None,
    shard: Shard = None,
    effort: EffortOption = "standard",
    count: Annotated[
        bool, Option("--count", help="Only the number of cases of each kernel and dtype.")
    ] = False,
    as_json: Annotated[bool, Option("--json", help="One JSON object per case.")] = False,
) -> None:
    """Print the ids of the cases, without running them."""
    from orchestrator.reports.text import counted
    from orchestrator.run.selection import Selection, select
    from orchestrator.suite import load_suites

    if count and as_json:
        raise UsageError("give either --count or --json")
    selection = Selection.parse(patterns, ops, backends, dtypes, shard)
    builds = select(load_suites(suites), selection, effort)
    cases = counted(sum(len(build.indices) for build in builds), "case")
    total = f"{cases} of {counted(len({build.kernel_index for build in builds}), 'kernel')}"
    if count:
        for build in builds:
            print(f"{len(build.indices):>11,}  {build.label}")
        print(total)
        return
    for build in builds:
        lines = (_described(build, i) if as_json else build.case_id(i) for i in build.indices)
        sys.stdout.writelines(f"{line}\n" for line in lines)
    if sys.stdout.isatty():
        print(total, file=sys.stderr)


def _described(build: "Build", index: int) -> str:
    case = build.matrix[index]
    return json.dumps(
        {
            "id": build.matrix.id(case),
            "kernel": build.kernel.name,
            "op": build.matrix.op.name,
            "backend": build.kernel.backend,
            "direction": case.direction,
            "dtype": build.variant.dtype,
            "shape": case.shape.sizes,
            "attrs": case.attrs,
            "inputs": case.inputs,
            "layout": case.layout,
        }
    )
