import threading

import numpy as np
import pytest

import orchestrator
from orchestrator.backend import MachineError
from tests.support import write_files

RELU6 = """
    #include <stdint.h>
    void relu6(const float *x, float *y, int64_t n) {
        for (int64_t i = 0; i < n + EXTRA; i++) y[i] = x[i] < 0 ? 0 : x[i] > TOP ? TOP : x[i];
    }
"""
RIGHT = {"EXTRA": 0, "TOP": 6}


def softmax(x):
    shifted = np.exp(x - x.max(-1, keepdims=True))
    return shifted / shifted.sum(-1, keepdims=True, dtype=np.float64).astype(x.dtype)


@pytest.fixture
def source(tmp_path):
    write_files(tmp_path, {"relu6.c": RELU6})
    return tmp_path / "relu6.c"


def test_a_right_function_passes_and_its_results_come_back():
    results = orchestrator.check(softmax, op="softmax", effort="quick")
    assert {result.status for result in results} == {"pass", "skip"}
    skipped = (result for result in results if result.status == "skip")
    assert {result.shape[-1] for result in skipped} == {0}  # An empty row has no maximum.
    assert {(result.kernel, result.op, result.backend) for result in results} == {
        ("softmax", "softmax", "python")
    }


def test_a_wrong_function_fails_with_the_report_of_a_run():
    with pytest.raises(AssertionError) as raised:
        orchestrator.check(lambda x: np.maximum(x, 0), op="relu6", effort="quick", seed=7)
    report = str(raised.value)
    assert "gives wrong values" in report and "smallest" in report and "seed      7" in report
    assert "orchestrate repro" not in report
    assert any(result.failed and result.check == "value" for result in raised.value.results)


def test_keywords_are_a_suites_keys_and_may_be_python_objects():
    seen = []
    results = orchestrator.check(
        np.square,
        op="square",
        backward=lambda x, dy: 2 * x * dy,
        dtypes=[np.float32, "f64"],
        shapes=[(3, 5)],
        inputs="normal",
        layouts="contiguous",
        checks=[lambda y: seen.append(y.shape)],
    )
    assert [(result.dtype, result.direction) for result in results] == [
        (dtype, direction)
        for dtype in ("float32", "float64")
        for direction in ("forward", "backward")
    ]
    assert seen == [(3, 5), (3, 5)]


def test_a_wrong_keyword_is_named_with_a_suggestion():
    with pytest.raises(orchestrator.UsageError, match="did you mean `softmax`"):
        orchestrator.check(softmax, op="sofmax")
    with pytest.raises(orchestrator.UsageError, match="did you mean `shapes`"):
        orchestrator.check(softmax, op="softmax", shapez=[[2, 3]])


def test_a_check_in_which_nothing_ran_does_not_pass():
    with pytest.raises(orchestrator.CheckFailed, match="nothing ran: not today"):
        orchestrator.check(softmax, op="softmax", effort="quick", skip=[{"reason": "not today"}])


def test_a_source_that_crashes_does_not_take_the_test_with_it(source):
    write_files(source.parent, {"crash.c": "void relu6(void) { *(volatile int *)0 = 1; }"})
    with pytest.raises(orchestrator.CheckFailed, match="SIGSEGV"):
        orchestrator.check(source.parent / "crash.c", op="relu6", shapes=[[4]], inputs="normal")


def test_a_built_kernel_has_a_callable_inputs_and_expected_outputs(source):
    built = orchestrator.build(source, op="relu6", shape=(4, 50), inputs="large", defines=RIGHT)
    assert built.inputs[0].shape == (4, 50) and built.inputs[0].dtype == np.float32
    np.testing.assert_array_equal(built.expected, np.clip(built.inputs[0], 0, 6))
    np.testing.assert_array_equal(built(*built.inputs), built.expected)
    assert built([-1, 3, 9]).tolist() == [0, 3, 6]
    assert built.allowed.shape == (4, 50) and built.allowed.max() < 1e-6
    assert built.time(0.01).median > 0


