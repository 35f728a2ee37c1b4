"""A user's Python file imports what it would under `python FILE`, whatever else is loaded."""

import subprocess
import sys

import pytest

import orchestrator
from orchestrator.api.kernels import make_kernel
from tests.suite_files import write_suite
from tests.support import COMMAND, environment, run_suite, write_files
from workers.backends.python import import_scopes, load_entries
from workers.system.files import unpack

AT_TOP = "{}\ndef value(): return TOP\n"
WHEN_CALLED = "def value():\n    {}\n    return TOP\n"
HERE = "import os, sys, importlib; HERE = os.path.dirname(os.path.abspath(__file__)); "
MINE = "TOP = 'mine'"

TREES = {
    "module": ("from consts import TOP", {"k/consts.py": MINE}),
    "package": ("from lib.act import TOP", {"k/lib/__init__.py": "", "k/lib/act.py": MINE}),
    "relative inside a package": (
        "from lib import TOP",
        {"k/lib/__init__.py": "from .act import TOP", "k/lib/act.py": MINE},
    ),
    "namespace package": ("from space.act import TOP", {"k/space/act.py": MINE}),
    "star with __all__": (
        "import lib; exec('from lib import *', g := {}); TOP = g['act'].TOP",
        {"k/lib/__init__.py": "__all__ = ['act']", "k/lib/act.py": MINE},
    ),
    "name of the standard library": ("from colorsys import TOP", {"k/colorsys.py": MINE}),
    "name of a loaded module": ("from textwrap import TOP", {"k/textwrap.py": MINE}),
    "name of this tool's package": ("from workers import TOP", {"k/workers.py": MINE}),
    "by name": (HERE + "TOP = importlib.import_module('consts').TOP", {"k/consts.py": MINE}),
    "by a computed name": (
        HERE + "TOP = importlib.import_module('con' + 'sts').TOP",
        {"k/consts.py": MINE},
    ),
    "parent on sys.path": (
        HERE + "sys.path.insert(0, os.path.dirname(HERE)); from consts import TOP",
        {"consts.py": MINE},
    ),
    "sibling on sys.path": (
        HERE + "sys.path.insert(0, os.path.join(HERE, '..', 'src')); from consts import TOP",
        {"src/consts.py": MINE},
    ),
    "data file": (
        HERE + "from pathlib import Path; TOP = Path(HERE, 'data', 'top.txt').read_text()",
        {"k/data/top.txt": "mine"},
    ),
    "package before module": (
        "from consts import TOP",
        {"k/consts/__init__.py": MINE, "k/consts.py": "TOP = 'module'"},
    ),
    "installed before a plain folder": ("from lib.act import TOP", {"k/lib/act.py": MINE}),
    "not in the folder above": ("from consts import TOP", {"consts.py": MINE}),
}
INSTALLED = {
    "site/consts.py": "TOP = 'installed'",
    "site/lib/__init__.py": "TOP = 'installed'",
    "site/lib/act.py": "TOP = 'installed'",
}


@pytest.fixture
def site(tmp_path, monkeypatch):
    """Installed modules with the names of the user's, and imported already."""
    write_files(tmp_path, INSTALLED)
    monkeypatch.syspath_prepend(tmp_path / "site")
    __import__("consts")
    __import__("lib.act")
    yield tmp_path / "site"
    for name in ("consts", "lib", "lib.act"):
        del sys.modules[name]


def value_of(source, **keys):
    """What `value` returns, called in its scope as a launch is."""
    kernel = make_kernel(source, "relu6", {"entry": "value", "backend": "python"} | keys)
    with import_scopes(kernel)["forward"]:
        return load_entries(kernel)["forward"]()


@pytest.mark.parametrize("form", [AT_TOP, WHEN_CALLED], ids=["at top", "when called"])
@pytest.mark.parametrize("tree", TREES)
def test_an_import_resolves_as_python_itself_has_it(tmp_path, site, tree, form):
    statement, files = TREES[tree]
    text = form.format(statement) + "if __name__ == '__main__': print(value(), end='')"
    write_files(tmp_path, files | {"k/k.py": text})
    command = [sys.executable, "-S", "-B", tmp_path / "k/k.py"]
    by_python = subprocess.check_output(command, env={"PYTHONPATH": str(site)}, text=True)
    path, workers = list(sys.path), sys.modules["workers"]
    assert value_of(tmp_path / "k/k.py") == by_python
    assert (sys.path, sys.modules["workers"]) == (path, workers)
    assert sys.modules["consts"].TOP == sys.modules["lib.act"].TOP == "installed"


