"""The product away from its checkout. `.ci/try-wheel` installs the wheel in a new environment."""

import os
import subprocess
import sys
import zipfile

import pytest

from tests.support import REPOSITORY, orchestrate, run_suite, write_files

QUICKLY = ("--effort", "quick", "--dtype", "float32", "-j", "1")


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """The wheel, unpacked."""
    folder = tmp_path_factory.mktemp("wheel")
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder]
    subprocess.run(build, cwd=REPOSITORY, check=True, capture_output=True)
    with zipfile.ZipFile(next(folder.glob("kernel_orchestrate-*.whl"))) as wheel:
        wheel.extractall(folder / "site é")
    return folder / "site é"


def files_in(folder):
    paths = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder) for path in paths if "__pycache__" not in path.parts}


def test_the_wheel_holds_the_packages_with_their_data_and_nothing_else(site):
    tops = {path.name for path in site.iterdir() if not path.name.endswith(".dist-info")}
    assert tops == {"orchestrator", "workers"}
    for package in tops:
        own = {path for path in files_in(site / package) if path.parts[0] != "bundled"}
        assert own == files_in(REPOSITORY / package)
    assert files_in(REPOSITORY / "suites") == files_in(site / "orchestrator/bundled")


def test_the_wheel_runs_a_bundled_suite_from_an_empty_folder(site, tmp_path):
    env = os.environ | {"PYTHONPATH": str(site)}
    (site / "orchestrator/bundled/mine.toml").write_text('include = "full"')
    try:
        selection = ("--op", "relu6", "--backend", "c")
        finished = run_suite(tmp_path, "mine", *selection, *QUICKLY, env=env)
    finally:
        (site / "orchestrator/bundled/mine.toml").unlink()
    assert (finished.status, finished.statuses) == (0, {"pass"}), finished.text


def test_an_awkward_account_and_python_build(tmp_path):
    """No home, a long TMPDIR, odd names, a read-only suite, and conda-forge's `os`."""
    temporary = tmp_path.joinpath(*["très long " * 20] * 2)
    temporary.mkdir(parents=True)
    old_python = "import os\nfor name in ('memfd_create', 'pidfd_open'): vars(os).pop(name, None)"
    write_files(tmp_path, {"site/sitecustomize.py": old_python})
    unset = ("ORCHESTRATE_CACHE", "XDG_CACHE_HOME")
    env = {name: value for name, value in os.environ.items() if name not in unset}
    env |= {"HOME": os.devnull, "TMPDIR": str(temporary), "PYTHONPATH": str(tmp_path / "site")}

    suite = tmp_path / "l'été $HOME [1]"
    assert orchestrate(tmp_path, "init", suite, env=env).status == 0
    before = set(suite.iterdir())
    suite.chmod(0o555)
    try:
        finished = run_suite(tmp_path, suite, *QUICKLY, env=env)
    finally:
        suite.chmod(0o755)
    assert (finished.status, finished.statuses) == (0, {"pass"}), finished.text
    assert set(suite.iterdir()) == before
    assert list(temporary.glob("orchestrate-cache-*/builds/*"))
