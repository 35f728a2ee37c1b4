"""Build, launch and judge compute kernels. This is the Python API; see docs/python.md."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from workers.ops.op import Domain as Domain
    from workers.ops.user import op as op

# Each is imported when it is first used, so that the command starts quickly.
_HOMES = {
    "Domain": "workers.ops.op",
    "op": "workers.ops.user",
}
__all__ = ["Domain", "op"]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'orchestrator' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
