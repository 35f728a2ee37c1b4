"""Finds each kernel, dtype, mode or direction of which a run launched, or judged, no case."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from orchestrator.events import Event, ResultsArrived, Target, TargetsAdded
from workers.model.result import Result

NO_CASES = "there is no such case; see its `where` and `shapes`"


class Part(NamedTuple):
    """A kernel's cases of one build and direction, on all devices."""

    build: str
    """As in an id: `kernel/dtype`, or `kernel/dtype/mode`."""
    direction: str


class Unlaunched:
    """A listener."""

    def __init__(self) -> None:
        self._targets: dict[int, Target] = {}
        self._answered: Counter[int] = Counter()
        self.with_skips: set[int] = set()
        """The targets of which a case was left out."""
        self._launched: set[Part] = set()
        self._passed_empty: set[Part] = set()
        """The parts that passed on empty tensors, which makes up for no unjudged case."""
        self._unjudged: dict[Part, Counter[str]] = defaultdict(Counter)
        self._reasons: dict[Part, Counter[str]] = defaultdict(Counter)

    def handle(self, event: Event) -> None:
        if isinstance(event, TargetsAdded):
            self._targets |= {target.number: target for target in event.targets}
        elif isinstance(event, ResultsArrived):
            self._answered[event.target.number] += len(event.results)
            if any(result.observed == "skip" and not result.held for result in event.results):
                self.with_skips.add(event.target.number)
            for direction in {result.direction for result in event.results}:
                self._add(Part(event.target.label, direction), event.results)

    @property
    def launched_any(self) -> bool:
        """Whether anything was launched and judged."""
        return bool(self._launched or self._passed_empty - self._unjudged.keys())

    @property
    def has_unjudged(self) -> bool:
        return bool(self._unjudged)

    def is_finished(self, target: Target) -> bool:
        return self._answered[target.number] >= target.cases

    def lines(self) -> list[str]:
        """One for each reason, naming all that it kept from being launched."""
        names: dict[str, list[str]] = defaultdict(list)
        for parts in self._parts_by_kernel():
            for name, reason in _summarise(parts):
                names[reason].append(name)
        unjudged = {reason for reasons in self._unjudged.values() for reason in reasons}
        return [
            f"Never {'judged' if reason in unjudged else 'launched'}: {', '.join(found)}: {reason}"
            for reason, found in names.items()
        ]

    def _add(self, part: Part, results: list[Result]) -> None:
        if part not in self._launched:
            for result in results:
                if result.direction != part.direction:
                    continue
                if reason := _why_not_launched(result):
                    (self._unjudged if result.held else self._reasons)[part][reason] += 1
                elif result.held and 0 in result.shape:
                    self._passed_empty.add(part)
                else:
                    self._launched.add(part)
                    return

    def _parts_by_kernel(self) -> Iterator[dict[Part, str | None]]:
        """Each part with its commonest reason, or None if it was launched or may yet be."""
        targets = sorted(self._targets.values(), key=lambda target: target.kernel_index)
        unfinished = {t.label for t in targets if not self.is_finished(t)}
        launched = self._launched | (self._passed_empty - self._unjudged.keys())
        all_reasons = self._reasons | self._unjudged
        kernels: dict[int, dict[Part, str | None]] = defaultdict(dict)
        for target in targets:
            both = [Part(target.label, direction) for direction in ("forward", "backward")]
            seen = [part for part in both if part in launched or part in all_reasons]
            for part in seen or both[:1]:
                reasons = all_reasons.get(part) or Counter([NO_CASES])
                is_fine = part in launched or target.label in unfinished
                kernels[target.kernel_index][part] = (
                    None if is_fine else max(reasons, key=reasons.__getitem__)
                )
        return iter(kernels.values())


def _why_not_launched(result: Result) -> str | None:
    if result.observed in ("skip", "built"):
        return result.note or "skipped"
    if result.failure and result.failure.check == "build":
        return "it does not build"
    return "its reference fails" if result.failure and result.failure.cause == "reference" else None


def _summarise(parts: dict[Part, str | None]) -> Iterator[tuple[str, str]]:
    """Names a kernel's unlaunched parts by the widest terms that fit: all, a build, a direction."""
    kernel = next(iter(parts)).build.partition("/")[0]
    terms = {kernel: list(parts)}
    for part in parts:
        terms.setdefault(part.build, []).append(part)
    for part in parts:
        terms.setdefault(f"{kernel} {part.direction}", []).append(part)
    terms |= {f"{part.build} {part.direction}": [part] for part in parts}
    left = {part for part, reason in parts.items() if reason}
    for name, covered in terms.items():
        if all(parts[part] for part in covered) and (new := [p for p in covered if p in left]):
            left -= set(new)
            yield name, str(parts[new[0]])
