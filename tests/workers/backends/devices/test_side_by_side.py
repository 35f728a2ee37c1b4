"""One run, through Ray, across back ends."""

import pytest

from tests.suite_files import write_suite
from tests.support import need, orchestrate, run_suite, write_files
from tests.workers.backends.devices.helpers import statuses
from tests.workers.backends.devices.test_conformance import SOURCES

LAUNCHED = ("c", "opencl", "triton", "torch")


@pytest.mark.extras
def test_c_opencl_triton_and_torch_pass_side_by_side_and_cuda_is_built(tmp_path, opencl, no_gpu):
    kernels = {}
    for backend in (*LAUNCHED, "cuda"):
        need(backend)
        suffix, source = SOURCES[backend]
        write_files(tmp_path, {f"for_{backend}{suffix}": source})
        kernels[f"relu6-{backend}"] = {"backend": backend, "source": f"for_{backend}{suffix}"}
    axes = {"shapes": [[1], [33]], "inputs": ["normal"], "layouts": ["contiguous"]}
    suite = write_suite(tmp_path, kernels, op="relu6", directions=["forward"], **axes)
    finished = run_suite(tmp_path, suite, ray=True, env=no_gpu)

    assert finished.status == 0, finished.text
    results = finished.by_kernel()
    expected = {f"relu6-{backend}": {"pass"} for backend in LAUNCHED} | {"relu6-cuda": {"built"}}
    assert {name: statuses(each) for name, each in results.items()} == expected
    assert results["relu6-opencl"][0]["device"].startswith("opencl:")
    lines = {line.split()[0]: line for line in finished.text.splitlines() if line.strip()}
    assert all("passed" in lines[backend] for backend in LAUNCHED)
    assert "interpret" in lines["triton"]
    assert "built" in lines["cuda"]
    assert "passed" not in lines["cuda"]


def test_the_device_suites_and_the_gpu_suite_list_with_no_device(tmp_path):
    finished = orchestrate(tmp_path, "list", "gpu", "--op", "poisson", "--effort", "quick")

    assert finished.status == 0, finished.text
    for kernel in ("poisson-cuda", "poisson-opencl", "poisson-paddle-gpu"):
        assert any(kernel in line and "golden=1" in line for line in finished.text.splitlines())
