"""The C and python back ends, and the build cache, with the real compiler."""

import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from orchestrator.suite import load_suites
from tests.suite_files import FEW_CASES, write_suite
from tests.support import write_files
from tests.workers.real_worker import worker_for
from workers.model.job import Settings
from workers.model.result import Failed
from workers.node import cpu_devices
from workers.runner.runner import Runner

PARAMETERS = "(const float *x, float *y, long n)"
LOOP = "for (long i = 0; i < n; i++)"
RELU6 = f"void relu6{PARAMETERS} {{ {LOOP} y[i] = x[i] < 0 ? 0 : x[i] > TOP ? TOP : x[i]; }}\n"
RIGHT = RELU6.replace("TOP", "6")
needs_cxx = pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")


def build(folder, files, **keys):
    write_files(folder, files)
    (kernel,) = load_suites([write_suite(folder, {"k": FEW_CASES | keys})])
    return Runner(kernel, kernel.variants[0], cpu_devices("here")[0], Settings())


def statuses(runner):
    return {runner.run(case).status for case in runner.matrix}


def refusal(folder, files, **keys):
    with pytest.raises(Failed) as raised:
        build(folder, files, **keys)
    assert (raised.value.status, raised.value.failure.check) == ("error", "build")
    return raised.value.failure


@pytest.fixture
def compilations(tmp_path, monkeypatch):
    """Counts the compilations of a `CC` that also notes whether it saw Ray's token."""
    script, log = tmp_path / "my cc", tmp_path / "cc.log"
    script.write_text(f'#!/bin/sh\necho "$RAY_AUTH_TOKEN $*" >> "{log}"\nexec cc "$@"\n')
    script.chmod(0o755)
    monkeypatch.setenv("CC", str(script))
    monkeypatch.setenv("RAY_AUTH_TOKEN", "secret")
    yield lambda: log.read_text().count(" -c ")
    assert "secret" not in log.read_text()


def test_a_build_is_reused_until_something_that_decides_it_changes(tmp_path, compilations):
    files = {"k.c": f'#include "top.h"\n{RELU6}', "top.h": "#define TOP 6\n"}
    first = build(tmp_path, files, source="k.c")
    assert build(tmp_path, files, source="k.c").program.build_dir == first.program.build_dir
    assert compilations() == 1
    assert {"k.c", "build.sh", "build.log"} <= {
        p.name for p in Path(first.program.build_dir).iterdir()
    }
    build(tmp_path, files, source="k.c", flags=["-O1"])
    assert compilations() == 2
    assert statuses(build(tmp_path, files | {"top.h": "#define TOP 0\n"}, source="k.c")) == {"fail"}
    assert statuses(first) == {"pass"}


def test_a_changed_header_outside_the_suite_calls_for_a_new_build(tmp_path, compilations):
    write_files(tmp_path, {"system/top.h": "#define TOP 6\n"})
    files, flags = {"k.c": f"#include <top.h>\n{RELU6}"}, [f"-isystem{tmp_path}/system"]
    for expected in (1, 1):
        build(tmp_path / "suite", files, source="k.c", flags=flags)
        assert compilations() == expected
    write_files(tmp_path, {"system/top.h": "#define TOP 6.0f\n"})
    build(tmp_path / "suite", files, source="k.c", flags=flags)
    assert compilations() == 2


def test_builders_at_the_same_time_compile_once(tmp_path, compilations):
    write_files(tmp_path, {"k.c": RIGHT})
    (kernel,) = load_suites([write_suite(tmp_path, {"k": {"source": "k.c", **FEW_CASES}})])
    arguments = (kernel, kernel.variants[0], cpu_devices("here")[0], Settings())
    with ThreadPoolExecutor(4) as threads:
        runners = list(threads.map(lambda _: Runner(*arguments), range(4)))
    assert [statuses(runner) for runner in runners] == [{"pass"}] * 4
    assert compilations() == 1


def test_a_worker_compiles_a_broken_kernel_once_and_still_honours_skip_rules(
    tmp_path, compilations
):
    write_files(tmp_path, {"k.c": RELU6})
    keys = {"source": "k.c", "skip": [{"when": "n == 5", "reason": "later"}], **FEW_CASES}
    with worker_for(tmp_path, {"k": keys}) as worker:
        worker.run("k")
        results = worker.run("k", fresh=True)
    assert [result.status for result in results] == ["skip", "error", "error"]
    assert "TOP" in results[1].failure.message
    assert compilations() == 1


