"""Judges a sampler: its draws must be possible, fit their distribution, and be independent.

This takes the place of the comparison with a reference. `false_alarm` is, throughout, the accepted
chance of failing a right sampler.
"""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from workers.model.case import Effort
from workers.model.dtypes import Array
from workers.model.result import Failed, Failure, Sample
from workers.ops.op import OutputDistribution, Series, Values
from workers.oracle.distribution.statistics import Scores, correlated_lag, find_misfit, too_alike
from workers.oracle.mismatch import MAX_SAMPLES, element_text, number_text, unravel

OTHER_SEED = 0x2545_F491
"""XORed into a seed, it changes bits throughout and keeps a 31-bit seed within 31 bits."""
OTHER_OFFSET = 2**20 + 4
"""More than one element consumes, and a multiple of Philox's block, as frameworks require."""
TESTS = 4
"""Fit, correlation, another seed and another offset share the chance of a false alarm."""

SEARCH_FROM = 2**19
SEARCH: dict[Effort, tuple[int, float]] = {
    "quick": (0, 0.0),
    "standard": (3 * 2**26, 5.0),
    "thorough": (2**30, 60.0),
}
"""The input elements that a search launches, and the processor seconds after which it gives up.

A float32 sum loses at most 2^-24 with each term, so 3·2^26 of them bring 12 short sums.
"""

Outputs = Mapping[str, Array]
Redraw = Callable[[int, int], Outputs]
"""Launches the sampler again on the same inputs, with this seed and offset."""


@dataclass(frozen=True)
class SamplerCheck:
    values: Values
    distributions: Sequence[OutputDistribution]
    redraw: Redraw

    def judge(self, outputs: Outputs, false_alarm: float) -> None:
        # A further launch may reuse their memory.
        stored = {name: array.copy() for name, array in outputs.items()}
        with np.errstate(all="ignore"):
            self._check_support(stored)
            found = {
                each.output: listed
                for each in self._among(stored)
                if (listed := list(each.series(_flat(stored[each.output]))))
            }
            share = false_alarm / TESTS / max(sum(map(len, found.values())), 1)
            for name, all_series in found.items():
                for series in all_series:
                    self._check_scores(name, series, share)
            self._check_streams(stored, {name: each[0] for name, each in found.items()}, share)

    def search(self, elements: int, effort: Effort) -> None:
        """Launches a case of so many elements with further seeds, for an impossible draw."""
        budget, seconds = SEARCH[effort]
        end = time.process_time() + seconds
        for turn in range(1, budget // elements if elements >= SEARCH_FROM else 0):
            seed = (self.values.seed + turn * OTHER_SEED) % 2**31
            with np.errstate(all="ignore"):
                self._check_support(
                    self.redraw(seed, self.values.offset), f", with the seed {seed}"
                )
            if time.process_time() > end:
                return

    def _among(self, outputs: Outputs) -> list[OutputDistribution]:
        """The distributions of the outputs that the kernel has, and that are not empty."""
        return [d for d in self.distributions if d.output in outputs and outputs[d.output].size]

    def _check_support(self, outputs: Outputs, note: str = "") -> None:
        for each in self._among(outputs):
            stored = outputs[each.output]
            for cause, broken, required in each.violations(_flat(stored)):
                if broken.any():
                    raise self._impossible(
                        each, stored, cause, np.flatnonzero(broken), required, note
                    )

    def _check_scores(self, output: str, series: Series, false_alarm: float) -> None:
        # A separate stream, since the kernel may seed NumPy with `values.seed` too.
        rng = np.random.default_rng([OTHER_SEED, self.values.seed, OTHER_OFFSET])
        scores, name = Scores.of(series.ranks, rng), series.name
        # Draws that repeat each other would also upset the fit, and hide the cause.
        if found := correlated_lag(scores, false_alarm):
            lag, strength = found
            message = f"{series.what} that are {lag:,} apart have a correlation of {strength:.2g}"
            raise _failed("correlated", message, output)
        if misfit := find_misfit(scores, series.parameter, false_alarm):
            chosen = series.parameter[misfit.members]
            low, high = (f"{end.reduce(chosen):.6g}" for end in (np.fmin, np.fmax))
            span = f" with {name} = {low}" if low == high else f" with {name} from {low} to {high}"
            message = f"the {chosen.size:,} {series.what}{span if name else ''} {misfit.words}"
            raise _failed(misfit.cause, message, output)

    def _check_streams(
        self, stored: Outputs, by_value: Mapping[str, Series], false_alarm: float
    ) -> None:
        def agreement(seed: int, offset: int) -> dict[str, Array]:
            again = self.redraw(seed, offset) if by_value else {}
            pairs = {name: (stored[name].reshape(-1), again[name].reshape(-1)) for name in by_value}
            return {name: (a == b) | ((a != a) & (b != b)) for name, (a, b) in pairs.items()}

        values = self.values
        for name, same in agreement(values.seed, values.offset).items():
            if differing := int(np.count_nonzero(~same)):
                message = f"the same seed and offset change {differing:,} of {same.size:,} draws"
                raise _failed("unrepeatable", message, name)
        others = {
            "seed": (values.seed ^ OTHER_SEED, values.offset),
            "offset": (values.seed, values.offset + OTHER_OFFSET),
        }
        for changed, stream in others.items():
            for name, same in agreement(*stream).items():
                series = by_value[name]
                places = np.arange(same.size) if series.places is None else series.places
                alike = too_alike(same[places], series.ranks.chance, false_alarm)
                if alike is not None:
                    first = element_text(name, unravel(int(places[alike[0]]), stored[name].shape))
                    message = (
                        f"another {changed} gives the same draws again: {alike.size:,} of "
                        f"{places.size:,}, from {first} on"
                    )
                    raise _failed(f"{changed}_ignored", message, name)

    def _impossible(
        self,
        distribution: OutputDistribution,
        stored: Array,
        cause: str,
        index: Array,
        required: str,
        note: str,
    ) -> Failed:
        name, flat = distribution.output, stored.reshape(-1)

        def text(label: str, number: object) -> str:
            return number_text(number, self.values.dtypes[label.partition("[")[0]])

        def inputs(at: int) -> dict[str, str]:
            parameters = distribution.parameters(at, float(flat[at]))
            return {label: text(label, number) for label, number in parameters.items()}

        samples = tuple(
            Sample(unravel(at, stored.shape), text(name, flat[at]), required, "", inputs(at))
            for at in index[:MAX_SAMPLES].tolist()
        )
        first = samples[0]
        given = ", ".join(f"{label} = {number}" for label, number in first.inputs.items())
        given = given and f" for {given}"
        message = (
            f"{element_text(name, first.index)} is {first.got}{given}, but must "
            f"be {required} ({index.size:,} of {stored.size:,} draws are not{note})"
        )
        return _failed(cause, message, name, samples)


def _flat(stored: Array) -> Array:
    return stored.reshape(-1).astype(np.float64)


def _failed(cause: str, message: str, output: str, samples: tuple[Sample, ...] = ()) -> Failed:
    return Failed(Failure("distribution", cause, message, output, samples))
