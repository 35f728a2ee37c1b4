"""Under QEMU a kernel gets the verdicts of a native one."""

import math
import subprocess
import sys
from contextlib import closing

import pytest

from orchestrator.suite import load_suites
from orchestrator.suite.emulation import with_emulation
from tests.suite_files import FEW_CASES, write_suite
from tests.support import orchestrate, run_suite, write_files
from tests.workers.real_worker import HERE, from_file
from workers.backends import emulators_of, find_backend
from workers.cases.matrix import Matrix
from workers.model.job import RunCases, Settings
from workers.model.result import Failed
from workers.node import cpu_devices
from workers.runner.runner import Runner
from workers.worker import Worker

pytestmark = pytest.mark.extras
PROCESSORS = ("aarch64", "riscv64")
LINES = (HERE / "misbehaving.c").read_text().splitlines()


@pytest.fixture(scope="module", autouse=True)
def tools():
    backend = find_backend("c")
    for name in PROCESSORS:
        for tool in backend.emulator_tools(name, None):
            if missing := backend.missing_tool(tool):
                pytest.skip(missing)


def at(text):
    return f"misbehaving.c:{next(n for n, line in enumerate(LINES, 1) if text in line)}"


# The status, words of the message, and words of the output.
ON_BOTH = {
    "segfaults": ("crash", f"wrote through a null pointer) at {at('// null')}", "n is 17"),
    "reads_past": ("crash", f"read 8 bytes past the end of x at {at('(reads_past)')}", ""),
    "loops": ("timeout", f" s at {at('// for ever')}", ""),
}
ON_ARM = {
    "aborts": ("crash", f"heap) at {at('(aborts)')}", "n != 17"),
    "exits": ("crash", "called exit(0)", "giving up"),
    "overruns_heap": ("crash", "SIGABRT", "free()"),
    "overflows_stack": ("crash", "stack overflowed", ""),
    "writes_far_past": ("crash", "wrote 400,000 bytes past the end of y", ""),
    "reads_past_in_threads": ("crash", f"past the end of x at {at('// all at once')}", ""),
    "kills_a_later_case": ("crash", "but this case passes alone", ""),
    "allocates": ("crash", "kept allocating", ""),
}


@pytest.fixture(scope="module")
def results_of(tmp_path_factory):
    keys = {
        name: from_file("misbehaving.c", name, timeout=0.03 if name == "loops" else 12)
        for name in ON_BOTH | ON_ARM
    }
    kernels = load_suites(
        [write_suite(tmp_path_factory.mktemp("qemu"), keys, emulate=[*PROCESSORS], **FEW_CASES)]
    )

    def run(name, processor):
        index = list(keys).index(name)
        emulator = next(each for each in emulators_of(kernels[index]) if each.name == processor)
        job = RunCases(index, kernels[index].variants[0], [0, 1], 600.0, emulator=emulator)
        return worker.run(job).results

    with closing(Worker(cpu_devices("here")[0], kernels, Settings())) as worker:
        yield run


@pytest.mark.parametrize(
    ("processor", "name"),
    [*(("aarch64", name) for name in ON_BOTH | ON_ARM), *(("riscv64", name) for name in ON_BOTH)],
)
def test_a_misbehaviour_is_pinned_on_its_case(results_of, processor, name):
    status, words, printed = (ON_BOTH | ON_ARM)[name]
    before, guilty = results_of(name, processor)
    assert (before.status, guilty.status) == ("pass", status)
    assert words in guilty.failure.message
    assert printed in guilty.failure.output


def in_process(kernel, emulator, variant=0):
    device = cpu_devices("here")[0].emulating(emulator)
    return Runner(kernel, kernel.variants[variant], device, Settings(effort="quick"))


def runners(folder, source, text, **keys):
    write_files(folder, {source: text})
    keys = {"source": source, "emulate": [*PROCESSORS]} | FEW_CASES | keys
    (kernel,) = load_suites([write_suite(folder, {"k": keys})])
    assert len(emulators_of(kernel)) == len(PROCESSORS)
    return (in_process(kernel, emulator) for emulator in emulators_of(kernel))


def test_more_arguments_than_registers_reach_a_function_of_cxx(tmp_path):
    types = {"int8": "-3", "uint32": "4294967295", "float32": "0.5", "float64": "-1e300"}
    numbers = [*types.items()] * 5
    names = {"float32": "float", "float64": "double"}
    declared = [f"{names.get(t, f'{t}_t')} v{i}" for i, (t, _) in enumerate(numbers)]
    arrived = " && ".join(f"v{i} == {value}" for i, (_, value) in enumerate(numbers))
    text = f"""
        #include <numeric>
        #include <stdexcept>
        extern "C" float dot({", ".join(declared)}, const float *a, const float *b, int64_t n) {{
            try {{
                if ({arrived}) throw std::runtime_error("arrived");
            }} catch (const std::exception &) {{
                return std::inner_product(a, a + n, b, 0.0);
            }}
            return 0;
        }}
    """
    args = [*(f"{name}({value})" for name, value in numbers), "a", "b", "n"]
    for runner in runners(tmp_path, "dot.cpp", text, op="dot", args=args, returns="y"):
        assert runner.run(runner.matrix[0]).status == "pass"


