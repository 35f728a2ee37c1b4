"""Builds what a TVM entry returns for these shapes, and runs it."""

from typing import Any

import numpy as np
import tvm
from tvm import te, topi


def to_device(case: Any, array: Any) -> Any:
    return tvm.runtime.tensor(array.copy())


def to_host(tensor: Any) -> Any:
    return tensor.numpy()


def call(case: Any, function: Any, arguments: list[Any], keywords: dict[str, Any]) -> Any:
    inputs = [te.placeholder(tuple(each.shape), str(each.dtype)) for each in arguments]
    built = function(*inputs, **keywords)
    if isinstance(built, tvm.s_tir.Schedule):
        built = built.mod
    if isinstance(built, tvm.IRModule):
        built = built["main"]
    if not isinstance(built, tvm.tirx.PrimFunc):
        outputs = built if isinstance(built, tuple | list) else [built]
        computed = [topi.identity(y) if isinstance(y.op, te.PlaceholderOp) else y for y in outputs]
        built = te.create_prim_func([*inputs, *computed])
    target = tvm.target.Target({"kind": "llvm", "mcpu": tvm.target.codegen.llvm_get_system_cpu()})
    results = [
        tvm.runtime.tensor(np.empty(tuple(map(int, buffer.shape)), str(buffer.dtype)))
        for buffer in built.params[len(inputs) :]
    ]
    tvm.compile(built, target=target).jit().main(*arguments, *results)
    return results
