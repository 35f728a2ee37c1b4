"""How a module fails to load, and how a launch fails."""

from typing import Literal

FaultKind = Literal["race", "barrier", "memory", "trap", "work", "deadlock"]


class InvalidPtx(Exception):
    """The text is not PTX that an assembler would take."""


class Unsupported(Exception):
    """A kernel needs something that the engine lacks, so nothing is known about the kernel."""

    def __init__(self, what: str, where: str = "") -> None:
        super().__init__(f"the emulator does not implement {what}{f' ({where})' if where else ''}")
        self.what = what


class InvalidLaunch(Exception):
    """A card would refuse this launch. `cause` is a stable key."""

    def __init__(self, cause: str, message: str) -> None:
        super().__init__(message)
        self.cause = cause


class Fault(Exception):
    """The kernel did something wrong. `cause` is a stable key, and `message` one sentence."""

    def __init__(self, kind: FaultKind, cause: str, message: str, label: str | None = None) -> None:
        super().__init__(message)
        self.kind = kind
        self.cause = cause
        self.message = message
        self.label = label
        """That of the allocation concerned, if there is one."""
