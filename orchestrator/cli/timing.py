"""`orchestrate bench` and `orchestrate tune`: their flags, and the reports that listen to them."""

from typing import Annotated

from typer import Argument, Exit, Option

from orchestrator.cli import options
from orchestrator.errors import UsageError


def bench(
    suites: options.Suites,
    address: options.Address = None,
    no_ray: options.NoRay = False,
    workers: options.Workers = None,
    patterns: options.Patterns = None,
    ops: options.Ops = None,
    backends: options.Backends = None,
    dtypes: options.Dtypes = None,
    shapes: options.Shapes = None,
    seconds: options.RoundTime = None,
    cache: options.Cache = None,
    tuned: options.Tuned = None,
    seed: options.Seed = 0,
    effort: options.EffortOption = "standard",
    require: options.Require = None,
    wait: options.Wait = 0.0,
    store: options.StoreOption = options.DEFAULT_STORE,
    jsonl: options.Jsonl = None,
    junit: options.Junit = None,
    html: options.Html = None,
    markdown: options.Markdown = None,
) -> None:
    """Time the kernels that pass, and compare the implementations of each op."""
    from orchestrator.cli.signals import stop_on_signals
    from orchestrator.pools.opening import open_pool

    with stop_on_signals() as interrupted, open_pool(address, no_ray) as pool:
        from orchestrator.performance.bench import Bench
        from orchestrator.performance.request import TimingRequest, TimingScope
        from orchestrator.reports.files import open_file_reports
        from orchestrator.reports.terminal import open_terminal_report
        from orchestrator.run.request import Requirement, Resources
        from orchestrator.run.selection import Selection
        from orchestrator.run.tuned import Tuned
        from orchestrator.store import Store
        from orchestrator.store.previous import comparable_run

        selection = Selection.parse(patterns, ops, backends, dtypes)
        required = tuple(map(Requirement.parse, require or ()))
        request = TimingRequest(
            suites=tuple(suites),
            scope=TimingScope(
                selection=selection, shapes=tuple(shapes or ()), seconds=seconds, cache=cache
            ),
            seed=seed,
            effort=effort,
            resources=Resources(workers, require=required, wait=wait),
            store=store,
        )
        prepared = Bench(request, Tuned.read(tuned) if tuned else None)
        previous = comparable_run(Store(store), "bench", suites, selection)
        with (
            open_file_reports(jsonl, junit, html, markdown, previous) as files,
            open_terminal_report() as terminal,
        ):
            ended = prepared.execute(pool, [*files, terminal], interrupted)
    raise Exit(ended.status)


def tune(
    suites: Annotated[
        list[str] | None,
        Argument(metavar="SUITE...", help="TOML files, or bundled suites' names such as `tune`."),
    ] = None,
    address: options.Address = None,
    no_ray: options.NoRay = False,
    workers: options.Workers = None,
    patterns: options.Patterns = None,
    ops: options.Ops = None,
    backends: options.Backends = None,
    dtypes: options.Dtypes = None,
    shapes: options.Shapes = None,
    seconds: options.RoundTime = None,
    cache: options.Cache = None,
    budget: Annotated[
        int | None,
        Option(metavar="N", min=1, help="Try at most N configurations of each kernel and dtype."),
    ] = None,
    output: Annotated[
        str | None,
        Option("-o", "--output", metavar="FILE", help="Where winners go.  [default: tuned.json]"),
    ] = None,
    seed: Annotated[
        int | None,
        Option(metavar="N", min=0, max=options.MAX_SEED, help="Of data and search.  [default: 0]"),
    ] = None,
    effort: Annotated[
        options.Effort | None,
        Option(case_sensitive=False, help="How hard to check a winner.  [default: standard]"),
    ] = None,
    require: options.Require = None,
    wait: options.Wait = 0.0,
    store: options.StoreOption = options.DEFAULT_STORE,
    jsonl: options.Jsonl = None,
    html: options.Html = None,
    markdown: options.Markdown = None,
    resume: Annotated[
        str | None,
        Option(metavar="[RUN]", help="Finish an interrupted search: the latest, or RUN."),
    ] = None,
    max_time: options.MaxTime = None,
) -> None:
    """Search kernels' `tune` parameters for the fastest configuration that passes every case."""
    from orchestrator.cli.signals import stop_on_signals
    from orchestrator.pools.opening import open_pool

    if not suites and not resume:
        raise UsageError("name a suite to tune, or finish the last search with --resume")
    with stop_on_signals() as interrupted, open_pool(address, no_ray) as pool:
        from orchestrator.performance.request import TimingRequest, TimingScope
        from orchestrator.performance.tune import Tune
        from orchestrator.reports.files import open_file_reports
        from orchestrator.reports.terminal import open_terminal_report
        from orchestrator.run.request import Requirement, Resources
        from orchestrator.run.selection import Selection

        selection = Selection.parse(patterns, ops, backends, dtypes)
        required = tuple(map(Requirement.parse, require or ()))
        request = TimingRequest(
            suites=tuple(suites or ()),
            scope=TimingScope(
                selection=selection,
                shapes=tuple(shapes or ()),
                seconds=seconds,
                budget=budget,
                output=output,
                cache=cache,
            ),
            seed=seed,
            effort=effort,
            resources=Resources(workers, require=required, wait=wait, max_time=max_time),
            store=store,
        )
        prepared = Tune(request, resume)
        with (
            open_file_reports(jsonl, html=html, markdown=markdown) as files,
            open_terminal_report() as terminal,
        ):
            ended = prepared.execute(pool, [*files, terminal], interrupted)
    raise Exit(ended.status)
