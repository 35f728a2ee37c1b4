"""Confines a kernel's floating-point mode to its launches.

Otherwise the reference would share it, and agree with a kernel that flushes subnormals.
"""

import ctypes
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from workers.model.result import Failed, Failure

FENV_BYTES = 256
"""Room for any platform's `fenv_t`."""
DEFAULT_MODE = (False, True)

_LIBM = ctypes.PyDLL("libm.so.6" if sys.platform == "linux" else None)
_get_environment, _set_environment = _LIBM.fegetenv, _LIBM.fesetenv


def _observe(tiny: float = 5e-324, one: float = 1.0, nudge: float = 2.0**-60) -> tuple[bool, bool]:
    """Whether subnormals are flushed, and whether rounding is to nearest.

    Arithmetic shows this on any processor. The operands are arguments, or Python would fold them.
    """
    return tiny * one == 0.0, one + nudge == one - nudge


class KernelFpMode:
    """Applies, for each launch, the mode that loading the library set (as `-ffast-math` does)."""

    def __init__(self) -> None:
        self._ours = ctypes.create_string_buffer(FENV_BYTES)
        self._kernels = ctypes.create_string_buffer(FENV_BYTES)
        self._expected = DEFAULT_MODE

    @contextmanager
    def loading(self) -> Iterator[None]:
        _get_environment(self._ours)
        try:
            yield
        finally:
            _get_environment(self._kernels)
            self._expected = _observe()
            _set_environment(self._ours)

    def __enter__(self) -> None:
        if self._expected != DEFAULT_MODE:
            _set_environment(self._kernels)

    def __exit__(self, raised: type[BaseException] | None, *_: object) -> None:
        """Raises `Failed` if the launch left the mode changed."""
        left = _observe()
        _set_environment(self._ours)
        if left != self._expected and raised is None:
            raise mode_failure(flushed_before=self._expected[0], flushes=left[0])


def mode_failure(flushed_before: bool, flushes: bool) -> Failed:
    change = "the rounding mode changed"
    if flushes != flushed_before:
        change = f"flush-to-zero turned {'on' if flushes else 'off'}"
    message = f"the kernel left {change}, which alters its caller's arithmetic"
    return Failed(Failure("memory", "fp_mode", message))
