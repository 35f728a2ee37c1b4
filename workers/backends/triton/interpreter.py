"""Triton's interpreter, adapted: its accesses are checked, and it wastes less time per program."""

import inspect
import itertools
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from types import SimpleNamespace
from typing import Any

import numpy as np
from triton.language.extra import libdevice
from triton.runtime import interpreter
from triton.runtime.autotuner import Autotuner
from triton.runtime.errors import InterpreterError

from workers.backends.framework import swapped
from workers.backends.torch.guards import GuardedAllocator
from workers.backends.torch.launches import LaunchWatcher
from workers.model.dtypes import DTYPES
from workers.model.result import CaseEnded, Skipped
from workers.model.watchdog import Watchdog

MAX_PROGRAMS = 100
"""The limit for one launch of a generated case, since each program takes milliseconds."""
MAX_ACCESSES = 4000
"""The limit on loads and stores in such a launch, since a few programs may loop over all rows."""
MAX_LAUNCH_SECONDS = 600.0
UNFAITHFUL_DTYPES = frozenset({"bfloat16", *(name for name in DTYPES if "float8" in name)})
"""The interpreter keeps these as integers: arithmetic uses their bits, and casts misround."""

ACCESSES = {
    "create_masked_load": ("read", 0, 1),
    "create_masked_store": ("wrote", 0, 2),
    "create_atomic_rmw": ("wrote", 1, 3),
    "create_atomic_cas": ("wrote", 0, None),
}
"""The builder's methods that touch memory, with the positions of their pointers and their mask."""


@contextmanager
def interpreting(
    guards: GuardedAllocator, watcher: LaunchWatcher, watchdog: Watchdog, any_grid: bool
) -> Iterator[None]:
    _speed_up()
    builder = interpreter.interpreter_builder
    hooks = {
        name: _checked(getattr(builder, name), guards, watcher, *how)
        for name, how in ACCESSES.items()
    }
    if not any_grid:
        accesses = itertools.count()
        hooks = {name: _counted(hook, accesses) for name, hook in hooks.items()}
        hooks["set_grid_dim"] = _limited(builder.set_grid_dim)
    hooks["set_grid_idx"] = _deadline_per_program(builder.set_grid_idx, watchdog)
    hooks["set_grid_dim"] = _announced(hooks.get("set_grid_dim", builder.set_grid_dim), watcher)
    executor = interpreter.GridExecutor
    with (
        swapped(builder, **hooks),
        swapped(executor, __call__=_tallied(executor.__call__, watcher)),
        swapped(Autotuner, _bench=_all_equally_fast),
    ):
        try:
            yield
        except InterpreterError as error:
            cause: BaseException | None = error
            while isinstance(cause, InterpreterError):
                cause = cause.__cause__
            if isinstance(cause, CaseEnded):
                raise cause from None
            raise


@cache
def skip_libdevice() -> None:
    """Its functions are empty outside the compiler, and their None would be the kernel's error."""

    def unavailable(name: str, *_: Any, **__: Any) -> None:
        raise Skipped(f"Triton's interpreter has no libdevice, whose `{name}` the kernel calls")

    for name, function in vars(libdevice).items():
        if inspect.isfunction(function) and function.__module__ == libdevice.__name__:
            setattr(libdevice, name, partial(unavailable, name))


@cache
def _speed_up() -> None:
    builder = interpreter.interpreter_builder
    if not builder.options.debug:  # It works out overflow checks that only debugging reads.
        builder.options = replace(builder.options, sanitize_overflow=False)

    # It patches the whole language anew at every call of a jit function, even of `tl.sum`.
    patch_language = interpreter._patch_lang
    patched: set[str] = set()

    def patch_once(function: Callable[..., Any]) -> SimpleNamespace:
        if function.__module__ not in patched:
            patch_language(function)
            patched.add(function.__module__)
        return SimpleNamespace(restore=lambda: None)

    interpreter._patch_lang = patch_once

    # It builds its table of types anew for every load and cast.
    look_up, known = interpreter._get_np_dtype, {}

    def numpy_type(dtype: Any) -> Any:
        if (name := str(dtype)) not in known:
            known[name] = look_up(dtype)
        return known[name]

    interpreter._get_np_dtype = numpy_type


def _all_equally_fast(*_: Any, **__: Any) -> list[float]:
    """Replaces the autotuner's benchmark, so it takes its first configuration and needs no GPU."""
    return [0.0]


def _announced(begin_grid: Callable[..., None], watcher: LaunchWatcher) -> Callable[..., None]:
    def begin(*sizes: int) -> None:
        if math.prod(sizes):
            watcher.begin()
        begin_grid(*sizes)

    return begin


def _tallied(run_grid: Callable[..., None], watcher: LaunchWatcher) -> Callable[..., None]:
    def run(*args: Any, **kwargs: Any) -> None:
        begun = watcher.launches.begun
        run_grid(*args, **kwargs)
        watcher.launches.count += watcher.launches.begun - begun

    return run


def _limited(begin_grid: Callable[..., None]) -> Callable[..., None]:
    def begin(*sizes: int) -> None:
        if math.prod(sizes) > MAX_PROGRAMS:
            raise _too_slow(f"a grid of over {MAX_PROGRAMS} programs")
        begin_grid(*sizes)

    return begin


def _counted(method: Callable[..., Any], accesses: Iterator[int]) -> Callable[..., Any]:
    def access(*args: Any, **kwargs: Any) -> Any:
        if next(accesses) == MAX_ACCESSES:
            raise _too_slow(f"a launch with over {MAX_ACCESSES:,} loads and stores")
        return method(*args, **kwargs)

    return access


def _too_slow(what: str) -> Skipped:
    return Skipped(
        f"{what} is slow in Triton's interpreter; name the shape in `shapes` to run it there"
    )


def _deadline_per_program(
    begin_program: Callable[..., None], watchdog: Watchdog
) -> Callable[..., None]:
    """Gives each program the whole deadline, since a GPU would run them side by side."""
    started = latest = time.monotonic()

    def begin(*index: int) -> None:
        nonlocal latest
        now = time.monotonic()
        if now - started < MAX_LAUNCH_SECONDS:
            watchdog.extend(now - latest)
        latest = now
        begin_program(*index)

    return begin


def _checked(
    method: Callable[..., Any],
    guards: GuardedAllocator,
    watcher: LaunchWatcher,
    verb: str,
    pointers: int,
    mask: int | None,
) -> Callable[..., Any]:
    def access(*args: Any, **kwargs: Any) -> Any:
        addresses = args[pointers].data
        active = np.True_ if mask is None else args[mask].data
        if addresses.shape != active.shape:
            addresses, active = np.broadcast_arrays(addresses, active)
        addresses = addresses[active.astype(bool, copy=False)]
        guards.check_access(verb, addresses)
        if verb == "wrote" and addresses.size:
            watcher.stored(int(addresses[0]))
        return method(*args, **kwargs)

    return access
