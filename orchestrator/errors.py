"""Exit statuses, and the errors that a user can act on. Neither is ever a traceback."""

import errno
from collections.abc import Iterable, Mapping
from enum import IntEnum


class ExitStatus(IntEnum):
    OK = 0
    FAILED = 1
    USAGE = 2
    INCOMPLETE = 3
    INTERRUPTED = 130


class OrchestrateError(Exception):
    """An error whose text names the cause and says what to do."""

    status = ExitStatus.INCOMPLETE


class UsageError(OrchestrateError):
    """The command line or a suite is wrong."""

    status = ExitStatus.USAGE


def file_error(text: str, error: OSError) -> OrchestrateError:
    """A full or failing disk is the machine's trouble. Any other cause is a wrong path."""
    is_disk = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EIO, errno.EFBIG, errno.ESTALE)
    return OrchestrateError(text) if is_disk else UsageError(text)


def did_you_mean(name: str, choices: Iterable[str], cutoff: float = 0.6, part: bool = False) -> str:
    """A question that offers the choice spelled most like `name`, or "" if none is close.

    A mapping gives the text to show for each choice. With `part`, a choice that merely contains
    `name` will do.
    """
    from difflib import get_close_matches

    shown = choices if isinstance(choices, Mapping) else {choice: choice for choice in choices}
    close = get_close_matches(name, shown, 1, cutoff) or [c for c in shown if part and name in c]
    return f"did you mean {shown[close[0]]}?" if close else ""
