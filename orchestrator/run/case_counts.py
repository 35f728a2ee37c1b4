"""Remembers how many cases each build has, so that the driver plans only those that it looks into.

Planning all of `full` takes many seconds, and a job needs nothing but indices.
"""

import hashlib
from contextlib import suppress
from pathlib import Path
from typing import Any

from msgspec import msgpack
from msgspec.structs import replace

from orchestrator.errors import OrchestrateError
from orchestrator.run.installation import installation
from workers.backends import BUILT_IN
from workers.cases.matrix import Matrix
from workers.model.case import Effort, Variant
from workers.model.kernel import Kernel
from workers.model.result import MachineError
from workers.ops import op_of, op_of_build
from workers.system.files import cache_dir


class CountedMatrix(Matrix):
    """A matrix whose length is known. It is planned when anything else is asked of it."""

    def __init__(self, kernel: Kernel, variant: Variant, effort: Effort, count: int) -> None:
        self.kernel, self.variant, self.op = kernel, variant, op_of_build(op_of(kernel), variant)
        self._unplanned: Effort | None = effort
        self._count = count

    def __len__(self) -> int:
        return self._count

    def __getattr__(self, name: str) -> Any:
        if not (effort := vars(self).get("_unplanned")):
            raise AttributeError(name)
        self._unplanned = None
        super().__init__(self.kernel, self.variant, effort)
        if super().__len__() != self._count:
            raise OrchestrateError(f"the cache miscounts cases: delete {cache_dir() / 'counts'}")
        return getattr(self, name)


def matrix_of(kernel: Kernel, variant: Variant, effort: Effort) -> Matrix:
    if not (path := _record_of(kernel, variant, effort)):
        return Matrix(kernel, variant, effort)
    with suppress(OSError, ValueError):
        if (text := path.read_text()).endswith("\n"):  # Or else it was cut short.
            return CountedMatrix(kernel, variant, effort, int(text))
    matrix = Matrix(kernel, variant, effort)
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{len(matrix)}\n")
    return matrix


def _record_of(kernel: Kernel, variant: Variant, effort: Effort) -> Path | None:
    """None if the cases depend on a user's code, which may read anything."""
    if ":" in kernel.op or kernel.backend not in BUILT_IN:
        return None
    try:
        about = replace(kernel, root=""), variant, effort, installation()
        digest = hashlib.sha256(msgpack.encode(about, order="deterministic"))
        return cache_dir() / "counts" / digest.hexdigest()[:32]
    except (MachineError, TypeError):
        return None
