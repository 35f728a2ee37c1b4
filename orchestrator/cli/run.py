"""`orchestrate run`: its flags, and the reports that listen to it."""

import os
import re
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option
from typer.core import TyperCommand

from orchestrator.atomic import NEVER_OVERWRITTEN
from orchestrator.cli import options
from orchestrator.cli.options import file_option
from orchestrator.errors import ExitStatus, UsageError

if TYPE_CHECKING:
    from orchestrator.pools.base import Pool
    from orchestrator.run.request import RunRequest

_TAKE_A_RUN = ("--resume", "--failed")
_REPORT_FLAGS = ("--jsonl", "--junit", "--html", "--markdown", "--lcov")
_RUN_NAME = re.compile(r"\d[\d-]*|latest|.*\.sqlite")


class RunCommand(TyperCommand):
    """A command that starts a run."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if not {"-h", "--help"} & {*args}:
            _empty_old_reports(args)
        words = []  # `--resume` and `--failed` may go without a value, which Typer cannot declare.
        for word, following in zip(args, [*args[1:], ""], strict=False):
            bare = word in _TAKE_A_RUN and not _RUN_NAME.fullmatch(following)
            words.append(f"{word}=latest" if bare else word)
        return super().parse_args(ctx, words)


def _empty_old_reports(args: list[str]) -> None:
    """Before anything can go wrong, so that CI never publishes last night's report as today's."""
    for word, following in zip(args, [*args[1:], ""], strict=False):
        flag, equals, value = word.partition("=")
        path = Path(value if equals else following)
        if flag in _REPORT_FLAGS and path.suffix.lower() not in NEVER_OVERWRITTEN:
            with suppress(OSError):  # There is none, or opening it will say what is wrong.
                os.truncate(path, 0)


def run(
    suites: Annotated[
        list[str] | None,
        Argument(metavar="SUITE...", help="TOML files, or bundled suites' names such as `full`."),
    ] = None,
    address: options.Address = None,
    no_ray: options.NoRay = False,
    workers: options.Workers = None,
    patterns: options.Patterns = None,
    ops: options.Ops = None,
    backends: options.Backends = None,
    dtypes: options.Dtypes = None,
    shard: options.Shard = None,
    tier: options.TierOption = None,
    seed: Annotated[
        int | None,
        Option(metavar="N", min=0, max=options.MAX_SEED, help="The run's seed.  [default: 0]"),
    ] = None,
    effort: Annotated[
        options.Effort | None,
        Option(case_sensitive=False, help="How hard to hunt.  [default: standard]"),
    ] = None,
    spread: options.SpreadOption = None,
    require: options.Require = None,
    emulate: options.Emulate = None,
    sanitize: options.Sanitize = False,
    coverage: Annotated[
        bool, Option("--coverage", help="Report the kernels' lines that no case reached.")
    ] = False,
    wait: options.Wait = 0.0,
    store: options.StoreOption = options.DEFAULT_STORE,
    jsonl: options.Jsonl = None,
    junit: options.Junit = None,
    html: options.Html = None,
    markdown: options.Markdown = None,
    lcov: options.Lcov = None,
    resume: Annotated[
        str | None, Option(metavar="[RUN]", help="Finish an interrupted run: the latest, or RUN.")
    ] = None,
    failed: Annotated[
        str | None,
        Option(metavar="[RUN]", help="Run again what is still failing, or failed in RUN."),
    ] = None,
    baseline: Annotated[
        Path | None, file_option("--baseline", "Expect these known failures.")
    ] = None,
    write_baseline: Annotated[
        Path | None, file_option("--write-baseline", "Record this run's failures as known.")
    ] = None,
    tuned: options.Tuned = None,
    build_only: Annotated[bool, Option("--build-only", help="Build, and launch nothing.")] = False,
    fail_fast: Annotated[bool, Option("--fail-fast", help="Stop at the first failure.")] = False,
    strict: Annotated[
        bool,
        Option("--strict", help="Exit 3 if a kernel, dtype, mode or direction went unjudged."),
    ] = False,
    max_time: options.MaxTime = None,
    changed: Annotated[
        bool, Option("--changed", help="Only the builds that differ from their last pass.")
    ] = False,
    watch: Annotated[
        bool, Option("--watch", help="Stay, and run what has changed whenever a file is saved.")
    ] = False,
) -> None:
    """Build, launch and judge the cases of suites."""
    from orchestrator.pools.opening import open_pool

    if watch and (resume or failed):
        raise UsageError("--watch runs failures first by itself: leave out --resume and --failed")
    with open_pool(address, no_ray, warm=watch, head_start=True) as pool:
        from orchestrator.cli import watching
        from orchestrator.run.request import Requirement, Resources, RunRequest
        from orchestrator.run.selection import Selection
        from orchestrator.run.tuned import Tuned
        from orchestrator.suite.emulation import parse_emulate

        required = tuple(map(Requirement.parse, require or ()))
        request = RunRequest(
            suites=tuple(suites or ()),
            selection=Selection.parse(patterns, ops, backends, dtypes, shard, tier),
            seed=seed,
            effort=effort,
            resources=Resources(workers, spread, required, wait, max_time),
            store=store,
            resume=resume,
            failed=failed,
            baseline=baseline,
            write_baseline=write_baseline,
            tuned=Tuned.read(tuned) if tuned else None,
            build_only=build_only,
            fail_fast=fail_fast,
            changed=changed or watch,
            strict=strict,
            emulate=parse_emulate(emulate),
            sanitize=sanitize,
            coverage=coverage or lcov is not None,
        )

        once = partial(_run_once, request, pool, (jsonl, junit, html, markdown, lcov))
        status = watching.watch(once) if watch else once(None)
    raise Exit(status)


def _run_once(
    request: "RunRequest", pool: "Pool", reports: tuple[Path | None, ...], read: set[Path] | None
) -> ExitStatus:
    """Adds the files on which the run depends to `read`."""
    from orchestrator.cli.signals import stop_on_signals
    from orchestrator.reports.files import open_file_reports
    from orchestrator.reports.terminal import open_terminal_report, print_inference
    from orchestrator.run.execute import Run

    jsonl, junit, html, markdown, lcov = reports
    prepared = Run(request, read)
    previous = prepared.comparable() if html or markdown else None
    with open_file_reports(jsonl, junit, html, markdown, previous, lcov) as files:
        if prepared.repeated and not prepared.builds:
            print(f"Nothing failed in run {prepared.repeated.name}, so nothing is run again.")
            return ExitStatus.OK
        print_inference(build.matrix.op for build in prepared.builds)
        with stop_on_signals() as interrupted, open_terminal_report() as terminal:
            ended = prepared.execute(pool, [*files, terminal], interrupted)
    if read is not None:
        read.update(prepared.outside_files())
    return ended.status
