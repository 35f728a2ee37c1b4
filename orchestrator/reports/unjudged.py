"""Finds the builds of which a notable share of the results was not judged, or only by estimate."""

from collections import defaultdict
from dataclasses import dataclass

from orchestrator.events import Event, ResultsArrived
from orchestrator.reports.text import counted
from orchestrator.reports.unlaunched import Part
from workers.model.result import ESTIMATED

NOTABLE_TOO_WIDE = 0.1
NOTABLE_UNJUDGED = 0.5
"""Higher, since inputs outside an op's domain are tried on purpose."""
MAX_LINES = 8


@dataclass(slots=True)
class Shares:
    """Sums over the cases that met their bounds. Each case weighs 1, whatever its size."""

    cases: int = 0
    wholly: int = 0
    """The cases of which no element was judged."""
    skipped: int = 0
    """The cases that showed nothing at all, as they were skips or had no elements."""
    too_wide: float = 0.0
    undefined: float = 0.0

    @property
    def unjudged(self) -> float:
        return (self.too_wide + self.undefined) / self.cases

    @property
    def is_notable(self) -> bool:
        """A build with nothing judged has its line from `Unlaunched`."""
        if self.skipped == self.cases:
            return False
        return self.too_wide / self.cases >= NOTABLE_TOO_WIDE or self.unjudged >= NOTABLE_UNJUDGED

    def in_words(self) -> str:
        too_wide = "the bound is so wide that zeros would meet it, or a wrong scale"
        reasons = {
            too_wide: self.too_wide / self.cases,
            "the op is undefined or overflows": self.undefined / self.cases,
        }
        shares = [f"{share:.0%} where {why}" for why, share in reasons.items() if share >= 0.005]
        wholly = f" ({self.wholly:,} of {counted(self.cases, 'case')} whole)" if self.wholly else ""
        return f"{self.unjudged:.0%} of its elements{wholly}: {', '.join(shares)}"


class Unjudged:
    """A listener."""

    def __init__(self) -> None:
        self._shares: dict[Part, Shares] = defaultdict(Shares)
        self._estimated: dict[str, str] = {}

    def handle(self, event: Event) -> None:
        if not isinstance(event, ResultsArrived):
            return
        label = event.target.label
        for direction in {result.direction for result in event.results}:
            results = [r for r in event.results if r.direction == direction and r.held]
            shares = self._shares[Part(label, direction)]
            shares.cases += len(results)
            for result in results:
                shares.skipped += result.observed == "skip" or 0 in result.shape
                if result.note and result.note.startswith(ESTIMATED):
                    self._estimated.setdefault(event.target.kernel, result.note)
                if result.judged is not None:
                    elements = result.judged + result.unjudged
                    shares.wholly += not result.judged
                    shares.too_wide += result.too_wide / elements
                    shares.undefined += (result.unjudged - result.too_wide) / elements

    def lines(self) -> list[str]:
        """The least judged first."""
        notable = [(part, shares) for part, shares in self._shares.items() if shares.is_notable]
        notable.sort(key=lambda each: (-each[1].unjudged, each[0]))
        lines = [
            f"Not judged: {part.build} {part.direction}: {shares.in_words()}"
            for part, shares in notable[:MAX_LINES]
        ]
        if rest := notable[MAX_LINES:]:
            most = f"{rest[0][1].unjudged:.0%}"
            lines.append(f"Not judged: up to {most} of the elements of {len(rest):,} more builds")
        estimated = sorted(self._estimated.items())[:MAX_LINES]
        return lines + [f"Estimated: {kernel}: {note}" for kernel, note in estimated]
