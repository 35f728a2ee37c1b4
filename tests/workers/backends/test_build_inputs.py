"""What is tested is what the compiler, the linker and the loader would make of the files now."""

import os
import shutil

import pytest

from tests.native_trees import RELU6, STAYING, TRAVELLING, search_paths, statuses_of, write_trees
from tests.suite_files import FEW_CASES, write_suite
from tests.support import environment, run_suite, write_files
from workers.backends.build.cache import STAMP


def optional(program, *values):
    absent = pytest.mark.skipif(not shutil.which(program), reason=f"optional: needs {program}")
    return pytest.param(*values, marks=[pytest.mark.extras, absent], id=program)


def run(folder, *flags, env=None):
    return run_suite(folder, "suite.toml", "-j", "1", *flags, env=env)


@pytest.mark.parametrize(
    "compiler",
    [
        "cc",
        optional("clang", "clang"),
        optional("ccache", "ccache cc"),
        optional("ld.gold", "cc -fuse-ld=gold"),
        optional("ld.lld", "cc -fuse-ld=lld"),
    ],
)
@pytest.mark.slow
def test_a_change_to_anything_that_a_build_reads_is_tested(tmp_path, compiler):
    trees, cache = STAYING | TRAVELLING, tmp_path / "cache"
    env = search_paths(tmp_path) | {"CC": compiler, "ORCHESTRATE_CACHE": str(cache)}
    env["CCACHE_DIR"] = str(tmp_path / "ccache")

    def stamps():
        return {path: path.stat().st_mtime_ns for path in cache.glob(f"builds/*/{STAMP}")}

    write_trees(tmp_path, trees, 6)
    assert statuses_of(run(tmp_path, env=env)) == dict.fromkeys(trees, "pass")
    built = stamps()
    assert run(tmp_path, env=env).status == 0
    assert stamps() == built != {}
    write_trees(tmp_path, trees, 7)
    assert statuses_of(run(tmp_path, env=env)) == dict.fromkeys(trees, "fail")


def test_a_file_that_the_build_would_read_and_was_not_sent_is_an_error(tmp_path):
    script = """
        optional '<fast.h>'; mkdir inc; touch inc/fast.h
        printf '#!/bin/sh\\nexec cc -Iunsent/inc "$@"\\n' > mycc; chmod +x mycc
    """
    write_trees(tmp_path, {"unsent": (script, {"compiler": "$HERE/mycc"})}, 6)
    message = statuses_of(run(tmp_path))["unsent"]
    assert "unsent/inc/fast.h, which was not sent" in message
    write_trees(tmp_path, {"unsent": ("", {"compiler": "$HERE/mycc", "files": ["$NAME/inc"]})}, 6)
    assert statuses_of(run(tmp_path)) == {"unsent": "fail"}


def test_the_entry_is_never_a_linked_librarys(tmp_path):
    script = """
        kernel '#define TOP 6'; cc -fPIC -c k.c; cc -shared k.o -o libold.so; ar rcs libold.a k.o
        kernel '#define TOP 7' '#define relu6 relu6_v2'
    """
    whole = "-Wl,--whole-archive,$HERE/libold.a,--no-whole-archive"
    trees = {
        "shared": (script, {"libraries": ["$NAME/libold.so"]}),
        "absolute": (script, {"libraries": ["$HERE/libold.so"]}),
        "static": (script, {"flags": [whole]}),
    }
    write_trees(tmp_path, trees | {"named": (script, {"source": "$NAME/libold.so"})}, 6)
    found = statuses_of(run(tmp_path))
    assert found.pop("named") == "pass"
    for message in found.values():
        assert "no function `relu6`; set `entry` to one of: relu6_v2; a linked library" in message


def test_a_library_for_another_processor_says_so(tmp_path):
    other, number = ("x86-64", 62) if os.uname().machine == "aarch64" else ("AArch64", 183)
    script = "kernel '#define TOP 6'; cc -shared -fPIC k.c -o libk.so"
    write_trees(tmp_path, {"k": (script, {"source": "k/libk.so"})}, 6)
    with (tmp_path / "k/libk.so").open("r+b") as library:
        library.seek(18)
        library.write(bytes([number]))
    assert f"libk.so is built for {other}, which this" in statuses_of(run(tmp_path))["k"]


@pytest.mark.parametrize("compiler", [optional("aarch64-linux-gnu-gcc", "aarch64-linux-gnu-gcc")])
@pytest.mark.skipif(os.uname().machine == "aarch64", reason="optional: it is the native compiler")
def test_a_cross_compilers_library_says_what_it_is_for(tmp_path, compiler):
    write_trees(tmp_path, {"k": ("kernel '#define TOP 6'", {"compiler": compiler})}, 6)
    for flags in ([], ["--build-only"]):
        assert "is built for AArch64, which this" in statuses_of(run(tmp_path, *flags))["k"]


@pytest.mark.parametrize(
    ("variables", "keys"),
    [
        ({"CC": "gcc-99"}, {"source": "k.c"}),
        ({"CC": "env gcc-99"}, {"source": "k.c"}),
        ({"CXX": "gcc-99"}, {"source": "k.cpp"}),
        ({}, {"source": "k.c", "compiler": "gcc-99"}),
    ],
    ids=["CC", "launcher", "CXX", "key"],
)
def test_a_named_compiler_that_is_missing_makes_the_run_incomplete(tmp_path, variables, keys):
    right = f"#define TOP 6\n{RELU6}"
    write_files(tmp_path, {"k.c": right, "k.cpp": right})
    kernels = {"lacking": keys, "other": {"source": "k.c", "compiler": "cc"}}
    write_suite(tmp_path, kernels, **FEW_CASES)
    finished = run(tmp_path, env=environment(**variables))
    assert finished.status == 3
    assert "gcc-99" in finished.text
    found = {(each["kernel"], each["status"]) for each in finished.results}
    assert found == {("lacking", "skip"), ("other", "pass")}
