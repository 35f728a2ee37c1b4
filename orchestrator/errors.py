"""Exit statuses, and the errors that a user can act on. Neither is ever a traceback."""

from enum import IntEnum


class ExitStatus(IntEnum):
    OK = 0
    FAILED = 1
    USAGE = 2
    INCOMPLETE = 3
    INTERRUPTED = 130


class OrchestrateError(Exception):
    """Its text names the cause and says what to do."""

    status = ExitStatus.INCOMPLETE


class UsageError(OrchestrateError):
    """The command line or a suite is wrong."""

    status = ExitStatus.USAGE
