"""The real driver over a pool whose workers follow a script, for hardware that is not at hand."""

import random
from collections import Counter
from dataclasses import dataclass, field

from orchestrator.events import Notice, ResultsArrived, RunEnded
from orchestrator.pools.base import DiscoveryDone, JobAnswered, NodeFound, Pool, WorkerReady
from orchestrator.run.execute import Run
from orchestrator.run.request import Resources, RunRequest
from tests.support import write_files
from workers import __version__
from workers.cases.matrix import Matrix
from workers.model.device import Device, NodeReport
from workers.model.job import Diagnose, Reply
from workers.model.result import Failure, Verdict


def node(name, cores=1, model="Zen", cards=(), features=(), memory=2**30, **reference_key):
    devices = [Device(name, "cpu", i, model, memory, frozenset(features)) for i in range(cores)]
    devices += [
        Device(name, "cuda", index, card, memory, frozenset(features))
        for index, card in enumerate(cards)
    ]
    return NodeReport(name, __version__, tuple(devices), **reference_key)


class ScriptedPool(Pool):
    """`script(device, result)` gives each case's status, or news to send in place of the answer.

    Jobs are answered in a random order, and with a random prefix.
    """

    def __init__(self, nodes, script=lambda device, result: "pass", seed=0):
        super().__init__()
        self.started, self.jobs = [], []
        self.most_at_once = 0
        self._nodes, self._script, self._random = nodes, script, random.Random(seed)
        self._out, self._matrices = {}, {}

    def start(self, setup):
        self.setup = setup
        for report in self._nodes:
            self.send(NodeFound(report))
        self.send(DiscoveryDone())

    def send(self, news):
        self._inbox.put(news)

    def start_worker(self, device):
        self.started.append(device)
        self.send(WorkerReady(device))

    def submit(self, device, job):
        assert device in self.started and device not in self._out
        self._out[device] = job
        self.jobs.append((device, job))
        self.most_at_once = max(self.most_at_once, len(self._out))

    def poll(self, seconds):
        if self._out and self._inbox.empty():
            device = self._random.choice(list(self._out))
            self.send(self._perform(device, self._out.pop(device)))
        return super().poll(0)

    def close(self):
        pass

    def _perform(self, device, job):
        if isinstance(job, Diagnose):
            return JobAnswered(device, Reply())
        key = job.kernel, job.variant.dtype
        if key not in self._matrices:
            kernel = self.setup.kernels[job.kernel]
            self._matrices[key] = Matrix(kernel, job.variant, self.setup.settings.effort)
        results = []
        for index in job.indices[: self._random.randint(1, len(job.indices))]:
            result = self._matrices[key].result(index, Verdict("built"), seconds=0.05)
            status = "built" if job.build_only else self._script(device, result)
            if not isinstance(status, str):
                return status
            result.observed = status
            if status not in ("pass", "built", "skip"):
                result.failure = Failure("value", status, "scripted")
            results.append(result)
        return JobAnswered(device, Reply(results))


@dataclass
class Recorder:
    results: list = field(default_factory=list)
    """Each with its target and device."""
    notices: list = field(default_factory=list)
    ended: RunEnded | None = None

    def handle(self, event):
        if isinstance(event, ResultsArrived):
            self.results += [(event.target, event.device, result) for result in event.results]
        elif isinstance(event, Notice):
            self.notices.append(event.text)
        elif isinstance(event, RunEnded):
            self.ended = event

    @property
    def statuses(self):
        return Counter(result.status for *_, result in self.results)

    @property
    def by_size(self):
        found = {result.shape[0]: result for *_, result in self.results}
        assert len(found) == len(self.results)
        return found

    def count_by(self, key):
        return Counter(key(target, device) for target, device, _ in self.results)


def drive(folder, suite, pool, resources=None, interrupted=lambda: False, **request):
    sources = dict.fromkeys(("k.c", "k.cu", "k.cl"), "") | {"k.py": "def relu6(x): ..."}
    write_files(folder, {"suite.toml": suite} | sources)
    recorded = Recorder()
    request = RunRequest(
        suites=(str(folder / "suite.toml"),),
        store=folder / "store",
        resources=Resources(**resources or {}),
        **request,
    )
    Run(request).execute(pool, [recorded], interrupted)
    return recorded
