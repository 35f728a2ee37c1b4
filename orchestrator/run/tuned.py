"""The file that `tune` writes, and how `run` and `bench` give each case its configuration."""

import math
from array import array
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from orchestrator.atomic import replace_file
from orchestrator.errors import OrchestrateError, UsageError
from orchestrator.events import Searched
from orchestrator.reports.text import listed, settings_text
from orchestrator.run.selection import Build
from workers.cases.matrix import Matrix
from workers.cases.scope import supports
from workers.model.case import Case, Direction, Effort, Scalar, ascii_id, readable_id
from workers.model.expressions import ExpressionError, parse
from workers.model.kernel import Kernel

FORMAT_VERSION = 1


class Winner(Struct, frozen=True, omit_defaults=True, kw_only=True):
    kernel: str
    device_model: str
    dtype: str
    mode: str | None = None
    shape: tuple[int, ...]
    direction: Direction = "forward"
    case: str = ""
    """The id of the case that was timed, which names its attrs too."""
    params: dict[str, Scalar]
    seconds: float | None = None


class _Versioned(Struct, frozen=True):
    format: Literal["orchestrate-tuned"]
    version: int


class Tuned(_Versioned, frozen=True):
    winners: tuple[Winner, ...]

    @classmethod
    def of(cls, winners: Iterable[Winner] = ()) -> "Tuned":
        return cls("orchestrate-tuned", FORMAT_VERSION, tuple(winners))

    @classmethod
    def read(cls, path: Path) -> "Tuned":
        """Raises `UsageError`."""
        try:
            text = path.read_text("utf-8-sig")
            if (version := msgspec.json.decode(text, type=_Versioned).version) != FORMAT_VERSION:
                raise UsageError(
                    f"{path} is in format {version}, and this version of orchestrate reads format "
                    f"{FORMAT_VERSION}: use the version that wrote it, or tune again"
                )
            return msgspec.json.decode(text, type=cls)
        except OSError as error:
            raise UsageError(f"{path} cannot be read: {error.strerror}") from None
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise UsageError(f"{path} is not a file from `orchestrate tune`: {error}") from None

    def write(self, path: Path) -> None:
        try:
            replace_file(path, msgspec.json.format(msgspec.json.encode(self)) + b"\n")
        except OSError as error:
            raise OrchestrateError(
                f"{path} cannot be written: {error.strerror}. The search is stored, and "
                "`--resume` writes it again"
            ) from None

    def updated(self, searches: Sequence[Searched]) -> "Tuned":
        """What these searches found. Winners for other cases and other device models are kept."""
        searched = {(search.case_id, search.target.slot) for search in searches}
        searched |= {(ascii_id(s.target.kernel, s.case_id), s.target.slot) for s in searches}
        kept = [old for old in self.winners if (old.case, old.device_model) not in searched]
        found = [_winner(search) for search in searches if search.best]
        return self.of(sorted(kept + found, key=lambda w: (w.kernel, w.device_model, w.case)))

    def check(self, kernels: Sequence[Kernel], spread: str | None = None) -> None:
        """Raises `UsageError` if the file does not belong to these kernels as they are now."""
        if spread not in (None, "model"):
            raise UsageError(
                f"--tuned gives each device model its own configurations, and --spread {spread} "
                "does not go by model: drop one"
            )
        named = {kernel.name: kernel for kernel in kernels}
        winners = [winner for winner in self.winners if winner.kernel in named]
        if not winners:
            others = listed(winner.kernel for winner in self.winners) or "no kernel"
            raise UsageError(f"--tuned: the file is for {others}, and for none of this suite")
        for winner in winners:
            if problem := _why_stale(named[winner.kernel], winner.params):
                raise UsageError(
                    f"--tuned: {winner.kernel} was tuned to {settings_text(winner.params)}, but "
                    f"{problem}. Run `orchestrate tune` again"
                )

    def split(self, build: Build, model: str, effort: Effort) -> list[Build]:
        """The same cases, each in the build that won on the nearest shape on this device model.

        A case that no winner supports stays with the default configuration.
        """
        key = build.kernel.name, model, build.variant.dtype, build.variant.mode
        winners = [w for w in self.winners if (w.kernel, w.device_model, w.dtype, w.mode) == key]
        if not winners:
            return [build]
        matrices = {"": build.matrix}
        for winner in winners:
            variant = replace(build.variant, params=winner.params)
            matrices[repr(winner.params)] = Matrix(build.kernel, variant, effort)
        # A `where` can name a parameter, and then each configuration has a matrix of its own.
        places = {key: {m.id(case): at for at, case in enumerate(m)} for key, m in matrices.items()}
        shares: dict[str, list[int]] = defaultdict(list)
        for index in build.indices:
            case = build.matrix[index]
            case_id = build.matrix.id(case)
            ranked = sorted(winners, key=lambda winner: _distance(winner, case, case_id))
            able = (
                chosen
                for chosen in (repr(winner.params) for winner in ranked)
                if case_id in places[chosen]
                and supports(build.kernel, matrices[chosen].variant, build.matrix.op, case)
            )
            chosen = next(able, "")
            shares[chosen].append(places[chosen][case_id])
        return [
            build._replace(
                variant=matrices[chosen].variant,
                matrix=matrices[chosen],
                indices=array("I", sorted(indices)),
            )
            for chosen, indices in shares.items()
        ]


def _winner(search: Searched) -> Winner:
    target = search.target
    return Winner(
        kernel=target.kernel,
        device_model=target.slot,
        dtype=target.variant.dtype,
        mode=target.variant.mode,
        shape=search.shape,
        direction=search.direction,
        case=search.case_id,
        params=target.variant.params,
        seconds=float(f"{search.best.median:.4g}") if search.best else None,
    )


def _why_stale(kernel: Kernel, params: dict[str, Scalar]) -> str | None:
    for name, value in params.items():
        if value not in kernel.tune.get(name, ()):
            return f"its `tune` no longer has {name}={value}"
    defaults = {name: values[0] for name, values in kernel.tune.items()}
    restriction = broken_restriction(kernel, defaults | params)
    return restriction and f"that breaks the restriction `{restriction}`"


def _distance(winner: Winner, case: Case, case_id: str) -> tuple[bool, float, bool]:
    """Sizes are compared by their ratio, from the last axis on."""
    pairs = zip_longest(reversed(winner.shape), reversed(case.shape.sizes), fillvalue=1)
    apart = sum(abs(math.log((one + 1) / (other + 1))) for one, other in pairs)
    return (
        winner.direction != case.direction,
        apart,
        readable_id(winner.kernel, winner.case) != case_id,
    )


def broken_restriction(kernel: Kernel, params: dict[str, Scalar]) -> str | None:
    """One that cannot be evaluated, as when it divides by a parameter of 0, is not met."""
    for restriction in kernel.restrictions:
        try:
            if not parse(restriction)(kernel.defines | params):
                return restriction
        except ExpressionError:
            return restriction
    return None
