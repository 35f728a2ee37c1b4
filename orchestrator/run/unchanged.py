"""`--changed`: which builds an earlier run has already judged, as they are now."""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from functools import cached_property

from msgspec import msgpack
from msgspec.structs import replace

from orchestrator.errors import UsageError
from orchestrator.events import Target
from orchestrator.run.build_inputs import unconfirmed_kernels
from orchestrator.run.case_queue import PlannedTarget
from orchestrator.run.journal import RunRecord
from orchestrator.run.request import RunScope
from orchestrator.run.resuming import comparable_kernel
from orchestrator.run.selection import Selection
from orchestrator.store import Store, StoredRun
from workers.model.result import FAILING, Status

Place = tuple[str, str, str | None]
"""A build's label, with its slot and how it runs there."""


def _place(target: Target) -> Place:
    return target.label, target.slot, target.note


def _conditions(scope: RunScope) -> bytes:
    """The flags that bear on a verdict. Those that choose cases or are part of a kernel do not."""
    rest = replace(
        scope, selection=Selection(), left_out=(), emulate=(), sanitize=False, changed=False
    )
    return msgpack.encode(rest, order="deterministic")


class _EarlierRun:
    def __init__(self, run: StoredRun, record: RunRecord, scope: RunScope) -> None:
        self._run, self._record = run, record
        earlier = run.scope(RunScope)
        self._has_same_selection = earlier.selection == scope.selection
        is_alike = run.settings.seed == record.started.settings.seed
        is_alike &= run.settings.effort == record.started.settings.effort
        self.is_alike = is_alike and _conditions(earlier) == _conditions(scope)
        self.counts: dict[Place, Counter[Status]] = defaultdict(Counter)
        self._planned: Counter[Place] = Counter()
        for number, counts in run.counts_by_target().items():
            self.counts[_place(run.targets[number])] += counts
        for target in run.targets.values():
            self._planned[_place(target)] += target.cases

    def is_complete(self, planned: PlannedTarget) -> bool:
        place = _place(planned.target)
        counts, cases = self.counts[place], self._planned[place]
        if not cases or counts.total() < cases:
            return False
        if self._has_same_selection:
            is_whole = cases == len(planned.build.indices)
        else:
            is_whole = cases == len(planned.build.matrix)
        # Skips alone may have been that run's trouble, such as a missing compiler.
        return is_whole and bool(counts["pass"] or counts["xfail"] or not self._was_incomplete)

    @cached_property
    def _was_incomplete(self) -> bool:
        return bool(self._run.ending().incomplete)

    @cached_property
    def same_kernels(self) -> set[str]:
        before = {kernel.name: kernel for kernel in self._run.kernels()}
        same = [
            kernel
            for kernel in self._record.kernels
            if kernel.name in before
            and comparable_kernel(kernel) == comparable_kernel(before[kernel.name])
        ]
        return {kernel.name for kernel in same} - unconfirmed_kernels(self._run.inputs(), same)


def unchanged_targets(
    store: Store, record: RunRecord, scope: RunScope, targets: Sequence[PlannedTarget]
) -> Collection[int]:
    """The numbers of those that equal their last complete pass, and have not failed since."""
    undecided, unchanged = list(targets), set()
    for run in store.newest_first():
        if not undecided:
            break
        if run.command != "run" or run.name >= record.started.name:
            continue
        try:
            earlier, left = _EarlierRun(run, record, scope), []
            for planned in undecided:
                if not FAILING.isdisjoint(earlier.counts[_place(planned.target)]):
                    continue
                if not (earlier.is_alike and earlier.is_complete(planned)):
                    left.append(planned)
                elif planned.target.kernel in earlier.same_kernels:
                    unchanged.add(planned.target.number)
        except UsageError:  # A damaged run may hold a failure of any of them.
            break
        undecided = left
    return unchanged
