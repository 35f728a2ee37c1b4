"""`orchestrate ops`: the catalogue, or all that a kernel's author must know about one op."""

from typing import Annotated

from typer import Argument, Option

from orchestrator.errors import UsageError


def ops(
    name: Annotated[
        str | None, Argument(metavar="OP", help="An op's name, or FILE.py:NAME for your own.")
    ] = None,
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
        print(catalogue.details(load_op(name)))
    else:
        print(catalogue.page() if markdown else catalogue.listing())
