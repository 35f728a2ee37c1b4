"""Finds out whether a problem can tell right from wrong, by judging outputs that are made wrong."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

import numpy as np

from workers.cases.matrix import Matrix
from workers.model.case import Case, Variant
from workers.model.dtypes import Array, round_to
from workers.model.kernel import Kernel
from workers.model.result import CaseEnded, Failed
from workers.oracle.case_data import CaseData
from workers.oracle.generator import InputGenerator
from workers.oracle.outputs import check_values

MAX_CASES = 24
LIGHT_WORK = 2**22

Outputs = dict[str, Array]


def catching_cases(kernel: Kernel, variant: Variant, seed: int) -> dict[str, Case | None]:
    """For each kind of wrong output, the first case that refuses it."""
    matrix = Matrix(kernel, variant, "quick")
    generator = InputGenerator(kernel, variant, matrix.op, seed)
    cases = [case for case in matrix if case.direction == "forward"]
    most = max(LIGHT_WORK, 8 * min(map(matrix.work, cases)))
    caught: dict[str, Case | None] = {}
    last: dict[str, Outputs] = {}
    for case in islice((case for case in cases if matrix.work(case) <= most), MAX_CASES):
        with suppress(CaseEnded), np.errstate(all="ignore"):
            case_data = generator.generate(case, matrix.op.geometry(case.shape, case.attrs))
            right = {name: each.value for name, each in case_data.expected.items()}
            for kind, outputs in _wrong_outputs(case_data, right, last.get(case.shape.label)):
                if not caught.setdefault(kind, None) and _is_refused(case_data, outputs):
                    caught[kind] = case
            last[case.shape.label] = right
        if len(last) > 1 and all(caught.values()):
            break
    return caught


def _wrong_outputs(
    case_data: CaseData, right: Outputs, earlier: Outputs | None
) -> Iterator[tuple[str, Outputs]]:
    yield "all zeros", {name: np.zeros_like(value) for name, value in right.items()}
    if floats := {n: v for n, v in right.items() if case_data.dtypes[n].kind == "float"}:
        off = 0.1 if case_data.precision.storage else 0.01
        yield f"{off:.0%} too large", {name: v * (1 + off) + off / 10 for name, v in floats.items()}
    if any(value.size > 1 for value in right.values()):
        yield "shifted by one element", {name: np.roll(value, 1) for name, value in right.items()}
    if earlier:
        yield "the output for other inputs", earlier
    first = next(iter(case_data.inputs.values()))
    if copies := {n: first.astype(np.float64) for n, v in right.items() if v.shape == first.shape}:
        yield "a copy of the input", copies


def _is_refused(case_data: CaseData, outputs: Outputs) -> bool:
    try:
        check_values(
            case_data, {n: round_to(np.asarray(v), case_data.dtypes[n]) for n, v in outputs.items()}
        )
    except Failed:
        return True
    return False
