"""Where the inputs of `maximum` tie, any split of the gradient is right, but it must be a split."""

from collections.abc import Mapping

import numpy as np

from workers.checks.evidence import MismatchReport, number_text
from workers.dtypes import Array
from workers.judging.problem import CaseData
from workers.results import Failed, Failure

ROUNDINGS = 4


def check_shares(case_data: CaseData, gradients: Mapping[str, Array]) -> None:
    """Each gradient alone may be 0 or dy there, so only their sum shows that both are."""
    first, second = case_data.op.differentiable
    names = [f"d{first}", f"d{second}"]
    numerics = case_data.precision.numerics
    if case_data.case.shape.operands or numerics.tolerance or not gradients.keys() >= set(names):
        return
    tied = np.flatnonzero(case_data.flat_input(first) == case_data.flat_input(second))
    shares = [gradients[name].reshape(-1)[tied].astype(np.float64) for name in names]
    upstream = case_data.flat_input("dy")[tied].astype(np.float64)
    coarsest = max((case_data.dtypes[name] for name in names), key=lambda dtype: dtype.unit)
    slack = ROUNDINGS * (1 + numerics.ulps) * (coarsest.unit * np.abs(upstream) + coarsest.tiny)
    wrong = np.flatnonzero(np.abs(sum(shares) - upstream) > slack)
    if not wrong.size:
        return
    at = int(wrong[0])
    parts = " and ".join(
        f"{MismatchReport(case_data, name, share).element(int(tied[at]))} = "
        f"{number_text(share[at], case_data.dtypes[name])}"
        for name, share in zip(names, shares, strict=True)
    )
    total = number_text(upstream[at], case_data.dtypes["dy"])
    message = f"{first} equals {second}, so {parts} should add up to dy = {total}"
    raise Failed(Failure("gradient", "mismatch", message, names[0], pattern="only at ties"))