def test_a_built_kernel_that_is_wrong_is_not_timed(source):
    wrong = {**RIGHT, "TOP": 5}
    built = orchestrator.build(source, op="relu6", shape=[50], inputs="large", defines=wrong)
    with pytest.raises(orchestrator.CheckFailed, match="is 5, not"):
        built.time()


def test_a_built_kernel_that_overruns_raises(source):
    built = orchestrator.build(source, op="relu6", shape=[8], defines={**RIGHT, "EXTRA": 1})
    with pytest.raises(orchestrator.CheckFailed, match="past the end of y"):
        built(*built.inputs)


def test_a_build_that_fails_carries_the_compilers_words(source):
    with pytest.raises(orchestrator.CheckFailed, match="EXTRA"):
        orchestrator.build(source, op="relu6", shape=[8])


@pytest.fixture
def suite(source):
    text = """
        [[kernel]]
        op = "relu6"
        source = "relu6.c"
        defines = { EXTRA = 0, TOP = 5 }
        shapes = [["1..300"]]
        inputs = ["small", "large"]
        layouts = ["contiguous"]
    """
    write_files(source.parent, {"suite.toml": text})
    return source.parent / "suite.toml"


def test_a_suite_can_be_iterated(suite, tmp_path):
    run = orchestrator.run_suite(suite, store=tmp_path / "store", workers=1, effort="quick")
    results = list(run)
    assert len({result.id for result in results}) == len(results) == 600
    assert {result.id.rpartition("/")[2] for result in results if result.failed} == {"large"}
    assert run.exit_status == 1


def test_leaving_the_loop_ends_the_run(suite, tmp_path):
    suite.write_text(suite.read_text() + "seeds = 300")  # Far more than can run meanwhile.
    run = orchestrator.run_suite(suite, k="small", store=tmp_path / "store", workers=1)
    for result in run:
        assert result.status == "pass"
        break
    assert run.exit_status == 130


def test_what_is_flaky_in_a_run_is_flaky_in_a_check(tmp_path):
    source = f"""
        import pathlib, numpy as np
        def relu6(x):
            log = pathlib.Path({str(tmp_path / "log")!r})
            log.open("a").write(".")
            return np.clip(x, 0, 6) + np.float32(len(log.read_text()) <= 2)
    """
    keys = {"shapes": [[4]], "inputs": ["normal"], "layouts": ["contiguous"]}
    table = "".join(f"{key} = {value}\n" for key, value in keys.items())
    suite = f'[[kernel]]\nop = "relu6"\nsource = "k.py"\n{table}'
    write_files(tmp_path, {"k.py": source, "suite.toml": suite})
    run = orchestrator.run_suite(tmp_path / "suite.toml", store=tmp_path / "store", workers=1)
    assert [result.status for result in run] == ["flaky"]
    namespace = {}
    exec((tmp_path / "k.py").read_text(), namespace)
    for kernel in (tmp_path / "k.py", namespace["relu6"]):
        (tmp_path / "log").unlink()
        with pytest.raises(orchestrator.CheckFailed, match="FLAKY") as raised:
            orchestrator.check(kernel, op="relu6", **keys)
        assert [result.status for result in raised.value.results] == ["flaky"]


def test_a_function_is_called_on_the_thread_of_the_test():
    threads = set()

    def relu6(x):
        threads.add(threading.current_thread())
        return np.clip(x, 0, 6)

    orchestrator.check(relu6, op="relu6", shapes=[[4]], inputs="normal")
    assert threads == {threading.current_thread()}


def test_cases_that_the_machine_kept_from_running_are_no_pass():
    def square(x):
        if x.size > 5:
            raise MachineError("the card fell off the bus")
        return x * x

    with pytest.raises(orchestrator.OrchestrateError, match="the card fell off the bus"):
        orchestrator.check(square, op="square", shapes=[[5], [17]], inputs=["normal"])
