"""Holds an output to the values that the suite spells out."""

from decimal import Decimal

import numpy as np

from workers.checks.bounds import Expected
from workers.checks.evidence import MAX_SAMPLES, element_text, number_text, unravel
from workers.dtypes import Array, Dtype, round_to
from workers.kernel import GoldenValues
from workers.results import Failed, Failure, Sample

ROUNDED_FROM_DIGITS = 4
"""A value written with this many digits is taken to be rounded. A shorter one is exact."""


def check_golden(golden: GoldenValues, got: Array, dtype: Dtype, expected: Expected | None) -> None:
    """`expected` supplies the bound. Without it, as for a sampler, the values are exact."""
    start = int(np.ravel_multi_index(golden.start, got.shape)) if golden.start else 0
    part = slice(start, start + len(golden.values))
    stored, written = got.reshape(-1)[part], np.array(golden.values)
    right = stored == round_to(written, dtype)
    allowed = np.zeros(written.size)
    if dtype.kind == "float":
        allowed += [written_error(value) for value in golden.values]
        if expected:
            allowed = allowed + np.nan_to_num(expected.allowed_at(part), posinf=0)
        wide = stored.astype(np.float64)
        right |= (np.abs(wide - written) <= allowed) | (np.isnan(wide) & np.isnan(written))
    wrong = np.flatnonzero(~right)
    if not wrong.size:
        return
    samples = tuple(
        Sample(
            unravel(start + at, got.shape),
            number_text(stored[at], dtype),
            str(golden.values[at]),
            f"{float(allowed[at]):.2g}",
        )
        for at in wrong[:MAX_SAMPLES].tolist()
    )
    first = samples[0]
    message = (
        f"{element_text(golden.tensor, first.index)} is {first.got}, but the suite's golden value "
        f"is {first.expected} ({wrong.size:,} of {written.size:,} differ)"
    )
    raise Failed(Failure("golden", "mismatch", message, golden.tensor, samples))


def written_error(value: float) -> float:
    _, digits, exponent = Decimal(repr(value)).normalize().as_tuple()
    is_rounded = isinstance(exponent, int) and exponent < 0 and len(digits) >= ROUNDED_FROM_DIGITS
    return 0.5 * 10.0 ** int(exponent) if is_rounded else 0.0
