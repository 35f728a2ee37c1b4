"""What guards and times torch, JAX and Paddle on a card, tried with no card."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import need

pytestmark = pytest.mark.extras

SCRIPT = Path(__file__).parents[1] / "frameworks/without_a_card.py"
EVERYWHERE = {
    "right": "pass",
    "overrun": "overrun",
    "underrun": "underrun",
    "stray read": "reads_outside",
    "lost quietly": "lost: crash CUDA_ERROR_ILLEGAL_ADDRESS",
    "lost loudly": "lost: crash CUDA_ERROR_ILLEGAL_ADDRESS",
    "asserts": "lost: crash CUDA_ERROR_ASSERT",
    "poisoned": [[0xFF, 24], [0x5A, 24]],
}
OWN = {
    "torch": {
        "timed": 5,
        "between elements": "stray_write",
        "refuses": "lost: skip CUDA_ERROR_ASSERT",
        "dropout": "pass",
    },
    "jax": {"timed": "host"},
    "paddle": {"timed": 5},
}


@pytest.mark.parametrize("backend", OWN)
def test_stray_accesses_lost_contexts_and_times(tmp_path, stand_in, backend):
    need(backend)
    command = [sys.executable, SCRIPT, backend]
    how = {"capture_output": True, "text": True, "timeout": 150}
    done = subprocess.run(command, cwd=tmp_path, env=stand_in, **how)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout.splitlines()[-1]) == EVERYWHERE | OWN[backend]
