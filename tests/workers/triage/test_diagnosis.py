"""From a group of failures to the smallest case, the pattern and the explaining key."""

import numpy as np
import pytest

from tests.support import SUITES, write_files
from tests.workers.real_worker import from_file, worker_for
from workers.model.job import Diagnose

# The smallest case, the pattern, and words of the hint. None is for none at all.
EXPECTED = {
    "no_upper_clamp": ("shape [1], x = [7]", None, None),
    "no_tail": ("shape [1], x = [0]", "only when n mod 8 != 0", 'where = ["n % 8 == 0"]'),
    "loses_nan": ("shape [1], x = [nan]", "only when an input is NaN", "`finite = true`"),
    "flushes": (
        "shape [1], x = [1e-38]",
        "only when an input is subnormal",
        'subnormals = "flush"',
    ),
    "short_scratch": ("shape [301], x all 0", "only when n > 300", 'where = ["n <= 300"]'),
    "in_place": ("shape [1], x = [-1]", None, 'clobbers = ["x"]'),
    "adds_to_output": ("shape [1], x = [1]", "only when n > 0", 'accumulates = ["y"]'),
    "inexact": ("shape [1], x = [2]", None, "`ulps = 8`"),
    "aborts_on_infinity": ("shape [1], x = [inf]", "only when an input is infinite", "finite"),
    "reads_whole_vectors": ("shape [1], x = [0]", "only when n mod 4 != 0", "`overread = 16`"),
}
PYTHON = """
    import numpy as np

    def rounds_operands(a, b):
        def cut(x):
            return (x.copy().view(np.uint32) & np.uint32(0xFFFFE000)).view(np.float32)
        return cut(a) @ cut(b)

    def forgets_the_last_column(x):
        e = np.exp(x - x.max(-1, keepdims=True))
        return e / (e[..., :-1] if x.shape[-1] == 5 else e).sum(-1, keepdims=True)

    def sigmoid(x):
        return np.exp(x) / (1 + np.exp(x))

    def cvm(x, cvm, offsets, use_cvm):
        assert offsets[0] == 0 and offsets[-1] == len(x) and (np.diff(offsets) >= 0).all()
        return x[:, 2:] + (len(x) > 2)
"""


@pytest.fixture(scope="module")
def worker(tmp_path_factory):
    folder = tmp_path_factory.mktemp("diagnosis")
    write_files(folder, {"wrong.py": PYTHON})
    names = (*EXPECTED, "hangs_on_nan")
    kernels = {name: from_file("wrong.c", name) for name in names}
    kernels["reads_whole_vectors"] |= {"shapes": [["1..12"]], "inputs": ["normal"]}
    kernels["aborts_on_infinity"] |= {"shapes": [[99], [1000]]}
    kernels["hangs_on_nan"] |= {"shapes": [[50]], "inputs": ["special"], "timeout": 600}
    kernels["needs_alignment"] = from_file("wrong.c", "needs_alignment", shapes=[[3], [9]])
    kernels["within_where"] = from_file("wrong.c", "no_upper_clamp", where=["n % 12 == 0"])
    own = {"inputs": [{"x": "uniform(100, 200)"}], "shapes": [[40]]}
    kernels["own_distribution"] = from_file("wrong.c", "no_upper_clamp", **own)
    kernels["divide"] = from_file("wrong.c", "truncating_divide", op="floor_divide", dtypes="int32")
    python = {"source": "wrong.py", "inputs": ["normal"], "layouts": ["contiguous"]}
    kernels["tf32"] = python | {"op": "matmul", "entry": "rounds_operands", "shapes": [[9, 33, 7]]}
    rows = {"op": "softmax", "entry": "forgets_the_last_column", "shapes": [[3, 4, "1..8"]]}
    kernels["rows"] = python | rows
    ragged = {"op": "cvm", "attrs": {"use_cvm": [False]}, "shapes": [[40, 11, 7]]}
    kernels["ragged"] = python | ragged
    kernels["overflows"] = {"op": "sigmoid", "source": "wrong.py"}
    kernels["wrong_from_65"] = from_file("wrong.c", "wrong_from_65")
    with worker_for(folder, kernels) as worker:
        yield worker


@pytest.mark.parametrize("name", EXPECTED)
def test_a_failure_leads_to_its_smallest_case_pattern_and_key(worker, name):
    label, pattern, hint = EXPECTED[name]
    diagnosis = worker.diagnose(name)
    assert diagnosis.label == label
    assert diagnosis.pattern == pattern
    assert diagnosis.hint is None if hint is None else hint in diagnosis.hint


