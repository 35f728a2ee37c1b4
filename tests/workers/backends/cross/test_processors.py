"""Which emulated models a kernel gets. None of this needs QEMU."""

import shutil

import pytest

from orchestrator.suite import load_suites
from tests.suite_files import FEW_CASES, write_suite
from tests.support import environment, run_suite, write_files
from workers.backends import emulators_of
from workers.backends.c.cross.processors import PROCESSORS, architecture_flags
from workers.backends.c.cross.toolchain import for_processor

NEON, RISCV = ["aarch64 NEON"], ["riscv64"]
SVE, RVV = (
    [f"{name} {bits}" for bits in (128, 256, 512)] for name in ("aarch64 SVE", "riscv64 RVV")
)
RELU6 = """
    void relu6(const float *x, float *y, int64_t n) {
        while (n--) y[n] = x[n] < 0 ? 0 : x[n] > 6 ? 6 : x[n];
    }
"""


def kernel_with(folder, text="", **keys):
    write_files(folder, {"k.c": text + RELU6})
    suite = write_suite(folder, {"k": keys}, source="k.c", emulate=["aarch64", "riscv64"])
    return load_suites([suite])[0]


@pytest.mark.parametrize(
    ("keys", "models"),
    [
        ({}, NEON + RISCV),
        ({"requires": ["neon", "dotprod", "i8mm", "bf16"]}, NEON),
        ({"requires": ["SVE2"]}, SVE),
        ({"requires": ["rvv"]}, RVV),
        ({"requires": ["avx2"]}, []),
        ({"requires": ["sme"]}, []),
        ({"flags": ["-mavx2"]}, []),
        ({"flags": ["-m64"]}, []),
        ({"flags": ["-march=haswell"]}, []),
        ({"flags": ["-march=native"]}, SVE + RVV),
        ({"flags": ["-march=armv8.2-a+dotprod"]}, NEON),
        ({"flags": ["-march=armv8-a+sve"]}, SVE),
        ({"flags": ["-march=armv9-a"]}, SVE),
        ({"flags": ["-march=armv9-a+nosve"]}, NEON),
        ({"flags": ["-mcpu=neoverse-n1"]}, NEON),
        ({"flags": ["-mcpu=cortex-a76"]}, NEON),
        ({"flags": ["-mcpu=cortex-a710"]}, SVE),
        ({"flags": ["-mcpu=neoverse-v1", "-msve-vector-bits=256"]}, SVE[1:2]),
        ({"flags": ["-march=rv64gc_zba"]}, RISCV),
        ({"flags": ["-march=rv64gcv"]}, RVV),
        ({"flags": ["-march=rv64imafdcv_zvl256b"]}, RVV[1:]),
        ({"flags": ["-march=rv64gcv_zvl256b", "-mrvv-vector-bits=zvl"]}, RVV[1:2]),
        ({"compiler": "aarch64-linux-gnu-gcc"}, NEON),
        ({"compiler": "clang --target=riscv64-unknown-linux-gnu"}, RISCV),
        ({"text": "#include <arm_neon.h>\n"}, NEON),
        ({"text": "#if 1\n#endif\n # include <arm_sve.h>\n"}, SVE),
        ({"text": "#include <immintrin.h>\n"}, []),
        ({"text": "#ifdef __ARM_FEATURE_SVE\n#include <arm_sve.h>\n#endif\n"}, NEON + RISCV),
        ({"text": '#include <arm_sve.h>\n__attribute__((target("+sve")))'}, NEON + SVE),
    ],
    ids=str,
)
def test_a_kernel_gets_the_models_that_it_is_written_for(tmp_path, keys, models):
    found = [each.model for each in emulators_of(kernel_with(tmp_path, **keys))]
    assert found == [f"emulated {name}" for name in models]


@pytest.mark.parametrize(
    ("processor", "keys", "flags"),
    [
        ("aarch64", {}, ()),
        ("aarch64", {"requires": ["i8mm", "sve2"]}, ("-march=armv8.2-a+i8mm+sve+sve2",)),
        ("aarch64", {"requires": ["sve"], "flags": ["-mcpu=a64fx"]}, ()),
        ("riscv64", {"requires": ["zba", "zvfh"]}, ("-march=rv64gcv_zba_zvfh",)),
    ],
)
def test_what_is_required_is_turned_on_unless_a_flag_chooses(tmp_path, processor, keys, flags):
    assert architecture_flags(PROCESSORS[processor], kernel_with(tmp_path, **keys)) == flags


@pytest.mark.parametrize(
    ("named", "used"),
    [
        ("g++", "aarch64-linux-gnu-g++"),
        ("/usr/bin/gcc-12", "aarch64-linux-gnu-gcc-12"),
        ("/opt/arm/bin/gcc", "/opt/arm/bin/gcc"),
    ],
)
def test_the_systems_gcc_stands_for_its_cross_compiler(tmp_path, named, used):
    kernel = kernel_with(tmp_path, compiler=named)
    assert for_processor(PROCESSORS["aarch64"], kernel).compiler == used


def test_without_qemu_the_run_is_incomplete_though_the_native_cases_pass(tmp_path):
    (tools := tmp_path / "bin").mkdir()
    for name in ("cc", "as", "ld"):
        (tools / name).symlink_to(shutil.which(name))
    write_files(tmp_path, {"k.c": RELU6})
    write_suite(tmp_path, {"any": {}, "arm": {"requires": ["sve"]}}, source="k.c", **FEW_CASES)
    flags = "-j", "1", "--emulate", "aarch64"
    finished = run_suite(tmp_path, "suite.toml", *flags, env=environment(PATH=str(tools)))
    assert finished.status == 3, finished.text
    assert "apt install qemu-user gcc-aarch64-linux-gnu" in " ".join(finished.text.split())
    assert {(r["kernel"], r["status"]) for r in finished.results} == {
        ("any", "pass"),
        ("arm", "skip"),
    }
