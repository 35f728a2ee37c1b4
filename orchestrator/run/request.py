"""What a run is asked to do, and on which hardware."""

from collections import Counter
from collections.abc import Collection
from pathlib import Path

from msgspec import Struct

from orchestrator.errors import UsageError, did_you_mean
from orchestrator.run.placement import DeviceNeeds, Hardware, Spread
from orchestrator.run.selection import Selection
from orchestrator.run.tuned import Tuned
from workers.backends import backend_names, find_backend
from workers.model.case import Effort


class Requirement(Struct, frozen=True):
    """`--require BACKEND[:MODEL[:COUNT]]`: devices whose absence is an error, not a skip."""

    backend: str
    model: str = ""
    """Part of the model's name, in any letter case."""
    count: int = 1

    @classmethod
    def parse(cls, text: str) -> "Requirement":
        """Raises `UsageError`."""
        backend, _, rest = text.partition(":")
        model, colon, count = rest.rpartition(":")
        if not colon:
            model, count = rest, "1"
        backend, names = backend.strip().lower(), backend_names()
        if backend not in names:
            advice = did_you_mean(backend, names) or f"there are {', '.join(names)}"
            raise UsageError(f"--require {text}: `{backend}` is not a back end; {advice}")
        if not count.strip().isdecimal() or len(count) > 9 or int(count) < 1:
            raise UsageError(
                f"--require {text}: write BACKEND[:MODEL[:COUNT]] with a count of 1 or more, "
                "such as cuda:H100:4 or cuda::4"
            )
        return cls(backend, model.strip().strip("*"), int(count))

    def __str__(self) -> str:
        count = f":{self.count}" if self.count > 1 else ""
        return f"--require {self.backend}:{self.model}{count}".rstrip(":")

    def covers(self, kind: str, model: str) -> bool:
        return kind in find_backend(self.backend).runs_on and self.model.lower() in model.lower()

    def shortfall(self, hardware: Hardware, backends: Collection[str]) -> str | None:
        """What is missing, if anything. Building, interpreting or emulating does not count.

        A name that is also a kind of device asks only for the devices, unless it is among the
        `backends` of the run's kernels.
        """
        need = DeviceNeeds(self.backend, find_backend(self.backend).runs_on)
        only_devices = self.backend in need.kinds and self.backend not in backends
        present_for = need._replace(backend="") if only_devices else need
        models = Counter(device.model for device in hardware.devices(present_for))
        found = sum(n for model, n in models.items() if self.model.lower() in model.lower())
        if found >= self.count:
            return None
        if not models:
            return f"{self} is not met: {hardware.why_not(need)}"
        present = ", ".join(f"{count} of {model}" for model, count in sorted(models.items()))
        return f"{self} is not met: {found} found; the {self.backend} back end has {present}"


class Resources(Struct, frozen=True):
    """How much of a pool a command uses, and for how long."""

    workers: int | None = None
    spread: Spread | None = None
    """None is `model`, or what the resumed run had."""
    require: tuple[Requirement, ...] = ()
    wait: float = 0.0
    """Seconds to wait for required devices."""
    max_time: float | None = None


class RunRequest(Struct, frozen=True, kw_only=True):
    """The flags of `orchestrate run`. One that is None is taken from the resumed or failed run."""

    suites: tuple[str, ...] = ()
    selection: Selection = Selection()
    seed: int | None = None
    effort: Effort | None = None
    resources: Resources = Resources()
    store: Path = Path(".orchestrate")
    resume: str | None = None
    failed: str | None = None
    baseline: Path | None = None
    write_baseline: Path | None = None
    tuned: Tuned | None = None
    build_only: bool = False
    fail_fast: bool = False
    changed: bool = False
    strict: bool = False
    emulate: tuple[str, ...] = ()
    sanitize: bool = False
    coverage: bool = False


class RunScope(Struct, frozen=True):
    """What is stored so that `--resume` runs the same cases in the same way."""

    selection: Selection = Selection()
    spread: Spread = "model"
    build_only: bool = False
    baseline: str = ""
    """The baseline file's text."""
    tuned: Tuned | None = None
    require: tuple[Requirement, ...] = ()
    strict: bool = False
    left_out: tuple[str, ...] = ()
    """Why `--failed` does not run every failure."""
    emulate: tuple[str, ...] = ()
    sanitize: bool = False
    coverage: bool = False
    changed: bool = False
    installation: str = ""
    """A digest of the code that judged."""
