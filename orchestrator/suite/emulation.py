"""The suite key `emulate` and the flag `--emulate`, which both fill `Kernel.emulate`."""

from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from orchestrator.errors import UsageError
from orchestrator.suite.draft import Draft
from orchestrator.suite.mistakes import MistakeError, choose
from workers.backends import emulator_names, find_backend
from workers.backends.base import Backend
from workers.model.kernel import Kernel


def read_emulate(draft: Draft, backend: Backend) -> tuple[str, ...]:
    def read(written: str) -> str:
        name = choose(written, emulator_names(), "emulator")
        # A default may be meant for other kernels.
        if name not in backend.emulates and draft.is_own("emulate") and not draft.broken:
            raise MistakeError(f"the {backend.name} back end has no `{name}` emulator")
        return name

    return _own(draft.each(draft.table.emulate, read, "emulate"), backend)


def parse_emulate(flags: Iterable[str] | None) -> tuple[str, ...]:
    """The names as they were typed, perhaps with commas. Raises `UsageError`."""
    written = [name for flag in flags or () for name in flag.split(",")]
    try:
        return tuple(sorted({choose(name, emulator_names(), "emulator") for name in written}))
    except MistakeError as mistake:
        raise UsageError(f"--emulate: {mistake}") from None


def with_emulation(kernels: Sequence[Kernel], names: Sequence[str]) -> list[Kernel]:
    return [
        replace(each, emulate=_own([*each.emulate, *names], find_backend(each.backend)))
        for each in kernels
    ]


def _own(names: Iterable[str], backend: Backend) -> tuple[str, ...]:
    return tuple(sorted(set(names).intersection(backend.emulates)))
