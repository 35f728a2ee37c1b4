"""The options about timing and tuning that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Option

from orchestrator.cli.pool_options import parse_duration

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
