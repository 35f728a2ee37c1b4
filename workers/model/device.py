"""Descriptions of hardware, as a node reports it to the driver."""

from msgspec import Struct
from msgspec.structs import replace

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
    listed_features=(
        "avx",
        "amx",
        "fma",
        "f16c",
        "neon",
        "asimd",
        "sve",
        "i8mm",
        "bf16",
        "rvv",
        "zv",
    ),
    features=CPU_FEATURES,
)


class Emulator(Struct, frozen=True):
    """A device that a CPU core stands in for. The back end that can do so declares it."""

    name: str
    """As `--emulate` has it."""
    kind: str
    """The kind of device that it stands in for."""
    model: str
    """Begins with `emulated`."""
    features: frozenset[str] = frozenset()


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
    card: str = ""
    """Names the GPU on its node, if it is one. Devices of two kinds may be the same card."""
    host_memory: int = 0
    """Bytes of the node's memory that one case may use, if that is not `memory`."""
    flushes: frozenset[str] = frozenset()
    """The dtypes whose subnormals it may flush to zero, whatever the kernel."""
    emulator: Emulator | None = None
    """Set while a core stands in for another device, whose model and features it then has."""

    def emulating(self, emulator: Emulator | None) -> "Device":
        if emulator is None:
            return self
        return replace(self, model=emulator.model, features=emulator.features, emulator=emulator)

    @property
    def apparent_kind(self) -> str:
        """The kind of device that a kernel finds itself on."""
        return self.emulator.kind if self.emulator else self.kind

    @property
    def host_share(self) -> int:
        return self.host_memory or self.memory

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
    unusable: dict[str, dict[str, str]] = {}
    """By back end and kind: why a back end that works cannot use the node's devices of a kind."""
    card_fault: str | None = None
    """Why the node's GPUs cannot be listed, though their driver is installed."""

    def cannot_use(self, backend: str, kind: str) -> str | None:
        return self.unusable.get(backend, {}).get(kind)


def pci_card(domain: int, bus: int) -> str:
    """The `Device.card` of the GPU at that PCI address."""
    return f"{domain:04x}:{bus:02x}"


def memory_text(size: int) -> str:
    return f"{size / 2**30:,.1f} GiB" if size >= 2**30 else f"{size / 2**20:,.0f} MiB"
