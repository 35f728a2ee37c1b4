"""The arguments and options that several commands share, as type annotations.

Give each its default where it is used: `effort: EffortOption = "standard"`, `ops: Ops = None`.
"""

import math
import re
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, BadParameter, Option

DEFAULT_STORE = Path(".orchestrate")
MAX_SEED = 2**63 - 1

Suites = Annotated[
    list[str],
    Argument(
        metavar="SUITE",
        default_factory=lambda: ["suite.toml"],
        show_default="suite.toml",
        help="A TOML file, or a bundled suite's name such as `full`.",
    ),
]
Patterns = Annotated[
    list[str] | None,
    Option("-k", metavar="PATTERN", help="Only cases whose id matches. May be repeated."),
]
Ops = Annotated[
    list[str] | None,
    Option("--op", metavar="OP", help="Only kernels of this op. May be repeated."),
]
Backends = Annotated[
    list[str] | None,
    Option("--backend", metavar="BACKEND", help="Only kernels of this back end. May be repeated."),
]
Dtypes = Annotated[
    list[str] | None,
    Option("--dtype", metavar="DTYPE", help="Only cases of this dtype. May be repeated."),
]
Shard = Annotated[
    str | None,
    Option("--shard", metavar="I/N", help="Only the Ith of N parts, the same on every machine."),
]
EffortOption = Annotated[
    Literal["quick", "standard", "thorough"],
    Option("--effort", case_sensitive=False, help="How hard to hunt."),
]
StoreOption = Annotated[Path, Option("--store", metavar="DIR", help="Where runs are kept.")]
Jsonl = Annotated[
    Path | None, Option("--jsonl", metavar="FILE", help="Write a JSON object per case and device.")
]
Junit = Annotated[Path | None, Option("--junit", metavar="FILE", help="Write JUnit XML.")]
Html = Annotated[
    Path | None, Option("--html", metavar="FILE", help="Write one self-contained HTML page.")
]
Markdown = Annotated[
    Path | None, Option("--markdown", metavar="FILE", help="Write a summary for a CI job's page.")
]
Seed = Annotated[
    int,
    Option("--seed", metavar="N", min=0, max=MAX_SEED, help="The seed that all data comes from."),
]


_UNIT_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}
_PART = r"(\d+\.?\d*|\.\d+)\s*([smhd]?)\s*"


def parse_duration(text: str) -> float:
    """Seconds, from text such as `90`, `1.5s`, `10m` or `1h30m`."""
    written = str(text).strip().lower()
    parts = re.findall(_PART, written)
    seconds = sum(float(number) * _UNIT_SECONDS[unit] for number, unit in parts)
    if not parts or re.sub(_PART, "", written) or not math.isfinite(seconds):
        raise BadParameter(f"{text!r} is not a time; write seconds, or such as 90s, 10m, 2h or 7d")
    return float(seconds)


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
    list[str] | None,
    Option(
        "--require",
        metavar="BACKEND[:MODEL[:COUNT]]",
        help="Such devices missing is an error, not a skip. May be repeated.",
    ),
]
Wait = Annotated[
    float,
    Option(
        "--wait", metavar="SECONDS", parser=parse_duration, help="Wait for the required devices."
    ),
]
MaxTime = Annotated[
    float | None,
    Option(
        "--max-time",
        metavar="TIME",
        parser=parse_duration,
        help="Stop after this long, such as 90, 10m or 2h. The run can be resumed.",
    ),
]


Shapes = Annotated[
    list[str] | None,
    Option("--shape", metavar="SHAPE", help="Time this shape, such as 64x4096. May be repeated."),
]
RoundTime = Annotated[
    float | None,
    Option(
        "--round-time",
        metavar="SECONDS",
        parser=parse_duration,
        help="How long each of a case's timings may take.",
    ),
]
Tuned = Annotated[
    Path | None,
    Option("--tuned", metavar="FILE", help="Use the configurations that `tune` wrote there."),
]
