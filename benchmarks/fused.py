"""Judges the right and the wrong fused kernels of tests/verdicts/fused, at quick effort.

    python benchmarks/fused.py [--seeds 10] [-j 2]

It runs the cases of `orchestrate run` in its own processes, and leaves a wrong build at its first
failure.
"""

import argparse
import multiprocessing
import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path

from msgspec.structs import replace

from orchestrator.suite import load_suites
from workers.model.case import TIERS, Tier
from workers.model.job import Settings
from workers.model.kernel import Kernel
from workers.model.result import FAILING
from workers.node import cpu_devices
from workers.oracle.generator import ReferenceCache, create_reference_cache
from workers.runner.runner import Runner

CORPUS = Path(__file__).parent.parent / "tests/verdicts/fused"

Labelled = tuple[bool, Kernel]
"""Whether the kernel is right, and the kernel."""


def by_reference(tier: Tier = "shapes") -> dict[str, list[Labelled]]:
    """`tier` is the last one for the right kernels."""
    groups = defaultdict(list)
    for name in ("right", "wrong"):
        for kernel in load_suites([CORPUS / f"{name}.toml"]):
            is_right = name == "right"
            groups[kernel.op].append((is_right, replace(kernel, tier=tier) if is_right else kernel))
    return groups


def verdicts(kernels: Sequence[Labelled], seed: int) -> Iterator[tuple[str, str]]:
    """Yields each case of a right build and each wrong build, as an outcome and a description."""
    device = cpu_devices("here")[0]
    references = ReferenceCache(descriptor := create_reference_cache(device))
    for is_right, kernel in kernels:
        for variant in kernel.variants:
            runner = Runner(kernel, variant, device, Settings(seed, "quick"), references=references)
            results = map(runner.run, runner.matrix)
            if not is_right:
                is_caught = any(result.status == "fail" for result in results)
                yield "caught" if is_caught else "missed", f"{kernel.name}/{variant.dtype}"
            for result in results if is_right else ():
                outcome = "false alarm" if result.status in FAILING else result.status
                yield outcome, f"{result.id}: {result.failure and result.failure.message}"
    os.close(descriptor)


def _count(job: tuple[int, list[Labelled]]) -> Counter[str]:
    counts: Counter[str] = Counter()
    for outcome, text in verdicts(job[1], job[0]):
        counts[outcome] += 1
        if outcome in ("missed", "false alarm") and counts[outcome] <= 4:
            print(f"{outcome}, seed {job[0]}: {text}", flush=True)
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--tier", choices=TIERS, default="shapes", help="for the right kernels")
    parser.add_argument("-j", "--workers", type=int, default=os.cpu_count())
    options = parser.parse_args()
    os.environ |= dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
    groups, total = by_reference(options.tier), Counter[str]()
    with multiprocessing.get_context("spawn").Pool(options.workers) as pool:
        for seed in range(options.first_seed, options.first_seed + options.seeds):
            total = sum(pool.imap_unordered(_count, product([seed], groups.values())), total)
            print(f"{len(groups)} ops, up to seed {seed}: {dict(total)}", flush=True)


if __name__ == "__main__":
    main()
