"""Triton's interpreter, with every load and store checked and without its need for a GPU clock."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import numpy as np
from triton.runtime.autotuner import Autotuner
from triton.runtime.errors import InterpreterError
from triton.runtime.interpreter import interpreter_builder

from workers.backends.triton.guards import Guards
from workers.results import Failed, Skipped
from workers.watch import Watch

MAX_PROGRAMS = 512
"""In one launch of a generated case. Each takes milliseconds."""
MAX_LAUNCH_SECONDS = 600.0
UNFAITHFUL_DTYPES = frozenset({"bfloat16", "float8_e4m3fn", "float8_e5m2"})
"""It keeps them as integers: arithmetic works on their bits, and conversion to them misrounds."""

ACCESSES = {
    "create_masked_load": ("read", 0, 1),
    "create_masked_store": ("wrote", 0, 2),
    "create_atomic_rmw": ("wrote", 1, 3),
}
"""The builder's methods that touch memory, with the positions of their pointers and their mask."""


@contextmanager
def interpreting(guards: Guards, watch: Watch, any_grid: bool) -> Iterator[None]:
    with ExitStack() as patches:
        patches.enter_context(np.errstate(all="ignore"))  # A GPU overflows without a warning.
        patches.enter_context(patch.object(Autotuner, "_bench", _all_equally_fast))
        timed = _timed_apart(interpreter_builder.set_grid_idx, watch)
        patches.enter_context(patch.object(interpreter_builder, "set_grid_idx", timed))
        if not any_grid:
            limited = _limited(interpreter_builder.set_grid_dim)
            patches.enter_context(patch.object(interpreter_builder, "set_grid_dim", limited))
        for name, access in ACCESSES.items():
            checked = _checked(getattr(interpreter_builder, name), guards, *access)
            patches.enter_context(patch.object(interpreter_builder, name, checked))
        try:
            yield
        except InterpreterError as error:
            cause: BaseException | None = error
            while isinstance(cause, InterpreterError):
                cause = cause.__cause__
            if isinstance(cause, Failed):
                raise cause from None
            raise


def _all_equally_fast(*_: Any, **__: Any) -> list[float]:
    """So `triton.autotune` takes its first configuration."""
    return [0.0]


def _limited(begin_grid: Callable[..., None]) -> Callable[..., None]:
    def begin(*sizes: int) -> None:
        if math.prod(sizes) > MAX_PROGRAMS:
            raise Skipped(
                f"a grid of over {MAX_PROGRAMS} programs is slow in Triton's interpreter; "
                "name the shape in `shapes` to run it there"
            )
        begin_grid(*sizes)

    return begin


def _timed_apart(begin_program: Callable[..., None], watch: Watch) -> Callable[..., None]:
    """Programs that a GPU runs side by side run in turn here, so each gets the whole deadline."""
    started = latest = time.monotonic()

    def begin(*index: int) -> None:
        nonlocal latest
        now = time.monotonic()
        if now - started < MAX_LAUNCH_SECONDS:
            watch.extend(now - latest)
        latest = now
        begin_program(*index)

    return begin


def _checked(
    method: Callable[..., Any], guards: Guards, verb: str, pointers: int, mask: int
) -> Callable[..., Any]:
    def access(*args: Any, **kwargs: Any) -> Any:
        addresses, active = np.broadcast_arrays(args[pointers].data, args[mask].data)
        guards.check_access(verb, addresses[active.astype(bool, copy=False)])
        return method(*args, **kwargs)

    return access
