"""Wildcard patterns over case ids, for `-k` and baselines."""

import fnmatch
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

KEY_LENGTH = 6
_WILDCARDS = re.compile(r"[*?]|\[.*\]|\[")


def is_glob(pattern: str) -> bool:
    return any(character in pattern for character in "*?[")


def compile_globs(globs: Iterable[str]) -> Callable[[str], object]:
    """A test of whether any of the globs matches an id, from its start to a `/` or to its end."""
    choices = (fnmatch.translate(glob + ending) for glob in globs for ending in ("", "/*"))
    return re.compile("|".join(choices)).match


class GlobIndex:
    """Finds the globs that match an id, at a cost that does not grow with their number.

    Each glob is filed under the piece of its literal text that the fewest other globs have. Only
    the globs filed under a piece of the id are tried.
    """

    def __init__(self, globs: Sequence[str]) -> None:
        self._globs = globs
        self._compiled: dict[int, Callable[[str], object]] = {}
        pieces = [_pieces(glob) for glob in globs]
        shared = Counter(piece for own in pieces for piece in own)
        self._filed: dict[str, list[int]] = defaultdict(list)
        for number, own in enumerate(pieces):
            self._filed[min(own, key=lambda piece: (shared[piece], -len(piece)))].append(number)
        self._lengths = set(map(len, self._filed))

    def matching(self, case_id: str) -> Iterator[int]:
        """The positions of the globs that match, ascending."""
        pieces = {case_id[at : at + n] for n in self._lengths for at in range(len(case_id))}
        for number in sorted(n for piece in pieces for n in self._filed.get(piece, ())):
            if number not in self._compiled:
                self._compiled[number] = compile_globs([self._globs[number]])
            if self._compiled[number](case_id):
                yield number


def _pieces(glob: str) -> set[str]:
    """Stretches of text that every matching id contains."""
    literals = list(filter(None, _WILDCARDS.split(glob))) or [""]
    starts = ((text, range(max(len(text) - KEY_LENGTH, 0) + 1)) for text in literals)
    return {text[at : at + KEY_LENGTH] for text, ats in starts for at in ats}
