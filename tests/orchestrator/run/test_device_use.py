"""What a run says of a card that it did not use, and when that makes it incomplete."""

import pytest
from msgspec.structs import replace

from orchestrator.run.request import Requirement
from tests.orchestrator.run.scripted import ScriptedPool, drive, node
from workers.model.device import Device

DEFAULTS = '[defaults]\nop = "relu6"\nshapes = [[3]]\ninputs = ["normal"]\n'
KERNELS = {
    "c": 'source = "k.c"',
    "cuda": 'source = "k.cu"',
    "opencl": 'source = "k.cl"',
    "torch": 'source = "k.py"\nbackend = "torch"',
}
CPU_BUILD = {"unusable": {"torch": {"cuda": "install a CUDA build"}}}
NO_EXTRA = {"missing": {"cuda": "install the extra"}}


def run(folder, backends, require=(), state=None, kinds=("cuda",), **request):
    report = node("a", **state or {})
    cards = (Device("a", kind, 0, f"H100 by {kind}", 2**30, card="0000:3b") for kind in kinds)
    report = replace(report, devices=(*report.devices, *cards))

    def script(device, result):
        if device.kind == "cuda" and report.unusable and "torch" in result.id:
            result.note = "it cannot use this GPU"
            return "skip"
        return "pass"

    suite = DEFAULTS + "".join(f"[[kernel]]\n{KERNELS[name]}\n" for name in backends)
    resources = {"require": tuple(map(Requirement.parse, require))}
    return drive(folder, suite, ScriptedPool([report], script), resources, **request)


@pytest.mark.parametrize(
    ("backends", "state", "words"),
    [
        (["c"], None, ["stood idle", "no case of this run was for it"]),
        (["torch"], CPU_BUILD, ["stood idle", "install a CUDA build"]),
        (["c", "cuda"], NO_EXTRA, ["stood idle", "install the extra"]),
        (["torch", "cuda"], CPU_BUILD, ["some kernels did not run", "install a CUDA build"]),
        (["torch", "cuda"], NO_EXTRA, ["some kernels did not run", "install the extra"]),
    ],
)
def test_what_kept_kernels_from_a_card_is_said_and_fails_its_requirement(
    tmp_path, backends, state, words
):
    free = run(tmp_path, backends, state=state)
    (notice,) = free.notices
    assert [word for word in words if word not in notice] == []
    assert free.ended.status == 0

    required = run(tmp_path, backends, ["cuda"], state)
    assert required.ended.status == 3
    assert ["--require cuda is not met" in why for why in required.ended.incomplete] == [True]


def test_a_framework_meets_the_requirement_without_the_cuda_extra(tmp_path):
    recorded = run(tmp_path, ["c", "torch"], ["cuda:H100"], NO_EXTRA)
    assert (recorded.ended.status, recorded.notices) == (0, [])


def test_a_card_that_opencl_used_is_not_idle(tmp_path):
    assert run(tmp_path, ["c", "opencl"], kinds=("cuda", "opencl")).notices == []


def test_building_needs_no_launch(tmp_path):
    recorded = run(tmp_path, ["cuda"], ["cuda"], build_only=True)
    assert (recorded.ended.status, recorded.notices) == (0, [])
