"""Which cases of a suite are meant: the selection flags, and the builds that they leave."""

import re
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import chain
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from orchestrator.errors import UsageError, did_you_mean
from orchestrator.run.case_counts import matrix_of
from orchestrator.run.globs import compile_globs, is_glob
from workers.cases.matrix import Matrix
from workers.formats.built_in import DECLARATIONS
from workers.model.case import (
    MAX_CASES,
    TIERS,
    Effort,
    Tier,
    Variant,
    ascii_id,
    kernel_label,
    variant_label,
)
from workers.model.dtypes import DTYPES, find_dtype
from workers.model.kernel import Kernel

IDS_SUGGESTED_FROM = 200
"""Of each build, for a pattern that matches nothing."""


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
    tier: Tier | None = None

    @classmethod
    def parse(
        cls,
        patterns: Sequence[str] | None = None,
        ops: Sequence[str] | None = None,
        backends: Sequence[str] | None = None,
        dtypes: Sequence[str] | None = None,
        shard: str | None = None,
        tier: Tier | None = None,
    ) -> "Selection":
        """From the flags as they were typed. Raises `UsageError`."""
        if tier not in (None, *TIERS):
            raise UsageError(f"`tier` is one of {', '.join(TIERS)}, not {tier!r}")
        return cls(
            tuple(patterns or ()),
            _names(ops),
            _names(backends),
            tuple(map(_dtype_name, _names(dtypes))),
            None if shard is None else _parse_shard(shard),
            tier=tier,
        )

    def at_tier(self, kernels: Sequence[Kernel]) -> list[Kernel]:
        """`--tier` changes the kernels, since it may add cases, and workers expand them too."""
        return [replace(kernel, tier=self.tier or kernel.tier) for kernel in kernels]

    def __str__(self) -> str:
        flags = {
            "-k": self.patterns,
            "--op": self.ops,
            "--backend": self.backends,
            "--dtype": self.dtypes,
            "--shard": ["{}/{}".format(*self.shard)] if self.shard else [],
            "--tier": [self.tier] if self.tier and self.ids is None else [],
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


def select(
    kernels: Sequence[Kernel], selection: Selection, effort: Effort, keep_empty: bool = False
) -> list[Build]:
    """The builds with a selected case, in the suite's order. Raises `UsageError` if none.

    `keep_empty` keeps builds that have no case at all, so that a run can say so.
    """
    _check_names(kernels, selection)
    builds = list(_whole_builds(kernels, selection, effort))
    total = sum(len(build.indices) for build in builds)
    if total > MAX_CASES:
        raise UsageError(
            f"this run has {total:,} cases, and the limit is {MAX_CASES:,}: name fewer shapes or "
            "seeds, or select with --op, --backend or --dtype"
        )
    if selection.patterns:
        _check_patterns(builds, kernels, selection, effort)
        builds = list(_with_patterns(builds, selection.patterns))
    if selection.shard:  # Before `--failed`, so that a shard repeats its own failures.
        builds = list(_shard(builds, *selection.shard))
    if selection.ids is not None:
        builds = list(_with_ids(builds, selection.ids))
    if not any(build.indices for build in builds):
        raise UsageError(_nothing_matches(selection))
    return [b for b in builds if b.indices or (keep_empty and not len(b.matrix))]


def existing_ids(kernels: Sequence[Kernel], ids: frozenset[str], effort: Effort) -> frozenset[str]:
    """Those of the ids that are cases of these kernels."""
    labels = {case_id.partition("/")[0] for case_id in ids}
    named = [kernel for kernel in kernels if kernel_label(kernel.name) in labels]
    builds = _with_ids(_whole_builds(named, Selection(), effort), ids)
    return frozenset(build.case_id(index) for build in builds for index in build.indices)


def _whole_builds(
    kernels: Sequence[Kernel], selection: Selection, effort: Effort
) -> Iterator[Build]:
    for index, kernel in enumerate(kernels):
        if selection.ops and _op_name(kernel) not in selection.ops:
            continue
        if selection.backends and kernel.backend.lower() not in selection.backends:
            continue
        for variant in kernel.variants:
            if not selection.dtypes or _dtypes_of(variant).intersection(selection.dtypes):
                matrix = matrix_of(kernel, variant, effort)
                yield Build(index, kernel, variant, matrix, range(len(matrix)))


def _dtypes_of(variant: Variant) -> set[str]:
    return {part.rpartition("=")[2] for part in variant.dtype.split(",")}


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
    for build in builds:
        matches = _matcher(tuple(patterns), build.kernel.name)
        # What matches a label matches every id under it.
        yield build if matches(build.label) else _keep(build, matches)


@lru_cache(maxsize=1024)
def _matcher(patterns: tuple[str, ...], kernel: str) -> Callable[[str], object]:
    """Plain text matches anywhere in an id."""
    matches = compile_globs(text if is_glob(text) else f"*{text}*" for text in patterns)
    return matches if kernel.isascii() else lambda i: matches(i) or matches(ascii_id(kernel, i))


def _check_patterns(
    builds: list[Build], kernels: Sequence[Kernel], selection: Selection, effort: Effort
) -> None:
    """Raises `UsageError` for a pattern that matches no id of the whole suite."""
    for pattern in selection.patterns:
        parts: set[str] = set()
        tests = [(build, _matcher((pattern,), build.kernel.name)) for build in builds]
        if any(matches(build.label) for build, matches in tests):
            continue
        for build in chain(builds, _whole_builds(kernels, Selection(), effort)):
            ids, matches = (
                map(build.case_id, build.indices),
                _matcher((pattern,), build.kernel.name),
            )
            if any(map(matches, ids)):
                break
            sample = map(build.case_id, build.indices[:IDS_SUGGESTED_FROM])
            parts.update(part for case_id in sample for part in case_id.split("/"))
        else:
            advice = _mend_pattern(pattern, parts) or "`orchestrate list SUITE` shows the ids"
            raise UsageError(f"no case matches -k {pattern}; {advice}")


def _mend_pattern(pattern: str, parts: set[str]) -> str:
    """Suggests a replacement for the first part of the pattern that is in no id."""
    for word in filter(None, re.split(r"[/*?]|\[.*\]", pattern)):
        if not any(word in part for part in parts):
            return did_you_mean(word, {part: pattern.replace(word, part, 1) for part in parts})
    return ""


def _shard(builds: Iterable[Build], part: int, parts: int) -> Iterator[Build]:
    """Deal the cases out in the suite's order, which no history or hardware can change."""
    dealt = 0
    for build in builds:
        yield build._replace(indices=build.indices[(part - 1 - dealt) % parts :: parts])
        dealt += len(build.indices)


def _names(values: Sequence[str] | None) -> tuple[str, ...]:
    names = tuple(name.strip().lower() for value in values or () for name in value.split(","))
    return tuple(filter(None, names)) or names  # A list may end in a comma.


def _dtype_name(spelling: str) -> str:
    if spelling.strip().lower() in DECLARATIONS:
        return spelling.strip().lower()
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


def _check_names(kernels: Sequence[Kernel], selection: Selection) -> None:
    """Raises `UsageError` for each value that no kernel has, even if another value matches."""
    dtypes = (dtype for kernel in kernels for each in kernel.variants for dtype in _dtypes_of(each))
    present = {
        "--op": (selection.ops, set(map(_op_name, kernels))),
        "--backend": (selection.backends, {kernel.backend.lower() for kernel in kernels}),
        "--dtype": (selection.dtypes, set(dtypes)),
    }
    mistakes = [
        f"no case matches {flag} {name}: {_suggest(name, known, 'The suite has')}"
        for flag, (wanted, known) in present.items()
        for name in wanted
        if name not in known
    ]
    if mistakes:
        raise UsageError("\n".join(mistakes))


def _nothing_matches(selection: Selection) -> str:
    if selection == Selection():
        return "the suite has no cases"
    return f"no case matches {selection}; `orchestrate list SUITE` shows the ids"
