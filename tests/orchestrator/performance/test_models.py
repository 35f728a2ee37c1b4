"""Tuning on two device models. No GPU is at hand, so a back end of the test's own reports two."""

import json

import pytest

from tests.orchestrator.performance.kernels import QUICKLY, winners
from tests.orchestrator.two_cards import CARDS_PLUGIN
from tests.support import environment, orchestrate, run_suite, write_files

FILES = {
    "kernel.py": """
        import os, time
        import numpy as np

        def relu6(x, block):
            best = {1000: 1, 50000: 2}.get(x.size)
            if best and (block == best) != (os.environ["CARD"] == "0"):
                time.sleep(0.05)
            return np.clip(x, 0, 6)
    """,
    "suite.toml": """
        [[kernel]]
        op = "relu6"
        backend = "cards"
        source = "kernel.py"
        shapes = [[900], [60000]]
        inputs = ["normal"]
        layouts = ["contiguous"]
        tune = { block = [1, 2] }
    """,
}


@pytest.mark.slow
def test_each_model_and_shape_gets_its_own_winner_and_run_uses_the_nearest(tmp_path):
    write_files(tmp_path, FILES)
    write_files(tmp_path / "plugin", CARDS_PLUGIN)
    env = environment(tmp_path / "plugin")
    shapes = "--shape", "1000", "--shape", "50000"
    finished = orchestrate(tmp_path, "tune", "suite.toml", *QUICKLY, *shapes, env=env)
    assert finished.status == 0, finished.text
    found = {(w["device_model"], *w["shape"]): w["params"]["block"] for w in winners(tmp_path)}
    assert found == {
        ("Card0", 1000): 1,
        ("Card0", 50000): 2,
        ("Card1", 1000): 2,
        ("Card1", 50000): 1,
    }

    stopped = run_suite(tmp_path, "suite.toml", "--tuned", "tuned.json", "--max-time", "0", env=env)
    assert stopped.status == 3
    (tmp_path / "tuned.json").write_text(json.dumps("The run has its own copy."))
    finished = run_suite(tmp_path, "suite.toml", "--resume", env=env)
    used = {(r["device_model"], *r["shape"]): r["params"]["block"] for r in finished.results}
    assert (finished.status, len(finished.results)) == (0, 4)
    assert used == {("Card0", 900): 1, ("Card0", 60000): 2, ("Card1", 900): 2, ("Card1", 60000): 1}
