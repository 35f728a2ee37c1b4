"""How much counted work the cases of a `reference` may take, at each effort."""

import math

from workers.model.case import Case, Effort
from workers.model.function import FunctionSpec
from workers.model.result import Skipped

BUDGET = {"quick": 2**26, "standard": 2**29, "thorough": 2**33}
"""The work of all cases but those of the example's own shape."""
LARGE_BUDGET = {"quick": 0, "standard": 2**25, "thorough": 2**30}
"""Besides that, for the shapes with one very long dim or two large ones."""
MOST_FOR_EXAMPLE = {"quick": 2**28, "standard": 2**31, "thorough": math.inf}
EXAMPLE_BUDGET = {"quick": 2**26, "standard": 2**28, "thorough": 2**32}


def require_affordable(spec: FunctionSpec, case: Case, effort: Effort) -> None:
    """Raises `Skipped` for an example that would take minutes. Smaller shapes stand in for it."""
    for planned in spec.shapes:
        is_given = planned.role == "given" and planned.sizes == case.shape.sizes
        if is_given and planned.work > MOST_FOR_EXAMPLE[effort]:
            raise Skipped(f"the example is too large for {effort} effort; `thorough` has no limit")