def test_a_file_with_relative_imports_is_loaded_in_its_package(tmp_path, site):
    kernel = AT_TOP.format("from ..act import TOP; from lib.act import TOP as B; assert TOP == B")
    files = {"lib/__init__.py": "", "lib/act.py": MINE, "lib/inner/k.py": kernel}
    write_files(tmp_path, files)
    assert value_of(tmp_path / "lib/inner/k.py") == "mine"


def test_a_link_imports_from_where_it_leads(tmp_path, site):
    write_files(tmp_path, {"real/k.py": AT_TOP.format("from consts import TOP")})
    write_files(tmp_path, {"real/consts.py": MINE, "consts.py": "TOP = 'beside the link'"})
    (tmp_path / "k.py").symlink_to("real/k.py")
    assert value_of(tmp_path / "k.py") == "mine"


@pytest.mark.parametrize("name", ["numpy", "copy", "scipy"])
def test_a_kernel_may_be_named_after_a_library(tmp_path, name):
    text = AT_TOP.format(f"import {name}; TOP = {name}.__file__")
    write_files(tmp_path, {f"{name}.py": text})
    assert value_of(tmp_path / f"{name}.py") == __import__(name).__file__


def test_an_entry_by_module_name_prefers_the_folder_of_the_suite(tmp_path, site, monkeypatch):
    write_files(tmp_path, {"lib/__init__.py": "", "lib/act.py": "def relu6(x): return x"})
    monkeypatch.chdir(tmp_path)
    kernel = make_kernel(None, "relu6", {"source": [], "entry": "lib.act:relu6"})
    assert load_entries(kernel)["forward"](9) == 9
    with pytest.raises(orchestrator.UsageError, match="`lib` beside the suite has no"):
        make_kernel(None, "relu6", {"source": [], "entry": "lib.gone:relu6"})


@pytest.mark.parametrize("damage", ["changed", "removed", "added", "replaced by a file"])
def test_damaged_sources_in_the_cache_are_written_again(tmp_path, monkeypatch, damage):
    monkeypatch.setenv("ORCHESTRATE_CACHE", str(tmp_path))
    folder = unpack({"k.py": b"right"})
    if damage in ("removed", "replaced by a file"):
        (folder / "k.py").unlink()
    else:
        (folder / ("k.py" if damage == "changed" else "other.py")).write_text("wrong")
    if damage == "replaced by a file":
        folder.rmdir()
        folder.touch()
    found = {path.name: path.read_bytes() for path in unpack({"k.py": b"right"}).iterdir()}
    assert found == {"k.py": b"right"}


def clip(at_top="", inside="pass", above=""):
    return (
        f"import numpy as np\n{at_top}\n{above}\n"
        f"def relu6(x):\n    {inside}\n    return np.clip(x, 0, TOP).astype(x.dtype)\n"
    )


def test_kernels_ops_and_checks_of_one_run_keep_their_own_modules(tmp_path):
    mine, declared = "from consts import TOP", "import orchestrator\n@orchestrator.op('x -> y')"
    files = {"ref/consts.py": "TOP = 6", "site/consts.py": "TOP = 6"}
    kernels = {}
    for top in (6, 7):
        files[f"k{top}/consts.py"] = f"TOP = {top}"
        for when, keys in {"early": {"at_top": mine}, "late": {"inside": mine}}.items():
            files[f"k{top}/{when}.py"] = clip(**keys)
            files[f"ref/{when}.py"] = clip(**keys, above=declared)
            for op in ("early", "late"):
                kernels[f"{top}-{when}-{op}"] = {
                    "source": f"k{top}/{when}.py",
                    "op": f"ref/{op}.py:relu6",
                }
    files["checks/consts.py"] = "TOP = 'of the check'"
    files["checks/c.py"] = f"def own(y):\n    {mine}\n    return TOP == 'of the check'"
    write_files(tmp_path, files)
    keys = {"shapes": [[64]], "inputs": ["uniform(0, 9)"], "layouts": ["contiguous"]}
    write_suite(tmp_path, kernels, checks=["checks/c.py:own"], **keys)
    env = environment(tmp_path / "site")
    results = run_suite(tmp_path, "suite.toml", "-j", 1, env=env).by_kernel()
    found = {name: {(r["status"], r.get("check")) for r in each} for name, each in results.items()}
    right, wrong = {("pass", None)}, {("fail", "value")}
    assert found == {name: right if name[0] == "6" else wrong for name in kernels}

    case = results["7-late-late"][0]["id"]
    subprocess.run([*COMMAND, "repro", case, "--save", "out"], cwd=tmp_path, capture_output=True)
    saved = [sys.executable, tmp_path / "out/repro.py"]
    assert subprocess.run(saved, env=env, capture_output=True).returncode == 1
    (tmp_path / "out/kernel/k7/consts.py").write_text("TOP = 6")
    assert subprocess.run(saved, capture_output=True).returncode == 0
