"""SIMULATION: the real scheduler, store and dashboard, fed by workers that only pretend to run.

    python benchmarks/driver_simulation.py [--cases N]

No kernel runs and Ray is not started. Simulated time moves on by whatever CPU time the driver
really takes, so a slow driver leaves the simulated workers idle.
"""

import argparse
import heapq
import os
import resource
import sys
import tempfile
import threading
import time
from contextlib import contextmanager, redirect_stdout
from itertools import count
from pathlib import Path
from typing import NamedTuple

import numpy as np
from msgspec import msgpack

from orchestrator.pools.base import DiscoveryDone, JobAnswered, NodeFound, Pool, WorkerReady
from orchestrator.reports.terminal import open_terminal_report
from orchestrator.run.execute import Run
from orchestrator.run.request import RunRequest
from workers import __version__
from workers.model.device import Device, NodeReport
from workers.model.job import Reply
from workers.model.result import Result

CORES_PER_NODE = 8
SHAPES = 100
ROUND_TRIP_SECONDS = 0.003
LOAD_SECONDS = 0.05
"""For a worker to take up another build. It does not count as work."""
LONGEST_CASE_SECONDS = 5.0
ROW = "{:<13}{:>8}{:>11}{:>14}{:>15}{:>13}{:>13}"
COLUMNS = "", "workers", "results", "driver CPU s", "per CPU s", "simulated s", "utilisation"


class Scenario(NamedTuple):
    name: str
    workers: int
    kernels: int
    median_seconds: float
    skew: float
    """The sigma of two log-normal factors: one for each kernel, and one for each case."""


SCENARIOS = [
    Scenario("small cases", workers=64, kernels=20, median_seconds=2e-4, skew=0.0),
    Scenario("skewed times", workers=1000, kernels=200, median_seconds=0.025, skew=1.0),
]


class SimulatedPool(Pool):
    def __init__(self, scenario, cases_per_kernel):
        super().__init__()
        random = np.random.default_rng(0)
        per_kernel = random.lognormal(0, scenario.skew, (scenario.kernels, 1))
        per_case = random.lognormal(0, scenario.skew, (scenario.kernels, cases_per_kernel))
        times = scenario.median_seconds * per_kernel * per_case
        self.seconds = np.minimum(times, LONGEST_CASE_SECONDS)
        self.now = 0.0
        self.driver_seconds = 0.0
        self._workers = scenario.workers
        self._due, self._ties, self._loaded = [], count(), {}
        self._decode = msgpack.Decoder(Reply).decode

    def start(self, setup):
        self._mark = time.process_time()
        for first in range(0, self._workers, CORES_PER_NODE):
            node = f"node{first // CORES_PER_NODE}"
            cores = range(min(CORES_PER_NODE, self._workers - first))
            devices = tuple(Device(node, "cpu", index, "simulated", 2**30) for index in cores)
            self._inbox.put(NodeFound(NodeReport(node, __version__, devices)))
        self._inbox.put(DiscoveryDone())

    def start_worker(self, device):
        self._inbox.put(WorkerReady(device))

    def submit(self, device, job):
        with self._pretending():
            took, results = 0.0, []
            times = self.seconds[job.kernel, job.indices].tolist()
            for index, seconds in zip(job.indices, times, strict=True):
                case_id = f"kernel{job.kernel}/float32/{index % SHAPES}/draw={index // SHAPES}"
                results.append(
                    Result(index, case_id, "forward", (index % SHAPES,), "pass", seconds)
                )
                took += seconds
                if took >= job.seconds:
                    break
            if self._loaded.get(device) != job.kernel:
                self._loaded[device], took = job.kernel, took + LOAD_SECONDS
            answer = next(self._ties), device, msgpack.encode(Reply(results))
            heapq.heappush(self._due, (self.now + took + ROUND_TRIP_SECONDS, *answer))

    def poll(self, seconds):
        arrived = super().poll(0)
        with self._pretending():
            if seconds and self._due and not arrived:
                self.now = max(self.now, self._due[0][0])
        while self._due and self._due[0][0] <= self.now:
            _, _, device, reply = heapq.heappop(self._due)
            arrived.append(JobAnswered(device, self._decode(reply)))
        return arrived

    def close(self):
        with self._pretending():
            pass

    @contextmanager
    def _pretending(self):
        """All CPU time outside this is the driver's."""
        spent = time.process_time() - self._mark
        self.now += spent
        self.driver_seconds += spent
        yield
        self._mark = time.process_time()


@contextmanager
def terminal():
    """A pseudo-terminal that nobody looks at, so that the dashboard really draws."""
    ours, theirs = os.openpty()
    os.environ.update(TERM="xterm-256color", COLUMNS="160", LINES="50", CI="")

    def drain():
        while os.read(ours, 1 << 16):
            pass

    threading.Thread(target=drain, daemon=True).start()
    with redirect_stdout(open(theirs, "w", closefd=False)):
        yield


def write_suite(folder, kernels, seeds):
    (folder / "never_built.c").write_text("")
    tables = "".join(f'[[kernel]]\nname = "kernel{number}"\n' for number in range(kernels))
    (folder / "suite.toml").write_text(
        f'[defaults]\nop = "relu6"\nsource = "never_built.c"\ninputs = ["normal"]\n'
        f'layouts = ["contiguous"]\nshapes = {[[n + 1] for n in range(SHAPES)]}\n'
        f"seeds = {seeds}\n{tables}"
    )
    return str(folder / "suite.toml")


def simulate(scenario, cases):
    seeds = max(1, cases // (scenario.kernels * SHAPES))
    pool = SimulatedPool(scenario, seeds * SHAPES)
    with tempfile.TemporaryDirectory() as folder:
        suite = write_suite(Path(folder), scenario.kernels, seeds)
        run = Run(RunRequest(suites=(suite,), store=Path(folder)))
        with terminal(), open_terminal_report() as dashboard:
            ended = run.execute(pool, [dashboard])
        pool.close()
        stored = run.store.open().counts().total()
    if ended.status or stored != pool.seconds.size:
        sys.exit(f"{stored:,} of {pool.seconds.size:,} results were stored: {ended}")
    utilisation = pool.seconds.sum() / (pool.now * scenario.workers)
    rate = stored / pool.driver_seconds
    figures = f"{stored:,}", f"{pool.driver_seconds:.1f}", f"{rate:,.0f}", f"{pool.now:.1f}"
    print(ROW.format(scenario.name, scenario.workers, *figures, f"{utilisation:.1%}"), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cases", type=int, default=1_000_000)
    cases = parser.parse_args().cases
    print("SIMULATION: no kernel runs")
    print(ROW.format(*COLUMNS))
    for scenario in SCENARIOS:
        simulate(scenario, cases)
    print(f"peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:.0f} MB")


if __name__ == "__main__":
    main()
