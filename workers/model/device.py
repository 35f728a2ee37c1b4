"""Descriptions of hardware, as a node reports it to the driver."""

from typing import Literal

from msgspec import Struct

DeviceKind = Literal["cpu", "cuda", "opencl"]


class Device(Struct, frozen=True):
    """One CPU core or one card. Each has one worker."""

    node: str
    kind: DeviceKind
    index: int
    """Its position among the node's devices of this kind."""
    model: str
    memory: int
    """Bytes that one case may use."""
    features: frozenset[str] = frozenset()
    """What a kernel's `requires` can name, such as `avx512f`, `sm_90` or `cl_khr_fp64`."""

    @property
    def name(self) -> str:
        return f"{self.kind}:{self.index}"


class NodeReport(Struct, frozen=True):
    node: str
    version: str
    """Of this package."""
    devices: tuple[Device, ...]
    missing: dict[str, str] = {}
    """For each back end that cannot work here, what to install."""
    broken: dict[str, str] = {}
    """For each back end that is installed but fails its self-test, what happened."""
    versions: dict[str, str] = {}
    """Of Python, the compilers and the libraries."""


def memory_text(size: int) -> str:
    return f"{size / 2**30:,.1f} GiB" if size >= 2**30 else f"{size / 2**20:,.0f} MiB"
