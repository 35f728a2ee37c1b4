import numpy as np

from workers.runner.ahead import MOST_CASES, MOST_WORK, upcoming_cases

RELU = """
void relu(const float *x, float *y, long n) {
    for (long i = 0; i < n; i++) y[i] = x[i] < 0 || (n == 7 && i == 6) ? 0 : x[i];
}
"""


def batches_of(runner):
    batches = []
    for each in upcoming_cases(runner, range(len(runner.matrix)), lambda: batches.append([])):
        batches[-1].append(each)
    return batches


def test_a_case_that_is_drawn_ahead_gets_the_data_and_result_of_its_own_turn(runner_for):
    runner = runner_for(RELU, "relu", shapes=[["1..9"]], seeds=2)
    batches = batches_of(runner)
    assert [len(batch) for batch in batches[:4]] == [1, 2, 4, 8]
    assert max(map(len, batches)) == MOST_CASES
    upcoming = [each for batch in batches for each in batch]
    assert [index for index, _, _ in upcoming] == list(range(len(runner.matrix)))
    statuses = set()
    for index, case, drawn in upcoming:
        assert drawn.data.inputs["x"].tobytes() == runner.case_data(case).inputs["x"].tobytes()
        early, alone = runner.run(case, index, drawn), runner.run(case, index)
        assert (early.id, early.status, early.failure) == (alone.id, alone.status, alone.failure)
        assert early.seconds > drawn.seconds
        statuses.add(early.status)
    assert statuses == {"pass", "fail"}


def test_a_large_case_is_drawn_in_its_turn(runner_for):
    shapes = [[3], [4], [MOST_WORK + 1], [5]]
    runner = runner_for(RELU, "relu", shapes=shapes, inputs="normal", layouts="contiguous")
    is_early = [bool(drawn) for batch in batches_of(runner) for _, _, drawn in batch]
    assert is_early == [True, True, False, True]


def test_nothing_is_drawn_ahead_for_a_users_op_or_an_array_kernel(runner_for, tmp_path):
    ops = tmp_path / "ops.py"
    ops.write_text("import orchestrator\n@orchestrator.op('x -> y')\ndef same(x): return x\n")
    for runner in (
        runner_for(RELU, f"{ops}:same", entry="relu", shapes=[[3]]),
        runner_for(lambda x: np.maximum(x, 0), "relu", shapes=[[3]]),
    ):
        assert {drawn for batch in batches_of(runner) for _, _, drawn in batch} == {None}
