"""What is inferred from a reference and one example, and the inputs that are then drawn."""

import textwrap

import numpy as np
import pytest

from orchestrator.suite import load_table
from tests.support import need
from workers.cases.matrix import Matrix
from workers.model.job import Settings
from workers.model.result import Skipped
from workers.node import cpu_devices
from workers.oracle.generator import InputGenerator
from workers.runner.runner import Runner

PRELUDE = """
import numpy as np
rng = np.random.default_rng(0)
def r(*shape): return rng.standard_normal(shape).astype("f")
"""


def kernel_of(folder, function, arguments, prelude=PRELUDE):
    text = f"{prelude}\n{textwrap.dedent(function)}\ndef example(): return [{arguments}]\n"
    (folder / "m.py").write_text(text)
    return load_table({"reference": f"{folder}/m.py:f", "example": f"{folder}/m.py:example"})


def drawn_inputs(kernel):
    matrix = Matrix(kernel, kernel.variants[0], "quick")
    generator = InputGenerator(kernel, kernel.variants[0], matrix.op, 0)
    drawn = []
    for case in matrix:
        try:
            drawn.append(
                generator.generate(case, matrix.op.geometry(case.shape, case.attrs)).inputs
            )
        except Skipped:
            continue
    assert len(drawn) > 0.8 * len(matrix) > 20
    return drawn


@pytest.mark.parametrize(
    ("function", "arguments", "signature", "where"),
    [
        ("def f(a, b): return a @ b", "r(8, 8), r(8, 8)", "a[m,k], b[k,n] -> y[m,n]", ()),
        ("def f(a, b): return a @ b.T", "r(8, 4), r(8, 4)", "a[m,k], b[n,k] -> y[m,n]", ()),
        ("def f(x, s): return x * s", "r(4, 6), r(1, 6)", "x[m,k], s[1,k] -> y[m,k]", ()),
        ("def f(x): return x @ np.ones((6, 2), 'f')", "r(6, 6)", "x[m,6] -> y[m,2]", ()),
        ("def f(x): return x[:, 1:] - x[:, :-1]", "r(4, 6)", "x[m,k] -> y[m,k-1]", ()),
        ("def f(x): return x.reshape(-1)", "r(4, 6)", "x[m,k] -> y[m*k]", ()),
        (
            "def f(x): h = x.shape[1] // 2; return x[:, :h] * x[:, h:]",
            "r(3, 16)",
            "x[m,k] -> y[m,s1]",
            ("k % 2 == 0",),
        ),
        (
            "def f(x, w): return np.multiply(*np.split(x, 2, 1)) @ w",
            "r(3, 20), r(10, 7)",
            "x[m,2*k], w[k,n] -> y[m,n]",
            (),
        ),
        ("def f(x, n): return x.reshape(n, 4)", "r(24), 6", "x[4*k] -> y[k,4]", ()),
        (
            "def f(q, k, v): return q @ k.swapaxes(1, 2) @ v",
            "r(2, 6, 4), r(2, 6, 4), r(2, 6, 4)",
            "q[h,m,n], k[h,m,n], v[h,m,n] -> y[h,m,n]",
            (),
        ),
        (
            "def f(t): return {'top': t['x'].max(1), 'at': t['x'].argmax(1)}",
            "{'x': r(3, 5)}",
            "t_x[m,k] -> top[m], at[m]:int64",
            (),
        ),
        ("def f(p, g): p -= g", "r(9), r(9)", "p[k], g[k] -> p_out[k]", ()),
        (
            "def f(x): h = x.shape[-1] // 2; return np.hstack([-x[..., h:], x[..., :h]])",
            "r(3, 16)",
            "x[m,k] -> y[m,k]",
            ("k % 2 == 0",),
        ),
        ("def f(x): return x[:, :8].sum(1) + x.sum(1)", "r(3, 16)", "x[m,k] -> y[m]", ()),
        (
            "def f(a, v): return np.stack([a[t] + v[t + 1] for t in range(len(a))])",
            "r(10, 3), r(11, 3)",
            "a[m,k], v[m+1,k] -> y[m,k]",
            (),
        ),
        ("def f(a, v): return a + np.diff(v)", "r(10), r(11)", "a[k], v[k+1] -> y[k]", ()),
        (
            "def f(g, w): return sum(g[e] * w[e] for e in range(min(len(g), len(w))))",
            "r(4), r(4, 6)",
            "g[k], w[k,n] -> y[n]",
            (),
        ),
        (
            "def f(a, p, b, q): return (a.sum(1) * p).sum() - (b.sum(1) * q).sum()",
            "r(6, 4), r(6), r(6, 4), r(6)",
            "a[m,k], p[m], b[m,k], q[m] -> y[]",
            (),
        ),
    ],
)
def test_the_signature(tmp_path, function, arguments, signature, where):
    spec = kernel_of(tmp_path, function, arguments).function
    if signature == "x[4*k] -> y[k,4]":
        assert spec.variables == {"x.-1": "4*k", "n": "k"}
    assert (spec.signature, spec.where) == (signature, where)


