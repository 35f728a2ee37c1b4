"""The follow-up jobs that wait for a worker, filed so that a free worker looks at few of them."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from itertools import count

from orchestrator.run.worker_table import FollowUpJob, WorkerState, WorkerTable


class WaitingFollowUps:
    """Each is filed under the node that it prefers, or else under its group of devices."""

    def __init__(self, table: WorkerTable) -> None:
        self._table, self._ranks = table, count()
        self._keys: dict[FollowUpJob, Hashable] = {}
        self._filed: dict[Hashable, dict[FollowUpJob, int]] = defaultdict(dict)

    def __contains__(self, follow_up: FollowUpJob) -> bool:
        return follow_up in self._keys

    def __iter__(self) -> Iterator[FollowUpJob]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)

    def add(self, follow_up: FollowUpJob) -> None:
        key: Hashable = self._table.preferred_node(follow_up)
        # With a slot for each device, a retry goes to a device outside its own group.
        if key is None and self._table.hardware.spread != "each":
            key = self._table.queue_of(follow_up.group)
        self._keys[follow_up] = key
        self._filed[key][follow_up] = next(self._ranks)

    def remove(self, follow_up: FollowUpJob) -> None:
        del self._filed[self._keys.pop(follow_up)][follow_up]

    def clear(self) -> None:
        self._keys.clear()
        self._filed.clear()

    def refile(self) -> None:
        """For when workers have come or gone, since a preference lapses with its last worker."""
        waiting = list(self._keys)
        self.clear()
        for follow_up in waiting:
            self.add(follow_up)

    def first_for(self, worker: WorkerState) -> FollowUpJob | None:
        found = []
        for key in (None, worker.device.node, *worker.groups) if self._keys else ():
            for follow_up, rank in self._filed.get(key, {}).items():
                if self._table.suits(worker, follow_up):
                    found.append((rank, follow_up))
                    break
        return min(found)[1] if found else None
