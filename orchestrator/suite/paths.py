"""Finding and reading the files that a command line or a suite names."""

import io
import json
import os
import re
import tomllib
from contextlib import suppress
from pathlib import Path
from typing import Any

from orchestrator.errors import did_you_mean
from orchestrator.suite.conform import INVALID, conform
from orchestrator.suite.mistakes import (
    Document,
    Location,
    MistakeError,
    Mistakes,
    shown,
    suggestion,
)

MAX_SUITE_BYTES = 4 * 2**20
MAX_NESTING = 40

_PACKAGE = Path(__file__).resolve().parent.parent
_IN_WHEEL = _PACKAGE / "bundled"
BUNDLED = _IN_WHEEL if _IN_WHEEL.is_dir() else _PACKAGE.parent / "suites"


def locate(name: str, folder: Path) -> Path:
    """The absolute path that a name stands for. Windows' separators are understood too."""
    path = folder / os.path.expanduser(name)  # noqa: PTH111 (pathlib's raises for unknown users)
    if not os.path.lexists(path):
        path = folder / os.path.expanduser(name.replace("\\", "/"))  # noqa: PTH111
    parts = path.absolute().parts
    if ".." in parts:  # It leaves the target of a link, not the folder that the link is in.
        last = len(parts) - parts[::-1].index("..")
        return Path(os.path.realpath(Path(*parts[:last])), *parts[last:])
    return Path(*parts)


def is_file(path: Path) -> bool:
    """Unlike `Path.is_file`, never raises: a name can be too long, or its folder closed to us."""
    return os.path.isfile(path)  # noqa: PTH113


def is_folder(path: Path) -> bool:
    return os.path.isdir(path)  # noqa: PTH112


def find_file(name: str, folder: Path) -> Path:
    path = locate(name, folder)
    if is_folder(path):
        raise MistakeError(f"`{name}` is a folder, not a file")
    if not is_file(path):
        raise MistakeError(f"there is no file `{shown(path)}`{_near_file(name, path)}")
    return path


def find_suite(name: str, folder: Path) -> Path:
    """Finds a suite: a file, a folder with a `suite.toml`, or else a bundled suite."""
    path = locate(name, folder)
    bundled = {suite.stem: suite for suite in sorted(BUNDLED.glob("*.toml"))}
    for candidate in (path, path / "suite.toml", Path(f"{path}.toml"), bundled.get(name.lower())):
        if candidate is not None and is_file(candidate):
            return candidate.resolve()
    if is_folder(path):
        raise MistakeError(f"the folder `{shown(path)}` has no suite.toml; name a suite file")
    if name.isidentifier():
        raise MistakeError(f"there is no file or bundled suite `{name}`{suggestion(name, bundled)}")
    if name == "suite.toml":
        raise MistakeError(
            "there is no file `suite.toml`; `orchestrate init` writes one, "
            f"and the bundled suites are {', '.join(bundled)}"
        )
    if path.stem in bundled:
        raise MistakeError(f"there is no file `{shown(path)}`; the bundled suite is `{path.stem}`")
    return find_file(name, folder)


def _near_file(name: str, path: Path) -> str:
    """Suggests a similar file. Only stems are compared: a suffix makes short names look alike."""
    with suppress(OSError, ValueError):
        others = sorted(path.parent.iterdir(), key=lambda other: other.suffix == path.suffix)
        by_stem = {other.stem.lower(): f"`{Path(name).with_name(other.name)}`" for other in others}
        if question := did_you_mean(path.stem.lower(), by_stem):
            return f"; {question}"
    return ""


def read_bytes(path: Path, limit: int) -> bytes:
    try:
        if (size := path.stat().st_size) > limit:
            raise MistakeError(
                f"`{shown(path)}` has {size:,} bytes; the limit is {limit:,} ({limit >> 20} MiB)"
            )
        return path.read_bytes()
    except OSError as error:
        raise MistakeError(f"`{shown(path)}` cannot be read: {error.strerror}") from None


def read_table(path: Path, struct: type, mistakes: Mistakes) -> tuple[Any, Location]:
    """A TOML or JSON file's validated contents, or `INVALID`; and the location of its root."""
    data = read_bytes(path, MAX_SUITE_BYTES)
    top = Location(Document(path, ""))
    try:
        text = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
        parsed = json.loads(text) if path.suffix.lower() == ".json" else tomllib.loads(text)
        _check_nesting(parsed, MAX_NESTING)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        mistakes.add_line(f"{top}:{line}: this is not UTF-8 text; save it as UTF-8", path, line)
    except RecursionError:
        mistakes.add(top, f"lists and tables nest deeper than the limit of {MAX_NESTING}")
    except ValueError as error:
        _add_syntax_error(error, text, top, mistakes)
    else:
        top = Location(Document(path, text))
        return conform(parsed, struct, top, mistakes), top
    return INVALID, top


def _check_nesting(value: Any, levels_left: int) -> None:
    if isinstance(value, dict | list):
        if not levels_left:
            raise RecursionError
        for item in value.values() if isinstance(value, dict) else value:
            _check_nesting(item, levels_left - 1)


def _add_syntax_error(error: ValueError, text: str, top: Location, mistakes: Mistakes) -> None:
    lines = text.rstrip().split("\n")
    position = re.search(r"line (\d+)", str(error))
    line = min(int(position[1]), len(lines)) if position else len(lines)
    quoted = lines[line - 1].strip()
    language = "JSON" if isinstance(error, json.JSONDecodeError) else "TOML"
    message = f"{top}:{line}: invalid {language}: {error}\n    {quoted[:200]}"
    if re.search("[“”‘’]", quoted):
        message += '\n    Use straight quotes: ".'
    elif "\xa0" in lines[line - 1]:
        message += "\n    The line has a no-break space; type a plain one."
    elif re.fullmatch(r"\[\s*kernel\s*\]", quoted):
        message += "\n    Each kernel starts with [[kernel]]."
    elif "Invalid value" in message and re.search(r"[=\[,]\s*[A-Za-z]", quoted):
        message += "\n    Strings need quotes, and true and false are in lower case."
    mistakes.add_line(message, top.document.path, line)
