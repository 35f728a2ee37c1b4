"""Two faults of a kernel are told apart, one is not, and a hint holds beyond the run's cases."""

import pytest

from tests.support import SUITES
from tests.workers.real_worker import from_file, worker_for

NAN = "only when an input is NaN"
TWO = {
    "narrow_index_loses_nan": {NAN, "only when n > 256"},
    "narrow_index_wrong_tail": {"only when n mod 4 != 0", "only when n > 256"},
    "wrong_tail_loses_nan": {NAN, "only when n mod 8 != 0"},
}
ONE = ("wrong_tail", "wrong_for_rare_values", "no_lower_clamp", "no_upper_clamp")
MATMUL = """
    void matmul(const float *a, const float *b, float *y, long m, long n, long k) {
        for (long i = 0; i < m * n; i++) {
            double sum = 0;
            for (long j = 0; j < k / 4 * 4; j++)
                sum += (double)a[i / n % 32 * k + j] * b[j * n + i % n];
            y[i] = sum;
        }
    }
"""


@pytest.fixture(scope="module")
def worker(tmp_path_factory):
    folder = tmp_path_factory.mktemp("separation")
    (folder / "matmul.c").write_text(MATMUL)
    kernels = {name: from_file("wrong.c", name) for name in (*TWO, *ONE)}
    source = SUITES / "faults/elementwise/memory.c"
    kernels["caches_by_size"] = {"op": "add", "source": source, "entry": "add_caches_operand"}
    misleading = [[20], [24], [48], [96], [100], [1025]]  # Those that fail are no multiple of 3.
    kernels["few_shapes"] = from_file("wrong.c", "no_tail", shapes=misleading)
    kernels["few_small_shapes"] = from_file("wrong.c", "narrow_index_wrong_tail", shapes=[["1..9"]])
    kernels["matmul"] = {"op": "matmul", "source": "matmul.c", "args": [*"abymnk"]}
    with worker_for(folder, kernels) as worker:
        yield worker


@pytest.mark.parametrize("name", TWO)
def test_two_faults_share_out_the_failures(worker, name):
    failed = [result for result in worker.run(name) if result.failure]
    faults = worker.triage(name, [result.index for result in failed]).faults
    assert {fault.diagnosis.pattern for fault in faults} == TWO[name]
    assert sorted(id for fault in faults for id in fault.ids) == sorted(r.id for r in failed)
    for fault in faults:
        assert fault.example.id in fault.ids and fault.example.failure
        if "where" in fault.diagnosis.hint:
            assert fault.diagnosis.hint.endswith("The kernel's other failures remain.")


def test_faults_in_two_dims_are_told_apart(worker):
    patterns = [fault.diagnosis.pattern for fault in worker.triage("matmul").faults]
    assert patterns == ["only when k mod 4 != 0", "only when m > 32"]


@pytest.mark.parametrize("name", ONE)
def test_one_fault_stays_one(worker, name):
    reply = worker.triage(name)
    assert reply.diagnosis and not reply.faults


def test_a_kernel_that_keeps_state_has_no_parts(worker):
    assert not worker.triage("caches_by_size").faults


def test_a_condition_that_only_the_suites_shapes_fit_is_not_printed(worker):
    diagnosis = worker.diagnose("few_shapes")
    assert diagnosis.pattern == "only when n mod 8 != 0"
    assert diagnosis.hint.endswith('`where = ["n % 8 == 0"]`.')


def test_no_where_is_suggested_under_which_other_shapes_fail(worker):
    diagnosis = worker.diagnose("few_small_shapes")
    assert diagnosis.label == "shape [1], x = [0]" and diagnosis.hint is None
