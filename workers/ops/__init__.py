"""What each op means. Every module of `catalogue` is a family of ops, and exports `OPS`."""

import pkgutil
from collections.abc import Mapping, Sequence
from functools import cache
from importlib import import_module

from workers.model.case import Variant
from workers.model.kernel import Kernel
from workers.ops import catalogue, user  # noqa: F401 (loaded before a `workers.py` can hide it)
from workers.ops.op import Op
from workers.system.imports import find_object, scope_of


def families() -> dict[str, Sequence[Op]]:
    return {
        family.name: import_module(f"{catalogue.__name__}.{family.name}").OPS
        for family in pkgutil.iter_modules(catalogue.__path__)
    }


@cache
def all_ops() -> dict[str, Op]:
    return {op.name: op for ops in families().values() for op in ops}


@cache
def family_names() -> dict[str, str]:
    """The family of each op in the catalogue."""
    return {op.name: family for family, ops in families().items() for op in ops}


def op_of(kernel: Kernel) -> Op:
    if kernel.function is None:
        return find_op(kernel.op, kernel.files)
    from workers.ops.functions.op import function_op  # Most runs do without its imports.

    return function_op(kernel.function)


def op_of_build(op: Op, variant: Variant) -> Op:
    """The op with the tensors that this build's kernel gets. `op` may be another build's."""
    if not variant.formats:
        return op.logical or op
    from workers.ops.stored import stored_op  # Most runs do without its imports.

    return stored_op(op, variant)


def find_op(name: str, files: Mapping[str, bytes]) -> Op:
    """Finds a kernel's op: in the catalogue, or as `PATH:NAME` among the kernel's files."""
    if ":" not in name:
        return all_ops()[name]
    found = find_object(scope_of(files, name), name)
    if not isinstance(found, Op):
        raise TypeError(f"`{name}` is not an op: put `@orchestrator.op(SIGNATURE)` above it")
    return found
