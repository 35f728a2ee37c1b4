"""Runs a planted fault for each op that suites/faults.toml leaves out.

    python benchmarks/op_faults.py [--seed N] [OP ...]

A fault counts as caught if a case of standard effort fails, and the same kernel without the fault
passes that case. The kernels are prebuilt, so no number in their source points to a case.
"""

import argparse
import re
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from orchestrator.api.kernels import make_kernel
from workers.model.job import Settings
from workers.node import cpu_devices
from workers.runner.runner import Runner

SOURCE = Path(__file__).with_suffix(".c")


def build(folder: Path, fault: int) -> Path:
    library = folder / f"faults{fault}.so"
    flags = ["-O1", "-shared", "-fPIC", "-ffp-contract=off", "-D_GNU_SOURCE", f"-DFAULT={fault}"]
    subprocess.run(["cc", *flags, SOURCE, "-lm", "-o", library], check=True)
    return library


def runner_for(library: Path, op: str, seed: int) -> Runner:
    kernel = make_kernel(library, op, {"entry": f"faulty_{op}"})
    return Runner(kernel, kernel.variants[0], cpu_devices("here")[0], Settings(seed=seed))


def trouble(wrong: Runner, right: Runner) -> str | None:
    for case in wrong.matrix:
        if wrong.run(case).status == "fail":
            mended = right.run(case)
            return None if mended.status == "pass" else f"{mended.id} without it: {mended.failure}"
    return "no case fails"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("ops", nargs="*")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    missed = 0
    with tempfile.TemporaryDirectory() as folder:
        wrong, right = build(Path(folder), 1), build(Path(folder), 0)
        symbols = subprocess.run(["nm", "-D", wrong], capture_output=True, text=True, check=True)
        ops = options.ops or re.findall(r"faulty_(\w+)", symbols.stdout)
        for op in ops:
            if found := trouble(*(runner_for(each, op, options.seed) for each in (wrong, right))):
                print(f"{op}: {found}")
                missed += 1
    print(f"{len(ops) - missed} of {len(ops)} faults are caught")
    sys.exit(missed > 0)


if __name__ == "__main__":
    main()
