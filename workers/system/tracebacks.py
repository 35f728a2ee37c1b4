"""Words what a user's code raised: with the user's frames, and none of this tool's."""

import os
import re
import sysconfig
import traceback
from pathlib import Path

from workers.model.text import abridged

RAISED = (Exception, SystemExit)
"""What is caught around a user's function. A `sys.exit(0)` must not end the run as a success."""
MAX_LINE_CHARACTERS = 600
MAX_TEXT_CHARACTERS = 4000
LIBRARY_FRAMES = 3
"""How many frames are shown after the user's last one, since a framework can add dozens."""

_TOOL = Path(__file__).parents[2]
_OURS = (f"{_TOOL / 'workers'}{os.sep}", f"{_TOOL / 'orchestrator'}{os.sep}", "<frozen ")
_STANDARD = sysconfig.get_path("stdlib") + os.sep
_UNPACKED = re.compile(r".*/sources/[0-9a-f]{24}/")


def error_line(error: BaseException) -> str:
    """The error's type and text, on one line."""
    text = error.msg if isinstance(error, SyntaxError) and error.msg else error_text(error)
    text = _triton_mistake(error) or text
    words = abridged(" ".join(str(text).split()), MAX_LINE_CHARACTERS)
    return f"{type(error).__name__}{': ' if words else ''}{words}"


def _triton_mistake(error: BaseException) -> str | None:
    """The text of Triton's `CompilationError` has a dozen lines of source before the reason."""
    if not type(error).__module__.startswith("triton.compiler"):
        return None
    while type(error.__cause__).__module__.startswith("triton.compiler") and error.__cause__:
        error = error.__cause__  # That of the function which the kernel calls.
    reason = getattr(error, "error_message", None) or error.__cause__
    line = getattr(getattr(error, "node", None), "lineno", 0)
    source = (getattr(error, "src", None) or "").splitlines()[line - 1 : line]
    return f"{reason}, at `{source[0].strip()}`" if reason and source else None


def error_text(error: BaseException) -> str:
    try:
        return str(error)
    except RAISED:
        return "(its `__str__` raised)"


def own_traceback(error: BaseException) -> str:
    """The traceback of an error and of its causes, with paths as the kernel's files have them."""
    reports = [traceback.TracebackException.from_exception(error)]
    for report in reports:
        report.stack[:] = _shown(report.stack)
        reports += filter(None, (report.__cause__, report.__context__, *(report.exceptions or ())))
    parts = (abridged(part, MAX_TEXT_CHARACTERS) for part in reports[0].format())
    return re.sub(rf'(?<=File "){_UNPACKED.pattern}', "", "".join(parts))


def own_line(error: BaseException) -> str | None:
    """The last line of the user's own code before an error, such as `kernel.py:12`."""
    frames = _shown(traceback.extract_tb(error.__traceback__))
    own = [frame for frame in frames if is_users_file(frame.filename)]
    return f"{Path(own[-1].filename).name}:{own[-1].lineno}" if own else None


def _shown(stack: traceback.StackSummary) -> list[traceback.FrameSummary]:
    frames = [frame for frame in stack if not frame.filename.startswith(_OURS)]
    while (
        frames
        and frames[0].filename.startswith(_STANDARD)
        and not _is_installed(frames[0].filename)
    ):
        del frames[0]  # Such as `contextlib` or `importlib`, called by this tool.
    own = [at for at, frame in enumerate(frames) if is_users_file(frame.filename)]
    inner = frames[own[-1] + 1 :] if own else frames
    return [frames[at] for at in own] + inner[-LIBRARY_FRAMES:]


def _is_installed(path: str) -> bool:
    return f"-packages{os.sep}" in path


def is_users_file(path: str) -> bool:
    """Whether it is neither this tool's, nor Python's, nor an installed package's."""
    return not path.startswith((*_OURS, _STANDARD)) and not _is_installed(path)
