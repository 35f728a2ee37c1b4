"""The commands that only print: `list`, `ops`, `devices` and `schema`."""

import json
import os
import sys
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from orchestrator.cli import options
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
    tier: options.TierOption = None,
    effort: EffortOption = "standard",
    emulate: options.Emulate = None,
    count: Annotated[
        bool, Option("--count", help="Only the number of cases of each kernel and dtype.")
    ] = False,
    as_json: Annotated[bool, Option("--json", help="One JSON object per case.")] = False,
) -> None:
    """Print the ids of the cases, without running them."""
    from orchestrator.reports.text import counted
    from orchestrator.run.selection import Selection, select
    from orchestrator.suite import load_suites
    from orchestrator.suite.emulation import parse_emulate, with_emulation

    if count and as_json:
        raise UsageError("give either --count or --json")
    selection = Selection.parse(patterns, ops, backends, dtypes, shard, tier)
    kernels = with_emulation(selection.at_tier(load_suites(suites)), parse_emulate(emulate))
    builds = select(kernels, selection, effort)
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
            "tier": case.tier,
        }
    )


def ops(
    name: Annotated[
        str | None,
        Argument(metavar="OP", help="An op's name, FILE.py:NAME for your own, or a reference."),
    ] = None,
    example: options.Example = None,
    workloads: options.Workloads = None,
    markdown: Annotated[bool, Option("--markdown", help="The whole catalogue as a page.")] = False,
) -> None:
    """List the ops, or show one in full.

    For one op: its signature, C prototype, domain and error bound.
    """
    from orchestrator.reports import catalogue
    from orchestrator.suite import load_op

    if markdown and name:
        raise UsageError("--markdown prints every op; leave out OP")
    if name:
        print(catalogue.details(load_op(name, example, workloads)))
    else:
        print(catalogue.page() if markdown else catalogue.listing())


def devices(
    address: Annotated[
        str | None,
        Option(metavar="ADDR", help="Ask this Ray cluster (RAY_ADDRESS too), not this machine."),
    ] = None,
    no_ray: options.NoRay = False,
    as_json: Annotated[bool, Option("--json", help="One JSON object per node.")] = False,
) -> None:
    """What each node has, and what to install for the rest."""
    from orchestrator.pools.opening import open_pool

    clustered = address or os.environ.get("RAY_ADDRESS")
    with open_pool(address, no_ray or not clustered) as pool:
        from orchestrator.run.inventory import print_inventory, take_inventory

        print_inventory(take_inventory(pool), as_json)


def schema() -> None:
    """Print the JSON Schema of suite files, for editors."""
    from orchestrator.suite.schema import schema_text

    print(schema_text(), end="")
