"""Which cases of a suite are meant: the selection flags, and the builds that they leave."""

import fnmatch
import re
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from msgspec import Struct

from orchestrator.errors import UsageError, did_you_mean
from workers.cases.matrix import Matrix
from workers.model.case import MAX_CASES, Effort, Variant, variant_label
from workers.model.dtypes import DTYPES, find_dtype
from workers.model.kernel import Kernel


class Selection(Struct, frozen=True):
    """Values of one flag are alternatives. Different flags must all hold."""

    patterns: tuple[str, ...] = ()
    ops: tuple[str, ...] = ()
    backends: tuple[str, ...] = ()
    dtypes: tuple[str, ...] = ()
    """Canonical names."""
    shard: tuple[int, int] | None = None
    """The I and N of `--shard I/N`."""
    ids: frozenset[str] | None = None
    """Exactly these cases, as for `--failed`."""

    @classmethod
    def parse(
        cls,
        patterns: Sequence[str] | None = None,
        ops: Sequence[str] | None = None,
        backends: Sequence[str] | None = None,
        dtypes: Sequence[str] | None = None,
        shard: str | None = None,
    ) -> "Selection":
        """From the flags as they were typed. Raises `UsageError`."""
        return cls(
            tuple(patterns or ()),
            _names(ops),
            _names(backends),
            tuple(map(_dtype_name, _names(dtypes))),
            None if shard is None else _parse_shard(shard),
        )

    def __str__(self) -> str:
        flags = {
            "-k": self.patterns,
            "--op": self.ops,
            "--backend": self.backends,
            "--dtype": self.dtypes,
            "--shard": ["{}/{}".format(*self.shard)] if self.shard else [],
        }
        words = [f"{flag} {value}" for flag, values in flags.items() for value in values]
        return " ".join(words if self.ids is None else [*words, "--failed"])


class Build(NamedTuple):
    """One variant of a kernel, and its selected cases."""

    kernel_index: int
    kernel: Kernel
    variant: Variant
    matrix: Matrix
    indices: Sequence[int]
    """Positions in the matrix, ascending. A `range` wherever no id had to be looked at."""

    @property
    def label(self) -> str:
        return variant_label(self.kernel.name, self.variant)

    @property
    def reference_key(self) -> bytes:
        """Builds with equal keys get the same inputs and expected values for the same case."""
        from workers.oracle.generator import reference_key

        return reference_key(self.kernel, self.variant)

    def case_id(self, index: int) -> str:
        return self.matrix.id(self.matrix[index])


def select(kernels: Sequence[Kernel], selection: Selection, effort: Effort) -> list[Build]:
    """The builds with a selected case, in the suite's order. Raises `UsageError` if none."""
    builds = list(_whole_builds(kernels, selection, effort))
    total = sum(len(build.indices) for build in builds)
    if total > MAX_CASES:
        raise UsageError(
            f"this run has {total:,} cases, and the limit is {MAX_CASES:,}: name fewer shapes or "
            "seeds, or select with --op, --backend or --dtype"
        )
    if selection.ids is not None:
        builds = list(_with_ids(builds, selection.ids))
    if selection.patterns:
        builds = list(_with_patterns(builds, selection.patterns))
    if selection.shard:
        builds = list(_shard(builds, *selection.shard))
    builds = [build for build in builds if build.indices]
    if not builds:
        raise UsageError(_nothing_matches(kernels, selection))
    return builds


def is_glob(pattern: str) -> bool:
    return any(character in pattern for character in "*?[")


def compile_globs(globs: Iterable[str]) -> Callable[[str], object]:
    """A test of whether any of the globs matches an id, from its start to a `/` or to its end."""
    choices = (fnmatch.translate(glob + ending) for glob in globs for ending in ("", "/*"))
    return re.compile("|".join(choices)).match


def _whole_builds(
    kernels: Sequence[Kernel], selection: Selection, effort: Effort
) -> Iterator[Build]:
    for index, kernel in enumerate(kernels):
        if selection.ops and _op_name(kernel) not in selection.ops:
            continue
        if selection.backends and kernel.backend.lower() not in selection.backends:
            continue
        for variant in kernel.variants:
            named = {part.rpartition("=")[2] for part in variant.dtype.split(",")}
            if not selection.dtypes or named.intersection(selection.dtypes):
                matrix = Matrix(kernel, variant, effort)
                yield Build(index, kernel, variant, matrix, range(len(matrix)))


def _op_name(kernel: Kernel) -> str:
    return kernel.op.rpartition(":")[2].lower()


def _keep(build: Build, wanted: Callable[[str], object]) -> Build:
    kept = array("I", (index for index in build.indices if wanted(build.case_id(index))))
    return build._replace(indices=kept)


def _with_ids(builds: Iterable[Build], ids: frozenset[str]) -> Iterator[Build]:
    starts = {tuple(case_id.split("/")[:2]) for case_id in ids}
    for build in builds:
        if tuple(build.label.split("/")[:2]) in starts:
            yield _keep(build, ids.__contains__)


def _with_patterns(builds: Iterable[Build], patterns: Sequence[str]) -> Iterator[Build]:
    """Plain text matches anywhere in an id."""
    matches = compile_globs(text if is_glob(text) else f"*{text}*" for text in patterns)
    for build in builds:
        # What matches a label matches every id under it.
        yield build if matches(build.label) else _keep(build, matches)


def _shard(builds: Iterable[Build], part: int, parts: int) -> Iterator[Build]:
    """Deal the cases out in the suite's order, which no history or hardware can change."""
    dealt = 0
    for build in builds:
        yield build._replace(indices=build.indices[(part - 1 - dealt) % parts :: parts])
        dealt += len(build.indices)


def _names(values: Sequence[str] | None) -> tuple[str, ...]:
    return tuple(name.strip().lower() for value in values or () for name in value.split(","))


def _dtype_name(spelling: str) -> str:
    try:
        return find_dtype(spelling).name
    except KeyError:
        raise UsageError(f"--dtype {spelling}: {_suggest(spelling, DTYPES, 'There are')}") from None


def _parse_shard(text: str) -> tuple[int, int]:
    found = re.fullmatch(r"\s*(\d{1,9})\s*/\s*(\d{1,9})\s*", text)
    if not found or not 1 <= int(found[1]) <= int(found[2]):
        raise UsageError(f"--shard {text}: write I/N with I from 1 to N, such as 2/4")
    return int(found[1]), int(found[2])


def _suggest(name: str, known: Iterable[str], lead: str) -> str:
    names = sorted(known)
    return did_you_mean(name, names) or f"unknown. {lead} {', '.join(names)}."


def _nothing_matches(kernels: Sequence[Kernel], selection: Selection) -> str:
    if selection == Selection():
        return "the suite has no cases"
    present = {
        "--op": (selection.ops, set(map(_op_name, kernels))),
        "--backend": (selection.backends, {kernel.backend for kernel in kernels}),
    }
    for flag, (wanted, known) in present.items():
        if wanted and known.isdisjoint(wanted):
            advice = _suggest(wanted[0], known, "The suite has")
            return f"no case matches {flag} {wanted[0]}: {advice}"
    return f"no case matches {selection}; `orchestrate list SUITE` shows the ids"
