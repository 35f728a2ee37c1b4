"""The promises that outputs are equal bit for bit: `deterministic` and `same_as`."""

import math
from collections.abc import Callable, Mapping

import numpy as np

from workers.launch.caller import Tensors
from workers.model.dtypes import Array
from workers.model.result import Check, Failed, Failure, Sample
from workers.oracle.case_data import CaseData
from workers.oracle.mismatch import MAX_SAMPLES, MismatchReport, draw_map, number_text, unravel

OtherOutputs = Callable[[CaseData], Tensors]
"""Launches the kernel that `same_as` names on a case. Raises `CaseEnded`."""


def require_equal(
    case_data: CaseData, outputs: Tensors, others: Mapping[str, Array], cause: str, whose: str
) -> None:
    """Raises `Failed`. `whose` says where the others come from. Any NaN equals any other."""
    for name in (name for name in outputs if name in others):
        dtype = case_data.dtypes[name]
        got, other = outputs[name].reshape(-1), others[name].reshape(-1)
        differs = got.view(dtype.bits) != other.view(dtype.bits)
        if not differs.any() or not (differs := differs & ((got == got) | (other == other))).any():
            continue
        wrong, report = np.flatnonzero(differs), MismatchReport(case_data, name, got)
        inputs = report.inputs()
        samples = tuple(
            Sample(
                unravel(at, report.shape),
                number_text(got[at], dtype),
                number_text(other[at], dtype),
                "0",
                {key: number_text(x[at], case_data.dtypes[key]) for key, x in inputs.items()},
            )
            for at in wrong[:MAX_SAMPLES].tolist()
        )
        first = samples[0]
        message = f"{report.element(int(wrong[0]))} is {first.got}, but {first.expected} {whose}"
        if first.inputs:
            message += f", for {', '.join(f'{k} = {v}' for k, v in first.inputs.items())}"
        if math.prod(report.shape) > 1:
            message += f" ({wrong.size:,} of {got.size:,} elements)"
        check: Check = "value" if case_data.case.direction == "forward" else "gradient"
        raise Failed(
            Failure(check, cause, message, name, samples, map=draw_map(wrong, report.shape))
        )
