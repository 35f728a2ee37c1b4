"""Ties and rounding at a cut-off may go either way, and nothing else may."""

import numpy as np
import pytest

from tests.workers.ops.case_data import generate
from workers.model.case import Case, Shape
from workers.ops import all_ops


def draw(weights, seed, offset):
    reached = np.cumsum(weights, -1, dtype=np.float64)
    goal = np.random.default_rng([seed, offset]).random(len(weights)) * reached[:, -1]
    return (reached > goal[:, None]).argmax(-1)


def sampler(keeps_ties, reaches):
    """Top-k and then top-p in float32, by one of the conventions that libraries have."""

    def sample(probs, top_k, top_p, seed, offset):
        order = np.argsort(-probs, axis=-1, kind="stable")
        ordered = np.take_along_axis(probs, order, -1).astype(np.float32)

        def cut(kept):
            lightest = np.where(kept, ordered, np.inf).min(-1, keepdims=True)
            return ordered * (ordered >= lightest if keeps_ties else kept)

        ordered = cut(np.arange(probs.shape[-1]) < top_k[:, None])
        ordered /= ordered.sum(-1, keepdims=True)
        ordered = cut(~reaches(ordered.cumsum(-1) - ordered, top_p[:, None]))
        return order[np.arange(len(order)), draw(ordered, seed, offset)]

    return sample


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("reaches", [np.greater, np.greater_equal])
@pytest.mark.parametrize("keeps_ties", [False, True])
def test_every_convention_passes(runner_for, keeps_ties, reaches, dtype):
    runner = runner_for(sampler(keeps_ties, reaches), "top_k_top_p_sample", dtypes=[dtype])
    for inputs in ("ties", "ones", "holes", "normal", "long_tail"):
        result = runner.run(Case(Shape((2_000, 8)), inputs=inputs))
        assert result.status == "pass", result


@pytest.mark.parametrize(
    ("name", "cutoffs", "surely", "possibly"),
    [
        ("top_k_sample", {"top_k": 1}, [1], [1]),
        ("top_k_sample", {"top_k": 3}, [1, 3], [0, 1, 2, 3]),
        ("top_k_sample", {"top_k": 9}, [0, 1, 2, 3], [0, 1, 2, 3]),
        ("top_p_sample", {"top_p": 0.01}, [1], [1]),
        ("top_p_sample", {"top_p": 0.5}, [1], [1, 3]),
        ("top_p_sample", {"top_p": 0.51}, [1, 3], [1, 3]),
        ("top_k_top_p_sample", {"top_k": 2, "top_p": 0.6}, [1], [1]),
        ("min_p_sample", {"min_p": 0.5}, [1], [1, 3]),
        ("min_p_sample", {"min_p": 0.3}, [1, 3], [1, 3]),
    ],
)
def test_what_a_cut_off_keeps(name, cutoffs, surely, possibly):
    given = {"probs": np.float32([0.125, 0.5, 0.125, 0.25, 0])}
    given |= {k: np.array(v, "int32" if k == "top_k" else "float32") for k, v in cutoffs.items()}
    case = Case(Shape((1, 5)), values={key: array.tobytes() for key, array in given.items()})
    (found,) = generate(all_ops()[name], case).distributions()
    assert np.flatnonzero(found.cut.surely * found.weights).tolist() == surely
    assert np.flatnonzero(found.cut.possibly * found.weights).tolist() == possibly
