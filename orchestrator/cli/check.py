"""`orchestrate check`: `run`, on a suite that it writes from a reference and its candidates."""

import inspect
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from orchestrator.cli import options
from orchestrator.cli.run import run
from orchestrator.errors import ExitStatus

_NOT_FOR_CHECK = ("suites", "backends", "dtypes")


def check(
    reference: Annotated[
        str,
        Argument(
            metavar="REFERENCE",
            help="FILE.py:NAME, a KernelBench problem, or a definition's JSON.",
        ),
    ],
    candidates: Annotated[
        list[str] | None,
        Argument(metavar="[CANDIDATE]...", help="FILE, FILE:NAME, or a folder of files."),
    ] = None,
    example: options.Example = None,
    workloads: options.Workloads = None,
    dtypes: Annotated[
        options.Texts,
        options.repeatable("--dtype", "DTYPE", "Cast the example's floats to this dtype."),
    ] = None,
    backend: Annotated[
        str | None, Option("--backend", metavar="BACKEND", help="By default, by the source.")
    ] = None,
    where: Annotated[
        options.Texts,
        options.repeatable("--where", "CONDITION", "What the kernel needs, such as 'k % 64 == 0'."),
    ] = None,
    backward: Annotated[
        bool | None,
        Option(help="Check gradients.  [default: if the candidate defines a backward]"),
    ] = None,
    write_suite: Annotated[
        Path | None, options.file_option("--write-suite", "Save the suite that is run.")
    ] = None,
    **flags: Any,
) -> None:
    """Judge kernels against a PyTorch or NumPy reference, with no suite file.

    With no candidate, find out whether the problem can tell right from wrong.
    """
    from orchestrator.suite.writing import CheckRequest, save_suite

    directions = None if backward is None else ["forward", "backward"][: 1 + backward]
    names = [name for each in dtypes or () for name in each.split(",") if name.strip()]
    keys = {"dtypes": names, "backend": backend, "where": where, "directions": directions}
    request = CheckRequest(reference, candidates or [], example, keys, workloads)
    suite, kernels = save_suite(request, write_suite, flags["store"])
    flags["no_ray"] = flags["no_ray"] or not flags["address"]
    try:
        run([str(suite)], **flags)
    except Exit as ended:
        if candidates or ended.exit_code not in (ExitStatus.OK, ExitStatus.INCOMPLETE):
            raise
        from orchestrator.reports.sensitivity import print_sensitivity

        tells_apart = print_sensitivity(kernels[0], flags["seed"] or 0)
        raise Exit(ended.exit_code if tells_apart else ExitStatus.FAILED) from None


def _with_flags_of_run(function: Any) -> None:
    own = list(inspect.signature(function).parameters.values())[:-1]
    shared = [p for p in inspect.signature(run).parameters.values() if p.name not in _NOT_FOR_CHECK]
    function.__signature__ = inspect.Signature([*own, *shared])
    function.__annotations__ = {each.name: each.annotation for each in (*own, *shared)}


_with_flags_of_run(check)
