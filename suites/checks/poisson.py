"""The histogram check of PaddlePaddle's Poisson test, as an example of a custom check."""

import math

import numpy as np

BINS = {10: range(5, 16), 5: range(1, 9)}
"""The counts that the test looks at, for each of its rates."""
RTOL = 0.01


def histogram(rate, y):
    """A right sampler fails this for about 1% of seeds."""
    mean = int(rate.flat[0])
    frequencies = np.bincount(y.astype(np.int64).ravel(), minlength=BINS[mean].stop) / y.size
    for count in BINS[mean]:
        expected = mean**count * math.exp(-mean) / math.factorial(count)
        assert abs(frequencies[count] - expected) <= RTOL * expected, (
            f"{count} is drawn with a frequency of {frequencies[count]:.5f}, not {expected:.5f}"
        )
