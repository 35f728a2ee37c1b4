"""Which build a free worker takes its next cases from.

In this order: the one that it has loaded; one that shares that one's references, which the worker
has kept; the first that nobody has begun; the one that is most in need of another worker.
"""

from orchestrator.run.backlog import CaseQueue
from orchestrator.run.crew import GroupQueue, WorkerState


def choose_queue(worker: WorkerState, exhausted: set[GroupQueue]) -> CaseQueue | None:
    """`exhausted` remembers lanes with nothing to give, since a thousand workers may be asking."""
    if worker.queue and worker.queue.is_open:
        return worker.queue
    lanes = [lane for lane in worker.lanes if lane not in exhausted]
    while True:
        while worker.claimed:
            queue = worker.claimed.popleft()
            if queue.is_open and not queue.workers:
                return queue
        if not _claim(worker, lanes):
            break
    begun = [queue for lane in lanes for queue in lane.begun if queue.is_open]
    if not begun:
        exhausted.update(lanes)
    return max(begun, key=_need, default=None)


def expected_workers(queue: CaseQueue, lane: GroupQueue) -> int:
    """How many will share what is left of it. While other builds wait, nobody else comes."""
    return max(queue.workers, 1 if lane.untouched else len(lane.devices) // len(lane.begun))


def _claim(worker: WorkerState, lanes: list[GroupQueue]) -> bool:
    """Take the first untouched build, and those right behind it that share its references."""
    while waiting := [lane for lane in lanes if lane.untouched]:
        lane = min(waiting, key=lambda lane: lane.untouched[0][0])
        _, queue = lane.untouched[0]
        if worker.claimed and queue.reference_key != worker.claimed[0].reference_key:
            break
        lane.untouched.popleft()
        lane.begun[queue] = None
        worker.claimed.append(queue)
    return bool(worker.claimed)


def _need(queue: CaseQueue) -> float:
    """Long cases count for more, so that a run ends on short ones, which divide evenly."""
    seconds_left_each = queue.waiting * queue.seconds_per_case / (queue.workers + 1)
    return seconds_left_each * queue.seconds_per_case
