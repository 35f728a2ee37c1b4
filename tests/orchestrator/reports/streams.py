"""Event streams for reporters, where a real run cannot give the size or the hardware."""

from msgspec.structs import replace

from orchestrator.errors import ExitStatus
from orchestrator.events import (
    Notice,
    ResultsArrived,
    RunEnded,
    RunStarted,
    Target,
    TargetsAdded,
    Timed,
)
from orchestrator.reports.files import open_file_reports
from orchestrator.reports.terminal import open_terminal_report
from orchestrator.run.request import RunScope
from orchestrator.run.selection import Selection
from orchestrator.store import Store
from workers.model.case import Variant, variant_label
from workers.model.device import Device
from workers.model.job import Settings
from workers.model.result import FAILING, Expectation, Failure, Result, Sample, Timing
from workers.ops import family_names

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
    def __init__(
        self, name="night-1", store=".orchestrate", seed=7, suites=("suite.toml",), command="run"
    ):
        started = RunStarted(name, command, 1.7e9, suites, Settings(seed=seed), store)
        self.events = [started]
        self.kernels = {}
        self.targets = []

    def target(self, kernel, cases, dtype="float32", slot="H100", backend="cuda", note=None):
        index = self.kernels.setdefault(kernel, len(self.kernels))
        variant = Variant({"x": dtype, "y": dtype}, dtype)
        op = kernel.rsplit("-", 1)[0]
        about = kernel, op, backend, variant, slot, cases, note, family_names().get(op, "")
        target = Target(len(self.targets), index, *about)
        self.targets.append(target)
        self.events.append(TargetsAdded((target,)))
        return target

    def results(self, target, statuses, failure=MISMATCH, reason=None, on=None, start=0):
        results = [
            Result(
                index,
                f"{variant_label(target.kernel, target.variant)}/{index + 1}",
                "forward",
                (index + 1,),
                {"flaky": "fail", "xfail": "fail", "xpass": "pass"}.get(status, status),
                0.001,
                bound_used=0.25 if status == "pass" else None,
                failure=failure if status in FAILING - {"xpass"} else None,
                note=None if status == "pass" else reason,
                intermittent=status == "flaky",
                expected=Expectation("rule", reason) if status in ("xfail", "xpass") else None,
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

    def timed(self, target, median, width=0.01, case="1024"):
        timing = Timing(median, median * (1 - width), median * (1 + width), 100, 8192, 1024)
        case_id = f"{variant_label(target.kernel, target.variant)}/{case}"
        self.events.append(Timed(target, device(target.slot), case_id, (1024,), timing))

    def store(self, folder, selection=None):
        """Keep the run as a driver would, and return its name."""
        writer = Store(folder).create()
        self.events[0] = replace(self.events[0], name=writer.name)
        writer.begin(self.events[0], [], RunScope(selection or Selection()))
        self.play(writer)
        writer.flush()
        writer.close()
        return writer.name

    def write(self, path, previous=None):
        """The report that the file's ending names."""
        formats = {".jsonl": "jsonl", ".xml": "junit", ".html": "html", ".md": "markdown"}
        with open_file_reports(**{formats[path.suffix]: path}, previous=previous) as listeners:
            self.play(*listeners)
        return path.read_text()

    def summary(self, capsys):
        with open_terminal_report() as listener:
            self.play(listener)
        return capsys.readouterr().out


MARKUP = "[bold]<img src=x onerror=alert(1)>&amp;</script>]]>|*a*`b`"
ESCAPES = "\x1b]0;title\x07\x1b[2J\x00\u202e"


def with_markup_everywhere():
    """A run in which each text that a user controls is markup in some format."""
    text = MARKUP + ESCAPES
    sample = Sample((0,), text, text, text, {text: text})
    failure = Failure("value", text, text, text, (sample,), text, (text,), f"```\n{text}", text)
    stream = Stream(store=text, suites=(text,))
    target = stream.kernel(text, ["pass", "fail"], failure, slot=text, on=device(text, node=text))
    stream.kernel(text, ["pass", "skip"], reason=text, slot="other")
    stream.timed(target, 1e-3)
    stream.events.append(Notice(text))
    return stream.end(incomplete=(text,))