def test_a_size_that_the_reference_refuses_is_no_case(tmp_path):
    function = "def f(x):\n    assert 4 <= x.shape[1] <= 100\n    return x * 2"
    kernel = kernel_of(tmp_path, function, "r(3, 16)")
    sizes = {case.shape.sizes[1] for case in Matrix(kernel, kernel.variants[0], "standard")}
    assert (min(sizes), max(sizes)) == (4, 100)


def test_a_part_is_never_larger_than_the_whole(tmp_path):
    function = "def f(x, c): return np.hstack([x[:, : len(c)] * c, x[:, len(c) :]])"
    kernel = kernel_of(tmp_path, function, "r(3, 16), r(8)")
    assert kernel.function.signature == "x[m,k], c[n] -> y[m,k]"


@pytest.mark.extras
@pytest.mark.parametrize(
    ("body", "weight", "where"),
    [
        ("torch.conv1d(x, w, padding=1)", "w[n,m,3]", ()),
        ("torch.conv1d(x, w, padding=w.shape[2] - 1)", "w[n,m,p]", ()),
        ("torch.conv1d(torch.cat(x.chunk(2, -1)[::-1], -1), w)", "w[n,m,p]", ("k % 2 == 0",)),
    ],
)
def test_a_filter_keeps_to_its_padding_and_halves_stay_equal(tmp_path, body, weight, where):
    need("torch")
    arguments = "torch.randn(2, 4, 12), torch.randn(5, 4, 3)"
    spec = kernel_of(tmp_path, f"def f(x, w): return {body}", arguments, "import torch").function
    assert weight in spec.signature and spec.where == where


@pytest.mark.extras
def test_a_reduced_example_keeps_its_groups_wide(tmp_path):
    need("torch")
    function = "def f(x): return torch.group_norm(x, 512)"
    spec = kernel_of(tmp_path, function, "torch.randn(128, 4096)", "import torch").function
    assert next(each.sizes for each in spec.shapes if each.role == "probe") == (32, 4096)


@pytest.mark.extras
def test_a_recurrent_layer_counts_alike_on_meta_and_real_tensors():
    need("torch")
    import torch

    from workers.ops.functions.torch_counting import Counting, CountingRecurrences
    from workers.ops.functions.work import WorkCounter

    def work(device):
        layer = torch.nn.LSTM(4, 6, batch_first=True, device=device)
        with Counting(counter := WorkCounter()), CountingRecurrences(counter):
            assert layer(torch.ones(2, 50, 4, device=device))[0].shape == (2, 50, 6)
        return counter.work

    assert 1 / 3 < work("meta") / work("cpu") < 3


def test_indices_stay_in_range_and_reach_its_end(tmp_path):
    kernel = kernel_of(tmp_path, "def f(t, i): return t[i]", "r(50, 20), rng.integers(0, 15, 30)")
    ends = {int(each["i"].max()) - len(each["t"]) for each in drawn_inputs(kernel)}
    assert max(ends) == -1


def test_offsets_stay_sorted_and_end_at_their_list(tmp_path):
    function = "def f(x, o, s): return np.stack([x[a:b].sum() for a, b in zip(o, o[1:])]) * s"
    kernel = kernel_of(tmp_path, function, "r(20), np.array([0, 3, 9, 12, 20]), r(4)")
    assert kernel.function.signature == "x[k], o[n+1]:int64, s[n] -> y[n]"
    for each in drawn_inputs(kernel):
        assert (each["o"][0], each["o"][-1]) == (0, len(each["x"]))
        assert (np.diff(each["o"]) > 0).all()


