"""A cheap search for right kernels that fail with some seed.

    python benchmarks/seeds.py SUITE ... [--turn N] [--new-since FILE]

Each kernel runs in one of its dtypes, in this process. Its small cases of standard effort take the
seeds 1 to 10 in rotation. Another turn has the next dtype, and gives each case the next seed.
`orchestrate run SUITE --seed N -k ID` repeats a failure.
"""

import argparse
import re
import sys
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from orchestrator.suite import load_suites
from workers.cases.matrix import Matrix
from workers.model.job import Settings
from workers.node import cpu_devices
from workers.runner.runner import Runner

SEEDS, MOST_WORK = 10, 2**16


def statuses(matrix: Matrix, turn: int) -> Counter[str]:
    found: Counter[str] = Counter()
    build = matrix.kernel, matrix.variant, cpu_devices("here")[0]
    small = [case for case in matrix if matrix.work(case) <= MOST_WORK]
    for first in range(SEEDS):
        seed = 1 + (first + turn) % SEEDS
        runner = Runner(*build, Settings(seed=seed), matrix=matrix)
        for result in map(runner.run, small[first::SEEDS]):
            found[result.status] += 1
            if result.failure:
                print(f"{result.status} {result.id}, seed {seed}: {result.failure.message}")
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("suites", nargs="+")
    parser.add_argument("--turn", type=int, default=0)
    parser.add_argument("--new-since", type=Path, help="only ops that this docs/ops.md lacks")
    options = parser.parse_args()
    listed = options.new_since.read_text() if options.new_since else ""
    left_out = set(re.findall(r"^\| `(\w+)` \|", listed, re.MULTILINE))
    kernels = [k for k in load_suites(options.suites) if k.backend == "c" and k.op not in left_out]
    total: Counter[str] = Counter()
    for place, kernel in enumerate(kernels, options.turn):
        variant = kernel.variants[place % len(kernel.variants)]
        total += (found := statuses(Matrix(kernel, variant, "standard"), options.turn))
        print(f"{kernel.name} {variant.dtype}: {dict(found)}", flush=True)
    print(f"{total.total():,} cases of {len(kernels)} kernels: {dict(total)}")
    sys.exit(not total.keys() <= {"pass", "skip"})


if __name__ == "__main__":
    main()
