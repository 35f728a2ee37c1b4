"""Descriptions of hardware, as a node reports it to the driver."""

from msgspec import Struct

from workers.model.cpu_features import CPU_FEATURES


class DeviceKind(Struct, frozen=True):
    """What is particular to one kind of device. The back end that brings the kind declares it."""

    name: str
    advice: str = ""
    """Shown when a run has no such device: how to get one."""
    resource: str | None = None
    """The Ray resource of which each device holds one: `CPU`, `GPU` or a custom name."""
    shares_cores: bool = True
    """Whether it may compute on its node's cores, so that other work there disturbs a timing."""
    selector: str | None = None
    """The environment variable that lists the devices of this kind that a process may see."""
    listed_features: tuple[str, ...] = ("",)
    """Prefixes of the features that `orchestrate devices` prints. `--json` has them all."""
    features: frozenset[str] = frozenset()
    """What such devices can have, in lower case. If empty, `requires` may name anything."""
    other_features: str = ""
    """A regular expression for further ones, such as a vendor's own."""


CPU = DeviceKind(
    "cpu",
    "no node offers a CPU core",
    resource="CPU",
    listed_features=("avx", "amx", "fma", "f16c", "neon", "asimd", "sve"),
    features=CPU_FEATURES,
)


class Device(Struct, frozen=True):
    """One CPU core or one card. Each has one worker."""

    node: str
    kind: str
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
    """A node's devices, and the state of the back ends on it."""

    node: str
    version: str
    """The version of this package on the node."""
    devices: tuple[Device, ...]
    missing: dict[str, str] = {}
    """For each back end that cannot work here, what to install."""
    broken: dict[str, str] = {}
    """For each back end that is installed but fails its self-test, what happened."""
    versions: dict[str, str] = {}
    """The versions of Python, the compilers and the libraries."""


def memory_text(size: int) -> str:
    return f"{size / 2**30:,.1f} GiB" if size >= 2**30 else f"{size / 2**20:,.0f} MiB"
