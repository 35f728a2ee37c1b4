"""The `orchestrate` command, which turns flags into a request and attaches the reports.

Each command imports what it needs only when it is called, so that `--help` is fast.
"""

import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from orchestrator.cli import check, information, init, run, stored_runs, timing
from orchestrator.cli.streams import guard_streams
from orchestrator.errors import ExitStatus, OrchestrateError
from orchestrator.reports.text import printable
from workers import __version__
from workers.model.result import MachineError

COMMANDS: tuple[Callable[..., None], ...] = (
    *(run.run, check.check, information.list_cases),
    *(stored_runs.repro, stored_runs.report, stored_runs.diff, stored_runs.history),
    *(timing.bench, timing.tune, information.ops, information.devices),
    *(init.init, stored_runs.prune, information.schema),
)
"""In the order of `--help`."""
TRACEBACK_VARIABLE = "ORCHESTRATE_TRACEBACK"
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
    _class = (
        run.RunCommand if _command in (run.run, check.check, timing.bench, timing.tune) else None
    )
    app.command(_command.__name__.removesuffix("_cases"), cls=_class)(_command)


def main() -> None:
    lost_output = guard_streams()
    status = _invoke()
    with suppress(BrokenPipeError):
        sys.stdout.flush()
    if error := lost_output():
        _complain(
            f"standard output was lost: {error.strerror}. `orchestrate report` shows a run again"
        )
        status = status or ExitStatus.INCOMPLETE
    sys.exit(status)


def _invoke() -> int | str | None:
    """Returns the exit status. Python's own for an exception is 1, which means a wrong kernel."""
    try:
        app(prog_name="orchestrate")
    except SystemExit as ended:
        return ended.code
    except KeyboardInterrupt:
        return ExitStatus.INTERRUPTED
    except OrchestrateError as error:
        _complain(str(error))
        return error.status
    except Exception as error:
        if os.environ.get(TRACEBACK_VARIABLE):
            raise
        text = f"{error!r} in orchestrate itself; {TRACEBACK_VARIABLE}=1 shows where"
        _complain(str(error) if isinstance(error, MachineError | OSError) else text)
        return ExitStatus.INCOMPLETE
    return ExitStatus.OK


def _complain(text: str) -> None:
    with suppress(BrokenPipeError):
        print(f"error: {printable(text)}", file=sys.stderr)
