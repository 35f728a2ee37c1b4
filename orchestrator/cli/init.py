"""`orchestrate init`: a starter suite and kernel that pass as written."""

import os
import shlex
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from orchestrator.atomic import replace_file
from orchestrator.errors import UsageError, file_error

STARTER = Path(__file__).parent.parent / "starter"
SCHEMA_FILE = "suite.schema.json"


def init(
    folder: Annotated[Path, Argument(metavar="DIR", help="Where to write them.")] = Path(),
    torch: Annotated[bool, Option("--torch", help="A torch function with a reference.")] = False,
    triton: Annotated[bool, Option("--triton", help="A Triton kernel with a reference.")] = False,
) -> None:
    """Write a starter suite and kernel that pass as written; by default in C."""
    from orchestrator.suite.schema import schema_text

    if torch and triton:
        raise UsageError("give either --torch or --triton")
    paths = [STARTER / "c" / name for name in ("suite.toml", "relu6.c")]
    if torch or triton:
        own = STARTER / ("torch" if torch else "triton")
        paths = [own / "suite.toml", STARTER / "model.py", own / "kernel.py"]
    files = {path.name: path.read_text() for path in paths}
    if taken := [str(folder / name) for name in files if os.path.lexists(folder / name)]:
        raise UsageError(
            f"{' and '.join(taken)} would be overwritten, so nothing was written; "
            "name a new folder: orchestrate init DIR"
        )
    if not os.path.lexists(folder / SCHEMA_FILE):
        files[SCHEMA_FILE] = schema_text()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            replace_file(folder / name, text.encode())
            print(f"wrote {folder / name}")
    except OSError as error:
        reason = "it is a file" if isinstance(error, FileExistsError) else error.strerror
        raise file_error(f"cannot write in {folder}: {reason}", error) from None
    print(f"\nNext: orchestrate run {shlex.quote(str(folder / 'suite.toml'))}")
