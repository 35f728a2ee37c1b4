"""Runs a compiler or a binutil under a deadline, and finds its identity and its first error."""

import errno
import os
import re
import shlex
import shutil
import subprocess
import tempfile
import threading
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from workers.backends.build.cache import COMMANDS, LOG, build_error, file_state, version
from workers.model.result import MachineError
from workers.model.watchdog import BUILD_SECONDS
from workers.system.environment import without_secrets
from workers.system.files import cache_error, digest, memory_file

QUESTION_SECONDS = 60.0
"""For a command that compiles nothing of the user's."""
SEARCH_VARIABLES = (
    *("CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH", "LIBRARY_PATH", "COMPILER_PATH"),
    *("LD_LIBRARY_PATH", "LD_RUN_PATH"),
)
_STEERING = (*SEARCH_VARIABLES, "GCC_", "CCC_", "NVCC_", "SOURCE_DATE_EPOCH", "LDEMULATION")
# In their direct modes these miss a header that has appeared earlier on the search path.
_LAUNCHER_SETTINGS = {"CCACHE_NODIRECT": "1", "SCCACHE_DIRECT": "false"}
_ERROR_LINE = re.compile(r"\berror\b|undefined reference|cannot find|multiple definition")
_TEMPORARY = re.compile(r"/cc\w{6}\b|-[0-9a-f]{6}\.|tmpxft_\w+(-\d+)?|-frandom-seed=\S+|PATH=.*")
_ABSOLUTE = re.compile(r"""(?:^|[\s"'=,@:]|(?<!\w)-[A-Za-z]+)(/[^\s"',:]+)""")
# Macros, and the options that name a file to write.
_NO_INPUT = re.compile(
    r"""(?<![\w/.-])--?(?:D|Map|M[FJ]|aux-info|dependency-file|a[a-z]*=|f[\w-]*(?:opt-info|dump|record)"""
    r"""[^\s=]*=)["'\s,=]*\S+"""
)
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EFBIG)

Command = Sequence[str]


def search_path(variable: str) -> list[str]:
    """A variable's folders. They are made absolute, since a build has a folder of its own."""
    text = os.environ.get(variable, "")
    return [str(Path(folder).absolute()) for folder in text.split(":")] if text else []


def _environment() -> dict[str, str]:
    paths = {name: ":".join(search_path(name)) for name in SEARCH_VARIABLES if name in os.environ}
    return without_secrets() | paths | _LAUNCHER_SETTINGS | {"LC_ALL": "C"}


