"""A GPU's primary context, which our launches, the CUDA runtime and every framework share.

It goes through the driver library alone, since a framework's kernels need no `cuda` extra.
"""

import ctypes

from workers.backends.cuda import libcuda
from workers.backends.device import launch_error
from workers.model.result import DeviceAsserted, DeviceLost, Failure, Skipped

OUT_OF_MEMORY, ASSERT = 2, 710


class PrimaryContext:
    def __init__(self, index: int) -> None:
        """Makes it current. `index` is the GPU's number on its node."""
        libcuda.call("cuInit", 0)
        # A worker is shown its own GPU alone, which makes that one number 0.
        is_alone = libcuda.integer("cuDeviceGetCount") == 1
        self.gpu = libcuda.integer("cuDeviceGet", 0 if is_alone else index)
        self._handle = ctypes.c_void_p()
        libcuda.call("cuDevicePrimaryCtxRetain", ctypes.byref(self._handle), self.gpu)
        libcuda.call("cuCtxSetCurrent", self._handle)

    def synchronize(self) -> None:
        """Waits for every stream. Raises `DeviceLost` after a sticky error, which fails every
        later call on the context.
        """
        libcuda.library().cuCtxSetCurrent(self._handle)
        if status := libcuda.library().cuCtxSynchronize():
            name, text = libcuda.describe_status(status)
            failure = Failure("launch", name, f"the GPU stopped the kernel with {name} ({text})")
            raise (DeviceAsserted if status == ASSERT else DeviceLost)(failure)

    def call(self, function: str, *arguments: object) -> None:
        if status := getattr(libcuda.library(), function)(*arguments):
            raise self.error(function, status)

    def error(self, function: str, status: int) -> Exception:
        """What ends the case after a failed call. Trying the context is surer than a list of the
        errors that break it.
        """
        self.synchronize()
        if status == OUT_OF_MEMORY:
            return Skipped("the GPU has too little free memory")
        name, text = libcuda.describe_status(status)
        return launch_error(name, f"{function} failed with {name} ({text})")
