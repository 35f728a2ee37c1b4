"""The entry of a kernel that has a `reference`, as a function of the op's flat tensors."""

import sys
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache, partial
from typing import Any

from workers.backends import find_backend
from workers.backends.python.solutions import load_solution
from workers.model.function import ITSELF
from workers.model.kernel import Kernel
from workers.model.result import Failed, Failure, Skipped
from workers.ops import op_of
from workers.ops.functions import calls
from workers.ops.functions.op import FunctionOp

Entry = Callable[..., Any]


def load_candidate(
    kernel: Kernel, load: Callable[[], Entry], wrap: Callable[[Entry], Entry], on_cpu: bool
) -> Entry:
    op = op_of(kernel)
    assert isinstance(op, FunctionOp)
    setting = _off_the_gpu(kernel, op) if on_cpu else nullcontext
    if kernel.solution:
        load = partial(load_solution, kernel, load, on_cpu)
    with setting(), calls.seeded(calls.SEED):
        entry = None if kernel.forward.entry == ITSELF else load()
    if entry is not None and kernel.forward.args is not None:
        return wrap(entry)

    def entry_for(dims: Mapping[str, int]) -> Entry:
        return op.loaded.call(dims).function if entry is None else entry

    plan_at = lru_cache(maxsize=1)(lambda *dims: call_plan(kernel, op, dict(dims)))
    candidate = calls.Candidate(entry_for, lambda dims: plan_at(*dims.items()), wrap)

    def call(*tensors: Any, **keywords: Any) -> tuple[Any, ...]:
        try:
            with setting():
                return candidate(*tensors, **keywords)
        except calls.OtherOutputs as error:
            raise Failed(Failure("launch", "returned", str(error)), "error") from None
        except calls.OwnParameters as error:
            raise Skipped(str(error)) from None

    return call


def call_plan(kernel: Kernel, op: FunctionOp, dims: Mapping[str, int]) -> calls.CallPlan:
    plan = op.loaded.plan(dims)
    return plan._replace(passes_outputs=kernel.solution.passes_outputs) if kernel.solution else plan


def _off_the_gpu(kernel: Kernel, op: FunctionOp) -> Callable[[], AbstractContextManager[Any]]:
    """On a CPU, code that was written for a GPU gets the CPU where it asks for CUDA."""
    files = op.spec.source.files if kernel.forward.entry == ITSELF else kernel.files
    names_cuda = any(b"cuda" in text for text in files.values())
    if not names_cuda or "torch" not in sys.modules:
        return nullcontext
    from workers.ops.off_the_gpu import OffTheGpu

    # A wrapper that asserts `is_cuda` is about to launch kernels, which the interpreter can run.
    is_interpreted = "cpu" not in find_backend(kernel.backend).runs_on
    return lambda: OffTheGpu(claims_cuda=is_interpreted)
