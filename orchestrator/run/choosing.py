"""Which build a free worker takes its next cases from.

In this order: the one that it has loaded; one that shares that one's references, which the worker
has kept; the first that nobody has begun; the one that is most in need of another worker.
"""

from orchestrator.run.backlog import Backlog
from orchestrator.run.crew import Hand, Lane


def choose_backlog(hand: Hand, exhausted: set[Lane]) -> Backlog | None:
    """`exhausted` remembers lanes with nothing to give, since a thousand workers may be asking."""
    if hand.backlog and hand.backlog.is_open:
        return hand.backlog
    lanes = [lane for lane in hand.lanes if lane not in exhausted]
    while True:
        while hand.claimed:
            backlog = hand.claimed.popleft()
            if backlog.is_open and not backlog.workers:
                return backlog
        if not _claim(hand, lanes):
            break
    begun = [backlog for lane in lanes for backlog in lane.begun if backlog.is_open]
    if not begun:
        exhausted.update(lanes)
    return max(begun, key=_need, default=None)


def expected_workers(backlog: Backlog, lane: Lane) -> int:
    """How many will share what is left of it. While other builds wait, nobody else comes."""
    return max(backlog.workers, 1 if lane.untouched else len(lane.devices) // len(lane.begun))


def _claim(hand: Hand, lanes: list[Lane]) -> bool:
    """Take the first untouched build, and those right behind it that share its references."""
    while waiting := [lane for lane in lanes if lane.untouched]:
        lane = min(waiting, key=lambda lane: lane.untouched[0][0])
        _, backlog = lane.untouched[0]
        if hand.claimed and backlog.problems != hand.claimed[0].problems:
            break
        lane.untouched.popleft()
        lane.begun[backlog] = None
        hand.claimed.append(backlog)
    return bool(hand.claimed)


def _need(backlog: Backlog) -> float:
    """Long cases count for more, so that a run ends on short ones, which divide evenly."""
    seconds_left_each = backlog.waiting * backlog.seconds_per_case / (backlog.workers + 1)
    return seconds_left_each * backlog.seconds_per_case
