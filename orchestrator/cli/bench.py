"""`orchestrate bench`: its flags, and the reports that listen to it."""

from typer import Exit

from orchestrator.cli import options, pool_options, timing_options


def bench(
    suites: options.Suites,
    address: pool_options.Address = None,
    no_ray: pool_options.NoRay = False,
    workers: pool_options.Workers = None,
    patterns: options.Patterns = None,
    ops: options.Ops = None,
    backends: options.Backends = None,
    dtypes: options.Dtypes = None,
    shapes: timing_options.Shapes = None,
    seconds: timing_options.RoundTime = None,
    tuned: timing_options.Tuned = None,
    seed: options.Seed = 0,
    effort: options.EffortOption = "standard",
    require: pool_options.Require = None,
    wait: pool_options.Wait = 0.0,
    store: options.StoreOption = options.DEFAULT_STORE,
    jsonl: options.Jsonl = None,
    junit: options.Junit = None,
    html: options.Html = None,
    markdown: options.Markdown = None,
) -> None:
    """Time the kernels that pass, and compare the implementations of each op."""
    from orchestrator.pools.opening import open_pool
    from orchestrator.run.signals import stop_on_signals

    with stop_on_signals() as interrupted, open_pool(address, no_ray) as pool:
        from orchestrator.performance.bench import Bench
        from orchestrator.performance.request import TimingRequest, TimingScope
        from orchestrator.performance.tuned import Tuned
        from orchestrator.reports.files import open_file_reports
        from orchestrator.reports.previous import comparable_run
        from orchestrator.reports.terminal import open_terminal_report
        from orchestrator.run.request import Resources
        from orchestrator.run.requirements import Requirement
        from orchestrator.run.selection import Selection
        from orchestrator.store import Store

        selection = Selection.parse(patterns, ops, backends, dtypes)
        required = tuple(map(Requirement.parse, require or ()))
        request = TimingRequest(
            suites=tuple(suites),
            scope=TimingScope(selection=selection, shapes=tuple(shapes or ()), seconds=seconds),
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
