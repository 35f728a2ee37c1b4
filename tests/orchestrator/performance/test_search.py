"""Which configurations a search tries, and which one each case is given afterwards."""

import pytest

from orchestrator.errors import UsageError
from orchestrator.performance.request import timed_kernel
from orchestrator.performance.search import SearchOrder, Space
from orchestrator.run.selection import Selection, select
from orchestrator.run.tuned import Tuned, Winner
from orchestrator.suite import load_suites
from tests.orchestrator.performance.kernels import write_suite
from tests.support import SUITES
from workers.cases.matrix import Matrix
from workers.cases.scope import supports


@pytest.fixture
def kernel(tmp_path):
    def load(keys):
        write_suite(tmp_path, keys)
        return load_suites([str(tmp_path / "suite.toml")])[0]

    return load


def grid(parameters, values):
    lists = (f"P{number} = {list(range(values))}" for number in range(parameters))
    return f"tune = {{ {', '.join(lists)} }}"


def run_search(space, budget, seed, cost=sum):
    search, tried = SearchOrder(space, budget, seed), []
    while points := search.propose([min(tried, key=cost)] if tried else []):
        tried += points
    return tried


def test_without_a_budget_every_allowed_configuration_is_tried_once(kernel):
    space = Space(kernel(grid(2, 4) + '\nrestrictions = ["P0 + P1 <= 2"]'))
    assert sorted(run_search(space, None, 0)) == [(0, 0), (0, 1), (0, 2), (1, 0), (1, 1), (2, 0)]


def test_a_budget_is_kept_and_the_seed_decides_the_search(kernel):
    space = Space(kernel(grid(12, 10) + '\nrestrictions = ["P0 != 3"]'))
    tried = run_search(space, 40, seed=1)
    assert len(set(tried)) == len(tried) == 40 and tried[0] == space.default
    assert all(point[0] != 3 for point in tried)
    assert tried == run_search(space, 40, seed=1) != run_search(space, 40, seed=2)
    with pytest.raises(UsageError, match="--budget"):
        SearchOrder(space, None, 0)


def test_a_search_closes_in_on_the_fastest(kernel):
    space = Space(kernel(grid(4, 8)))

    def cost(point):
        return sum(abs(value - 5) for value in point)

    found = [min(map(cost, run_search(space, 100, seed, cost))) for seed in range(10)]
    assert found == [0] * 10  # 100 blind draws of the 4,096 would find it once in 40.


def tuned(*winners, model="Xeon"):
    return Tuned.of(
        Winner(kernel="relu6-c", device_model=model, dtype="float32", shape=(n,), params=params)
        for n, params in winners
    )


def test_each_case_gets_the_nearest_winner_that_supports_it(kernel):
    keys = 'tune = { W = [1, 4, 8] }\nwhere = ["n % W == 0"]\ninputs = ["normal"]\n'
    shapes = 'layouts = ["contiguous"]\nshapes = [[7], [8], [1000], [1004]]'
    (build,) = select([kernel(keys + shapes)], Selection(), "quick")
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
def test_winners_that_the_suite_has_outgrown_are_refused(kernel, keys, said):
    with pytest.raises(UsageError, match=said):
        tuned((16, {"W": 8})).check([kernel(keys)])


def test_a_file_of_another_format_is_refused(tmp_path):
    path = tmp_path / "tuned.json"
    tuned((16, {"W": 8})).write(path)
    assert Tuned.read(path).updated([]) == tuned((16, {"W": 8}))
    path.write_text(path.read_text().replace('"version": 1', '"version": 2'))
    with pytest.raises(UsageError, match="format 2"):
        Tuned.read(path)


def test_every_bundled_kernel_has_a_shape_to_be_timed_on():
    for kernel in load_suites([str(SUITES / "full.toml")]):
        if kernel.axes.shapes is None:
            matrix = Matrix(timed_kernel(kernel), kernel.variants[0], "standard")
            assert supports(kernel, matrix.variant, matrix.op, matrix[0]), kernel.name
            assert matrix.work(matrix[0]) >= 2**16, kernel.name
