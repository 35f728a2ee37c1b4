"""The pages agree with the product: generated files, links, suites and kernels."""

import json
import re
import tomllib

import jsonschema
import pytest

from orchestrator.reports import catalogue
from orchestrator.suite import load_suites
from orchestrator.suite.format import KernelTable, SuiteFile
from orchestrator.suite.schema import schema_text
from tests.docs.markdown import PAGES, all_blocks, blocks, prose
from tests.support import REPOSITORY, run_suite, write_files
from workers.cases.edits import EDITS
from workers.cases.profiles import PROFILES
from workers.model.dtypes import DTYPES

DOCS = REPOSITORY / "docs"


def test_the_generated_files_are_current():
    assert (DOCS / "ops.md").read_text() == catalogue.page() + "\n", "run `make docs`"
    assert (DOCS / "suite.schema.json").read_text() == schema_text(), "run `make docs`"


def test_every_key_dtype_and_profile_is_documented():
    words = set(re.findall(r"(?:`|^|\[)(\w+)", (DOCS / "suites.md").read_text(), re.MULTILINE))
    names = {*KernelTable.__struct_fields__, *SuiteFile.__struct_fields__, *DTYPES, *PROFILES}
    names |= EDITS.keys()
    assert names - words == set()


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(REPOSITORY)))
def test_links_lead_somewhere(page):
    text = re.sub(r"`[^`]*`", "", prose(page))
    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text)
    assert len(links) == text.count("](") - text.count("](http")
    for path, anchor in links:
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_every_suite_in_the_pages_fits_the_schema():
    validator = jsonschema.Draft7Validator(json.loads(schema_text()))
    tables = {block.place: tomllib.loads(block.text) for block in all_blocks("toml")}
    suites = {place: table for place, table in tables.items() if "kernel" in table}
    assert len(tables) == sum(page.read_text().count("```toml") for page in PAGES)
    assert len(suites) == sum("[[kernel]]" in block.text for block in all_blocks("toml")) > 0
    assert [place for place, suite in suites.items() if not validator.is_valid(suite)] == []


def block_with(page, language, text):
    (found,) = (block.text for block in blocks(DOCS / page, language) if text in block.text)
    return found


@pytest.mark.parametrize("page", ["suites.md", "kernels.md"])
def test_the_suites_of_the_reference_pages_load(tmp_path, page):
    own_op = block_with("kernels.md", "python", "@orchestrator.op")
    suites = list(blocks(DOCS / page, "toml"))
    assert suites
    for block in suites:
        named = re.findall(r'"([\w/]+\.(?:c|cpp|cu|a|so|py|toml))"', block.text)
        suite = f'{block.text}\n[[kernel]]\nop = "exp"\nentry = "numpy:exp"'
        files = {"s.toml": suite, "my_ops.py": own_op, "include/any.h": ""}
        write_files(tmp_path, dict.fromkeys(named, "") | files)
        assert load_suites([tmp_path / "s.toml"])


def test_the_kernels_of_the_reference_pages_pass(tmp_path):
    with_goldens = block_with("suites.md", "toml", "goldens").split("\n\n")[0]
    files = {
        "relu6.c": block_with("kernels.md", "c", "relu6"),
        "rms_norm.py": block_with("kernels.md", "python", "def rms_norm"),
        "checks.py": block_with("suites.md", "python", "rows_sum_to_one"),
        "s.toml": f"{with_goldens}\n{block_with('kernels.md', 'toml', 'scipy')}"
        'checks = ["checks.py:rows_sum_to_one"]',
    }
    write_files(tmp_path, files)
    finished = run_suite(tmp_path, "s.toml", "--effort", "quick", "-j", "1")
    assert (finished.status, finished.not_passed) == (0, []), finished.text
    passed = {result["op"] for result in finished.with_status("pass")}
    assert passed == {"relu6", "rms_norm", "softmax"}


def test_every_block_of_code_is_found():
    for page in PAGES:
        assert not re.search(r"^ *```", prose(page), re.MULTILINE), page


def test_every_file_that_the_pages_name_exists():
    text = "\n".join(page.read_text() for page in PAGES)
    paths = set(re.findall(r"`((?:orchestrator|workers|tests|benchmarks)/[\w/.]*)`", text))
    assert len(paths) > 50
    assert [path for path in paths if not (REPOSITORY / path).exists()] == []
