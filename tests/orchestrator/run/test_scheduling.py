"""Order, repeats, timeouts and losses: every case ends with one result, whoever answers first."""

import itertools

import pytest

from orchestrator.pools.base import NodeLost, WorkerGone, WorkerReplaced
from orchestrator.store import Store
from tests.orchestrator.run.scripted import ScriptedPool, drive, node
from tests.suite_files import kernel_table
from workers.model.job import Diagnose, RunCases

C = kernel_table("c", "k.c", range(1, 61))
CARD = kernel_table("cuda", "k.cu", range(1, 21))
TWO_CARDS = [node("a", cards=["H100", "H100"])]


def failing(*sizes, status="fail"):
    return lambda device, result: status if result.shape[0] in sizes else "pass"


def builds_in_order(pool):
    jobs = (job for _, job in pool.jobs if isinstance(job, RunCases))
    labels = (f"{pool.setup.kernels[job.kernel].name}/{job.variant.dtype}" for job in jobs)
    return [label for label, _ in itertools.groupby(labels)]


@pytest.mark.parametrize(("cores", "seed"), [(1, 0), (2, 1), (2, 2), (7, 3), (7, 4), (40, 5)])
def test_what_is_skipped_after_timeouts_depends_on_the_plan_alone(tmp_path, cores, seed):
    script = failing(5, 20, 31, 33, 58, status="timeout")
    recorded = drive(tmp_path, C, ScriptedPool([node("a", cores)], script, seed))
    expected = {n: "timeout" if n in (5, 20, 31) else "pass" for n in range(1, 32)}
    expected |= dict.fromkeys(range(32, 61), "skip")
    assert {n: result.status for n, result in recorded.by_size.items()} == expected
    assert "after 3 timeouts" in recorded.by_size[60].reason
    assert Store(tmp_path / "store").open().counts() == recorded.statuses


def test_a_wrong_kernel_fails_on_another_card_too(tmp_path):
    pool = ScriptedPool(TWO_CARDS, failing(4))
    recorded = drive(tmp_path, CARD, pool)
    assert (recorded.by_size[4].status, recorded.by_size[4].attempts) == ("fail", 2)
    assert next(d for d, job in pool.jobs if job.indices == [3]) not in {
        device for _, device, result in recorded.results if result.status == "fail"
    }


@pytest.mark.parametrize(("cards", "attempts"), [(["H100"], 2), (["H100", "H100"], 3)])
def test_a_failure_that_does_not_repeat_is_flaky_and_fails_the_run(tmp_path, cards, attempts):
    once = ["fail"]

    def script(device, result):
        return once.pop() if once and result.shape == (4,) else "pass"

    recorded = drive(tmp_path, CARD, ScriptedPool([node("a", cards=cards)], script))
    assert (recorded.by_size[4].status, recorded.by_size[4].attempts) == ("flaky", attempts)
    assert (recorded.statuses["pass"], recorded.ended.status) == (19, 1)


def test_a_bad_card_is_named(tmp_path):
    pool = ScriptedPool(TWO_CARDS, lambda device, _: "fail" if device.index else "pass")
    recorded = drive(tmp_path, CARD, pool)
    failures = [result for result in recorded.by_size.values() if result.status != "pass"]
    assert {result.status for result in failures} == {"fail"}
    assert all("twice on a/cuda:1 and passed on a/cuda:0" in result.reason for result in failures)
    assert recorded.notices == ["a/cuda:1 may be faulty: cases fail there and pass elsewhere"]


@pytest.mark.parametrize("seed", range(5))
def test_workers_that_die_now_and_then_cost_no_result(tmp_path, seed):
    launches = itertools.count(1)

    def script(device, result):
        if next(launches) % 17 == 0:
            return WorkerReplaced(device, "killed")
        return failing(9, 40)(device, result)

    recorded = drive(tmp_path, C, ScriptedPool([node("a", 3), node("b", 2)], script, seed))
    assert recorded.notices
    assert (len(recorded.by_size), recorded.statuses) == (60, {"pass": 58, "fail": 2})


def test_only_the_case_that_keeps_killing_its_worker_is_given_up_on(tmp_path):
    def script(device, result):
        return WorkerReplaced(device, "out of memory") if result.shape == (12,) else "pass"

    recorded = drive(tmp_path, C, ScriptedPool([node("a", 2)], script))
    assert recorded.statuses == {"pass": 59, "crash": 1}
    assert "given up on: out of memory" in recorded.by_size[12].failure.message


def test_a_node_that_keeps_killing_its_worker_gets_no_kernel_blamed(tmp_path):
    def script(device, result):
        return WorkerReplaced(device, "out of memory") if device.node == "sick" else "pass"

    class SickIsQuick(ScriptedPool):
        def poll(self, seconds):
            if len(self._out) == 2 and len(self.jobs) < 30:
                device = next(device for device in self._out if device.node == "sick")
                self.send(self._perform(device, self._out.pop(device)))
            return super().poll(seconds)

    recorded = drive(tmp_path, C, SickIsQuick([node("sick"), node("well")], script))
    assert (recorded.statuses, recorded.ended.status) == ({"pass": 60}, 0)


