"""The HTML report in a real browser, from a local file."""

import shutil

import pytest

from orchestrator.errors import ExitStatus
from orchestrator.store import Store
from tests.orchestrator.reports.streams import MARKUP, Stream, with_markup_everywhere

pytestmark = pytest.mark.extras

OFFLINE = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND",
]


@pytest.fixture(scope="module")
def browser():
    api = pytest.importorskip("playwright.sync_api")
    chromium = shutil.which("chromium") or pytest.skip("chromium is not on PATH")
    with api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=OFFLINE)


@pytest.fixture
def show(browser, tmp_path):
    """Opens a run's page. The page must log no error, open no dialog and load nothing else."""
    path, trouble = tmp_path / "report.html", []

    def open_page(stream, previous=None, **options):
        stream.write(path, previous)
        page = browser.new_page(**options)
        page.set_default_timeout(120_000)
        for event in ("pageerror", "console", "dialog"):
            page.on(event, trouble.append)
        page.on("request", lambda request: request.url == path.as_uri() or trouble.append(request))
        page.goto(path.as_uri())
        return page

    yield open_page
    for context in browser.contexts:
        context.close()
    assert trouble == []


def nightly(sum_on_h100):
    stream = Stream()
    for model in ("H100", "A100"):
        for dtype in ("float16", "float32"):
            stream.kernel("relu6-cuda", ["pass"] * 3, dtype=dtype, slot=model)
        stream.kernel("sum-cuda", sum_on_h100 if model == "H100" else ["pass"] * 3, slot=model)
    return stream


def visible(page, selector):
    return [
        " ".join(text.split()) for text in page.locator(f"{selector}:visible").all_inner_texts()
    ]


def test_the_page_shows_the_grid_the_failure_and_the_change(show, tmp_path):
    nightly(["pass"] * 3).end(ExitStatus.OK).store(tmp_path)
    page = show(nightly(["pass", "fail", "fail"]).end(), Store(tmp_path).open())
    assert visible(page, "#grid tr[data-kernel]") == [
        "relu6-cuda H100 ✓ 3 ✓ 3 25%",
        "relu6-cuda A100 ✓ 3 ✓ 3 25%",
        "sum-cuda H100 ✗ 2/3 25% fails only here broke",
        "sum-cuda A100 ✓ 3 25%",
    ]
    assert "2 broke" in page.inner_text("#change h2")
    assert "................X" in page.inner_text("#failures details")
    assert visible(page, "#cases tbody tr")[0].startswith("fail (broke) sum-cuda/float32/2 H100")


def test_filters_narrow_the_grid_the_failures_and_the_cases(show):
    page = show(nightly(["pass", "fail", "fail"]).end())
    page.select_option("#status", label="failing")
    assert page.inner_text("#matched") == "2 of 18 cases"
    assert len(visible(page, "#grid tr[data-kernel]")) == 1
    page.select_option("#status", "")
    page.fill("#text", "RELU6")
    assert page.inner_text("#matched") == "12 of 18 cases"
    assert visible(page, "#failures details") == []
    page.click("tr[data-model=A100] [data-dtype=float16]")
    assert page.inner_text("#matched") == "3 of 18 cases"
    page.click("text=Clear")
    page.wait_for_selector("text=18 of 18 cases")


def test_100000_cases_are_searched_without_being_drawn(show):
    stream = Stream()
    for number in range(500):
        stream.kernel(f"op{number}-c", ["fail" if number % 100 == 0 else "pass"] * 200)
    page = show(stream.end())
    assert page.inner_text("#matched") == "100,000 of 100,000 cases"
    assert page.locator("*").count() < 10_000
    page.click("#more")
    assert page.locator("#cases tbody tr").count() == 400
    page.fill("#text", "op499-c/float32/200")
    assert page.inner_text("#matched") == "1 of 100,000 cases"


def test_names_and_output_stay_text(show):
    page = show(with_markup_everywhere())
    assert page.locator("img").count() == 0
    for place in ("#failures summary", "#grid tbody", "#cases tbody", "#timings"):
        assert MARKUP in page.inner_text(place)
    page.click(".tile.fail")
    assert page.inner_text("#matched") == "2 of 4 cases"


def test_without_scripts_the_grid_and_the_failures_are_still_there(show):
    page = show(nightly(["fail"] * 3).end(), java_script_enabled=False)
    assert len(visible(page, "#grid tr[data-kernel]")) == 4
    assert "orchestrate repro" in page.inner_text("#failures")
