"""The arguments and options that several commands share, as annotations for their parameters.

Give each its default where it is used: `effort: EffortOption = "standard"`, `ops: Ops = None`.
"""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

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
