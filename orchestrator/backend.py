"""What a back end from another package builds on; see docs/backends.md."""

from workers.backends.base import (
    ArrayProgram,
    Backend,
    BuildRequest,
    NativeCall,
    NativeProgram,
    Number,
    Region,
)
from workers.backends.build.cache import build_error
from workers.backends.python import load_entries
from workers.model.device import Device, DeviceKind, Emulator
from workers.model.result import DeviceLost, Failed, Failure, MachineError, Skipped

__all__ = [
    "ArrayProgram",
    "Backend",
    "BuildRequest",
    "Device",
    "DeviceKind",
    "DeviceLost",
    "Emulator",
    "Failed",
    "Failure",
    "MachineError",
    "NativeCall",
    "NativeProgram",
    "Number",
    "Region",
    "Skipped",
    "build_error",
    "load_entries",
]
