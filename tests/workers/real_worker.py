"""A real worker, given kernels as a suite describes them."""

from contextlib import closing
from pathlib import Path

from msgspec.structs import replace

from orchestrator.suite import load_suites
from tests.suite_files import write_suite
from workers.cases.matrix import Matrix
from workers.model.job import Diagnose, RunCases, Settings
from workers.node import cpu_devices
from workers.worker import Worker

HERE = Path(__file__).parent
BATCH = 32


def from_file(source, entry, **keys):
    return {"source": str(HERE / source), "entry": entry, **keys}


class RealWorker:
    """Takes kernels by name, and a kernel's first variant unless it is given another."""

    def __init__(self, kernels, effort):
        self.kernels, self._effort = kernels, effort
        self._worker = Worker(cpu_devices("here")[0], kernels, Settings(effort=effort))

    def submit(self, job):
        return self._worker.run(job)

    def close(self):
        self._worker.close()

    def build(self, name, variant=None):
        index = [kernel.name for kernel in self.kernels].index(name)
        return index, variant or self.kernels[index].variants[0]

    def matrix(self, name, variant=None):
        index, variant = self.build(name, variant)
        return Matrix(self.kernels[index], variant, self._effort)

    def results(self, name, variant=None, **options):
        """Of every case in order, run a batch at a time as they are asked for."""
        done, count = 0, len(self.matrix(name, variant))
        assert count
        while done < count:
            indices = list(range(done, min(done + BATCH, count)))
            reply = self.submit(RunCases(*self.build(name, variant), indices, 60.0, **options))
            assert reply.results, reply.failure
            assert [result.index for result in reply.results] == indices[: len(reply.results)]
            done += len(reply.results)
            yield from reply.results

    def results_of_every_variant(self, name):
        for variant in self.kernels[self.build(name)[0]].variants:
            yield from self.results(name, variant)

    def run(self, name, **options):
        return list(self.results(name, **options))

    def diagnose(self, name, indices=None, **options):
        return self.triage(name, indices, **options).diagnosis

    def triage(self, name, indices=None, **options):
        if indices is None:
            indices = [result.index for result in self.run(name) if result.failure]
        assert indices
        return self.submit(Diagnose(*self.build(name), indices, 300.0, **options))


def worker_for(folder, kernels, **fields):
    """`fields` are those of `Kernel` that a flag sets."""
    loaded = load_suites([write_suite(folder, kernels)])
    return closing(RealWorker([replace(kernel, **fields) for kernel in loaded], "quick"))
