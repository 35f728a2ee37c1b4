"""Cases that one test case can stand for, when the file has no room for one each."""

import pickle
import zlib
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from orchestrator.events import Target
from orchestrator.reports.details import message
from orchestrator.reports.junit.elements import case, case_name, escaped, size
from orchestrator.reports.text import one_line
from workers.model.result import FAILING, Result, Status

LONGEST_MESSAGE = 200
LONGEST_LIST = 5_000_000
"""Bytes of ids in one test case. libxml2, which GitLab uses, refuses a text of over 10 MB."""
WORDING_BYTES = 200
"""The most that a folded test case takes for its own words and numbers."""


def packed(value: object) -> bytes:
    return zlib.compress(pickle.dumps(value), 1)


def unpacked(data: bytes) -> Any:
    return pickle.loads(zlib.decompress(data))


class _Case(NamedTuple):
    position: int
    name: str
    seconds: float
    message: str


class Allowance(NamedTuple):
    """The bytes that each fold may spend beyond its one test case."""

    ids: int
    own_cases: int
    bodies: bool = False
    """Whether a test case of its own repeats its message as its text, as in a small file."""


def fair_share(needs: Sequence[int], room: int) -> int:
    """The most that anyone may take, if those who need less take only that."""
    shares = range(1, max(needs, default=0) + 1)
    return bisect_right(shares, room, key=lambda share: sum(min(share, need) for need in needs))


@dataclass(slots=True)
class Fold:
    """A target's cases of one status, and if they fail, of one cause. Only failures are kept."""

    status: Status
    prefix: str
    """What their ids start with."""
    first: _Case
    count: int = 0
    seconds: float = 0.0
    messages_differ: bool = False
    batches: list[bytes] = field(default_factory=list)
    longest_bytes: int = 0
    own_bytes: int = 0
    id_bytes: int = 0
    message_bytes: int = 0

    @classmethod
    def of(cls, target: Target, result: Result) -> "Fold":
        return cls(result.status, f"{target.label}/", _case(target, result))

    def add(self, target: Target, results: list[Result]) -> None:
        self.count += len(results)
        self.seconds += sum(result.seconds for result in results)
        kept = results if self.status in FAILING else results[:1]
        cases = [_case(target, result) for result in kept]
        self.first = min(self.first, *cases)
        sizes = [size(self._own(each, "")) for each in cases]
        self.longest_bytes = max(self.longest_bytes, *sizes)
        if self.status in FAILING:
            self.batches.append(packed(list(map(tuple, cases))))
            self.own_bytes += sum(sizes)
            self.id_bytes += size(escaped("".join(map(self._line, cases))))
            self.message_bytes += size(escaped("".join(each.message for each in cases)))
        elif self.status != "pass":
            reasons = {_short(message(result)) for result in results}
            self.messages_differ |= reasons != {self.first.message}

    def counted_with(self, other: "Fold | None") -> "Fold":
        """A fold that counts the cases of both, and has forgotten their ids."""
        merged = replace(self, batches=[], own_bytes=0, id_bytes=0, message_bytes=0)
        if other:
            merged.count, merged.seconds = self.count + other.count, self.seconds + other.seconds
            differ = other.messages_differ or other.first.message != self.first.message
            merged.messages_differ |= differ and self.status not in FAILING
        return merged

    def least_bytes(self, tag: int) -> int:
        """The most that its one test case takes with no ids. `tag` is what `classname` takes."""
        if self.status == "pass":
            return self.longest_bytes + tag + len(f" and {self.count:,} more, 00000 seconds")
        return self.longest_bytes + tag + size(escaped(self.prefix)) + WORDING_BYTES

    def unfolding_bytes(self, tag: int) -> int:
        """What it adds to give each listed failure a test case of its own."""
        return self.own_bytes + self.count * tag - self.id_bytes if self.batches else 0

    def test_cases(self, room: Allowance, tag: int, details: Mapping[str, str]) -> Iterator[str]:
        """Own test cases for as many failures as are allowed, and one for the rest."""
        cases = [_Case(*each) for batch in self.batches for each in unpacked(batch)]
        cases.sort(key=lambda each: (each.name not in details, each.position))
        left, own = room.own_cases, 0
        for each in cases:
            left -= size(self._own(each, "")) + tag - size(escaped(self._line(each)))
            if left < 0:
                break
            yield self._own(each, details.get(each.name, each.message if room.bodies else ""))
            own += 1
        if own < self.count:
            seconds = max(self.seconds - sum(each.seconds for each in cases[:own]), 0)
            yield self._rest(cases[own:], self.count - own, seconds, room.ids, details)

    def _rest(
        self, cases: list[_Case], count: int, seconds: float, room: int, details: Mapping[str, str]
    ) -> str:
        first = cases[0] if cases else self.first
        body = [details[each.name] + "\n\n" for each in cases or [first] if each.name in details]
        if self.status in FAILING and count > 1:
            lines, room = [], min(room, LONGEST_LIST)
            for line in map(self._line, cases):
                if (room := room - size(escaped(line))) < 0:
                    break
                lines.append(line)
            body.append(f"{count:,} cases fail in this way.")
            body += [f" Each id is {self.prefix} and a line of these:\n", *lines] if lines else []
            body += [f"\n{count - len(lines):,} ids are left out."] if len(lines) < count else []
        name = f"{first.name} and {count - 1:,} more" if count > 1 else first.name
        summary = first.message + " (among other reasons)" * self.messages_differ
        return case(name, seconds, self.status, summary, "".join(body))

    def _own(self, each: _Case, body: str) -> str:
        return case(each.name, each.seconds, self.status, each.message, body)

    def _line(self, each: _Case) -> str:
        return one_line(each.name.removeprefix(self.prefix)) + "\n"


def _case(target: Target, result: Result) -> _Case:
    return _Case(result.index, case_name(target, result), result.seconds, _short(message(result)))


def _short(text: str) -> str:
    text = one_line(text)
    return text if len(text) <= LONGEST_MESSAGE else text[: LONGEST_MESSAGE - 3] + "..."
