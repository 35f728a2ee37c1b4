"""The dashboard, drawn at several sizes."""

import io

import pytest
from rich.cells import cell_len
from rich.console import Console

from orchestrator.events import WorkerChanged
from orchestrator.reports.dashboard import Dashboard
from orchestrator.reports.statuses import STATUS_STYLES
from orchestrator.reports.tally import Tally
from tests.orchestrator.reports.streams import Stream, device, with_markup_everywhere
from workers.model.dtypes import DTYPES


def draw(stream, width, height, encoding="utf-8"):
    file = io.TextIOWrapper(io.BytesIO(), encoding=encoding)
    console = Console(file=file, width=width, height=height, color_system=None)
    dashboard = Dashboard(console, Tally())
    stream.play(dashboard)
    console.print(dashboard)
    file.seek(0)
    return file.read()


def half_done(ops, workers, backends=("c",)):
    stream = Stream()
    for backend in backends:
        for op in range(ops):
            for dtype in ("float16", "float32", "float64"):
                target = stream.target(f"op{op}-{backend}", 10, dtype, backend=backend)
                if op <= ops // 2:
                    stream.results(target, ["fail" if op == 1 else "pass"] * 10)
    for index in range(workers):
        stream.events.append(WorkerChanged(device(index=index), "busy", "op3-c float32"))
    return stream


@pytest.mark.parametrize(("width", "height"), [(80, 24), (200, 50)])
@pytest.mark.parametrize(("ops", "workers"), [(5, 2), (80, 16), (500, 1000)])
def test_every_part_fits_the_screen(width, height, ops, workers):
    screen = draw(half_done(ops, workers, ("c", "opencl", "torch")), width, height)
    lines = screen.splitlines()
    assert len(lines) <= height and max(map(cell_len, lines)) <= width
    for part in (f"/{ops * 90:,}", " c ", "opencl", "torch", "op3-c float32", "op1-torch"):
        assert part in screen
    assert "✗" in screen.partition("opencl")[2].partition("Workers")[0]


@pytest.mark.parametrize(("width", "height"), [(1, 1), (20, 5), (40, 10), (300, 3)])
def test_a_tiny_terminal_is_never_overrun(width, height):
    lines = draw(half_done(80, 16), width, height).splitlines()
    assert len(lines) <= height and max(map(cell_len, lines)) <= width


def test_a_wide_terminal_names_every_op():
    screen = draw(half_done(80, 2), 200, 50)
    assert all(f" op{op} " in screen for op in range(80))


def test_500_ops_use_the_rows_that_are_there():
    lines = draw(half_done(500, 2), 120, 36).splitlines()
    marks = "".join(line.removeprefix("  f32") for line in lines if line.startswith("  f32"))
    assert (marks.count("✗"), marks.count("✓"), marks.count("·")) == (1, 250, 249)


def test_the_largest_back_end_keeps_its_grid_at_80_by_24():
    stream = Stream()
    for op in range(140):
        for dtype in DTYPES:
            stream.target(f"op{op}-c", 10, dtype, backend="c")
    for backend in ("opencl", "cuda", "triton"):
        stream.target(f"op0-{backend}", 10, slot="", backend=backend)
    labels = [line.split()[0] for line in draw(stream, 80, 24).splitlines()[5:14]]
    assert labels == ["f16", "bf16", "f32", "f64", "f8", "int", "opencl", "cuda", "triton"]


def test_a_terminal_without_unicode_gets_ascii():
    assert "X 30 fail" in draw(half_done(5, 2), 80, 24, "ascii")


def test_statuses_differ_without_colour():
    assert len({look.mark for look in STATUS_STYLES.values()}) == len(STATUS_STYLES)
    assert len({look.ascii_mark for look in STATUS_STYLES.values()}) == len(STATUS_STYLES)


def test_names_stay_text():
    screen = draw(with_markup_everywhere(), 200, 50)
    assert "[bold]<img" in screen
    assert all(character.isprintable() for character in screen.replace("\n", ""))
