"""The fields of a definition that matter here, and its workloads as they travel to workers."""

from typing import Annotated

from msgspec import Meta, Struct

Number = bool | int | float
Size = Annotated[int, Meta(ge=0, lt=2**53)]

CODE = "reference.py"
PROBLEM = "problem.msgpack"
"""The files of a definition's `FunctionSource`, beside those of stored tensors."""


class ConstAxis(Struct, tag="const"):
    value: Size


class VarAxis(Struct, tag="var"):
    pass


class ExprAxis(Struct, tag="expr"):
    expression: str


class TensorSpec(Struct):
    shape: list[str | Size] | None
    """None is a Python number."""
    dtype: str
    description: str | None = None


class Definition(Struct):
    name: Annotated[str, Meta(min_length=1)]
    axes: dict[str, ConstAxis | VarAxis | ExprAxis]
    inputs: dict[str, TensorSpec]
    outputs: Annotated[dict[str, TensorSpec], Meta(min_length=1)]
    reference: str
    constraints: list[str] | None = None
    custom_inputs_entrypoint: str | None = None
    op_type: str | None = None
    tags: list[str] | None = None


class Workload(Struct):
    profile: str
    """Its name in ids."""
    axes: dict[str, int]
    scalars: dict[str, Number] = {}
    stored: dict[str, str] = {}
    """For each input that comes from a file, the travelling file that has its bytes."""
    custom: list[str] = []


class Problem(Struct):
    definition: Definition
    workloads: list[Workload]
    draws_by_name: bool
    """Whether `random` depends on an input's name, as in SOL-ExecBench, or is always normal."""