@needs_cxx
def test_c_and_cxx_sources_link_together(tmp_path):
    files = {
        "top.c": "float top(void) { int class = 6; return class; }\n",
        "inc/top.h": 'extern "C" float top(void);\n',
        "k.cpp": f'#include <top.h>\n#define TOP *&(*new float(top()))\nextern "C" {RELU6}',
    }
    keys = {"source": ["k.cpp", "top.c"], "include_dirs": ["inc"], "flags": ["-std=c++17"]}
    assert statuses(build(tmp_path, files, **keys)) == {"pass"}


def test_a_prebuilt_library_is_a_source_or_a_library(tmp_path):
    write_files(tmp_path, {"whole.c": RIGHT, "top.c": "float top(void) { return 6; }\n"})
    for name in ("whole", "top"):
        command = ["cc", "-shared", "-fPIC", f"{name}.c", "-o", f"lib{name}.so"]
        subprocess.run(command, cwd=tmp_path, check=True)
    assert statuses(build(tmp_path, {}, source="libwhole.so")) == {"pass"}
    files = {"k.c": f"float top(void);\n#define TOP top()\n{RELU6}"}
    assert statuses(build(tmp_path, files, source="k.c", libraries=["libtop.so"])) == {"pass"}
    unlinked = {"k.c": files["k.c"].replace("top", "topless")}
    assert "topless" in refusal(tmp_path, unlinked, source="k.c").message


@pytest.mark.parametrize("name", ["exp", "tanh"])
def test_an_entry_named_like_a_libm_function_can_call_that_function(tmp_path, name):
    source = f"#include <math.h>\nvoid {name}{PARAMETERS} {{ {LOOP} y[i] = {name}(x[i]); }}\n"
    assert statuses(build(tmp_path, {"k.c": source}, op=name, source="k.c")) == {"pass"}


def test_libm_does_not_stand_in_for_a_missing_entry(tmp_path):
    source = f"#include <math.h>\nvoid my_exp{PARAMETERS} {{ {LOOP} y[i] = expf(x[i]); }}\n"
    message = refusal(tmp_path, {"k.c": source}, op="exp", source="k.c").message
    assert "no function `exp`" in message
    assert "my_exp" in message


@needs_cxx
def test_an_entry_with_cxx_linkage_says_what_to_do(tmp_path):
    assert 'extern "C"' in refusal(tmp_path, {"k.cpp": RIGHT}, source="k.cpp").message


def test_a_compiler_that_is_not_there_is_named(tmp_path):
    failure = refusal(tmp_path, {"k.c": RIGHT}, source="k.c", compiler="no-such-cc")
    assert "`no-such-cc` cannot be run" in failure.message


def test_a_mode_that_a_library_sets_on_loading_holds_for_its_launches_only(tmp_path):
    constructor = """
        #include <fenv.h>
        __attribute__((constructor)) static void set_mode(void) { fesetround(FE_UPWARD); }
        void add(const float *a, const float *b, float *y, long n) {
            for (long i = 0; i < n; i++) y[i] = a[i] + b[i];
        }
    """
    runner = build(tmp_path, {"k.c": constructor}, op="add", source="k.c", shapes=[[999]])
    assert statuses(runner) == {"fail"}
    one, nudge = 1.0, 2.0**-60
    assert one + nudge == one


def test_a_kernel_that_leaves_the_rounding_mode_changed_fails(tmp_path):
    source = "#include <fenv.h>\n" + RIGHT.replace("; }", "; fesetround(FE_DOWNWARD); }")
    runner = build(tmp_path, {"k.c": source}, source="k.c")
    assert runner.run(runner.matrix[0]).failure.cause == "fp_mode"


def test_a_python_entry_that_is_missing_or_does_not_import_says_why(tmp_path):
    files = {"k.py": "import numpy as np\ndef clipped(x):\n    return np.clip(x, 0, 6)\n"}
    assert statuses(build(tmp_path, files, source="k.py", entry="clipped")) == {"pass"}
    assert refusal(tmp_path, files, source="k.py").message.endswith("one of: clipped")
    failure = refusal(tmp_path, {"k.py": "import no_such_package\n"}, source="k.py")
    assert "no_such_package" in failure.message
    assert "k.py" in failure.output
    assert "importlib" not in failure.output
