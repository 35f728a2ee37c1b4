"""SIMULATION: the real scheduler, store and dashboard, fed by workers that only pretend to run.

    python benchmarks/driver_simulation.py [small] [skewed] [mixed] [failing] [--scale 0.1]

No kernel runs and Ray is not started. Simulated time moves on by whatever CPU time the driver
really takes, so a slow driver leaves the simulated workers idle.
"""

import argparse
import heapq
import math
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

from orchestrator.events import ResultsArrived
from orchestrator.pools.base import DiscoveryDone, JobAnswered, NodeFound, Pool, WorkerReady
from orchestrator.reports.terminal import open_terminal_report
from orchestrator.run.execute import Run
from orchestrator.run.request import RunRequest
from workers import __version__
from workers.model.device import Device, NodeReport
from workers.model.job import Diagnose, Reply
from workers.model.result import Failure, Result

CORES_PER_NODE = 8
CARDS_PER_NODE = 2
CPU_MODELS, CARD_MODELS = ("cpu A", "cpu B"), ("card A", "card B")
EMULATION_SLOWDOWN = 10
DIAGNOSIS_SECONDS = 1.0
FAILING_SHAPES = 10
"""A wrong kernel fails on every tenth shape."""
SHAPES = 100
ROUND_TRIP_SECONDS = 0.003
LOAD_SECONDS = 0.05
"""For a worker to take up another build. It does not count as work."""
LONGEST_CASE_SECONDS = 5.0
ROW = "{:<9}{:>8}{:>12}{:>14}{:>11}{:>13}{:>13}{:>19}"
COLUMNS = "", "workers", "results", "driver CPU s", "per CPU s", "simulated s", "utilisation"
COLUMNS += ("after last case s",)


class Scenario(NamedTuple):
    workers: int
    kernels: int
    results: int
    median_seconds: float
    skew: float = 1.0
    """The sigma of two log-normal factors: one for each kernel, and one for each case."""
    is_mixed: bool = False
    """Two models of CPU and two of card. Kernels are C or CUDA, and all are emulated too."""
    fails: bool = False

    @property
    def slots(self):
        """How many times each case runs."""
        return 3 if self.is_mixed else 1


SCENARIOS = {
    "small": Scenario(workers=64, kernels=20, results=10**6, median_seconds=2e-4, skew=0.0),
    "skewed": Scenario(workers=1000, kernels=200, results=10**6, median_seconds=0.025),
    "mixed": Scenario(10_000, kernels=1000, results=10**7, median_seconds=0.025, is_mixed=True),
    "failing": Scenario(10_000, 1000, 10**6, median_seconds=0.025, is_mixed=True, fails=True),
}


