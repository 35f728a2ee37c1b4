"""The scripts of docs/clusters.md, run as they are written. Slurm and Ray are stand-ins."""

import os
import re
import subprocess
import sys
import tarfile

import pytest

from tests.support import REPOSITORY, write_files

PAGE = (REPOSITORY / "docs/clusters.md").read_text().partition("## A nightly run")[2]
BLOCKS = re.findall(r"```\w+\n(.*?)```", PAGE, re.DOTALL)
TOOLS = {
    "scontrol": "echo head",
    "openssl": "echo token",
    "srun": """
        [ "$NIGHT" = "no ray" ] && exit 0
        while [ "$1" != -- ]; do shift; done; shift
        "$@"
        [ "$NIGHT" = cancelled ] && rm "$STATUS" && kill -TERM $PPID""",
    # A run is of a small suite on this machine, and keeps the recipe's store.
    "orchestrate": f"""
        if [ "$1" = run ]; then
            while [ "$1" != --store ]; do shift; done
            set -- run suite.toml --no-ray -j 1 "$@"
        fi
        exec {sys.executable} -m orchestrator "$@" """,
}
SUITE = '[[kernel]]\nop = "neg"\nsource = "k.py"\nshapes = [[3]]\ninputs = ["normal"]\n'


def test_every_nightly_run_is_strict():
    commands = re.findall(r"orchestrate run (?:.*\\\n)*.*", "".join(BLOCKS))
    assert len(commands) >= 3 and [each for each in commands if "--strict" not in each] == []


@pytest.fixture
def job(tmp_path):
    nightly, slurm = (next(b for b in BLOCKS if mark in b) for mark in ("# nightly.sh", "#SBATCH"))
    scripts = {f"bin/{name}": f"#!/bin/sh\n{body}\n" for name, body in TOOLS.items()}
    for name, text in (scripts | {"nightly.sh": nightly, "job.sh": slurm}).items():
        (path := tmp_path / name).parent.mkdir(exist_ok=True)
        path.write_text(text)
        path.chmod(0o755)
    (tmp_path / "node").mkdir()

    def run(night, returns="-x"):
        write_files(tmp_path, {"suite.toml": SUITE, "k.py": f"def neg(x): return {returns}"})
        places = {"HOME": str(tmp_path), "TMPDIR": str(tmp_path / "node")}
        env = os.environ | places | {"NIGHT": night, "PATH": f"{tmp_path}/bin:{os.environ['PATH']}"}
        status = subprocess.run("./job.sh", cwd=tmp_path, env=env, timeout=120).returncode
        with tarfile.open(tmp_path / "orchestrate-store.tar") as archive:
            return status, sum(name.endswith(".sqlite") for name in archive.getnames())

    return run


def test_a_slurm_job_keeps_every_run_and_is_green_only_if_its_run_was(job):
    assert job("usual") == (0, 1)
    assert job("no ray") == (3, 1)
    assert job("cancelled") == (3, 2)
    assert job("usual", returns="x + 1") == (1, 3)
