"""What a case needs in order to fail, found by taking each unusual thing out of it in turn."""

from collections.abc import Callable, Collection

import numpy as np
from msgspec import msgpack
from msgspec.structs import replace

from workers.model.case import DEFAULT_LAYOUT, DEFAULT_PROFILE, Case
from workers.model.dtypes import Array, Dtype, round_to
from workers.triage.trials import Tensors, TrialRunner, dtype_of, with_tensors

PLAIN, LAYOUT = "plain", "layout"
NAN, INFINITE, LARGE, SUBNORMAL = "NaN", "infinite", "large", "subnormal"
LARGE_FROM = 40

_VALUES: dict[str, Callable[[Array, Dtype], Array]] = {
    NAN: lambda values, dtype: np.isnan(values),
    INFINITE: lambda values, dtype: np.isinf(values),
    LARGE: lambda values, dtype: np.isfinite(values) & (np.abs(values) > LARGE_FROM),
    SUBNORMAL: lambda values, dtype: (values != 0) & (np.abs(values) < dtype.tiny),
}
_Places = dict[str, dict[str, Array]]
"""For each class of values that a case has, where they are in each input."""


class Triggers:
    def __init__(self) -> None:
        self._known: dict[int, tuple[frozenset[str], frozenset[str]]] = {}

    def needed(self, trials: TrialRunner, case: Case) -> frozenset[str]:
        """Each thing that makes a failing case fail by itself. Raises `OutOfTime`.

        `PLAIN` if it fails with none of them, and empty if that cannot be told.
        """
        return self._look_up(trials, case)[0]

    def suspected(self, trials: TrialRunner, case: Case) -> frozenset[str]:
        """Those, and the things whose effect a plain failure may hide."""
        needed, present = self._look_up(trials, case)
        return needed | present if PLAIN in needed else needed

    def _look_up(self, trials: TrialRunner, case: Case) -> tuple[frozenset[str], frozenset[str]]:
        key = hash(msgpack.encode(case))
        if key not in self._known:
            self._known[key] = _find(trials, case)
        return self._known[key]


def _find(trials: TrialRunner, case: Case) -> tuple[frozenset[str], frozenset[str]]:
    if case.is_from_suite:
        return frozenset(), frozenset()
    is_usual = case.inputs == DEFAULT_PROFILE and case.values is None
    tensors = {} if is_usual and case.layout == DEFAULT_LAYOUT else trials.tensors_of(case) or {}
    places = _places(trials, tensors)
    present = frozenset([*places, *[LAYOUT] * (case.layout != DEFAULT_LAYOUT)])
    if not present:
        return frozenset([PLAIN] if is_usual or tensors else []), present
    bare = trials.observe(_without(trials, case, tensors, places, present))
    if bare.status != "pass":
        return frozenset([PLAIN] if trials.fails_alike(bare) else []), present
    if len(present) == 1:
        return present, present
    alone = {name: _without(trials, case, tensors, places, present - {name}) for name in present}
    return frozenset(n for n in alone if trials.fails_alike(trials.observe(alone[n]))), present


def _places(trials: TrialRunner, tensors: Tensors) -> _Places:
    places: _Places = {}
    for name, array in tensors.items():
        dtype = dtype_of(trials.matrix, name)
        if dtype.kind == "float" and trials.is_free(name):
            with np.errstate(all="ignore"):
                values = array.astype(np.float64)
            for kind, find in _VALUES.items():
                if (found := find(values, dtype)).any():
                    places.setdefault(kind, {})[name] = found
    return places


def _without(
    trials: TrialRunner, case: Case, tensors: Tensors, places: _Places, removed: Collection[str]
) -> Case:
    cleaned = {name: array.copy() for name, array in tensors.items()}
    for kind in places.keys() & removed:
        for name, found in places[kind].items():
            domain = trials.allowed_values(case, name, tensors[name])
            # They differ and keep their signs, or a wrong index or sign would go unseen.
            usual = 0.5 + np.flatnonzero(found) * 0.618 % 1
            with np.errstate(all="ignore"):
                usual = np.where(tensors[name][found].astype(np.float64) < 0, -usual, usual)
            usual = np.clip(np.round(usual) if domain.whole else usual, domain.low, domain.high)
            cleaned[name][found] = round_to(usual, dtype_of(trials.matrix, name))
    case = replace(case, layout=DEFAULT_LAYOUT) if LAYOUT in removed else case
    return with_tensors(case, cleaned) if cleaned else case
