"""The fused corpus at one seed. benchmarks/fused.py takes the right kernels to other shapes too."""

from collections import defaultdict

import pytest

from benchmarks.fused import by_reference, verdicts
from tests.support import need

pytestmark = [pytest.mark.extras, pytest.mark.longest]


def test_every_wrong_build_fails_and_no_right_one():
    need("torch")
    import torch

    torch.set_num_threads(1)
    groups, found = by_reference("values"), defaultdict(list)
    for group in groups.values():
        for outcome, text in verdicts(group, seed=0):
            found[outcome].append(text)
    assert (found["missed"], found["false alarm"]) == ([], [])
    assert len(groups) >= 32 and len(found["caught"]) > 220
    assert len(found["pass"]) > 20 * len(found["skip"])
