"""Catches a candidate that would pass by tampering with the test, or by remembering an answer."""

import sys
from functools import reduce
from operator import is_
from typing import Any

from msgspec.structs import replace

from workers.launch.arena import same_bits
from workers.launch.caller import Tensors
from workers.model.result import Failed, Failure
from workers.oracle.case_data import CaseData
from workers.system.tracebacks import is_users_file

WATCHED = (
    *("time", "numpy", "numpy.testing", "torch", "torch.Tensor", "torch.nn.functional"),
    *("torch.testing", "torch.cuda", "torch.cuda.Event", "torch.cuda.Stream"),
)


class LibraryWatch:
    """Remembers the functions of torch, NumPy and the clock, before a candidate is imported."""

    def __init__(self) -> None:
        self._functions: dict[str, tuple[Any, dict[str, Any]]] = {}
        for path in WATCHED:
            top, *inner = path.split(".")
            if owner := reduce(
                lambda o, name: vars(o).get(name) if o else None, inner, sys.modules.get(top)
            ):
                names = dir(owner) if isinstance(owner, type) else vars(owner)
                own = {name: vars(owner).get(name) for name in names}
                self._functions[path] = (
                    owner,
                    {n: f for n, f in own.items() if f is None or callable(f)},
                )

    def check(self) -> None:
        """Raises `Failed`. Libraries replace each other's functions too, which is no fault."""
        for path, (owner, functions) in self._functions.items():
            now = vars(owner)
            if all(map(is_, map(now.get, functions), functions.values())):
                continue
            for name in [name for name, before in functions.items() if now.get(name) is not before]:
                code = getattr(now.get(name), "__code__", None)
                if is_users_file(code.co_filename) if code else functions[name] is not None:
                    message = f"the kernel replaces `{path}.{name}`, as if to get round the test"
                    raise Failed(Failure("launch", "patches", message))
                functions[name] = now.get(name)


def other_inputs(case_data: CaseData) -> Tensors:
    """Valid inputs of the same shapes: those that may hold anything, in reverse order."""
    domains = case_data.op.domains
    return {
        name: array.reshape(-1)[::-1].reshape(array.shape)
        if name in domains and not domains[name].make
        else array
        for name, array in case_data.inputs.items()
    }


def stale_failure(failure: Failure, earlier: Tensors, again: Tensors) -> Failure:
    """A more precise failure, if other inputs gave the very same wrong output just before."""
    name = failure.tensor
    if (
        failure.cause != "mismatch"
        or name not in earlier
        or not same_bits(earlier[name], again[name])
    ):
        return failure
    message = f"{name} is the same for other inputs, as if it were cached: {failure.message}"
    return replace(failure, message=message)