def test_lengths_fit_their_block_table_and_steps_their_stated_limit(tmp_path):
    function = """
        def f(cache, table, lengths, x, offsets, max_len):
            rows = [cache[row].reshape(-1)[:n].sum() for row, n in zip(table, lengths, strict=True)]
            return np.stack(rows), np.add.reduceat(x, offsets[:-1])
    """
    paged = "r(12, 8, 1), rng.permutation(12).reshape(3, 4), np.array([5, 32, 17])"
    drawn = drawn_inputs(
        kernel_of(tmp_path, function, f"{paged}, r(20), np.array([0, 5, 6, 9, 11, 20]), 9")
    )
    assert len({len(each["table"]) for each in drawn}) > 3
    for each in drawn:
        assert each["lengths"].max() <= each["table"].shape[1] * each["cache"].shape[1]
        assert np.diff(each["offsets"]).max() <= 9


def test_only_what_the_reference_needs_stays_positive(tmp_path):
    function = "def f(m, v, p): return m / np.sqrt(v) + np.log(1 - p)"
    kernel = kernel_of(tmp_path, function, "abs(r(40)), abs(r(40)), rng.random(40, 'f')")
    drawn = drawn_inputs(kernel)
    m, v, p = (np.concatenate([each[name] for each in drawn]) for name in "mvp")
    assert m.min() < -100 and v.max() > 100
    assert v.min() >= 0 and p.max() <= 1


def test_masks_stay_masks(tmp_path):
    function = "def f(x, causal, keep): return np.where(keep, x, 0) @ np.exp(causal)"
    causal = "np.triu(np.full((6, 6), -np.inf, 'f'), 1)"
    kernel = kernel_of(tmp_path, function, f"r(3, 6), {causal}, np.arange(6) < [[2], [6], [4]]")
    for each in drawn_inputs(kernel):
        assert np.array_equal(each["causal"], np.triu(np.full(each["causal"].shape, -np.inf), 1))
        assert each["keep"].any(1).all()


def test_an_example_with_a_seed_of_its_own_is_still_drawn_afresh(tmp_path):
    example = "np.random.default_rng(1).uniform(2, 3, 64).astype('f')"
    first, second, *_ = drawn_inputs(kernel_of(tmp_path, "def f(x): return x * x", example))
    assert not np.array_equal(first["x"], second["x"])
    assert 2 <= second["x"].min() < second["x"].max() <= 3


@pytest.mark.extras
def test_labels_keep_their_ignored_value_and_scattered_indices_stay_distinct(tmp_path):
    need("torch")
    function = """
        def f(logits, labels, cache, slots):
            loss = torch.nn.functional.cross_entropy(logits, labels)
            return loss, cache.index_copy(0, slots, logits)
    """
    labels, slots = "torch.tensor([1, -100, 4, 4])", "torch.tensor([7, 2, 5, 0])"
    arguments = f"torch.randn(4, 9), {labels}, torch.randn(12, 9), {slots}"
    drawn = drawn_inputs(kernel_of(tmp_path, function, arguments, "import torch"))
    for each in drawn:
        assert set(each["labels"].tolist()) <= {-100, *range(each["logits"].shape[1])}
        assert len(set(each["slots"].tolist())) == len(each["slots"])
    assert any(-100 in each["labels"] for each in drawn)


def test_a_fault_in_finding_a_bound_is_not_blamed_on_the_reference(tmp_path, monkeypatch):
    def broken(*_, **__):
        raise IndexError("of ours")

    kernel_of(tmp_path, "def f(x): return x * x", "r(4, 8)")
    keys = dict.fromkeys(("reference", "entry"), f"{tmp_path}/m.py:f")
    kernel = load_table({**keys, "example": f"{tmp_path}/m.py:example"})
    runner = Runner(kernel, kernel.variants[0], cpu_devices("here")[0], Settings())
    monkeypatch.setattr("workers.ops.functions.op.propagate", broken)
    cases = {runner.matrix.is_guess(case): case for case in reversed(list(runner.matrix))}
    results = {is_guess: runner.run(case) for is_guess, case in cases.items()}
    assert (results[False].status, results[True].status) == ("error", "skip")
    assert results[True].reason.startswith("no bound was found here: ")
    assert "IndexError: of ours" in results[True].reason
