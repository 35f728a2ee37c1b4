"""Event streams for reporters, where a real run cannot give the size or the hardware."""

from orchestrator.errors import ExitStatus
from orchestrator.events import ResultsArrived, RunEnded, RunStarted, Target, TargetsAdded
from workers.cases import Variant
from workers.devices import Device
from workers.jobs import Settings
from workers.results import FAILING, Failure, Result, Sample

MISMATCH = Failure(
    "value",
    "mismatch",
    "3 of 17 elements of y are wrong.",
    tensor="y",
    samples=(Sample((16,), "7.5", "6.0", "0", {"x": "7.5"}),),
    pattern="only the last n mod 8 elements",
    map=("................X",),
)


def device(model="H100", index=0, node="node-a"):
    return Device(node, "cuda", index, model, 2**30)


class Stream:
    def __init__(self, name="night-1", store=".orchestrate", seed=7):
        started = RunStarted(name, "run", 1.7e9, ("suite.toml",), Settings(seed=seed), store)
        self.events = [started]
        self.kernels = {}
        self.targets = []

    def target(self, kernel, cases, dtype="float32", slot="H100", backend="cuda", note=None):
        index = self.kernels.setdefault(kernel, len(self.kernels))
        variant = Variant({"x": dtype, "y": dtype}, dtype)
        op = kernel.rsplit("-", 1)[0]
        target = Target(len(self.targets), index, kernel, op, backend, variant, slot, cases, note)
        self.targets.append(target)
        self.events.append(TargetsAdded((target,)))
        return target

    def results(self, target, statuses, failure=MISMATCH, reason=None, on=None, start=0):
        results = [
            Result(
                index,
                f"{target.kernel}/{target.variant.dtype}/{index + 1}",
                "forward",
                (index + 1,),
                status,
                0.001,
                bound_used=0.25 if status == "pass" else None,
                failure=failure if status in FAILING - {"xpass"} else None,
                reason=None if status == "pass" else reason,
            )
            for index, status in enumerate(statuses, start)
        ]
        self.events.append(ResultsArrived(target, on or device(target.slot), results))
        return results

    def kernel(self, name, statuses, failure=MISMATCH, reason=None, on=None, **where):
        target = self.target(name, len(statuses), **where)
        self.results(target, statuses, failure, reason, on)
        return target

    def end(self, status=ExitStatus.FAILED, incomplete=()):
        self.events.append(RunEnded(status, 12.5, incomplete))
        return self

    def play(self, *listeners):
        for event in self.events:
            for listener in listeners:
                listener.handle(event)
