"""`compile_commands`, and globs in `source`."""

import json
import random
import shlex
import shutil

import pytest

from orchestrator.api.kernels import find_device
from orchestrator.errors import UsageError
from orchestrator.suite import load_suites
from tests.support import write_files
from workers.model.job import Settings
from workers.runner.runner import Runner

PROJECT = {
    "include/api.h": "float clamp(float);\n",
    "build/config.h": "#define LOW 0\n",
    "src/relu6.c": """
        #include <stdint.h>
        #include "api.h"
        _Static_assert(TOP == 1 && sizeof NAME == 7, "its own flags");
        void relu6(const float *x, float *y, int64_t n) { while (n--) y[n] = clamp(x[n]); }
    """,
    "src/deep/clamp.c": """
        #include "config.h"
        float clamp(float x) { return x < LOW ? LOW : x > TOP ? TOP : x; }
    """,
    "src/notes.txt": "",
    "tools/demo.c": "int main(void) { return 0; }\n",
    "tools/bench.c": "int\nmain(void) { return 0; }\n",
}


def entries(root):
    """As CMake and Meson write them: one with absolute paths, and one with relative ones."""
    own = f'-I{shlex.quote(f"{root}/include")} -DTOP=1 -DNAME="\\"a -b c\\"" -fvisibility=hidden'
    first = shlex.quote(f"{root}/src/relu6.c")
    relative = ["ccache", "cc", "-I.", "-isystem", "/usr/include", "-D", "TOP=6", "-O3", "-pthread"]
    products = ["-MD", "-MQ", "a.o", "-MF", "deps/a.d", "-o", "objects/a.o", "-c"]
    return [
        {"directory": f"{root}/build", **each}
        for each in (
            {"file": f"{root}/src/relu6.c", "command": f"/usr/bin/cc {own} -o x/y.o -c {first}"},
            {
                "file": "../src/deep/clamp.c",
                "arguments": [*relative, *products, "../src/deep/clamp.c"],
            },
            {"file": "../tools/demo.c", "command": "cc -c ../tools/demo.c"},
            {"file": "../tools/bench.c", "command": "cc -c ../tools/bench.c"},
        )
    ]


@pytest.fixture
def load(tmp_path):
    root = tmp_path / "my project"
    write_files(root, PROJECT)

    def kernel(keys, database=None, encoding="utf-8"):
        text = json.dumps(entries(root)) if database is None else database
        (root / "build/compile_commands.json").write_text(text, encoding)
        write_files(root, {"suite.toml": f'[[kernel]]\nop = "relu6"\n{keys}'})
        return load_suites([root / "suite.toml"])[0]

    kernel.root = root
    return kernel


def test_each_file_gets_its_own_flags_and_all_that_it_reads_travels(load):
    kernel = load('compile_commands = "build/compile_commands.json"')
    assert kernel.sources == ("src/relu6.c", "src/deep/clamp.c")
    assert kernel.source_flags == {
        "src/relu6.c": ("-Iinclude", "-DTOP=1", '-DNAME="a -b c"', "-O0"),
        "src/deep/clamp.c": (
            "-Ibuild",
            "-isystem",
            "/usr/include",
            "-D",
            "TOP=6",
            "-O3",
            "-pthread",
        ),
    }
    assert (kernel.flags, kernel.compiler) == (("-pthread",), None)
    shutil.rmtree(load.root)
    runner = Runner(kernel, kernel.variants[0], find_device("c", None), Settings(0, "quick"))
    assert {runner.run(case).status for case in runner.matrix} == {"pass"}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_wrapper_is_built_as_its_neighbour(load, encoding):
    write_files(load.root, {"src/deep/wrapper.c": ""})
    kernel = load('compile_commands = "build"\nsource = "src/deep/*.c"', encoding=encoding)
    assert kernel.source_flags["src/deep/wrapper.c"] == kernel.source_flags["src/deep/clamp.c"]


def test_a_device_takes_what_its_compiler_knows(load):
    write_files(load.root, {"k.cu": ""})
    command = "nvcc -forward-unknown-to-host-compiler -D A=1 -I ../include -isystem=../src -x cu"
    command += (
        " --generate-code=arch=compute_80,code=[sm_80] -Xcompiler -Wall -std=c++17 -c ../k.cu"
    )
    database = json.dumps([{"directory": ".", "file": "../k.cu", "command": command}])
    kernel = load('compile_commands = "build"\nsource = "k.cu"', database)
    assert kernel.flags == ("-DA=1", "-Iinclude", "-Isrc", "-std=c++17")


@pytest.mark.parametrize(
    ("pattern", "sources"),
    [
        ("src/**/*.c", ("src/deep/clamp.c", "src/relu6.c")),
        ("src/*", ("src/relu6.c",)),
        ("src\\\\*.c", ("src/relu6.c",)),
        ("odd[1].c", ("odd[1].c",)),
    ],
)
def test_a_glob_in_source(load, pattern, sources):
    write_files(load.root, {"odd[1].c": "", "odd1.c": ""})
    kernel = load(f'source = "{pattern}"')
    assert (kernel.sources, kernel.backend) == (sources, "c")


@pytest.mark.parametrize(
    ("keys", "database", "words"),
    [
        ('source = "src/*.cpp"', None, "no file matches `src/\\*.cpp`"),
        ('compile_commands = "src"', None, "CMAKE_EXPORT_COMPILE_COMMANDS"),
        ('compile_commands = "build"', "[", "not a compilation database: Expecting value"),
        ('compile_commands = "build"', '[{"file": "a.c"}]', "missing required field `directory`"),
        ('compile_commands = "build"', "[]", "lists no files"),
        ('compile_commands = "build"', '[{"directory": "/gone", "file": "a.c"}]', "/gone/a.c"),
        (
            'compile_commands = "build"\nsource = "src/*.c"',
            '[{"directory": "/gone", "file": "a.c"}]',
            "another place",
        ),
        ('compile_commands = "build"\nentry = "numpy:exp"', None, "has no use for it"),
    ],
)
def test_a_mistake_is_named_once(load, keys, database, words):
    with pytest.raises(UsageError, match=words) as raised:
        load(keys, database)
    assert str(raised.value).count("suite.toml") == 1, raised.value


def test_a_damaged_database_is_read_or_refused(load):
    rng, text = random.Random(0), json.dumps(entries(load.root))
    outcomes = set()
    for _ in range(60):
        at = rng.randrange(len(text))
        damaged = (
            text[:at] + rng.choice(["", "'", '"', "\\u0000", " @", " -o", "/"]) + text[at + 1 :]
        )
        try:
            outcomes.add(load('compile_commands = "build"', damaged).backend)
        except UsageError:
            outcomes.add("refused")
    assert outcomes == {"c", "refused"}
