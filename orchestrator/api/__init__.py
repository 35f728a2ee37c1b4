"""The Python API, which `orchestrator` exports."""