def test_without_a_supervisor_a_crash_costs_only_the_launcher(tmp_path):
    text = """
        #include <fenv.h>
        void relu6(const float *x, float *y, int64_t n) {
            if (n == 5) *(volatile int *)0 = 0;
            if (n == 17) fesetround(FE_UPWARD);
            while (n--) y[n] = x[n] < 0 ? 0 : x[n] > 6 ? 6 : x[n];
        }
    """
    for runner in runners(tmp_path, "k.c", text):
        results = [runner.run(case) for case in runner.matrix]
        assert [r.failure and r.failure.cause for r in results] == ["SIGSEGV", "fp_mode", None]
    with pytest.raises(Failed, match="set `entry` to one of: relu6"):
        next(runners(tmp_path, "k.c", text, entry="relu"))


def small_cases(kernel, runner):
    matrix = Matrix(kernel, kernel.variants[0], "quick")
    cases = [case for case in matrix if 2 < math.prod(case.shape.sizes) < 600]
    assert cases
    return (runner.run(case) for case in cases)


def test_each_planted_fault_shows_on_exactly_its_models():
    wrong_on = {}
    for kernel in load_suites(["simd_faults"]):
        wrong_on[kernel.name] = [
            emulator.model.split(" ", 2)[-1]
            for emulator in emulators_of(kernel)
            if any(result.failure for result in small_cases(kernel, in_process(kernel, emulator)))
        ]
    assert wrong_on == {
        "neg-loads-first": ["NEON"],
        "dot-in-16-bits": ["NEON"],
        "dot-of-chars": ["NEON", "riscv64"],
        "neg-steps-by-8": ["SVE 128"],
        "dot-of-4-lanes": ["SVE 256", "SVE 512"],
        "dot-zeroes-tail": ["SVE 128", "SVE 256", "SVE 512"],
        "neg-ignores-vl": ["RVV 128"],
        "dot-tail-agnostic": ["RVV 128", "RVV 256", "RVV 512"],
    }


def test_the_bundled_kernels_pass():
    for kernel in with_emulation(load_suites(["simd"]), PROCESSORS):
        runner = in_process(kernel, emulators_of(kernel)[-1])
        assert {result.status for result in small_cases(kernel, runner)} == {"pass"}, kernel.name


def test_a_report_names_the_length_and_the_saved_case_runs_there(tmp_path):
    finished = run_suite(tmp_path, "simd_faults", "-j", "1", "-k", "neg-steps-by-8/float32/8")
    assert finished.status == 1
    assert "emulated aarch64 SVE 128; not on emulated aarch64 SVE 256" in finished.text
    assert "smallest  shape [5]" in finished.text
    again = orchestrate(tmp_path, "repro", "neg-steps-by-8/float32/8", "--save", "saved")
    assert (again.status, "SVE 128" in again.text, "never written" in again.text) == (1, True, True)

    def script():
        command = [sys.executable, "-I", tmp_path / "saved/repro.py"]
        return subprocess.run(command, capture_output=True, text=True)

    assert "4 of 8 elements of y are wrong" in script().stdout
    (source,) = (tmp_path / "saved/kernel").rglob("sve.c")
    source.write_text(source.read_text().replace("i += 8", "i += svcntw()"))
    assert script().stdout.endswith("PASSED\n")


def test_an_offset_that_wraps_at_32_bits_is_found_in_half_precision_cxx(tmp_path):
    text = """
        extern "C" void sum(const DTYPE *x, DTYPE *y, int64_t m, int64_t k, int64_t step) {
            for (int64_t row = 0; row < m; row++) {
                float sum = 0;
                for (int64_t i = 0; i < k; i++) sum += x[(INDEX)(row * step) + i];
                y[row] = sum;
            }
        }
    """
    keys = {"op": "sum", "args": ["x", "y", "m", "k", "x.stride(0)"], "attrs": {"axis": -1}}
    keys |= {"shapes": [[5, 3]], "layouts": ["far"], "dtypes": ["float16"]}
    for index, status in (("int64_t", "pass"), ("int32_t", "fail")):
        runner = next(runners(tmp_path, "k.cpp", text, defines={"INDEX": index}, **keys))
        assert runner.run(runner.matrix[0]).status == status
