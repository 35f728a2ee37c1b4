"""Which device gets which case."""

import pytest

from orchestrator.pools.base import NodeFound, NodeLost
from orchestrator.run.request import Requirement
from orchestrator.run.selection import Selection
from tests.orchestrator.run.scripted import ScriptedPool, drive, node
from tests.suite_files import kernel_table

SIZES = range(1, 21)
C = kernel_table("c", "k.c", SIZES)
CUDA = kernel_table("cuda", "k.cu", SIZES)
GPUS = [node("a", cards=["H100", "H100"]), node("b", cards=["A100"])]


def reasons(recorded, status="skip"):
    return {result.reason for *_, result in recorded.results if result.status == status}


@pytest.mark.parametrize(
    ("spread", "slots"),
    [
        ("model", {"H100", "A100"}),
        ("any", {"any"}),
        ("each", {"a/cuda:0", "a/cuda:1", "b/cuda:0"}),
    ],
)
def test_each_case_runs_once_in_each_slot(tmp_path, spread, slots):
    recorded = drive(tmp_path, CUDA, ScriptedPool(GPUS), {"spread": spread})
    assert recorded.count_by(lambda target, _: target.slot) == dict.fromkeys(slots, 20)
    assert {device.kind for _, device, _ in recorded.results} == {"cuda"}
    assert recorded.ended.status == 0


def test_required_features_choose_the_device_or_give_the_reason(tmp_path):
    suite = kernel_table("wide", "k.c", SIZES, 'requires = ["AVX512F"]')
    suite += kernel_table("tiles", "k.c", SIZES, 'requires = ["avx512f", "amx_tile"]')
    pool = ScriptedPool([node("old"), node("new", model="Lake", features=["avx512f"])])
    recorded = drive(tmp_path, suite, pool)
    where = recorded.count_by(lambda target, device: (target.kernel, device and device.node))
    assert where == {("wide", "new"): 20, ("tiles", None): 20}
    assert reasons(recorded) == {"requires amx_tile, which no device has"}
    assert recorded.ended.status == 0


def test_without_its_device_a_kernel_is_built_interpreted_or_skipped(tmp_path):
    suite = CUDA + kernel_table("opencl", "k.cl", SIZES)
    suite += kernel_table("triton", "k.py", SIZES, 'backend = "triton"')
    suite += kernel_table("jax", "k.py", [1], 'backend = "jax"\ndirections = ["forward"]')
    missing = {"missing": {"jax": "pip install jax"}}
    recorded = drive(
        tmp_path, suite, ScriptedPool([node("a", **missing), node("b", model="Lake", **missing)])
    )
    seen = {(target.kernel, target.note, result.status) for target, _, result in recorded.results}
    assert seen == {
        ("cuda", "built only", "built"),
        ("triton", "interpreted", "pass"),
        ("opencl", None, "skip"),
        ("jax", None, "skip"),
    }
    assert recorded.statuses["built"] == 20
    assert all(
        any(hint in why for why in reasons(recorded)) for hint in ("pocl", "pip install jax")
    )


@pytest.mark.parametrize(("build_only", "status"), [(False, 3), (True, 0)])
def test_building_alone_is_enough_only_when_it_was_asked_for(tmp_path, build_only, status):
    recorded = drive(tmp_path, CUDA, ScriptedPool([node("a")]), build_only=build_only)
    assert (recorded.statuses, recorded.ended.status) == ({"built": 20}, status)


def test_a_compiler_that_is_broken_everywhere_is_never_green(tmp_path):
    pool = ScriptedPool([node("a", cards=["H100"], broken={"c": "cc exits with 1"})])
    recorded = drive(tmp_path, C + CUDA, pool)
    assert recorded.statuses == {"pass": 20, "skip": 20}
    assert recorded.ended.status == 3
    assert "cc exits with 1" in recorded.ended.incomplete[0]


def test_a_case_too_large_for_one_device_moves_to_a_larger_one(tmp_path):
    def script(device, result):
        return (
            "skip" if result.shape[0] > 18 or (device.memory < 2**32 and result.index) else "pass"
        )

    recorded = drive(tmp_path, C, ScriptedPool([node("small"), node("big", memory=2**33)], script))
    assert {n for n, result in recorded.by_size.items() if result.status == "skip"} == {19, 20}
    assert {d.node for _, d, r in recorded.results if r.status == "pass" and r.index} == {"big"}


def test_a_model_that_joins_gets_every_case_and_skips_are_withdrawn(tmp_path):
    joining = [node("late", model="Lake", features=["avx512f"])]

    def script(device, result):
        if joining:
            pool.send(NodeFound(joining.pop()))
        return "pass"

    pool = ScriptedPool([node("a")], script)
    recorded = drive(tmp_path, C + kernel_table("wide", "k.c", SIZES, 'requires = "avx512f"'), pool)
    where = recorded.count_by(lambda target, device: (target.kernel, device.model))
    assert where == {("c", "Zen"): 20, ("c", "Lake"): 20, ("wide", "Lake"): 20}
    assert recorded.ended.status == 0


def test_the_limit_on_workers_holds_and_no_model_is_left_out(tmp_path):
    pool = ScriptedPool([node("a", cores=8, cards=["H100"]), node("b", cores=8, cards=["A100"])])
    recorded = drive(tmp_path, C + CUDA, pool, {"workers": 2})
    assert (recorded.statuses, pool.most_at_once, len(pool.started)) == ({"pass": 60}, 2, 3)


def test_nodes_are_asked_only_about_the_selected_back_ends(tmp_path):
    pool = ScriptedPool([node("a")])
    drive(tmp_path, C + CUDA, pool, selection=Selection(backends=("c",)))
    assert pool.setup.backends == ["c"]


def test_a_few_workers_span_the_cluster(tmp_path):
    pool = ScriptedPool([node("a", cores=8), node("b", cores=8)])
    drive(tmp_path, C, pool, {"workers": 2})
    assert [device.node for device in pool.started] == ["a", "b"]


@pytest.mark.parametrize(
    ("text", "status"),
    [("cuda", 0), ("CUDA:h100:2", 0), ("cuda::3", 0), ("cuda:H100:3", 3), ("opencl", 3)],
)
def test_required_devices_that_are_absent_make_the_run_incomplete(tmp_path, text, status):
    recorded = drive(tmp_path, CUDA, ScriptedPool(GPUS), {"require": (Requirement.parse(text),)})
    assert (recorded.statuses, recorded.ended.status) == ({"pass": 40}, status)
    said = [f"--require {text} is not met" in why for why in recorded.ended.incomplete]
    assert said == ([True] if status else [])


def test_required_devices_that_go_down_in_mid_run_make_it_incomplete(tmp_path):
    def script(device, result):
        return NodeLost("b", "unplugged") if device.node == "b" else "pass"

    pool = ScriptedPool([node(name, cards=["H100"]) for name in "ab"], script)
    recorded = drive(tmp_path, CUDA, pool, {"require": (Requirement.parse("cuda:H100:2"),)})
    assert (recorded.statuses, recorded.ended.status) == ({"pass": 20}, 3)


def test_the_run_waits_for_required_devices(tmp_path):
    class Late(ScriptedPool):
        asked = 0

        def poll(self, seconds):
            self.asked += 1
            if self.asked == 50:
                self.send(NodeFound(GPUS[0]))
            return super().poll(seconds)

    resources = {"require": (Requirement.parse("cuda"),), "wait": 600}
    recorded = drive(tmp_path, CUDA, Late([node("head")]), resources)
    assert (recorded.statuses, recorded.ended.status) == ({"pass": 20}, 0)
