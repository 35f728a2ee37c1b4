"""Checks each KernelBench model against itself, and against its own output made slightly wrong.

    python benchmarks/kernelbench.py PATH/KernelBench/level1 PATH/KernelBench/level2

The first must never fail. The second must fail wherever the first is judged.
"""

import argparse
import json
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import orchestrator
from orchestrator.run.selection import Selection, select
from orchestrator.suite import load_op, load_suites

DTYPES = ("float32", "bfloat16")
SLIGHTLY_WRONG = """

class ModelNew(Model):
    def forward(self, *args):
        y = super().forward(*args)
        off = 0.1 if args[0].dtype == torch.bfloat16 else 0.01
        return y * (1 + off) + off / 10 if y.is_floating_point() else y + 1
"""

Counts = dict[tuple[str, str], Counter[str]]


def usable(problems: Sequence[Path]) -> Iterator[Path]:
    for problem in problems:
        try:
            load_op(str(problem))
        except orchestrator.UsageError as error:
            print(str(error).splitlines()[0].replace(f"{problem.parents[1]}/", ""), flush=True)
        else:
            yield problem


def write_suite(problems: Sequence[Path], folder: Path) -> Path:
    tables = []
    for problem in problems:
        name = f"{problem.parent.name}-{problem.stem}"
        (folder / f"{name}.py").write_text(problem.read_text() + SLIGHTLY_WRONG)
        casts = load_op(str(problem)).spec.dtypes  # type: ignore[union-attr]
        dtypes = [dtype for dtype in DTYPES if not isinstance(casts[dtype], str)]
        shared = f"reference = {json.dumps(str(problem))}\ndtypes = {json.dumps(dtypes)}\n"
        tables.append(f'[[kernel]]\nname = "{name}"\n{shared}')
        tables.append(f'[[kernel]]\nname = "wrong-{name}"\nsource = "{name}.py"\n{shared}')
    (folder / "suite.toml").write_text("\n".join(tables))
    return folder / "suite.toml"


def run(suite: Path, workers: int | None) -> Counts:
    left = sum(len(build.indices) for build in select(load_suites([suite]), Selection(), "quick"))
    counts: Counts = defaultdict(Counter)
    store = suite.parent / "store"
    for result in orchestrator.run_suite(suite, effort="quick", workers=workers, store=store):
        own = counts[result.kernel, result.dtype]
        own[outcome := "fail" if result.failed else result.status] += 1
        if outcome == "fail" and own[outcome] == 1 and not result.kernel.startswith("wrong-"):
            print(f"false alarm: {result.id}: {result.message}", flush=True)
        if not (left := left - 1):
            break  # Shrinking hundreds of planted faults would take longer than the run.
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="+", type=Path, help="folders of problems, or problems")
    parser.add_argument("-j", "--workers", type=int)
    options = parser.parse_args()
    problems = [p.resolve() for path in options.paths for p in sorted(path.glob("*.py")) or [path]]
    with tempfile.TemporaryDirectory() as folder:
        counts = run(write_suite(list(usable(problems)), Path(folder)), options.workers)
    for dtype in DTYPES:
        own = {k: c for (k, d), c in counts.items() if d == dtype and not k.startswith("wrong-")}
        judged = [name for name, each in own.items() if each["pass"] or each["fail"]]
        missed = [name for name in judged if not counts[f"wrong-{name}", dtype]["fail"]]
        alarms = sum(bool(each["fail"]) for each in own.values())
        cases = sum(each["pass"] + each["fail"] for each in own.values())
        print(
            f"{dtype}: {len(judged)} of {len(problems)} judged, on {cases:,} cases; "
            f"{alarms} fail against themselves; {len(missed)} wrong ones pass {missed or ''}"
        )
        print("  not judged:", ", ".join(sorted(own.keys() - set(judged))) or "no other")


if __name__ == "__main__":
    main()
