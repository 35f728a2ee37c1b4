"""Standard streams that cannot stop a run: it goes on to its store and its report files."""

import io
import os
import select
import sys
from collections.abc import Callable
from typing import Any, TextIO


class _Descriptor(io.FileIO):
    """After a write has failed, drops all output. A reader that left is still an exception."""

    error: OSError | None = None

    def write(self, data: Any) -> int:
        try:
            while not self.error:
                if (written := super().write(data)) is not None:
                    return written
                select.select([], [self], [])  # Someone has made the descriptor non-blocking.
        except BrokenPipeError:
            raise
        except OSError as error:
            self.error = error
        return len(data)


def guard_streams() -> Callable[[], OSError | None]:
    """Replaces standard output and error. Returns a function that tells if output was lost."""
    # A closed one's number would go to the next file that is opened, such as the store.
    while (spare := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(spare, True)
    os.close(spare)
    output = _Descriptor(1, "w", closefd=False)
    sys.stdout = _text(output, sys.stdout)
    sys.stderr = _text(_Descriptor(2, "w", closefd=False), sys.stderr)
    return lambda: output.error


def _text(raw: _Descriptor, old: TextIO | None) -> TextIO:
    by_line = old is None or bool(old.line_buffering) or getattr(old, "write_through", False)
    encoding = old.encoding if old else None
    # Not every terminal takes UTF-8.
    return io.TextIOWrapper(
        io.BufferedWriter(raw), encoding, "backslashreplace", line_buffering=by_line
    )
