"""Tells a device that is full from a kernel that asks for far too much memory.

The frameworks say that an allocation failed, and how large it was, only in a message's text.
"""

import re

from workers.model.device import memory_text
from workers.system.tracebacks import error_text

ALLOWANCE = 2**32
"""What a launch may ask for whatever its size, since libraries take workspaces."""
FACTOR = 64
"""It may also ask for this multiple of its tensors. Attention's scores and im2col are large."""

_REFUSED = re.compile(
    r"out of memory|can't allocate memory|Unable to allocate \d|_STATUS_ALLOC_FAILED", re.IGNORECASE
)
_SIZE = r"(\d+(?:\.\d+)?) ?(?:([KMGTPE])i?B|bytes)"
_ASKED = re.compile(rf"allocat(?:e|ing) (?:more than )?{_SIZE}")
_HELD = re.compile(rf"{_SIZE} is allocated by")


def lack_of_memory(error: BaseException, tensor_bytes: int) -> str | None:
    """The reason to skip the case, if `error` is a failed allocation of a reasonable size."""
    text = error_text(error)
    if not _REFUSED.search(text):
        return None
    asked, held = (_bytes(pattern.search(text)) for pattern in (_ASKED, _HELD))
    if asked + held > ALLOWANCE + FACTOR * tensor_bytes:
        return None
    wanted = f" for {memory_text(asked)} more" if asked else ""
    return f"the device has too little free memory{wanted}"


def _bytes(size: re.Match[str] | None) -> int:
    return int(float(size[1]) * 2 ** (10 * " KMGTPE".index(size[2] or " "))) if size else 0