def test_a_hang_shrinks_without_waiting_for_its_deadline(worker):
    diagnosis = worker.diagnose("hangs_on_nan", [0], hangs=True)
    assert diagnosis.label == "shape [1], x = [nan]"


def test_a_crash_on_unaligned_tensors_names_the_least_alignment(worker):
    assert "`align = 32`" in worker.diagnose("needs_alignment").hint


def test_narrow_operands_are_named(worker):
    assert '`operands = "tf32"`' in worker.diagnose("tf32").hint


def test_shrinking_stays_inside_where(worker):
    assert worker.diagnose("within_where").case.shape.sizes == (12,)


def test_shrinking_stays_inside_the_suites_own_distribution(worker):
    (value,) = np.frombuffer(worker.diagnose("own_distribution").case.values["x"], np.float32)
    assert 100 <= value <= 200


def test_shrinking_makes_no_divisor_zero(worker):
    diagnosis = worker.diagnose("divide")
    a, b = (np.frombuffer(diagnosis.case.values[name], np.int32) for name in "ab")
    assert diagnosis.failure.cause == "mismatch"
    assert a.size == 1
    assert a[0] % b[0] != 0
    assert max(abs(a[0]), abs(b[0])) < 10


def test_shrinking_lowers_the_rank_and_keeps_the_size_that_matters(worker):
    diagnosis = worker.diagnose("rows")
    assert diagnosis.label == "shape [1, 5], x all 0"
    assert diagnosis.pattern == "only when k = 5"


def test_shrinking_keeps_ragged_offsets_valid(worker):
    diagnosis = worker.diagnose("ragged")
    assert diagnosis.case.shape.sizes == (3, 3, 1)
    assert np.frombuffer(diagnosis.case.values["offsets"], np.int64).tolist() == [0, 3]


def test_a_range_is_named_that_leaves_out_the_smallest_case(worker):
    diagnosis = worker.diagnose("overflows")
    assert diagnosis.label == "shape [1], x = [100]"
    assert "`domain = { x = [-80, 80] }`" in diagnosis.hint


def test_a_case_that_passes_has_no_diagnosis(worker):
    passed = next(result.index for result in worker.run("no_tail") if result.status == "pass")
    assert worker.diagnose("no_tail", [passed]) is None


def test_no_pattern_is_claimed_from_cases_that_were_not_run(worker):
    large = [r.index for r in worker.run("adds_to_output") if r.failure and np.prod(r.shape) > 100]
    assert worker.diagnose("adds_to_output", large).pattern is None


def test_a_pattern_from_one_selected_size_is_widened_to_what_else_fails(worker):
    failed = [result for result in worker.run("wrong_from_65") if result.shape == (65,)]
    diagnosis = worker.diagnose("wrong_from_65", [result.index for result in failed])
    assert diagnosis.pattern == "only when n > 64"


def test_with_no_time_the_failure_stands_as_it_is(worker):
    failed = next(result for result in worker.run("short_scratch") if result.failure)
    diagnosis = worker.submit(Diagnose(*worker.build("short_scratch"), [failed.index], 0)).diagnosis
    assert (diagnosis.case.shape.sizes, diagnosis.failure) == (failed.shape, failed.failure)


def test_the_hint_names_every_input_that_is_overwritten(tmp_path):
    (tmp_path / "k.py").write_text(
        "def add(a, b):\n    y = a + b\n    a[:] = b[:] = 0\n    return y"
    )
    keys = {"op": "add", "source": "k.py", "shapes": [[5]], "inputs": ["normal"]}
    with worker_for(tmp_path, {"add": keys | {"layouts": ["contiguous"]}}) as worker:
        assert 'clobbers = ["a", "b"]' in worker.diagnose("add").hint


def test_an_offset_of_32_bits_is_named_with_its_fix(tmp_path):
    source = str(SUITES / "faults/structured/rare_paths.c")
    args = ["x", "weight", "y", "m", "k", "int32(x.stride(0))", "eps"]
    keys = {"op": "rms_norm", "source": source, "entry": "rms_norm_row_offset_32", "args": args}
    keys |= {"shapes": [[19, 3], [20, 4]], "inputs": "normal", "layouts": ["stepped", "far"]}
    with worker_for(tmp_path, {"k": keys}) as worker:
        diagnosis = worker.diagnose("k")
    assert diagnosis.case.layout == "far"
    assert "(int64_t)row * stride" in diagnosis.hint and "layout != 'far'" in diagnosis.hint
