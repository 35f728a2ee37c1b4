"""The environment variables that kernels and compilers get."""

import os

from workers.devices import Device

SECRET_PREFIXES = ("RAY_AUTH_", "RAY_REDIS_PASSWORD", "RAY_JOB_HEADERS")
VISIBLE_GPUS = "CUDA_VISIBLE_DEVICES"


def without_secrets() -> dict[str, str]:
    """Ours, less what admits to the cluster: a kernel's output ends up in reports."""
    return {name: text for name, text in os.environ.items() if not name.startswith(SECRET_PREFIXES)}


def visible_gpus(device: Device) -> dict[str, str]:
    """A GPU's worker sees that GPU alone, and a CPU's sees none."""
    if device.kind == "cpu":
        return {VISIBLE_GPUS: ""}
    if device.kind != "cuda":
        return {}  # Hiding cards would renumber the OpenCL devices.
    visible = [name.strip() for name in os.environ.get(VISIBLE_GPUS, "").split(",") if name.strip()]
    if len(visible) == 1:  # Ray has chosen already.
        return {}
    return {VISIBLE_GPUS: visible[device.index] if visible else str(device.index)}
