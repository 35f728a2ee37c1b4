"""`--failed`: which cases are still failing, and which of them one run can repeat."""

import os
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from msgspec.structs import replace

from orchestrator.errors import OrchestrateError, UsageError
from orchestrator.reports.text import counted, listed
from orchestrator.run.placement import EMULATED
from orchestrator.run.request import RunRequest, RunScope
from orchestrator.run.selection import Selection, existing_ids
from orchestrator.store import Store, StoredRun
from orchestrator.store.reading import EmptyRun
from orchestrator.suite import suite_files
from workers.model.case import TIERS, Effort
from workers.model.kernel import Kernel


class Rerun(NamedTuple):
    request: RunRequest
    """With the ids to run, and the seed and effort that made them fail."""
    left_out: list[str]
    """What keeps this run from showing that every failure is mended."""
    latest: StoredRun


def plan_rerun(
    store: Store, named: StoredRun | None, request: RunRequest, kernels: Sequence[Kernel]
) -> Rerun:
    """The failures of the named run, or else each case's latest verdict among the suite's runs."""
    # A case may have failed under a `--tier` beyond the suite's.
    selection = replace(request.selection, tier=request.selection.tier or TIERS[-1])
    request, kernels = replace(request, selection=selection), selection.at_tier(kernels)
    history = _History(named, store, request.suites, kernels)
    groups: dict[tuple[int, Effort], dict[str, StoredRun]] = defaultdict(dict)
    for case_id, run in sorted(
        history.failing.items(), key=lambda item: item[1].name, reverse=True
    ):
        seed = run.settings.seed if request.seed is None else request.seed
        groups[seed, request.effort or run.settings.effort][case_id] = run
    left_out, chosen = list(history.doubts), None
    for (seed, effort), cases in groups.items():
        ids = existing_ids(kernels, frozenset(cases), effort)
        # A whole run since then has dealt with whatever took a case's place.
        if gone := [i for i, run in cases.items() if i not in ids and run.name >= history.whole]:
            left_out.append(
                f"--failed leaves out {counted(len(gone), 'failed case')} that the suite no longer "
                f"has, of {listed(i.partition('/')[0] for i in gone)}: run the whole suite"
            )
        if ids and chosen:
            left_out.append(
                f"--failed leaves out {counted(len(ids), 'case')} that failed with --seed {seed} "
                f"--effort {effort}, since a run has one of each: run it again for those"
            )
        elif ids:
            tuned = request.tuned or cases[min(ids)].scope(RunScope).tuned
            selection = replace(request.selection, ids=ids)
            chosen = replace(request, selection=selection, seed=seed, effort=effort, tuned=tuned)
            names = set(request.emulate).union(*map(_emulated, {cases[each] for each in ids}))
            sanitize = request.sanitize or any(_is_sanitized(cases[each]) for each in ids)
            chosen = replace(chosen, emulate=tuple(sorted(names)), sanitize=sanitize)
    latest = history.runs[-1]
    if chosen is None and left_out:
        raise OrchestrateError("; ".join(left_out))
    if chosen is None and (incomplete := latest.ending().incomplete):
        raise OrchestrateError(
            f"nothing failed in run {latest.name}, but it is incomplete: {incomplete[0]}. "
            "--resume runs the cases that have no result"
        )
    nothing = replace(request, selection=replace(request.selection, ids=frozenset()))
    return Rerun(chosen or nothing, left_out, latest)


class _History:
    def __init__(
        self,
        named: StoredRun | None,
        store: Store,
        suites: Sequence[str],
        kernels: Sequence[Kernel],
    ) -> None:
        self.runs: list[StoredRun] = []
        """Those that set out to launch cases, oldest first."""
        self.whole = ""
        """The name of the latest that ran every case."""
        self._files, self._kernels = set(suite_files(suites)), {kernel.name for kernel in kernels}
        self.failing: dict[str, StoredRun] = {}
        """Each id whose latest verdict is a failure, with the run that gave it."""
        unreadable: dict[str, str] = {}
        if named:
            self._add(named, everything=True)
        for path in () if named else store.paths():
            try:
                run = StoredRun(path)
                if run.command == "run" and (files := _files_of(run)) & self._files:
                    self._add(run, everything=files <= self._files, covers=files >= self._files)
            except EmptyRun:
                continue
            except UsageError as error:
                unreadable[path.stem] = str(error)
        self.doubts = [
            f"{why}, so its failures are unknown: run the whole suite"
            for name, why in unreadable.items()
            if name > self.whole
        ]
        if not self.runs:
            which = f"no run of {listed(suites)} in {store.folder} has"
            which = f"run {named.name} has not" if named else which
            kind = OrchestrateError if self.doubts else UsageError
            raise kind("; ".join([f"--failed: {which} judged any case", *self.doubts]))

    def _add(self, run: StoredRun, everything: bool, covers: bool = False) -> None:
        """Without `everything`, the run had other suites too, whose kernels are not ours."""
        counts = run.counts()
        if not run.targets or run.scope(RunScope).build_only:
            return
        for _, case_id, status in run.statuses(self.failing):
            # A pass without the emulator or sanitizer that saw a fault does not show it mended.
            failed_in = self.failing.get(case_id, run)
            sees_as_much = _is_sanitized(failed_in) <= _is_sanitized(run)
            sees_as_much &= _emulated(failed_in) <= _emulated(run)
            if status in ("pass", "xfail") and sees_as_much:
                self.failing.pop(case_id, None)
        for target, case_id in run.failed_cases():  # A failure on any device outweighs a pass.
            if everything or target.kernel in self._kernels:
                self.failing[case_id] = run
        self.runs.append(run)
        is_finished = counts.total() >= sum(target.cases for target in run.targets.values())
        has_verdicts = counts.total() > counts["skip"] + counts["built"]
        is_whole = run.scope(RunScope).selection == Selection() and not run.scope(RunScope).changed
        if covers and is_finished and has_verdicts and is_whole:
            self.whole = run.name


@lru_cache(maxsize=16)
def _emulated(run: StoredRun) -> frozenset[str]:
    is_used = any(target.note == EMULATED for target in run.targets.values())
    return frozenset(run.scope(RunScope).emulate if is_used else ())


@lru_cache(maxsize=16)
def _is_sanitized(run: StoredRun) -> bool:
    return run.scope(RunScope).sanitize


def _files_of(run: StoredRun) -> set[str]:
    """The run's suites: as recorded, or if they have moved, what their names mean now."""
    recorded = run.start.suite_files
    if recorded and all(map(os.path.exists, recorded)):
        return set(recorded)
    return set(suite_files(run.start.suites))
