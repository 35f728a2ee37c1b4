"""The bundled suite `classic`, at its full shapes."""

import pytest

from tests.support import SUITES, run_suite


@pytest.mark.slow
def test_the_classic_suite_passes_with_all_poisson_values_at_their_full_shapes(tmp_path):
    finished = run_suite(tmp_path, SUITES / "classic.toml", "-j", "1")
    assert (finished.status, finished.statuses) == (0, {"pass"}), finished.text
    goldens = sorted(each["shape"] for each in finished.results if "golden" in each["id"])
    assert goldens == [[16, 1024, 1024], [32, 3, 1024, 768]]
    assert len({each["op"] for each in finished.results}) == 5
