"""A tuning file, and which of its winners each case is given."""

import pytest

from orchestrator.errors import UsageError
from orchestrator.run.selection import Selection, select
from orchestrator.run.tuned import Tuned, Winner
from tests.orchestrator.performance.kernels import load_kernel


def tuned(*winners, model="Xeon"):
    return Tuned.of(
        Winner(kernel="relu6-c", device_model=model, dtype="float32", shape=(n,), params=params)
        for n, params in winners
    )


def test_each_case_gets_the_nearest_winner_that_supports_it(tmp_path):
    keys = 'tune = { W = [1, 4, 8] }\nwhere = ["n % W == 0"]\ninputs = ["normal"]\n'
    shapes = 'layouts = ["contiguous"]\nshapes = [[7], [8], [1000], [1004]]'
    (build,) = select([load_kernel(tmp_path, keys + shapes)], Selection(), "quick")
    file = tuned((16, {"W": 4}), (4096, {"W": 8}))
    given = {
        part.matrix[index].shape.sizes[0]: part.variant.params.get("W")
        for part in file.split(build, "Xeon", "quick")
        for index in part.indices
    }
    assert given == {7: None, 8: 4, 1000: 8, 1004: 4}
    assert file.split(build, "EPYC", "quick") == [build]


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ("tune = { W = [1, 2] }", "no longer has W=8"),
        ('tune = { W = [1, 8] }\nrestrictions = ["W < 8"]', "breaks the restriction"),
        ('name = "other"', "for none of this suite"),
    ],
)
def test_winners_that_the_suite_has_outgrown_are_refused(tmp_path, keys, said):
    with pytest.raises(UsageError, match=said):
        tuned((16, {"W": 8})).check([load_kernel(tmp_path, keys)])


def test_a_file_of_another_format_is_refused(tmp_path):
    path = tmp_path / "tuned.json"
    tuned((16, {"W": 8})).write(path)
    assert Tuned.read(path).updated([]) == tuned((16, {"W": 8}))
    path.write_text(path.read_text().replace('"version": 1', '"version": 2'))
    with pytest.raises(UsageError, match="format 2"):
        Tuned.read(path)
