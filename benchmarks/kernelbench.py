"""Checks each KernelBench model against itself, and against its own output made slightly wrong.

    python benchmarks/kernelbench.py PATH/KernelBench/level1 PATH/KernelBench/level2

The first must never fail. The second must fail wherever the first is judged. It runs the cases of
`orchestrate check --effort quick` in its own processes, less those above `--most-work`, and leaves
the wrong model at its first failure.
"""

import argparse
import multiprocessing
import os
import tempfile
import warnings
from collections import Counter
from functools import partial
from pathlib import Path

from orchestrator import UsageError
from orchestrator.suite import load_table
from workers.model.job import Settings
from workers.model.result import FAILING
from workers.node import cpu_devices
from workers.runner.runner import Runner

DTYPES = ("float32", "bfloat16")
SLIGHTLY_WRONG = """

class ModelNew(Model):
    def forward(self, *args):
        y = super().forward(*args)
        return y * (1 + {off}) + {off} / 10 if y.is_floating_point() else y + 1
"""


def _runner(problem: Path, dtype: str, **keys: str) -> Runner:
    kernel = load_table({"reference": str(problem), "dtypes": [dtype], **keys})
    return Runner(kernel, kernel.variants[0], cpu_devices("here")[0], Settings(0, "quick"))


def judge(problem: Path, dtype: str, most_work: int, most_cases: int) -> tuple[str, int, str]:
    """The outcome, the number of cases that were judged, and any detail."""
    try:
        itself = _runner(problem, dtype)
    except UsageError as error:
        return "refused", 0, str(error).splitlines()[0].rpartition(".py`")[2]
    cases = [case for case in itself.matrix if itself.matrix.work(case) <= most_work]
    cases = cases[:most_cases]
    results = list(map(itself.run, cases))
    judged = [result for result in results if result.status != "skip"]
    if failed := [result for result in results if result.status in FAILING]:
        detail = f"{len(failed)} cases, as {failed[0].id}: {failed[0].failure}"
        return "fails against itself", len(judged), detail[:400]
    if not judged:
        return "not judged", 0, str(results[0].reason) if results else "every case is too large"
    with tempfile.TemporaryDirectory() as folder:
        off = 0.1 if dtype == "bfloat16" else 0.01
        source = Path(folder, "wrong.py")
        source.write_text(problem.read_text() + SLIGHTLY_WRONG.format(off=off))
        wrong = _runner(problem, dtype, source=str(source))
    ends = (result for result in map(wrong.run, cases) if result.status in FAILING)
    end = next((f"ends with {result.status}" for result in ends), "passes")
    return f"judged, and the wrong one {end}", len(judged), ""


def _judge_all(problem: Path, most_work: int, most_cases: int) -> list[tuple[str, int, str]]:
    warnings.simplefilter("ignore")
    outcomes = [judge(problem, dtype, most_work, most_cases) for dtype in DTYPES]
    for dtype, (outcome, _, detail) in zip(DTYPES, outcomes, strict=True):
        print(f"{problem.parent.name}/{problem.stem} {dtype}: {outcome} {detail}", flush=True)
    return outcomes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="+", type=Path, help="folders of problems, or problems")
    parser.add_argument("--most-work", type=int, default=2**24)
    parser.add_argument("--most-cases", type=int, default=1000)
    parser.add_argument("-j", "--workers", type=int, default=os.cpu_count())
    options = parser.parse_args()
    os.environ |= dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
    problems = [p.resolve() for path in options.paths for p in sorted(path.glob("*.py")) or [path]]
    with multiprocessing.get_context("spawn").Pool(options.workers, maxtasksperchild=25) as pool:
        limited = partial(_judge_all, most_work=options.most_work, most_cases=options.most_cases)
        found = pool.map(limited, problems, chunksize=1)
    for dtype, outcomes in zip(DTYPES, zip(*found, strict=True), strict=True):
        counts = dict(Counter(outcome for outcome, _, _ in outcomes))
        print(f"{dtype}, {sum(cases for _, cases, _ in outcomes):,} cases: {counts}")


if __name__ == "__main__":
    main()
