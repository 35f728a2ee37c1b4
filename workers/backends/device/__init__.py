"""What CUDA and OpenCL share: all but allocating, copying and launching. Here, their errors."""

import textwrap
from collections.abc import Iterable
from pathlib import Path

from workers.backends.build.cache import build_error
from workers.model.result import Failed, Failure

MAX_LIST_CHARACTERS = 400


def no_entry(what: str, entry: str, names: Iterable[str], folder: Path, log: str = "") -> Failed:
    listed = textwrap.shorten(", ".join(sorted(names)), MAX_LIST_CHARACTERS)
    advice = f"; set `entry` to one of: {listed}" if listed else ", nor any other"
    return build_error("missing_symbol", f"there is no {what} `{entry}`{advice}", log, folder)


def launch_error(cause: str, message: str) -> Failed:
    return Failed(Failure("launch", cause, message), "error")
