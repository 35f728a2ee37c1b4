"""Which device gets which case."""

import pytest

from orchestrator.pools.base import NodeFound, NodeLost
from orchestrator.pools.nodes import as_offered, card_index, node_name
from orchestrator.run.request import Requirement
from orchestrator.run.selection import Selection
from tests.orchestrator.run.running import kernel_table
from tests.orchestrator.run.scripted import ScriptedPool, drive, node

SIZES = range(1, 21)
C = kernel_table("c", "k.c", SIZES)
CUDA = kernel_table("cuda", "k.cu", SIZES)
GPUS = [node("a", cards=["H100", "H100"]), node("b", cards=["A100"])]


def reasons(heard, status="skip"):
    return {result.reason for *_, result in heard.results if result.status == status}


@pytest.mark.parametrize(
    ("spread", "slots"),
    [
        ("model", {"H100", "A100"}),
        ("any", {"any"}),
        ("each", {"a/cuda:0", "a/cuda:1", "b/cuda:0"}),
    ],
)
def test_each_case_runs_once_in_each_slot(tmp_path, spread, slots):
    heard = drive(tmp_path, CUDA, ScriptedPool(GPUS), {"spread": spread})
    assert heard.count_by(lambda target, _: target.slot) == dict.fromkeys(slots, 20)
    assert {device.kind for _, device, _ in heard.results} == {"cuda"}
    assert heard.ended.status == 0


def test_required_features_choose_the_device_or_give_the_reason(tmp_path):
    suite = kernel_table("wide", "k.c", SIZES, 'requires = ["AVX512F"]')
    suite += kernel_table("tiles", "k.c", SIZES, 'requires = ["avx512f", "amx_tile"]')
    pool = ScriptedPool([node("old"), node("new", model="Lake", features=["avx512f"])])
    heard = drive(tmp_path, suite, pool)
    where = heard.count_by(lambda target, device: (target.kernel, device and device.node))
    assert where == {("wide", "new"): 20, ("tiles", None): 20}
    assert reasons(heard) == {"requires amx_tile, which no device has"}
    assert heard.ended.status == 0


def test_without_its_device_a_kernel_is_built_interpreted_or_skipped(tmp_path):
    suite = CUDA + kernel_table("opencl", "k.cl", SIZES)
    suite += kernel_table("triton", "k.py", SIZES, 'backend = "triton"')
    suite += kernel_table("jax", "k.py", [1], 'backend = "jax"\ndirections = ["forward"]')
    missing = {"missing": {"jax": "pip install jax"}}
    heard = drive(
        tmp_path, suite, ScriptedPool([node("a", **missing), node("b", model="Lake", **missing)])
    )
    seen = {(target.kernel, target.note, result.status) for target, _, result in heard.results}
    assert seen == {
        ("cuda", "built only", "built"),
        ("triton", "interpreted", "pass"),
        ("opencl", None, "skip"),
        ("jax", None, "skip"),
    }
    assert heard.statuses["built"] == 20
    assert all(any(hint in why for why in reasons(heard)) for hint in ("pocl", "pip install jax"))


@pytest.mark.parametrize(("build_only", "status"), [(False, 3), (True, 0)])
def test_building_alone_is_enough_only_when_it_was_asked_for(tmp_path, build_only, status):
    heard = drive(tmp_path, CUDA, ScriptedPool([node("a")]), build_only=build_only)
    assert (heard.statuses, heard.ended.status) == ({"built": 20}, status)


def test_a_compiler_that_is_broken_everywhere_is_never_green(tmp_path):
    pool = ScriptedPool([node("a", cards=["H100"], broken={"c": "cc exits with 1"})])
    heard = drive(tmp_path, C + CUDA, pool)
    assert heard.statuses == {"pass": 20, "skip": 20}
    assert heard.ended.status == 3
    assert "cc exits with 1" in heard.ended.incomplete[0]


def test_a_case_too_large_for_one_device_moves_to_a_larger_one(tmp_path):
    def script(device, result):
        return (
            "skip" if result.shape[0] > 18 or (device.memory < 2**32 and result.index) else "pass"
        )

    heard = drive(tmp_path, C, ScriptedPool([node("small"), node("big", memory=2**33)], script))
    assert {n for n, result in heard.by_size.items() if result.status == "skip"} == {19, 20}
    assert {d.node for _, d, r in heard.results if r.status == "pass" and r.index} == {"big"}


def test_a_model_that_joins_gets_every_case_and_skips_are_withdrawn(tmp_path):
    joining = [node("late", model="Lake", features=["avx512f"])]

    def script(device, result):
        if joining:
            pool.send(NodeFound(joining.pop()))
        return "pass"

    pool = ScriptedPool([node("a")], script)
    heard = drive(tmp_path, C + kernel_table("wide", "k.c", SIZES, 'requires = "avx512f"'), pool)
    where = heard.count_by(lambda target, device: (target.kernel, device.model))
    assert where == {("c", "Zen"): 20, ("c", "Lake"): 20, ("wide", "Lake"): 20}
    assert heard.ended.status == 0


def test_the_limit_on_workers_holds_and_no_model_is_left_out(tmp_path):
    pool = ScriptedPool([node("a", cores=8, cards=["H100"]), node("b", cores=8, cards=["A100"])])
    heard = drive(tmp_path, C + CUDA, pool, {"workers": 2})
    assert (heard.statuses, pool.most_at_once, len(pool.started)) == ({"pass": 60}, 2, 3)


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
    heard = drive(tmp_path, CUDA, ScriptedPool(GPUS), {"require": (Requirement.parse(text),)})
    assert (heard.statuses, heard.ended.status) == ({"pass": 40}, status)
    assert all(f"--require {text} is not met" in why for why in heard.ended.incomplete)


def test_required_devices_that_go_down_in_mid_run_make_it_incomplete(tmp_path):
    def script(device, result):
        return NodeLost("b", "unplugged") if device.node == "b" else "pass"

    pool = ScriptedPool([node(name, cards=["H100"]) for name in "ab"], script)
    heard = drive(tmp_path, CUDA, pool, {"require": (Requirement.parse("cuda:H100:2"),)})
    assert (heard.statuses, heard.ended.status) == ({"pass": 20}, 3)


def test_the_run_waits_for_required_devices(tmp_path):
    class Late(ScriptedPool):
        asked = 0

        def poll(self, seconds):
            self.asked += 1
            if self.asked == 50:
                self.send(NodeFound(GPUS[0]))
            return super().poll(seconds)

    resources = {"require": (Requirement.parse("cuda"),), "wait": 600}
    heard = drive(tmp_path, CUDA, Late([node("head")]), resources)
    assert (heard.statuses, heard.ended.status) == ({"pass": 20}, 0)


def test_a_node_offers_what_ray_was_told_under_its_label():
    report = node("a", cores=8, cards=["NVIDIA H100"] * 4)
    told = {"Resources": {"CPU": 2.0, "GPU": 1.0}, "Labels": {"device-model": "H100-sxm"}}
    offered = [(device.name, device.model) for device in as_offered(report, told).devices]
    assert offered == [("cpu:0", "Zen"), ("cpu:1", "Zen"), ("cuda:0", "H100-sxm")]
    assert as_offered(report, {"Resources": {}}).devices == ()
    assert (card_index("3", "5,3"), card_index("1", "")) == (1, 1)


def test_nodes_of_one_host_get_different_names():
    entry = {"NodeName": "10.0.0.1", "NodeManagerAddress": "10.0.0.1", "NodeManagerHostname": "box"}
    assert [node_name(entry, taken) for taken in ([], ["box"])] == ["box", "box-2"]