def test_a_device_that_is_gone_is_replaced_by_one_that_had_no_worker(tmp_path):
    def script(device, result):
        return "pass" if device.index else WorkerGone(device, "it does not start")

    recorded = drive(tmp_path, C, ScriptedPool([node("a", 2)], script), {"workers": 1})
    assert (recorded.statuses, recorded.ended.status) == ({"pass": 60}, 0)


def test_losing_the_last_capable_node_is_incomplete_and_resumes(tmp_path):
    def script(device, result):
        lost = device.kind == "cuda" and result.shape == (10,)
        return NodeLost("gpu", "unplugged") if lost else "pass"

    nodes = [node("cpu"), node("gpu", cores=0, cards=["H100"])]
    first = drive(tmp_path, C + CARD, ScriptedPool(nodes, script))
    assert first.ended.status == 3
    assert first.ended.incomplete == ("no device is left to run cuda on H100",)
    assert first.count_by(lambda target, _: target.kernel)["c"] == 60

    still_down = drive(tmp_path, C + CARD, ScriptedPool(nodes[:1]), resume="latest")
    assert (still_down.statuses, still_down.ended.status) == (first.statuses, 3)

    pool = ScriptedPool(nodes)
    resumed = drive(tmp_path, C + CARD, pool, resume="latest")
    assert (resumed.statuses, resumed.ended.status) == ({"pass": 80}, 0)
    assert pool.started == [nodes[1].devices[0]]


def test_kernels_of_one_op_and_dtype_run_together_and_each_build_in_one_go(tmp_path):
    suite = "".join(kernel_table(n, "k.c", range(1, 40), 'dtypes = ["f32", "f64"]') for n in "ab")
    pool = ScriptedPool([node("a")])
    drive(tmp_path, suite, pool)
    assert builds_in_order(pool) == ["a/float32", "b/float32", "a/float64", "b/float64"]


def test_last_times_failures_go_first_and_then_the_slowest(tmp_path):
    suite = kernel_table("quick", "k.c", range(1, 5), 'dtypes = "f16"')
    suite += kernel_table("slow", "k.c", range(1, 30), 'dtypes = "f32"')
    suite += kernel_table("wrong", "k.c", range(100, 110), 'dtypes = "f64"')
    drive(tmp_path, suite, ScriptedPool([node("a")], failing(107)))
    pool = ScriptedPool([node("a")], failing(107))
    recorded = drive(tmp_path, suite, pool)
    assert builds_in_order(pool) == ["wrong/float64", "slow/float32", "quick/float16"]
    assert recorded.results[0][2].id == "wrong/float64/107"
    assert recorded.statuses == {"fail": 1, "pass": 42}


def test_each_group_of_failures_is_diagnosed_once_with_its_smallest_case_first(tmp_path):
    suite = kernel_table("c", "k.c", [9, 8, 7, 3], 'dtypes = ["f32", "f64"]')
    pool = ScriptedPool([node("a", 2)], failing(9, 7))
    drive(tmp_path, suite, pool)
    (job,) = (job for _, job in pool.jobs if isinstance(job, Diagnose))
    assert (job.variant.dtype, job.indices) == ("float32", [2, 0])


def test_fail_fast_stops_at_the_first_failure(tmp_path):
    recorded = drive(tmp_path, C, ScriptedPool([node("a")], failing(3)), fail_fast=True)
    assert recorded.statuses["fail"] == 1 and recorded.statuses["pass"] < 30
    assert recorded.ended.status == 1 and "--fail-fast" in recorded.ended.incomplete[0]


@pytest.mark.parametrize("seed", range(5))
def test_an_interrupted_run_keeps_what_arrived_and_resumes_with_the_rest(tmp_path, seed):
    pool = ScriptedPool([node("a", 4)], seed=seed)
    first = drive(tmp_path, C, pool, interrupted=lambda: len(pool.jobs) > 8)
    assert first.ended.status == 130 and 0 < len(first.results) < 60
    again = ScriptedPool([node("a", 4)])
    resumed = drive(tmp_path, C, again, resume="latest")
    assert (len(resumed.by_size), resumed.ended.status) == (60, 0)
    asked = {index + 1 for _, job in again.jobs for index in job.indices}
    assert asked == set(range(1, 61)) - set(first.by_size)


def test_statistical_cases_share_one_budget_of_false_alarms(tmp_path):
    sampler = kernel_table("sampler", "k.c", range(1, 5)).replace('"relu6"', '"poisson"')
    pool = ScriptedPool([node("a")])
    drive(tmp_path, C + sampler, pool)
    assert pool.setup.settings.false_alarm == 1e-6 / 4


def test_builds_that_share_references_go_to_one_worker(tmp_path):
    dtypes = 'dtypes = ["f32", "f64", "f16"]'
    suite = "".join(kernel_table(name, "k.c", range(1, 9), dtypes) for name in "abc")
    pool = ScriptedPool([node("a", 2)])
    drive(tmp_path, suite, pool)
    first = [(device.index, job.variant.dtype) for device, job in pool.jobs[:2]]
    assert first == [(0, "float32"), (1, "float64")]
