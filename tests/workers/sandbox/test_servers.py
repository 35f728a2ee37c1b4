"""What a worker loads where: a framework once, and a user's op never in the server."""

import pytest
from msgspec.structs import replace

from tests.support import write_files
from tests.workers.workbench import FEW_CASES, bench_for
from workers.backends import find_backend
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
    entries = "[orchestrate.backends]\nforked = plugin:FORKED\nunforked = plugin:UNFORKED\n"
    installed = {
        "plugin.py": PLUGIN,
        "heavy.py": HEAVY,
        "plugin-1.dist-info/METADATA": "Name: plugin\nVersion: 1\n",
        "plugin-1.dist-info/entry_points.txt": entries,
    }
    write_files(tmp_path / "site", installed)
    write_files(tmp_path, {"k.py": KERNEL.replace("OWN_IMPORT", str(backend == "unforked"))})
    monkeypatch.syspath_prepend(tmp_path / "site")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    keys = {"backend": backend, "source": "k.py", **FEW_CASES}
    with bench_for(tmp_path, {"one": keys, "two": keys}) as bench:
        for name in ("one", "two"):
            assert [result.status for result in bench.run(name)] == ["pass", "crash", "pass"]
    find_backend.cache_clear()
    imports = (tmp_path / "site/imports").read_text().split()
    assert (len(imports) == 1) == (backend == "forked")


def test_an_op_that_does_not_load_on_the_node_is_one_clear_error(tmp_path):
    write_files(tmp_path, {"own.py": OWN_OP})
    keys = {"op": "own.py:double", "source": "own.py", "entry": "kernel", **FEW_CASES}
    with bench_for(tmp_path, {"here": keys, "elsewhere": keys}) as bench:
        assert {result.status for result in bench.run("here")} == {"pass"}
        bench.kernels[1] = replace(bench.kernels[1], files={"own.py": b"import not_on_this_node"})
        reply = bench.worker.run(RunCases(*bench.build("elsewhere"), [0, 1]))
    assert reply.results == []
    assert "not_on_this_node" in reply.failure.message
