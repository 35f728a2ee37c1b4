"""The `orchestrate` command, which turns flags into a request and attaches the reports.

Each command imports what it needs only when it is called, so that `--help` is fast.
"""

import io
import os
import signal
import sys
from collections.abc import Callable
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from orchestrator.cli import information, init, run, stored_runs, timing
from orchestrator.errors import ExitStatus, OrchestrateError
from orchestrator.reports.text import printable
from workers import __version__
from workers.model.result import MachineError

COMMANDS: tuple[Callable[..., None], ...] = (
    *(run.run, information.list_cases),
    *(stored_runs.repro, stored_runs.report, stored_runs.diff, stored_runs.history),
    *(timing.bench, timing.tune, information.ops, information.devices),
    *(init.init, stored_runs.prune, information.schema),
)
"""In the order of `--help`."""
BROKEN_PIPE = 128 + signal.SIGPIPE


class _Commands(TyperGroup):
    def invoke(self, ctx: Any) -> None:
        try:
            try:
                super().invoke(ctx)
            finally:
                sys.stdout.flush()
        except BrokenPipeError:
            # Typer would exit with 1, which here means that a kernel failed.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            raise typer.Exit(BROKEN_PIPE) from None


app = typer.Typer(
    cls=_Commands,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # Plain help: loading rich would double the time that it takes.
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog="Exit status: 0 all is as expected, 1 a kernel failed, 2 a wrong command line or "
    "suite, 3 the run is incomplete, 130 interrupted.",
)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"orchestrate {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Build, launch and judge compute kernels on all your hardware."""


for _command in COMMANDS:
    _class = run.RunCommand if _command in (run.run, timing.tune) else None
    app.command(_command.__name__.removesuffix("_cases"), cls=_class)(_command)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Not every terminal takes UTF-8.
    try:
        app(prog_name="orchestrate")
    except OrchestrateError as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        sys.exit(error.status)
    except MachineError as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        sys.exit(ExitStatus.INCOMPLETE)
    except KeyboardInterrupt:
        sys.exit(ExitStatus.INTERRUPTED)
