import textwrap

import pytest

from orchestrator.api.kernels import find_device, make_kernel
from tests.support import UNJUDGED
from workers.model.job import Settings
from workers.runner.runner import Runner


@pytest.fixture
def runner_for(tmp_path):
    """A runner in this process, for a function or for C source that does not crash."""

    def make(kernel, op, effort="quick", seed=0, **keys):
        if isinstance(kernel, str):
            path = tmp_path / "kernel.c"
            path.write_text("#include <math.h>\n#include <stdint.h>\n" + textwrap.dedent(kernel))
            kernel = path
        described = make_kernel(kernel, op, keys)
        device = find_device(described.backend, None)
        return Runner(described, described.variants[0], device, Settings(seed, effort))

    return make


@pytest.fixture
def causes(runner_for):
    """The check and cause of every failure. Every case with something to judge must run."""

    def find(kernel, op, **keys):
        runner = runner_for(kernel, op, **keys)
        results = [runner.run(case) for case in runner.matrix]
        assert any(result.status != "skip" for result in results)
        assert {r.reason for r in results if r.status == "skip"} <= UNJUDGED
        return {(r.failure.check, r.failure.cause) for r in results if r.failure}

    return find
