"""Build, launch and judge compute kernels. These names are the Python API."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from orchestrator.api.building import BuiltKernel, build
    from orchestrator.api.checking import CheckFailed, check
    from orchestrator.api.results import CaseResult
    from orchestrator.api.runs import SuiteRun, run_suite
    from orchestrator.errors import OrchestrateError, UsageError
    from workers.formats.declaration import Field, Format
    from workers.ops.op import Domain
    from workers.ops.user import op

__all__ = [
    "BuiltKernel",
    "CaseResult",
    "CheckFailed",
    "Domain",
    "Field",
    "Format",
    "OrchestrateError",
    "SuiteRun",
    "UsageError",
    "build",
    "check",
    "op",
    "run_suite",
]

# Each is imported when it is first used, so that the command starts quickly.
_HOMES = {
    "orchestrator.api.building": ("BuiltKernel", "build"),
    "orchestrator.api.checking": ("CheckFailed", "check"),
    "orchestrator.api.results": ("CaseResult",),
    "orchestrator.api.runs": ("SuiteRun", "run_suite"),
    "orchestrator.errors": ("OrchestrateError", "UsageError"),
    "workers.formats.declaration": ("Field", "Format"),
    "workers.ops.op": ("Domain",),
    "workers.ops.user": ("op",),
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(module), name)
    raise AttributeError(f"module 'orchestrator' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
