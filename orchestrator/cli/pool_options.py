"""The options that say which hardware a command uses, and for how long."""

import math
import re
from typing import Annotated, Literal

from typer import BadParameter, Option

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
