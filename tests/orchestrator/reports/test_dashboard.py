"""The dashboard, drawn at several sizes."""

import io
import re
from itertools import product

import pytest
from rich.cells import cell_len
from rich.console import Console

from orchestrator.events import WorkerChanged
from orchestrator.reports.dashboard import Dashboard
from orchestrator.reports.statuses import STATUS_STYLES
from orchestrator.reports.tally import Tally
from tests.orchestrator.reports.streams import Stream, device, with_markup_everywhere
from workers.ops import family_names


def draw(stream, width, height, encoding="utf-8"):
    file = io.TextIOWrapper(io.BytesIO(), encoding=encoding)
    console = Console(file=file, width=width, height=height, color_system=None)
    dashboard = Dashboard(console, Tally())
    stream.play(dashboard)
    console.print(dashboard)
    file.seek(0)
    return file.read()


SIZES = [(80, 24), (120, 36), (200, 60)]
BACKENDS = ("c", "opencl", "cuda", "triton")
FAMILIES = """activations arithmetic attention casts comparisons convolution cvm maths matmul
    movement normal_diag_sample norms pointwise_losses poisson pooling products rectifiers
    reductions rope row_losses samplers selections softmax""".split()  # noqa: SIM905
OPS = {
    op: family
    for family in FAMILIES
    for op in [op for op, its in family_names().items() if its == family][:18]
}
"""About as many ops as the largest of the terminals has room for."""


def catalogue(failing=(), models=("H100",), workers=2, done=70):
    """A run of many ops, in which `done` of them have finished and `softmax-cuda` is running."""
    stream = Stream()
    for at, op in enumerate(OPS):
        for backend, model in product(BACKENDS[: 4 if op in ("gelu", "softmax") else 1], models):
            target = stream.target(f"{op}-{backend}", 4, "bfloat16", model, backend)
            fails = target.kernel in failing and model == models[-1]
            if at < done:
                stream.results(target, ["pass", "fail" if fails else "pass"] * 2)
            if target.kernel == "softmax-cuda":
                stream.events += [
                    WorkerChanged(device(model, index, model), "busy", target.label, target)
                    for index in range(workers)
                ]
    return stream


def line_with(text, screen):
    return next(line for line in screen.splitlines() if text in line)


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("encoding", ["utf-8", "ascii"])
def test_what_runs_and_what_fails_are_named(size, encoding):
    stream = catalogue(["gelu-cuda"], ("A100", "H100", "NVIDIA L4"), workers=300)
    screen = draw(stream, *size, encoding)
    top, grid, workers, failures = re.split(r". (?:Ops|Workers|Failures) ", screen)
    assert f"1 of {len(OPS) + 6} kernels FAILING" in top.splitlines()[0]
    assert re.findall(r"[✗X] \d+", grid) in (["✗ 2"], ["X 2"])
    assert re.search(
        r"[✗X] 2 +300/300 busy .* softmax-cuda/bfloat16 x300", line_with("L4", workers)
    )
    assert re.search(r"gelu-cuda .*bf16 .*L4.*3 of 17 elements", failures, re.DOTALL)
    assert "H100" not in failures


@pytest.mark.parametrize("size", SIZES)
def test_the_catalogue_fills_the_screen_family_by_family(size):
    screen = draw(catalogue(), *size)
    assert "no failures" in screen and size[1] - len(screen.splitlines()) <= 6
    assert all(family.replace("_", " ")[:10] in screen for family in OPS.values())


def test_a_family_names_its_ops_but_not_those_that_passed():
    screen = draw(catalogue(["gelu-c"]), 120, 36)
    assert line_with("activations", screen).split()[-3:] == ["9/9", "✗", "gelu"]
    assert line_with("  softmax  ", screen).split()[-4:] == ["0/2", "●", "softmax", "log_softmax"]


def test_a_large_terminal_has_a_row_for_every_kernel():
    screen = draw(catalogue(), 200, 60)
    assert all(f" {op}-c " in screen for op in OPS)


def test_a_small_run_has_a_row_for_each_kernel_and_model_and_a_column_for_each_dtype():
    stream = Stream()
    stream.kernel("relu6-c", ["pass"], dtype="float16")
    stream.kernel("relu6-c", ["pass"], dtype="float16", slot="L4")
    stream.kernel("relu6-c", ["crash"], slot="L4")
    stream.kernel("mine-c", ["pass"])
    assert [" ".join(line.split()) for line in draw(stream, 80, 24).splitlines()[4:8]] == [
        "f16 f32",
        "your ops mine-c on H100 ✓ 1",
        "rectifiers relu6-c on H100 ✓ 1",
        "relu6-c on L4 ✓ 1 ! 1",
    ]


@pytest.mark.parametrize("size", SIZES)
def test_progress_and_the_first_failure_move_no_row(size):
    def places(stream):
        lines = draw(stream, *size).splitlines()
        words = "activations", "rectifiers", "Workers", "Failures"
        return [(at, line.find(w)) for w in words for at, line in enumerate(lines) if w in line]

    assert places(catalogue(done=0)) == places(catalogue(["gelu-c"], done=len(OPS)))


@pytest.mark.parametrize("size", SIZES)
def test_each_of_many_failing_kernels_is_named_or_counted(size):
    screen = draw(catalogue({f"{op}-c" for op in OPS}, done=len(OPS)), *size)
    failures = screen.partition("Failures")[2]
    more = sum(map(int, re.findall(r"\+(\d+)", failures)))
    assert failures.count("✗") + more == len(OPS) and failures.count("3 of 17") >= 5
    assert "activations" in screen and len(screen.splitlines()) == size[1]


@pytest.mark.parametrize("size", [(1, 1), (20, 5), (40, 10), (300, 3), (12, 70)])
def test_a_tiny_terminal_is_never_overrun(size):
    lines = draw(catalogue(["gelu-c", "add-c"], ("A", "B")), *size).splitlines()
    assert len(lines) <= size[1] and max(map(cell_len, lines)) <= size[0]


@pytest.mark.parametrize("models", [("H100",), ("A100", "H100")])
def test_a_list_of_failures_names_models_only_if_there_are_several(models):
    failing = ["gelu-cuda", "gelu-c", "gelu-opencl", "gelu-triton", "relu-c"]
    screen = draw(catalogue(failing, models), 80, 24)
    assert ("H100" in line_with("gelu-cuda", screen)) == (len(models) > 1)


def test_the_plan_and_the_end_are_drawn_without_waiting_for_a_frame(monkeypatch):
    monkeypatch.setattr("orchestrator.reports.dashboard.FRAMES_PER_SECOND", 1)
    monkeypatch.setenv("TERM", "xterm")
    console = Console(file=io.StringIO(), width=80, height=24, force_terminal=True)
    dashboard, stream = Dashboard(console, Tally()), Stream()
    stream.kernel("relu-c", ["fail"])
    started, planned, *rest = stream.end().events
    with dashboard.shown():
        for events, words in (((started, planned), "rectifiers"), (rest, "FAILING")):
            assert words not in console.file.getvalue()
            for event in events:
                dashboard.handle(event)
            assert words in console.file.getvalue()


def test_statuses_differ_without_colour():
    assert len({look.mark for look in STATUS_STYLES.values()}) == len(STATUS_STYLES)
    assert len({look.ascii_mark for look in STATUS_STYLES.values()}) == len(STATUS_STYLES)


def test_names_stay_text():
    screen = draw(with_markup_everywhere(), 200, 50)
    assert "[bold]<img" in screen
    assert all(character.isprintable() for character in screen.replace("\n", ""))