def nodes(scenario):
    cards = CARDS_PER_NODE * scenario.is_mixed
    for number in range(scenario.workers // (CORES_PER_NODE + cards)):
        name, model = f"node{number}", number % 2 * scenario.is_mixed
        devices = [
            Device(name, "cpu", at, CPU_MODELS[model], 2**30) for at in range(CORES_PER_NODE)
        ]
        devices += [Device(name, "cuda", at, CARD_MODELS[model], 2**36) for at in range(cards)]
        yield NodeReport(name, __version__, tuple(devices))


class SimulatedPool(Pool):
    def __init__(self, scenario, cases_per_kernel):
        super().__init__()
        random = np.random.default_rng(0)
        per_kernel = random.lognormal(0, scenario.skew, (scenario.kernels, 1))
        per_case = random.lognormal(0, scenario.skew, (scenario.kernels, cases_per_kernel))
        self._seconds = scenario.median_seconds * per_kernel * per_case
        self.now = self.driver_seconds = self.work_seconds = self.last_case = 0.0
        self._scenario = scenario
        self._due, self._ties, self._loaded = [], count(), {}
        self._decode = msgpack.Decoder(Reply).decode

    def handle(self, event):
        if isinstance(event, ResultsArrived):
            self.last_case = self.now

    def start(self, setup):
        self._mark = time.process_time()
        for report in nodes(self._scenario):
            self._inbox.put(NodeFound(report))
        self._inbox.put(DiscoveryDone())

    def start_worker(self, device):
        self._inbox.put(WorkerReady(device))

    def submit(self, device, job):
        with self._pretending():
            is_diagnosis = isinstance(job, Diagnose)
            took, results = (DIAGNOSIS_SECONDS, []) if is_diagnosis else self._run(device, job)
            self.work_seconds += took
            if self._loaded.get(device) != (build := (job.kernel, job.emulator)):
                self._loaded[device], took = build, took + LOAD_SECONDS
            answer = next(self._ties), device, msgpack.encode(Reply(results))
            heapq.heappush(self._due, (self.now + took + ROUND_TRIP_SECONDS, *answer))

    def _run(self, device, job):
        factor = EMULATION_SLOWDOWN if job.emulator else 1 if device.kind == "cpu" else 0.5
        times = np.minimum(self._seconds[job.kernel, job.indices] * factor, LONGEST_CASE_SECONDS)
        took, results = 0.0, []
        for index, seconds in zip(job.indices, times.tolist(), strict=True):
            shape = index % SHAPES
            case_id = f"kernel{job.kernel}/float32/{shape}/draw={index // SHAPES}"
            results.append(result := Result(index, case_id, "forward", (shape,), "pass", seconds))
            if self._scenario.fails and shape % FAILING_SHAPES == 1:
                result.observed = "fail"
                result.failure = Failure("value", "mismatch", f"y[0] is {index}, not 6", "y")
            took += seconds
            if took >= job.seconds:
                break
        return took, results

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


def write_suite(folder, scenario, seeds):
    keys = [""]
    if scenario.is_mixed:
        keys = ['emulate = ["aarch64"]\n', 'source = "never_built.cu"\nemulate = ["cuda"]\n']
    for name in ("never_built.c", "never_built.cu"):
        (folder / name).write_text("")
    tables = "".join(
        f'[[kernel]]\nname = "kernel{number}"\n{keys[number % len(keys)]}'
        for number in range(scenario.kernels)
    )
    (folder / "suite.toml").write_text(
        f'[defaults]\nop = "relu6"\nsource = "never_built.c"\ninputs = ["normal"]\n'
        f'layouts = ["contiguous"]\nshapes = {[[n + 1] for n in range(SHAPES)]}\n'
        f"seeds = {seeds}\n{tables}"
    )
    return str(folder / "suite.toml")


def simulate(name, scenario):
    per_seed = scenario.kernels * SHAPES * scenario.slots
    seeds = math.ceil(scenario.results / per_seed)
    pool = SimulatedPool(scenario, seeds * SHAPES)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["ORCHESTRATE_CACHE"] = folder
        suite = write_suite(Path(folder), scenario, seeds)
        run = Run(RunRequest(suites=(suite,), store=Path(folder)))
        with terminal(), open_terminal_report() as dashboard:
            ended = run.execute(pool, [dashboard, pool])
        pool.close()
        stored = run.store.open().counts().total()
    if ended.status != scenario.fails or ended.incomplete or stored != seeds * per_seed:
        sys.exit(f"{stored:,} of {seeds * per_seed:,} results were stored: {ended}")
    utilisation = pool.work_seconds / (pool.now * scenario.workers)
    rate = stored / pool.driver_seconds
    figures = f"{stored:,}", f"{pool.driver_seconds:.1f}", f"{rate:,.0f}", f"{pool.now:.1f}"
    tail = f"{pool.now - pool.last_case:.1f}"
    print(ROW.format(name, scenario.workers, *figures, f"{utilisation:.1%}", tail), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("scenarios", nargs="*", metavar="|".join(SCENARIOS))
    parser.add_argument("--scale", type=float, default=1.0, help="of workers, kernels and results")
    options = parser.parse_args()
    if unknown := set(options.scenarios) - SCENARIOS.keys():
        parser.error(f"there is no scenario {', '.join(unknown)}")
    print("SIMULATION: no kernel runs")
    print(ROW.format(*COLUMNS))
    for name in options.scenarios or SCENARIOS:
        sizes = (math.ceil(size * options.scale) for size in SCENARIOS[name][:3])
        simulate(name, Scenario(*sizes, *SCENARIOS[name][3:]))
    print(f"peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:.0f} MB")


if __name__ == "__main__":
    main()
