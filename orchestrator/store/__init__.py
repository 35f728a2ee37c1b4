"""Where runs are kept: one SQLite file each, written by its driver alone."""

from orchestrator.store.folder import Store
from orchestrator.store.reading import StoredRun
from orchestrator.store.writing import RunWriter

__all__ = ["RunWriter", "Store", "StoredRun"]
