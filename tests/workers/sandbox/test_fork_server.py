"""What a worker loads where: a framework once, and a user's op never in the server."""

import sys

import pytest
from msgspec.structs import replace

from tests.suite_files import FEW_CASES
from tests.support import environment, plugin_files, write_files
from tests.workers.real_worker import worker_for
from workers.backends import find_backend
from workers.backends.paddle import PaddleBackend
from workers.model.job import RunCases

PLUGIN = """
    from workers.backends.python import PythonBackend

    class Forked(PythonBackend):
        name, preload = "forked", ("heavy",)

    class Unforked(PythonBackend):
        name, preload, forkable = "unforked", ("heavy",), False

    FORKED, UNFORKED = Forked(), Unforked()
"""
HEAVY = """
    import os, pathlib
    IMPORTED_BY = os.getpid()
    with pathlib.Path(__file__).with_name("imports").open("a") as log:
        print(IMPORTED_BY, file=log)
"""
KERNEL = """
    import os
    import heavy

    def relu6(x):
        if x.size == 17:
            os.abort()
        assert (heavy.IMPORTED_BY == os.getpid()) == OWN_IMPORT
        return x.clip(0, 6)
"""
OWN_OP = """
    import orchestrator

    @orchestrator.op("x -> y")
    def double(x):
        return 2 * x

    def kernel(x):
        return x + x
"""


@pytest.mark.parametrize("backend", ["forked", "unforked"])
def test_a_framework_is_imported_once_unless_that_makes_forks_unsafe(
    tmp_path, monkeypatch, backend
):
    metadata = plugin_files("plugin", forked="plugin:FORKED", unforked="plugin:UNFORKED")
    write_files(tmp_path / "site", {"plugin.py": PLUGIN, "heavy.py": HEAVY} | metadata)
    write_files(tmp_path, {"k.py": KERNEL.replace("OWN_IMPORT", str(backend == "unforked"))})
    monkeypatch.syspath_prepend(tmp_path / "site")
    monkeypatch.setenv("PYTHONPATH", environment(tmp_path / "site")["PYTHONPATH"])
    keys = {"backend": backend, "source": "k.py", **FEW_CASES}
    with worker_for(tmp_path, {"one": keys, "two": keys}) as worker:
        for name in ("one", "two"):
            assert [result.status for result in worker.run(name)] == ["pass", "crash", "pass"]
    find_backend.cache_clear()
    imports = (tmp_path / "site/imports").read_text().split()
    assert (len(imports) == 1) == (backend == "forked")


def test_an_op_that_does_not_load_on_the_node_is_one_clear_error(tmp_path):
    write_files(tmp_path, {"own.py": OWN_OP})
    keys = {"op": "own.py:double", "source": "own.py", "entry": "kernel", **FEW_CASES}
    with worker_for(tmp_path, {"here": keys, "elsewhere": keys}) as worker:
        assert {result.status for result in worker.run("here")} == {"pass"}
        worker.kernels[1] = replace(worker.kernels[1], files={"own.py": b"import not_on_this_node"})
        reply = worker.submit(RunCases(*worker.build("elsewhere"), [0, 1]))
    assert reply.results == []
    assert "not_on_this_node" in reply.failure.message


def test_paddle_built_for_cuda_is_imported_only_after_the_fork(tmp_path, monkeypatch):
    files = {"paddle/__init__.py": HEAVY, "paddle/version/__init__.py": "cuda_version = '12.6'"}
    write_files(tmp_path, files)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "paddle", raising=False)
    assert not PaddleBackend().forkable
    write_files(tmp_path, {"paddle/version/__init__.py": "cuda_version = 'False'"})
    assert PaddleBackend().forkable
    assert not (tmp_path / "paddle/imports").exists()
