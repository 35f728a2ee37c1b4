"""The back ends by name. Each is imported only when named, and is light until it builds."""

from functools import cache
from importlib import import_module
from typing import cast

from workers.backends.base import Backend

ENTRY_POINT_GROUP = "orchestrate.backends"
BUILT_IN = ("c", "python", "opencl", "cuda", "triton", "torch", "jax", "paddle", "tvm")


def backend_names() -> list[str]:
    from importlib.metadata import entry_points

    return [*BUILT_IN, *sorted(entry_points(group=ENTRY_POINT_GROUP).names - set(BUILT_IN))]


@cache
def find_backend(name: str) -> Backend:
    """Raises `KeyError`."""
    if name in BUILT_IN:
        return cast(Backend, import_module(f"{__name__}.{name}").BACKEND)
    from importlib.metadata import entry_points

    return cast(Backend, entry_points(group=ENTRY_POINT_GROUP)[name].load())
