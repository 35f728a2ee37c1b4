"""Which configurations a search tries."""

import pytest

from orchestrator.errors import UsageError
from orchestrator.performance.request import timed_kernel
from orchestrator.performance.search import SearchOrder, Space
from orchestrator.suite import load_suites
from tests.orchestrator.performance.kernels import load_kernel
from tests.support import SUITES
from workers.cases.matrix import Matrix
from workers.cases.scope import supports
from workers.ops import all_ops


def grid(parameters, values):
    lists = (f"P{number} = {list(range(values))}" for number in range(parameters))
    return f"tune = {{ {', '.join(lists)} }}"


def run_search(space, budget, seed, cost=sum):
    search, tried = SearchOrder(space, budget, seed), []
    while points := search.propose([min(tried, key=cost)] if tried else []):
        tried += points
    return tried


def test_without_a_budget_every_allowed_configuration_is_tried_once(tmp_path):
    space = Space(load_kernel(tmp_path, grid(2, 4) + '\nrestrictions = ["P0 + P1 <= 2"]'))
    assert sorted(run_search(space, None, 0)) == [(0, 0), (0, 1), (0, 2), (1, 0), (1, 1), (2, 0)]


def test_a_budget_is_kept_and_the_seed_decides_the_search(tmp_path):
    space = Space(load_kernel(tmp_path, grid(12, 10) + '\nrestrictions = ["P0 != 3"]'))
    tried = run_search(space, 40, seed=1)
    assert len(set(tried)) == len(tried) == 40 and tried[0] == space.default
    assert all(point[0] != 3 for point in tried)
    assert tried == run_search(space, 40, seed=1) != run_search(space, 40, seed=2)
    with pytest.raises(UsageError, match="--budget"):
        SearchOrder(space, None, 0)


def test_a_search_closes_in_on_the_fastest(tmp_path):
    space = Space(load_kernel(tmp_path, grid(4, 8)))

    def cost(point):
        return sum(abs(value - 5) for value in point)

    found = [min(map(cost, run_search(space, 100, seed, cost))) for seed in range(10)]
    assert found == [0] * 10  # 100 blind draws of the 4,096 would find it once in 40.


def test_every_bundled_kernel_has_a_shape_to_be_timed_on():
    kernels = [k for k in load_suites([str(SUITES / "full.toml")]) if k.axes.shapes is None]
    assert {kernel.op for kernel in kernels} == set(all_ops())
    for kernel in kernels:
        matrix = Matrix(timed_kernel(kernel), kernel.variants[0], "standard")
        assert supports(kernel, matrix.variant, matrix.op, matrix[0]), kernel.name
        assert matrix.work(matrix[0]) >= 2**16, kernel.name
