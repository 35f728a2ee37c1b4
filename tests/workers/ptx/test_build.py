"""The cache of compiled instructions, seen from new processes."""

import os
import subprocess
import sys

from tests.support import REPOSITORY
from workers.ptx import build

PROGRAM = """
import sys
from tests.workers.ptx.launching import run
print(run(f"{sys.argv[1]} st.global.u32 [own_b], r2;", 3).tolist())
"""


def in_new_process(body, **environment):
    command = [sys.executable, "-c", PROGRAM, body]
    options = {"cwd": REPOSITORY, "env": os.environ | environment, "text": True}
    done = subprocess.run(command, capture_output=True, **options)
    return (done.stdout + done.stderr).strip().splitlines()[-1]


def test_a_kernel_compiles_nothing_that_another_has_compiled():
    def compiled():
        return {path.name: path.stat().st_mtime_ns for path in build._folder().glob("*.so")}

    assert in_new_process("brev.b32 r1, tid; clz.b32 r2, r1;") == "[32, 0, 1]"
    before = compiled()
    assert in_new_process("clz.b32 r2, tid;") == "[32, 31, 30]"
    assert compiled() == before != {}


def test_a_missing_or_broken_compiler_is_the_machines_fault():
    assert "MachineError: emulation needs a C compiler" in in_new_process("", CC="no-such-cc")
    assert "MachineError: the C compiler cannot build" in in_new_process("", CC="false")
