"""Building what a TVM entry returns for one shape, keeping its code, and running it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tvm
from tvm import te, topi

from workers.backends.base import BuildRequest
from workers.backends.build.cache import build_error, cached_build, keep_text
from workers.backends.framework import FrameworkProgram, as_tuple, require_array
from workers.model.case import shell_safe
from workers.model.dtypes import Array
from workers.model.kernel import Step
from workers.model.result import MachineError, Skipped
from workers.system.tracebacks import error_text, own_traceback

MAX_FILE_NAME = 200


class CompiledFunction(NamedTuple):
    function: Any
    outputs: list[tuple[tuple[int, ...], str]]
    """The shape and the dtype of each."""


class TvmProgram(FrameworkProgram):
    def __init__(self, request: BuildRequest) -> None:
        if not tvm.runtime.enabled("llvm"):
            raise Skipped("this TVM was built without LLVM")
        super().__init__(request)
        cpu = tvm.target.codegen.llvm_get_system_cpu()
        self._target = tvm.target.Target({"kind": "llvm", "mcpu": cpu})
        kernel, variant = request.kernel, request.variant
        recipe = [tvm.__version__, cpu, kernel.name, variant.dtype, str(kernel.params(variant))]
        self._folder = cached_build(kernel.files, recipe, lambda folder: None)
        self.build_dir = str(self._folder)
        self._built: dict[str, CompiledFunction] = {}

    def to_device(self, array: Array) -> Any:
        return tvm.runtime.tensor(array.copy())

    def to_host(self, array: Any) -> Array:
        host: Array = array.numpy()
        return host

    def call(self, direction: Step, arrays: Sequence[Any], keywords: dict[str, Any]) -> Any:
        shapes = ["x".join(map(str, array.shape)) or "scalar" for array in arrays]
        label = "_".join([direction, *shapes, *(f"{k}={v}" for k, v in keywords.items())])
        if label not in self._built:
            with self.clock.compiling():
                self._built[label] = self._build(direction, arrays, keywords, label)
        function, wanted = self._built[label]
        outputs = [_poisoned(shape, dtype, self.poison) for shape, dtype in wanted]
        function(*arrays, *outputs)
        return outputs

    def _build(
        self, direction: Step, arrays: Sequence[Any], keywords: dict[str, Any], label: str
    ) -> CompiledFunction:
        assert direction != "setup"
        names, _ = self.request.op.read_and_written(direction)
        inputs = [
            te.placeholder(tuple(array.shape), str(array.dtype), name)
            for name, array in zip(names, arrays, strict=True)
        ]
        stem = self._folder / shell_safe(label)[-MAX_FILE_NAME:]
        try:
            function = _as_function(self.entries[direction](*inputs, **keywords), inputs)
            keep_text(Path(f"{stem}.tir"), function.script())
            executable = tvm.compile(function, target=self._target)
        except MachineError:
            raise
        except Exception as error:
            reason = error_text(error).strip().rpartition("\n")[2]
            message = f"TVM cannot build it: {type(error).__name__}: {reason}"
            raise build_error("tvm", message, own_traceback(error), self._folder) from None
        keep_text(Path(f"{stem}.ll"), executable.mod.inspect_source("ll"))
        buffers = function.params[len(inputs) :]
        outputs = [(tuple(map(int, buffer.shape)), str(buffer.dtype)) for buffer in buffers]
        return CompiledFunction(executable.jit().main, outputs)


def _as_function(returned: Any, inputs: Sequence[Any]) -> Any:
    """The `PrimFunc` for what an entry returned: tensors, a schedule, a module or a function."""
    if isinstance(returned, tvm.s_tir.Schedule):
        returned = returned.mod
    if isinstance(returned, tvm.IRModule):
        returned = returned["main"]
    if isinstance(returned, tvm.tirx.PrimFunc):
        return returned
    outputs = as_tuple(returned)
    for output in outputs:
        require_array(output, te.Tensor, "te.Tensor")
    # A function cannot have one buffer as both input and output.
    computed = [topi.identity(y) if isinstance(y.op, te.PlaceholderOp) else y for y in outputs]
    return te.create_prim_func([*inputs, *computed])


def _poisoned(shape: tuple[int, ...], dtype: str, poison: int) -> Any:
    array = np.empty(shape, dtype)
    array.reshape(-1).view(np.uint8).fill(poison)
    return tvm.runtime.tensor(array)
