"""Everything that touches a tensor or a device. Private: the public API is `orchestrator`."""

__version__ = "0.1.0"
