"""The arguments and options that several commands share, as type annotations.

Give each its default where it is used: `effort: EffortOption = "standard"`, `ops: Ops = None`.
"""

import math
import re
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, BadParameter, Option

DEFAULT_STORE = Path(".orchestrate")
MAX_SEED = 2**63 - 1

Texts = list[str] | None
Effort = Literal["quick", "standard", "thorough"]
TierName = Literal["example", "values", "shapes", "extremes"]
_UNIT_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}
_PART = r"(\d+\.?\d*|\.\d+)\s*([smhd]?)\s*"


def parse_duration(text: str) -> float:
    """Converts text such as `90`, `1.5s`, `10m` or `1h30m` to seconds."""
    written = str(text).strip().lower()
    parts = re.findall(_PART, written)
    seconds = sum(float(number) * _UNIT_SECONDS[unit] for number, unit in parts)
    if not parts or re.sub(_PART, "", written) or not math.isfinite(seconds):
        raise BadParameter(f"{text!r} is not a time; write seconds, or such as 90s, 10m, 2h or 7d")
    return float(seconds)


def file_option(flag: str, text: str) -> Any:
    return Option(flag, metavar="FILE", help=text)


def time_option(flag: str, metavar: str, text: str) -> Any:
    return Option(flag, metavar=metavar, parser=parse_duration, help=text)


def repeatable(flag: str, metavar: str, text: str) -> Any:
    return Option(flag, metavar=metavar, help=f"{text} May be repeated.")


Suites = Annotated[
    list[str],
    Argument(
        metavar="SUITE",
        default_factory=lambda: ["suite.toml"],
        show_default="suite.toml",
        help="A TOML file, or a bundled suite's name such as `full`.",
    ),
]
Patterns = Annotated[Texts, repeatable("-k", "PATTERN", "Only cases whose id matches.")]
Ops = Annotated[Texts, repeatable("--op", "OP", "Only kernels of this op.")]
Backends = Annotated[Texts, repeatable("--backend", "BACKEND", "Only kernels of this back end.")]
Dtypes = Annotated[Texts, repeatable("--dtype", "DTYPE", "Only cases of this dtype.")]
Shard = Annotated[
    str | None,
    Option("--shard", metavar="I/N", help="Only the Ith of N parts, the same on every machine."),
]
TierOption = Annotated[
    TierName | None,
    Option("--tier", case_sensitive=False, help="Stop at this tier, whatever the suite says."),
]
Example = Annotated[
    str | None,
    Option("--example", metavar="FILE.py:NAME", help="Returns arguments for the reference."),
]
Workloads = Annotated[
    str | None, Option("--workloads", metavar="FILE.jsonl", help="A definition's workloads.")
]
EffortOption = Annotated[Effort, Option("--effort", case_sensitive=False, help="How hard to hunt.")]
StoreOption = Annotated[Path, Option("--store", metavar="DIR", help="Where runs are kept.")]
Jsonl = Annotated[Path | None, file_option("--jsonl", "Write a JSON object per case and device.")]
Junit = Annotated[Path | None, file_option("--junit", "Write JUnit XML.")]
Html = Annotated[Path | None, file_option("--html", "Write one self-contained HTML page.")]
Markdown = Annotated[Path | None, file_option("--markdown", "Write a summary for a CI job's page.")]
Lcov = Annotated[Path | None, file_option("--lcov", "Write the line coverage for lcov.")]
Seed = Annotated[
    int,
    Option("--seed", metavar="N", min=0, max=MAX_SEED, help="The seed that all data comes from."),
]
Address = Annotated[
    str | None,
    Option(
        "--address",
        metavar="ADDR",
        help="Use this running Ray cluster (RAY_ADDRESS too). Without it, a private local Ray.",
    ),
]
NoRay = Annotated[bool, Option("--no-ray", help="Local worker processes only: an instant start.")]
Workers = Annotated[
    int | None, Option("-j", "--workers", metavar="N", min=1, help="At most N workers.")
]
SpreadOption = Annotated[
    Literal["model", "any", "each"] | None,
    Option(
        "--spread",
        case_sensitive=False,
        help="Run a case once per device model (the default), once in all, or on every device.",
    ),
]
Require = Annotated[
    Texts,
    repeatable(
        "--require", "BACKEND[:MODEL[:COUNT]]", "Such devices missing is an error, not a skip."
    ),
]
Emulate = Annotated[
    Texts, repeatable("--emulate", "NAME", "Run on an emulator: cuda, opencl, aarch64 or riscv64.")
]
Sanitize = Annotated[
    bool,
    Option("--sanitize", help="C and C++ under ASan and UBSan; CUDA under compute-sanitizer."),
]
Wait = Annotated[float, time_option("--wait", "SECONDS", "Wait for the required devices.")]
MaxTime = Annotated[
    float | None,
    time_option(
        "--max-time", "TIME", "Stop after this long, such as 90, 10m or 2h. The run can be resumed."
    ),
]
Shapes = Annotated[Texts, repeatable("--shape", "SHAPE", "Time this shape, such as 64x4096.")]
RoundTime = Annotated[
    float | None,
    time_option("--round-time", "SECONDS", "How long each of a case's timings may take."),
]
Cache = Annotated[
    Literal["warm", "cold"] | None,
    Option(
        "--cache",
        case_sensitive=False,
        help="The cache before each timed launch.  [default: cold on a card, warm on a CPU]",
    ),
]
Tuned = Annotated[
    Path | None, file_option("--tuned", "Use the configurations that `tune` wrote there.")
]
