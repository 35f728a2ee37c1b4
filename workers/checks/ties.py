"""Where the inputs of `maximum` tie, any split of the gradient is right, but it must be a split."""

from collections.abc import Mapping

import numpy as np

from workers.checks.evidence import Evidence, number_text
from workers.dtypes import Array
from workers.judging.problem import Problem
from workers.results import Failed, Failure

ROUNDINGS = 4


def check_shares(problem: Problem, gradients: Mapping[str, Array]) -> None:
    """Each gradient alone may be 0 or dy there, so only their sum shows that both are."""
    first, second = problem.op.differentiable
    names = [f"d{first}", f"d{second}"]
    numerics = problem.precision.numerics
    if problem.case.shape.operands or numerics.tolerance or not gradients.keys() >= set(names):
        return
    tied = np.flatnonzero(problem.flat_input(first) == problem.flat_input(second))
    shares = [gradients[name].reshape(-1)[tied].astype(np.float64) for name in names]
    upstream = problem.flat_input("dy")[tied].astype(np.float64)
    coarsest = max((problem.dtypes[name] for name in names), key=lambda dtype: dtype.unit)
    slack = ROUNDINGS * (1 + numerics.ulps) * (coarsest.unit * np.abs(upstream) + coarsest.tiny)
    wrong = np.flatnonzero(np.abs(sum(shares) - upstream) > slack)
    if not wrong.size:
        return
    at = int(wrong[0])
    parts = " and ".join(
        f"{Evidence(problem, name, share).element(int(tied[at]))} = "
        f"{number_text(share[at], problem.dtypes[name])}"
        for name, share in zip(names, shares, strict=True)
    )
    total = number_text(upstream[at], problem.dtypes["dy"])
    message = f"{first} equals {second}, so {parts} should add up to dy = {total}"
    raise Failed(Failure("gradient", "mismatch", message, names[0], pattern="only at ties"))
