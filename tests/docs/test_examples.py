"""Each example passes as it is written."""

import re
import shutil
import subprocess

import pytest

from tests.support import REPOSITORY, need, run_suite

EXAMPLES = REPOSITORY / "examples"
NEEDS = {"triton_layer_norm": "triton", "definition": "torch"}
NAMES = [
    pytest.param(folder.name, marks=[pytest.mark.extras] if folder.name in NEEDS else [])
    for folder in sorted(EXAMPLES.glob("*/"))
]


@pytest.mark.parametrize("name", NAMES)
def test_example_passes(tmp_path, name):
    if name in NEEDS:
        need(NEEDS[name])
    folder = shutil.copytree(EXAMPLES / name, tmp_path / name)
    for command in re.findall(r"^#\s+(cc .*)", (folder / "suite.toml").read_text(), re.MULTILINE):
        subprocess.run(command.split(), cwd=folder, check=True)
    finished = run_suite(folder, "suite.toml", "--effort", "quick", "-j", "1")
    if finished.statuses == {"skip"} and finished.results[0]["message"].startswith("requires "):
        pytest.skip(finished.results[0]["message"])
    assert finished.status == 0, finished.text
    assert len(finished.with_status("pass")) > 0.9 * len(finished.results)
    assert [each for each in finished.not_passed if "interpret" not in each[1]] == []
