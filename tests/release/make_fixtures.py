"""How the fixtures were made: `python make_fixtures.py CLONE_OF_THE_RELEASE`. See README.md."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
FIXTURES, WORK = HERE / "fixtures", Path("/tmp/release-fixture")
EXPECTED = FIXTURES / "expected"
ENVIRONMENT = os.environ | {
    "PYTHONPATH": str(Path(sys.argv[1]).resolve()),
    "ORCHESTRATE_CACHE": str(WORK / "cache"),
    "FLAKY_MARK": str(WORK / "mark"),
    "COLUMNS": "200",
}


def python(*args, status=0):
    done = subprocess.run(
        [sys.executable, *args], cwd=WORK, env=ENVIRONMENT, capture_output=True, text=True
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout


def orchestrate(line, status=0):
    return python("-m", "orchestrator", *line.split(), status=status)


def record(label, line, status):
    orchestrate(f"{line} --no-ray -j 1", status)
    runs[label] = max(WORK.glob(".orchestrate/runs/*.sqlite")).stem
    orchestrate(f"report --jsonl {EXPECTED / label}.jsonl")


EXPECTED.mkdir()  # Refuses to replace what is there.
shutil.copytree(FIXTURES / "project", WORK)
runs, source = {}, (WORK / "kernels.c").read_text()

record("tune", "tune tune.toml --effort quick --round-time 0.02", 0)
record("bench", "bench tune.toml --tuned tuned.json --round-time 0.02", 0)
record("stopped", "run suite.toml --seed 7 -k relu6-c -k mended -k ruled --fail-fast", 1)
orchestrate("run suite.toml --no-ray -k excused --write-baseline known.txt --store other", 1)
(WORK / "kernels.c").write_text(source.replace("NIGHT 2", "NIGHT 1"))
record("first", "run suite.toml --seed 7 --baseline known.txt", 1)
(WORK / "kernels.c").write_text(source)
(WORK / "mark").unlink()
record("second", "run suite.toml --seed 7 --baseline known.txt", 1)
orchestrate(f"report --junit {EXPECTED}/second.xml")

shutil.copytree(WORK / ".orchestrate/runs", FIXTURES / "store/runs")
(FIXTURES / "store/runs/.gitignore").unlink()
for name in ("known.txt", "tuned.json"):
    shutil.copy(WORK / name, FIXTURES)

saved = {}
for number, case in enumerate(["relu6-c/float32/35/wide", "relu6-c/float64/35/special"]):
    orchestrate(f"repro {case} --save saved{number}", 1)
    saved[case] = hashlib.sha256((WORK / f"saved{number}/x.npy").read_bytes()).hexdigest()
(EXPECTED / "facts.json").write_text(json.dumps({"runs": runs, "x.npy": saved}, indent=1) + "\n")

ids = orchestrate("list full --backend c --effort quick").splitlines()
first_of_each = {case.partition("/")[0]: case for case in reversed(ids)}
sample = sorted({*ids[::151], *first_of_each.values()})
(EXPECTED / "ids.txt").write_text("\n".join(sample) + "\n")
(EXPECTED / "surface.json").write_text(python(str(HERE / "surface.py")))
