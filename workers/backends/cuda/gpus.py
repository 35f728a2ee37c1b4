"""The CUDA GPUs as devices, for every back end that runs on them, and what they need installed."""

import os

from workers.backends.cuda import libcuda
from workers.model.device import Device, DeviceKind, pci_card
from workers.system.environment import VISIBLE_GPUS

ARCHITECTURES = (50, 52, 53, 60, 61, 62, 70, 72, 75, 80, 86, 87, 89, 90, 100, 103, 110, 120, 121)
GPU = DeviceKind(
    "cuda",
    "no CUDA GPU was found: it needs an NVIDIA card and its driver",
    resource="GPU",
    shares_cores=False,
    selector=VISIBLE_GPUS,
    listed_features=("sm_",),
    features=frozenset({"cuda", "sm_90a", *(f"sm_{number}" for number in ARCHITECTURES)}),
    other_features=r"sm_(88|1\d\da?)",
)


def may_have_gpus() -> bool:
    """Whether `find_gpus` is worth a process. With no driver, this costs one failed `dlopen`."""
    return os.environ.get(VISIBLE_GPUS) != "" and libcuda.library() is not None


def find_gpus(node: str) -> list[Device]:
    """Call it in a process that is thrown away. Raises `libcuda.DriverError`."""
    devices = []
    for index, gpu in enumerate(libcuda.list_gpus()):
        card = pci_card(*gpu.pci_bus) if gpu.pci_bus else f"{GPU.name}:{index}"
        about = gpu.model, gpu.memory, features(gpu.architecture)
        devices.append(Device(node, GPU.name, index, *about, card=card))
    return devices


def features(own: int) -> frozenset[str]:
    """What `requires` can name: `cuda`, each `sm_XX` up to its own, and its own `sm_XXa`."""
    implied = {f"sm_{number}" for number in (*ARCHITECTURES, own) if number <= own}
    return frozenset({"cuda"} | implied | ({f"sm_{own}a"} if own >= 90 else set()))


def build_mismatch(library: str, built_for: int | None, install: str) -> str | None:
    """Why this driver cannot run a library that is built for that major version of CUDA, or none.

    `install` says how to get a build that it can run, with `{}` for the version.
    """
    runs, usable = libcuda.major_version(), libcuda.usable_major()
    if not runs or (built_for and built_for <= runs):
        return None
    remedy = install.format(usable) if usable else "update the driver"
    if built_for is None:
        return f"the installed {library} is not built for CUDA: {remedy}"
    return f"the GPU's driver runs CUDA {runs}, and {library} is built for {built_for}: {remedy}"
