"""Replaces a file that a user keeps, so that a full disk or a kill leaves the old one whole."""

import errno
import os
import shutil
from contextlib import suppress
from pathlib import Path

NEVER_OVERWRITTEN = (".toml", ".c", ".cpp", ".cu", ".cl", ".h", ".py", ".sqlite")
"""Protects against `run --html suite.toml`, where the flag's own value was forgotten."""

_CANNOT_RENAME = (errno.EACCES, errno.EPERM, errno.EROFS, errno.EBUSY)
"""The file is in a folder that is closed to us, or is itself mounted, as into a container."""


def replace_file(path: Path, content: bytes) -> None:
    """Keeps a link and the file's permissions. Raises `OSError`."""
    if path.exists() and not path.is_file():  # A pipe or a device.
        path.write_bytes(content)
        return
    path = path.resolve()
    draft = path.with_name(f".orchestrate-{os.urandom(6).hex()}")
    try:
        with draft.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        with suppress(FileNotFoundError):
            shutil.copymode(path, draft)
        draft.replace(path)
    except OSError as error:
        if error.errno not in _CANNOT_RENAME:
            raise
        path.write_bytes(content)
    finally:
        with suppress(OSError):
            draft.unlink()
