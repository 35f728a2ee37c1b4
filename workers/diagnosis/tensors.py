"""The inputs of a case as arrays that can be edited, and which values each may take."""

import math
from collections.abc import Mapping

import numpy as np
from msgspec.structs import replace

from workers.calls.arguments import read_and_written
from workers.cases import Case
from workers.diagnosis.trials import TrialRunner
from workers.dtypes import DTYPES, Array, Dtype
from workers.inputs.domains import narrowed
from workers.matrix import Matrix
from workers.ops.op import Domain

MAX_ELEMENTS = 2**20
"""Inputs with more than this are never sent between processes."""

Tensors = dict[str, Array]


def own_shapes(matrix: Matrix, case: Case) -> dict[str, tuple[int, ...]]:
    shapes = matrix.op.geometry(case.shape, case.attrs).own_shapes
    return {name: shapes[name] for name in read_and_written(matrix.op, case.direction)[0]}


def dtype_of(matrix: Matrix, name: str) -> Dtype:
    return DTYPES[matrix.variant.dtypes[name]]


def as_tensors(matrix: Matrix, case: Case, values: Mapping[str, bytes]) -> Tensors:
    return {
        name: np.frombuffer(values[name], dtype_of(matrix, name).numpy).reshape(shape)
        for name, shape in own_shapes(matrix, case).items()
    }


def tensors_of(trials: TrialRunner, case: Case) -> Tensors | None:
    """None if they are too large, or cannot be made."""
    if sum(map(math.prod, own_shapes(trials.matrix, case).values())) > MAX_ELEMENTS:
        return None
    values = case.values or trials.session.inputs(case)
    return as_tensors(trials.matrix, case, values) if values else None


def with_tensors(case: Case, tensors: Tensors) -> Case:
    return replace(case, values={name: array.tobytes() for name, array in tensors.items()})


def is_free(trials: TrialRunner, name: str) -> bool:
    """Whether each element may be chosen alone, unlike those of indices, offsets and masks."""
    return trials.op.domains.get(name, Domain()).make is None


def can_crop(trials: TrialRunner, name: str) -> bool:
    """Whether a part of it suits a smaller shape, as a part of some offsets would not."""
    return trials.op.parsed.form == "elementwise" or is_free(trials, name)


def allowed_values(trials: TrialRunner, case: Case, name: str, current: Array) -> Domain:
    dtype = dtype_of(trials.matrix, name)
    domain = narrowed(trials.op.domains.get(name, Domain()), name, trials.kernel.numerics, dtype)
    low, high = domain.low, domain.high
    if dtype.kind != "float":
        limits = np.iinfo(dtype.numpy) if dtype.kind == "int" else None
        low, high = max(low, limits.min if limits else 0), min(high, limits.max if limits else 1)
    if not isinstance(case.inputs, str) and name in case.inputs and current.size:
        # The suite chose this distribution, and may promise nothing outside it.
        wide = current.astype(np.float64)
        low, high = max(low, np.fmin.reduce(wide, None)), min(high, np.fmax.reduce(wide, None))
    whole = domain.whole or dtype.kind != "float"
    return Domain(low, high, whole=whole, divisor=domain.divisor and dtype.kind != "float")


def admits(domain: Domain, value: float) -> bool:
    if not domain.low <= value <= domain.high or (domain.divisor and value == 0):
        return False
    return not domain.whole or float(value).is_integer()
