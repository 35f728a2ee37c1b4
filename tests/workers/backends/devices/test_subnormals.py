"""A device that may flush subnormals does not fail a right kernel for it."""

from types import SimpleNamespace

import numpy as np
import pytest
from msgspec.structs import replace

from orchestrator.api.kernels import find_device, make_kernel
from tests.support import need
from workers.model.job import Settings
from workers.runner.runner import Runner


def flushing_neg(x):
    return np.where(abs(x) < np.finfo(x.dtype).tiny, 0, -x).astype(x.dtype)


@pytest.mark.parametrize(("dtype", "fails"), [("float32", False), ("float64", True)])
def test_flushing_is_allowed_only_in_the_dtypes_that_the_device_flushes(dtype, fails):
    kernel = make_kernel(flushing_neg, "neg", {"dtypes": [dtype], "shapes": [[300]]})
    device = replace(find_device("python", None), flushes=frozenset({"float32"}))
    runner = Runner(kernel, kernel.variants[0], device, Settings())
    assert {runner.run(case).status for case in runner.matrix} - {"pass"} == (
        {"fail"} if fails else set()
    )


@pytest.mark.extras
@pytest.mark.parametrize(
    ("single", "half", "flushes"),
    [(1, 1, set()), (0, 1, {"float32", "bfloat16"}), (1, 0, {"float16"})],
)
def test_an_opencl_card_is_asked_for_its_subnormals_and_its_address(single, half, flushes):
    need("opencl")
    import pyopencl as cl

    from workers.backends.opencl.driver import describe

    other_bits = cl.device_fp_config.INF_NAN
    answers = SimpleNamespace(
        name="A card",
        platform=SimpleNamespace(name="NVIDIA CUDA"),
        type=cl.device_type.GPU,
        global_mem_size=2**30,
        extensions="cl_khr_fp16 cl_nv_device_attribute_query",
        single_fp_config=other_bits | single * cl.device_fp_config.DENORM,
        half_fp_config=other_bits | half * cl.device_fp_config.DENORM,
        pci_domain_id_nv=1,
        pci_bus_id_nv=0x3B,
    )
    asked = {name for name in vars(answers) if not hasattr(cl.Device, name)}
    device = describe("here", 0, answers)
    assert (device.flushes, device.card, asked) == (flushes, "0001:3b", set())
