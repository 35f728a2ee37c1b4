"""The same faults in C, OpenCL and CUDA get the same verdicts."""

import pytest

from tests.workers.backends.devices.helpers import (
    KERNELS,
    POCL_MODELS,
    run_kernels,
    statuses,
    verdicts,
)

SHAPES = [[33], [64]]
OUT_OF_BOUNDS = (
    "has_no_guard",
    "writes_past_the_end",
    "writes_before_the_start",
    "reads_past_the_end",
    "reads_before_the_start",
)
CHECKS = {
    "drops_the_tail": "memory",
    "no_clamp_in_the_tail": "value",
    "changes_its_input": "memory",
    "adds_to_its_output": "memory",
    **dict.fromkeys(OUT_OF_BOUNDS, "memory"),
}
ENVIRONMENTS = [
    pytest.param("c", "host"),
    pytest.param("opencl", "opencl", marks=pytest.mark.extras),
    pytest.param("opencl", "opencl_copying", marks=pytest.mark.extras),
    pytest.param("cuda", "stand_in", marks=pytest.mark.extras),
    pytest.param("cuda", "stand_in_unmapped", marks=pytest.mark.extras),
    pytest.param("cuda", "gpu", marks=pytest.mark.gpu),
]


def run_faults(folder, env, backend, names, **keys):
    source = folder / {"c": "faults.c", "opencl": "faults.cl", "cuda": "faults.cu"}[backend]
    source.write_bytes((KERNELS / "faults.h").read_bytes())
    launch = {} if backend == "c" else {"block": [32]}
    defaults = {"op": "relu6", "source": source.name, "shapes": SHAPES, **launch, **keys}
    kernels = {name: {"entry": name} for name in names}
    return run_kernels(folder, env, kernels, inputs=[{"x": "uniform(-9, 20)"}], **defaults)


@pytest.mark.parametrize(("backend", "environment"), ENVIRONMENTS)
def test_each_fault_is_caught_by_its_check(tmp_path, request, backend, environment):
    results = run_faults(
        tmp_path, request.getfixturevalue(environment), backend, ["right", *CHECKS]
    )

    assert statuses(results.pop("right")) == {"pass"}
    caught = {name: {check for _, check in verdicts(each)} for name, each in results.items()}
    assert caught == {name: {check} for name, check in CHECKS.items()}
    for name in ("drops_the_tail", "no_clamp_in_the_tail", "has_no_guard"):
        assert [each["status"] for each in results[name] if each["shape"] == [64]] == ["pass"]


@pytest.mark.parametrize(("backend", "environment"), ENVIRONMENTS)
def test_an_illegal_access_or_a_hang_costs_only_its_case(tmp_path, request, backend, environment):
    env = request.getfixturevalue(environment)
    names, shapes = ["strays_at_17", "hangs_at_17"], [[3], [17], [33]]
    results = run_faults(tmp_path, env, backend, names, shapes=shapes, timeout=1)

    for name, status in (("strays_at_17", "crash"), ("hangs_at_17", "timeout")):
        by_size = {each["shape"][0]: each["status"] for each in results[name]}
        assert by_size == {3: "pass", 17: status, 33: "pass"}


@pytest.mark.parametrize(("backend", "environment"), ENVIRONMENTS[:2])
def test_host_memory_shows_even_a_read_whose_value_is_not_used(
    tmp_path, request, backend, environment
):
    env = request.getfixturevalue(environment)
    results = run_faults(tmp_path, env, backend, ["reads_and_discards"], shapes=[[5]])

    (result,) = results["reads_and_discards"]
    if backend == "opencl" and not result["device_model"].startswith(POCL_MODELS):
        pytest.skip("optional: only PoCL's CPU device works in the host's memory")
    assert (result["status"], result["check"]) == ("crash", "memory")
    assert "4 bytes past the end of x" in result["message"]
