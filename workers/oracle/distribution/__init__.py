"""Judges a sampler: its draws must be possible, fit their distribution, and be independent.

This takes the place of the comparison with a reference. `false_alarm` is, throughout, the accepted
chance of failing a right sampler.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from workers.model.dtypes import Array
from workers.model.result import Failed, Failure, Sample
from workers.ops.op import Distribution, Ranks, Values
from workers.oracle.distribution.statistics import Scores, correlated_lag, find_misfit, too_alike
from workers.oracle.mismatch import MAX_SAMPLES, element_text, number_text, unravel

OTHER_SEED = 0x2545_F491
"""XORed into a seed, it changes bits throughout and keeps a 31-bit seed within 31 bits."""
OTHER_OFFSET = 2**20 + 4
"""More than one element consumes, and a multiple of Philox's block, as frameworks require."""
TESTS = 4
"""Fit, correlation, another seed and another offset share the chance of a false alarm."""

Redraw = Callable[[int, int], Mapping[str, Array]]
"""Launches the sampler again on the same inputs, with this seed and offset."""


@dataclass(frozen=True)
class SamplerCheck:
    distribution: Distribution

    def judge(
        self, values: Values, outputs: Mapping[str, Array], redraw: Redraw, false_alarm: float
    ) -> None:
        stored = outputs["y"].copy()  # A further launch may reuse its memory.
        if not stored.size:
            return
        narrowed = {
            name: getattr(values, name).astype(np.float64) for name in self.distribution.inputs
        }
        values = Values(**{**vars(values), **narrowed})
        with np.errstate(all="ignore"):
            y = stored.reshape(-1).astype(np.float64)
            for cause, broken, required in self.distribution.violations(values, y):
                if broken.any():
                    raise self._impossible(values, stored, cause, broken.nonzero()[0], required)
            ranks = self.distribution.ranks(values, y)
            self._check_scores(values, ranks, false_alarm / TESTS)
            self._check_streams(values, stored, ranks, redraw, false_alarm / TESTS)

    def _check_scores(self, values: Values, ranks: Ranks, false_alarm: float) -> None:
        # A separate stream, since the kernel may seed NumPy with `values.seed` too.
        scores = Scores.of(ranks, np.random.default_rng([OTHER_SEED, values.seed, OTHER_OFFSET]))
        name = self.distribution.inputs[-1]
        parameter = getattr(values, name)
        # Draws that repeat each other would also upset the fit, and hide the cause.
        if found := correlated_lag(scores, false_alarm):
            message = f"draws that are {found[0]:,} apart have a correlation of {found[1]:.2g}"
            raise _failed("correlated", message)
        if misfit := find_misfit(scores, parameter, false_alarm):
            chosen = parameter[misfit.members]
            low, high = (f"{end.reduce(chosen):.6g}" for end in (np.fmin, np.fmax))
            span = f"{name} = {low}" if low == high else f"{name} from {low} to {high}"
            raise _failed(misfit.cause, f"the {chosen.size:,} draws with {span} {misfit.words}")

    def _check_streams(
        self, values: Values, stored: Array, ranks: Ranks, redraw: Redraw, false_alarm: float
    ) -> None:
        def agreement(seed: int, offset: int) -> Array:
            first, second = stored.reshape(-1), redraw(seed, offset)["y"].reshape(-1)
            same: Array = (first == second) | ((first != first) & (second != second))
            return same

        if differing := int(np.count_nonzero(~agreement(values.seed, values.offset))):
            message = f"the same seed and offset change {differing:,} of {stored.size:,} draws"
            raise _failed("unrepeatable", message)
        others = {
            "seed": (values.seed ^ OTHER_SEED, values.offset),
            "offset": (values.seed, values.offset + OTHER_OFFSET),
        }
        for changed, stream in others.items():
            alike = too_alike(agreement(*stream), ranks.chance, false_alarm)
            if alike is not None:
                first = element_text("y", unravel(int(alike[0]), stored.shape))
                message = (
                    f"another {changed} gives the same draws again: {alike.size:,} of "
                    f"{stored.size:,}, from {first} on"
                )
                raise _failed(f"{changed}_ignored", message)

    def _impossible(
        self, values: Values, stored: Array, cause: str, index: Array, required: str
    ) -> Failed:
        def text(name: str, number: object) -> str:
            return number_text(number, values.dtypes[name])

        samples = tuple(
            Sample(
                unravel(at, stored.shape),
                text("y", stored.reshape(-1)[at]),
                required,
                "",
                {name: text(name, getattr(values, name)[at]) for name in self.distribution.inputs},
            )
            for at in index[:MAX_SAMPLES].tolist()
        )
        first = samples[0]
        given = ", ".join(f"{name} = {number}" for name, number in first.inputs.items())
        message = (
            f"{element_text('y', first.index)} is {first.got} for {given}, but must be {required} "
            f"({index.size:,} of {stored.size:,} draws are not)"
        )
        return _failed(cause, message, samples)


def _failed(cause: str, message: str, samples: tuple[Sample, ...] = ()) -> Failed:
    return Failed(Failure("distribution", cause, message, "y", samples))
