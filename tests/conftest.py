import gc
import os

import pytest
from hypothesis import HealthCheck, settings

from workers.system.environment import ONE_BLAS_THREAD

# As in the command: references that run in this process would keep a second core spinning.
os.environ.update(ONE_BLAS_THREAD)
gc.set_threshold(50_000)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Tests share one build cache, which is not the user's."""
    base = tmp_path_factory.getbasetemp()
    shared = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ORCHESTRATE_CACHE", str(shared / "cache"))
        patch.delenv("RAY_ADDRESS", raising=False)
        yield


def pytest_collection_modifyitems(items):
    """The longest tests go first, or one worker would run them after the other has finished."""
    items.sort(key=lambda item: not item.get_closest_marker("longest"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """Fails the skips that would hide a test that was meant to run.

    Those are an empty parametrisation, and a missing extra or GPU when `-m` names the test's
    marker, as `make test-extras` and `make test-gpu` do. A reason that starts with "optional:"
    is for what those targets do not promise, and stays a skip.
    """
    report = yield
    if report.skipped and call.excinfo.errisinstance(pytest.skip.Exception):
        reason = str(call.excinfo.value)
        selected = item.config.option.markexpr
        asked_for = any(m in selected and item.get_closest_marker(m) for m in ("extras", "gpu"))
        if "empty parameter set" in reason or (asked_for and not reason.startswith("optional:")):
            report.outcome, report.longrepr = "failed", f"this test may not be skipped: {reason}"
    return report
