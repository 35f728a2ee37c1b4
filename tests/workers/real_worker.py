"""A real worker, given kernels as a suite describes them."""

from contextlib import closing, contextmanager
from pathlib import Path

from orchestrator.suite import load_suites
from tests.suite_files import write_suite
from workers.cases.matrix import Matrix
from workers.model.job import Diagnose, RunCases, Settings
from workers.node import cpu_devices
from workers.worker import Worker

HERE = Path(__file__).parent


def from_file(source, entry, **keys):
    return {"source": str(HERE / source), "entry": entry, **keys}


class RealWorker:
    """Takes kernels by name, and runs the first variant of each."""

    def __init__(self, worker, kernels, effort):
        self._worker, self.kernels, self._effort = worker, kernels, effort

    def submit(self, job):
        return self._worker.run(job)

    def close(self):
        self._worker.close()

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
            results += self.submit(job).results
        assert [result.index for result in results] == list(range(count))
        return results

    def diagnose(self, name, indices=None, **options):
        indices = indices or [result.index for result in self.run(name) if result.failure]
        return self.submit(Diagnose(*self.build(name), indices, 300.0, **options)).diagnosis


@contextmanager
def worker_for(folder, kernels, effort="quick"):
    loaded = load_suites([write_suite(folder, kernels)])
    with closing(Worker(cpu_devices("here")[0], loaded, Settings(effort=effort))) as worker:
        yield RealWorker(worker, loaded, effort)
