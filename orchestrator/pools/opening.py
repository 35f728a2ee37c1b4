"""Opens the pool that `--address` and `--no-ray` ask for."""

import os
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from importlib.util import find_spec

from orchestrator.errors import UsageError
from orchestrator.pools.base import Pool
from workers.sandbox.spawning import early_server


@contextmanager
def open_pool(
    address: str | None = None, no_ray: bool = False, warm: bool = False, head_start: bool = False
) -> Iterator[Pool]:
    """Opens a pool. Call it early: it warms up while suites load. Ray waits for `start`.

    With `head_start` and no address, work begins while Ray starts, which would disturb a timing.
    """
    head_start &= not (address or os.environ.get("RAY_ADDRESS"))
    server = early_server() if no_ray or warm or head_start else nullcontext()
    with server, closing(_make_pool(address, no_ray, warm, head_start)) as pool:
        yield pool


def _make_pool(address: str | None, no_ray: bool, warm: bool, head_start: bool) -> Pool:
    if warm:
        if address:
            raise UsageError("--watch uses this machine's workers: leave out --address")
        from orchestrator.pools.warm import WarmPool

        return WarmPool()
    if no_ray:
        if address:
            raise UsageError("--address names a Ray cluster, and --no-ray rules Ray out: drop one")
        from orchestrator.pools.local import LocalPool

        return LocalPool()
    if find_spec("ray") is None:
        raise UsageError("Ray is not installed: `pip install ray`, or run with --no-ray")
    if head_start:
        from orchestrator.pools.head_start import HeadStartPool

        return HeadStartPool()
    from orchestrator.pools.relay import RelayPool

    address = (address or os.environ.get("RAY_ADDRESS") or "local").strip()
    return RelayPool(None if address == "local" else address)
