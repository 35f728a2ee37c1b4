"""Conditions see each tensor as the launch's `args` do."""

import numpy as np
import pytest

from tests.support import write_files
from tests.workers.real_worker import worker_for
from workers.cases.scope import LAUNCHES, case_scope
from workers.launch.plans import LaunchPlanner

ADD = [
    "a",
    "b",
    "y",
    "a.shape(0)",
    "y.shape(1)",
    *(f"{t}.stride({i})" for t in "aby" for i in "01"),
]
SUM = ["x", "y", "m", "k", "n", "x.stride(0)", "x.stride(1)", "y.stride(0)"]
BACKWARD = {"entry": "f", "args": ["dy", "dx", "m", "k", "n", "dy.stride(0)", "dx.stride(0)"]}
BROADCAST = {"a": [3, 1], "b": [3, 4]}


def in_conditions(runner, case, args):
    about = runner.kernel, runner.variant, runner.op, case, None
    scope = case_scope(*about, lambda case: runner.case_data(case).inputs)
    calls = (text.removesuffix(")").replace("(", ".").split(".") for text in args if "." in text)
    fields = [(name, call.replace("stride", "strides"), int(axis)) for name, call, axis in calls]
    return {
        tuple(getattr(launch[name], field)[axis] for name, field, axis in fields)
        for launch in scope[LAUNCHES]
    }


@pytest.mark.parametrize(
    ("op", "keys"),
    [
        ("add", {"args": ADD, "shapes": [[3, 4], [5], [2, 3, 4], BROADCAST]}),
        ("add", {"args": ADD, "shapes": [[3, 4]], "inplace": {"y": "b"}, "align": 16}),
        ("sum", {"args": SUM, "shapes": [[3, 4, 5]], "backward": BACKWARD}),
    ],
)
def test_a_condition_sees_what_a_native_launch_is_passed(runner_for, monkeypatch, op, keys):
    where = f"{keys['args'][0]}.stride(0) < 1000"
    runner = runner_for("void f() {}", op, entry="f", where=where, inputs="normal", **keys)
    passed, make_call = set(), LaunchPlanner._evaluate

    def record(*arguments):
        call = make_call(*arguments)
        pairs = zip(runner.kernel.launch(call.step).args, call.args, strict=True)
        passed.add(tuple(value.value for text, value in pairs if "." in text))
        return call

    monkeypatch.setattr(LaunchPlanner, "_evaluate", record)
    assert len({case.layout for case in runner.matrix}) >= 5
    for case in runner.matrix:
        passed.clear()
        runner.run(case)
        assert passed == in_conditions(runner, case, runner.kernel.launch(case.direction).args)


def test_a_condition_sees_what_an_array_kernel_is_passed(runner_for):
    passed = set()

    def add(a, b, *facts):
        passed.add(facts)
        return np.asarray(a + b)

    args = ["a", "b", "a.shape(0)", "a.shape(1)", "a.stride(0)", "b.stride(0)", "b.stride(-1)"]
    shapes = [[3, 4], [2, 3, 4], BROADCAST]
    runner = runner_for(add, "add", args=args, shapes=shapes, where="a.shape(1) < 9")
    for case in runner.matrix:
        passed.clear()
        assert runner.run(case).status == "pass"
        assert passed == in_conditions(runner, case, args)


def test_where_skip_and_xfail_follow_the_strides(tmp_path):
    source = """
        void relu6(const float *x, float *y, long n, long stride) {
            for (long i = 0; i < n; i++) y[i] = x[i * !!stride] > 0 ? x[i * !!stride] : 0;
            if (!stride) y[0] = -1;
        }"""
    write_files(tmp_path, {"k.c": source})
    keys = {"source": "k.c", "args": ["x", "y", "n", "x.stride(0)"], "shapes": [[9]]}
    keys |= {"inputs": ["normal"], "where": ["x.stride(0) < 2"]}
    keys["skip"] = [{"when": "x.stride(0) < 0", "reason": "backward"}]
    keys["xfail"] = [{"when": "x.stride(0) == 0", "reason": "repeated"}]
    with worker_for(tmp_path, {"k": keys}) as worker:
        statuses = {result.id.rpartition("/")[2]: result.status for result in worker.run("k")}
    skipped = dict.fromkeys(("transposed", "stepped", "reversed"), "skip")
    assert statuses == {"9": "pass", "offset": "pass", "broadcast": "xfail", **skipped}


def test_a_condition_on_the_inputs_alone_keeps_every_shape(runner_for):
    plain, narrowed = (runner_for(np.exp, "exp", where=each) for each in ([], "inputs == 'wide'"))
    assert list(narrowed.matrix) == list(plain.matrix)
