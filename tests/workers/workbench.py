"""A real worker, given kernels as a suite describes them."""

import json
from contextlib import closing, contextmanager
from pathlib import Path

from orchestrator.suite import load_suites
from workers.cases.matrix import Matrix
from workers.model.job import Diagnose, RunCases, Settings
from workers.node import cpu_devices
from workers.worker import Worker

HERE = Path(__file__).parent
FEW_CASES = {"shapes": [[5], [17], [33]], "inputs": ["normal"], "layouts": ["contiguous"]}


def toml_value(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key} = {toml_value(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(toml_value, value)) + "]"
    return json.dumps(value)


def write_suite(folder, kernels):
    """`kernels` has each one's keys by its name. The op is relu6 unless they say otherwise."""
    tables = [
        "[[kernel]]\n"
        + "".join(
            f"{key} = {toml_value(value)}\n"
            for key, value in ({"name": name, "op": "relu6"} | keys).items()
        )
        for name, keys in kernels.items()
    ]
    (folder / "suite.toml").write_text("\n".join(tables))
    return folder / "suite.toml"


def from_file(source, entry, **keys):
    return {"source": str(HERE / source), "entry": entry, **keys}


class Bench:
    def __init__(self, worker, kernels, effort):
        self.worker, self.kernels, self._effort = worker, kernels, effort

    def build(self, name):
        index = [kernel.name for kernel in self.kernels].index(name)
        return index, self.kernels[index].variants[0]

    def matrix(self, name):
        index, variant = self.build(name)
        return Matrix(self.kernels[index], variant, self._effort)

    def run(self, name, **options):
        results, count = [], len(self.matrix(name))
        while len(results) < count:
            job = RunCases(*self.build(name), list(range(len(results), count)), 60.0, **options)
            results += self.worker.run(job).results
        assert [result.index for result in results] == list(range(count))
        return results

    def diagnose(self, name, indices=None, **options):
        indices = indices or [result.index for result in self.run(name) if result.failure]
        return self.worker.run(Diagnose(*self.build(name), indices, 300.0, **options)).diagnosis


@contextmanager
def bench_for(folder, kernels, effort="quick"):
    loaded = load_suites([write_suite(folder, kernels)])
    with closing(Worker(cpu_devices("here")[0], loaded, Settings(effort=effort))) as worker:
        yield Bench(worker, loaded, effort)
