"""Runs a compiler, and finds its version, its first error and the files that it read."""

import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from workers.backends.build.cache import COMMANDS, LOG, build_error
from workers.system.environment import without_secrets

_ERROR_LINE = re.compile(r"\berror\b|undefined reference|cannot find|multiple definition")
_MAKE_WORD = re.compile(r"(?:\\.|[^\s\\])+")


def _run(command: Sequence[str], folder: Path | None = None) -> tuple[int, str]:
    try:
        done = subprocess.run(
            command,
            cwd=folder,
            env=without_secrets() | {"LC_ALL": "C"},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
    except OSError as error:
        message = f"the compiler `{command[0]}` cannot be run: {error.strerror}"
        raise build_error("no_compiler", message) from None
    return done.returncode, done.stdout.decode(errors="replace")


@cache
def version(compiler: tuple[str, ...]) -> str:
    """The output of `--version`. Raises `Failed` if there is no such compiler."""
    return _run([*compiler, "--version"])[1].strip()


@cache
def identity(compiler: tuple[str, ...], flags: tuple[str, ...] = ()) -> str:
    """Text that changes with the compiler, and with what `-march=native` means on this machine."""
    parts = [version(compiler), os.uname().machine]
    if found := shutil.which(compiler[0]):
        status = Path(found).stat()
        parts.append(f"{Path(found).resolve()} {status.st_size} {status.st_mtime_ns}")
    if native := [flag for flag in flags if flag.endswith("=native") or flag == "-xHost"]:
        predefined = _run([*compiler, *native, "-dM", "-E", "-x", "c", os.devnull])[1]
        parts += sorted(predefined.splitlines())
    return "\n".join(parts)


def run_commands(commands: Sequence[Sequence[str]], folder: Path) -> None:
    """Runs commands in a build's folder, and saves them and their log there. Raises `Failed`."""
    script = "".join(f"{shlex.join(command)}\n" for command in commands)
    (folder / COMMANDS).write_text(script, "utf-8")
    log = ""
    for command in commands:
        status, said = _run(command, folder)
        log += said
        (folder / LOG).write_text(log, "utf-8")
        if status:
            words = first_error(said) or f"`{command[0]}` ended with status {status}"
            raise build_error("compile", f"does not compile: {words}", said, folder)


def first_error(log: str) -> str:
    """The first line of a log that reports an error, or else its first line."""
    lines = log.strip().splitlines()
    return next(filter(_ERROR_LINE.search, lines), lines[0] if lines else "").strip()


def outside_dependencies(rule: Path) -> list[Path]:
    """The files outside the build's folder in a make rule, as `-MD` writes one."""
    if not rule.exists():
        return []
    words = _MAKE_WORD.findall(os.fsdecode(rule.read_bytes()))
    paths = (re.sub(r"\\([ #])", r"\1", word).replace("$$", "$") for word in words)
    return [Path(path) for path in paths if path.startswith("/") and not path.endswith(":")]
