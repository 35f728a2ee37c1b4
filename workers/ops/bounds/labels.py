"""The gradient of a loss on logits, which is a probability less its label, and so cancels.

A 16-bit kernel may store probabilities, their logarithms and the row's total. But a probability
that is rounded near 1 has lost 1 − p, which is all the gradient that a confident row has. What
storage may add therefore shrinks with 1 − p, where the label is all on that class too.
"""

from dataclasses import replace

import numpy as np

from workers.model.dtypes import Array
from workers.ops.bounds.exponentials import Exponentials
from workers.ops.bounds.inexact import Inexact

CANCELLATION = 8.0
"""The most by which subtracting the label may magnify a rounding to 16 bits."""


def logits_gradient(logits: Inexact, labels: Array, upstream: Array | float = 1.0) -> Inexact:
    """softmax(logits)·Σw − w along the last axis, for w = labels·upstream and exact logits."""
    formats, rows = logits.formats, Exponentials(logits)
    p = rows.recomputed(stored=True).stored()
    weights = formats.exact(labels) * upstream

    def gradient(p: Inexact, weights: Inexact) -> Inexact:
        return p * weights.sum(-1).stored() - weights

    loose = gradient(p, weights.stored()).stored()
    if formats.storage is formats.compute:
        return loose
    unstored = replace(formats, storage=formats.compute)
    tight = gradient(*(replace(x, formats=unstored) for x in (rows.recomputed(), weights)))
    sizes = np.abs(labels)
    rest = np.fmax(1 - p.value, 1 - sizes / sizes.sum(-1, keepdims=True))
    share = np.clip(CANCELLATION * rest, formats.storage.tiny, 1)
    # Either factor may be subnormal as stored, however confident the row.
    error = tight.error + share * (loose.error - tight.error) + formats.storage.smallest_subnormal
    return Inexact(loose.value, error, formats)
