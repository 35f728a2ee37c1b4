"""What a run is asked to do, and on what."""

from pathlib import Path

from msgspec import Struct

from orchestrator.performance.tuned import Tuned
from orchestrator.run.placement import Spread
from orchestrator.run.requirements import Requirement
from orchestrator.run.selection import Selection
from workers.cases import Effort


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
    """The flags of `orchestrate run`. Those that are None follow `resume` or `failed`."""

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


class RunScope(Struct, frozen=True):
    """What is stored so that `--resume` runs the same cases in the same way."""

    selection: Selection = Selection()
    spread: Spread = "model"
    build_only: bool = False
    baseline: str = ""
    """Its text."""
    tuned: Tuned | None = None
    require: tuple[Requirement, ...] = ()