def run(
    command: Command, folder: Path | None = None, seconds: float | None = None
) -> tuple[int, str]:
    """A command's status and output. Raises `Failed` if it does not start, or does not end."""
    seconds = seconds or QUESTION_SECONDS
    # Not a pipe, which a launcher's server would hold open.
    with os.fdopen(memory_file("output"), "w+b") as output:
        try:
            process = subprocess.Popen(
                command,
                cwd=folder,
                env=_environment(),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        except OSError as error:
            message = f"the compiler `{command[0]}` cannot be run: {error.strerror}"
            raise build_error("no_compiler", message) from None
        if not _ends(process, seconds):
            raise build_error("compile", f"`{command[0]}` does not end within {seconds:g} s")
        output.seek(0)
        return process.returncode, os.fsdecode(output.read())


def _ends(process: "subprocess.Popen[bytes]", seconds: float) -> bool:
    """Waits for a process, and at the deadline kills it and all that it started."""
    late = threading.Event()

    def kill() -> None:
        import psutil

        late.set()
        with suppress(psutil.Error):
            for each in psutil.Process(process.pid).children(recursive=True):
                each.kill()
        process.kill()

    timer = threading.Timer(seconds, kill)  # `wait(seconds)` polls, and so adds to every build.
    timer.start()
    try:
        process.wait()
    finally:
        timer.cancel()
        timer.join()
    return not late.is_set()


class Identities:
    """Digests that change with a compiler: its files, its environment, and what it would run.

    Asking what it would run sees through launchers, wrapper scripts and `-march=native`.
    """

    def __init__(self) -> None:
        self._kept: dict[tuple[str, ...], str] = {}

    def of(self, question: Command, keep: bool = False) -> str:
        """`question` is a dry run. With `keep` the answer holds for as long as this process."""
        known = self._kept.get(key := tuple(question)) or _identity(question)
        if keep:
            self._kept[key] = known
        return known


IDENTITIES = Identities()


def _identity(question: Command) -> str:
    said = _TEMPORARY.sub("", run(question, Path("/"))[1])
    names = [*question, "as", "ld", *re.findall(r"^(?:#\$)? \"?([\w.+-]+)\"? ", said, re.MULTILINE)]
    names += [f"ld.{name}" for name in re.findall(r"-fuse-ld=(\w+)", said)]
    programs = {found for name in names if name[0] != "-" and (found := shutil.which(name))}
    files = sorted(programs | named_files([*question, said]))
    # The contents of scripts and response files, so that an edit which is undone is no change.
    states = [
        (path, file_state(path).content if stat[0] < 2**16 else stat[:2])
        for path in files
        if (stat := version(path))
    ]
    variables = sorted(item for item in _environment().items() if item[0].startswith(_STEERING))
    return digest({"": ascii([said, states, variables, os.uname().machine]).encode()})


def named_files(words: Iterable[str]) -> set[str]:
    """The files that these words name by absolute paths, and those in their response files."""
    found: set[str] = set()
    pending = ["\n".join(words)]
    while pending:
        text = _NO_INPUT.sub("", pending.pop())
        whole = re.findall(r"^(?:@|-[\w,=@-]*)?(/.+)", text, re.MULTILINE)  # With its spaces.
        for path in {*_ABSOLUTE.findall(text), *whole} - found:
            if path.startswith("/") and os.path.isfile(path):  # noqa: PTH113 - it never raises.
                found.add(path)
                if f"@{path}" in text:
                    with suppress(OSError):
                        pending.append(os.fsdecode(Path(path).read_bytes()))
    return found


def run_commands(commands: Sequence[Command], folder: Path, asking: Command = ()) -> str:
    """Runs commands in a build's folder, and saves them and their log there. Raises `Failed`.

    The last is first tried with the flags in `asking`, and its answer is returned and not logged.
    """
    script = "".join(f"{shlex.join(command)}\n" for command in commands)
    (folder / COMMANDS).write_bytes(os.fsencode(script))
    log = ""
    (folder / LOG).write_text(log)
    for command in commands:
        if asking and command is commands[-1]:
            status, said = run([*command, *asking], folder, BUILD_SECONDS)
            if not status:
                return said
        status, said = run(command, folder, BUILD_SECONDS)
        said = os.fsencode(said).decode(errors="replace")
        log += said
        (folder / LOG).write_text(log, "utf-8")
        if status:
            check_room(folder, said)
            words = first_error(said) or f"`{command[0]}` ended with status {status}"
            raise build_error("compile", f"does not compile: {words}", said, folder)
    return ""


def check_room(folder: Path, log: str) -> None:
    """Raises `MachineError` if a build that failed has no room for its products or temporaries."""
    # A compiler removes what it could not finish, so a large build leaves more room than a small.
    size = 2**28 if any(os.strerror(number) in log for number in _NO_ROOM) else 2**18
    scratch = Path(os.environ.get("TMPDIR") or "/tmp")
    for place in filter(Path.is_dir, (folder, scratch)):
        try:
            with tempfile.TemporaryFile(dir=place) as probe:
                os.posix_fallocate(probe.fileno(), 0, size)
        except OSError as error:
            if place == folder:
                raise cache_error(error) from None
            if size > 2**18:  # Otherwise the compiler may have chosen another folder.
                where = f"{place} (TMPDIR moves it)"
                raise MachineError(
                    f"a compiler cannot write to {where}: {error.strerror}"
                ) from None


def first_error(log: str) -> str:
    """The first line of a log that reports an error, or else its first line."""
    lines = log.strip().splitlines()
    return next(filter(_ERROR_LINE.search, lines), lines[0] if lines else "").strip()
