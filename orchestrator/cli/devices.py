"""`orchestrate devices`: what each node has, and what to install for the rest."""

import os
from typing import Annotated

from typer import Option

from orchestrator.cli import options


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
