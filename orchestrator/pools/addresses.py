"""Parses Ray addresses, and builds the environment that keeps a private Ray on loopback."""

import ipaddress
import os
import secrets
import socket
import tempfile
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

from orchestrator.errors import UsageError

DEFAULT_PORT = 6379
CONNECT_SECONDS = 8.0
SOCKET_FOLDER_BYTES = 36
"""Ray adds up to 70 bytes to its folder's path, and a socket's path may have 107."""

_ALWAYS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled://",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # Nodes have this package already.
    "OPENBLAS_NUM_THREADS": "1",
}
_LOOPBACK_ONLY = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


def ray_environment(address: str | None) -> dict[str, str]:
    """The relay's environment. Raises `UsageError` if the address is malformed."""
    environment = dict(os.environ) | _ALWAYS
    if paths := environment.get("PYTHONPATH"):  # Ray is started from another folder.
        absolute = (str(Path(path).absolute()) for path in paths.split(os.pathsep))
        environment["PYTHONPATH"] = os.pathsep.join(absolute)
    if address is None:
        environment.pop("RAY_ADDRESS", None)
        # With it, Ray would hide the cards from every worker.
        environment.pop("RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO", None)
        token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        # Ray lowers its workers' priority, and any other busy process would then starve them.
        environment.setdefault("RAY_worker_niceness", "0")
        return environment | _LOOPBACK_ONLY | token
    head = endpoint(address)
    return environment | (_LOOPBACK_ONLY if head and _is_loopback(head[0]) else {})


def endpoint(address: str) -> tuple[str, int] | None:
    """The head's host and port. None for `auto`, when only Ray can find them."""
    if address == "auto":
        folder = os.environ.get("RAY_TMPDIR") or os.environ.get("TMPDIR") or "/tmp"
        try:
            address = Path(folder, "ray", "ray_current_cluster").read_text().strip()
        except OSError:
            return None
    if address.startswith("ray://"):
        raise UsageError(
            f"`{address}` is a Ray Client address, which is not supported: run on a node of the "
            f"cluster with the head's HOST:{DEFAULT_PORT}, or submit the run as a Ray job"
        )
    with suppress(ValueError):
        parts = urlsplit(f"//{address}")
        if parts.hostname and parts.port:
            return parts.hostname, parts.port
    raise UsageError(
        f"`{address}` is not the address of a Ray cluster: write the head's HOST:PORT, such as "
        f"head.example.com:{DEFAULT_PORT}, or `auto` on one of its nodes"
    )


def why_unreachable(address: str) -> str | None:
    """Why a connection to the head fails, or None. Ray itself would retry for minutes."""
    try:
        if head := endpoint(address):
            socket.create_connection(head, CONNECT_SECONDS).close()
    except (OSError, UnicodeError) as error:
        return getattr(error, "strerror", None) or str(error)
    return None


def make_socket_folder() -> str:
    """A new private folder with a path short enough for Ray's sockets, however long TMPDIR is."""
    choices = [os.environ.get("RAY_TMPDIR"), tempfile.gettempdir(), "/tmp", "/var/tmp", "/dev/shm"]
    for parent in filter(None, choices):
        with suppress(OSError):
            folder = Path(tempfile.mkdtemp(prefix="ray-", dir=parent)).absolute()
            if str(folder).isascii() and len(str(folder)) <= SOCKET_FOLDER_BYTES:
                return str(folder)
            folder.rmdir()
    raise OSError("no temporary folder has a path short enough for sockets: set RAY_TMPDIR to one")


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
