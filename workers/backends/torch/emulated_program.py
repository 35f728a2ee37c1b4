"""A torch function that launches kernels of its own on the emulated GPU, with CPU tensors."""

import re
import struct
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from workers import ptx
from workers.backends.base import Arrays, BuildRequest, ImageCopy, Region
from workers.backends.cuda.emulated_gpu import EmulatedGpu
from workers.backends.cuda.stand_in_runtime import StandInRuntime
from workers.backends.torch.emulated_cuda import EmulatedCuda
from workers.backends.torch.extensions import building_with, builds_cuda_extension
from workers.backends.torch.guards import GuardedAllocator
from workers.backends.torch.tensor_tracker import TensorTracker
from workers.backends.torch.watched_program import WatchedProgram
from workers.model.dtypes import Array
from workers.model.result import Skipped
from workers.system.tracebacks import own_line

DEFINES_OPS = re.compile(rb"torch\.library|custom_op|triton_op")
NEEDS_REAL_CUDA = re.compile(
    r"Could not run '\S+' with arguments from the '(CPU|CUDA)' backend|Torch not compiled with CUDA"
    r"|PyTorch is not linked with support for cuda|Cannot get CUDA generator|No CUDA GPUs are"
    r"|Found no NVIDIA driver|Tried to instantiate dummy base class|Cannot initialize CUDA"
)
"""Torch's words for a use of CUDA that has no stand-in. The exception's type does not tell."""


class EmulatedTorchProgram(WatchedProgram):
    # An extension is loaded once in a process, and with its memory it outlives the first build.
    _runtime: StandInRuntime
    _tracker = TensorTracker()

    def __init__(self, request: BuildRequest) -> None:
        self.emulated = EmulatedGpu(request)
        self.emulated.tensors = lambda: self.memory_with({})
        self._cuda = EmulatedCuda(request.device, self.emulated.architecture)
        self._has_extension = builds_cuda_extension(request.kernel)
        has_ops = any(map(DEFINES_OPS.search, request.kernel.files.values()))
        self._is_tracked = self._has_extension or has_ops  # Tracking slows every op.
        if not hasattr(self, "_runtime"):
            EmulatedTorchProgram._runtime = StandInRuntime(self.emulated)
        # Importing the kernel may already launch, as a warm-up does.
        self.guards = GuardedAllocator(torch.device("cpu"), 0)
        with (
            self.emulated.calling(self.poison),
            self.standing_in(),
            _skipping_real_cuda(),
            self._cuda.shown(),
        ):
            super().__init__(request)
        # The engine checks every access, so inputs need not be misaligned to touch a guard page.
        self.copies = True

    def copy_image(self, array: Array, region: Region) -> ImageCopy:
        return ImageCopy(self.to_device(array), lambda: region.image)

    def memory_with(self, named: Mapping[str, Any]) -> list[ptx.Allocation]:
        """What a kernel may touch, if it is given these storages."""
        made = (("", storage) for storage in self._tracker.seen)
        return self.guards.allocations([*made, *reversed(list(named.items()))])

    @contextmanager
    def standing_in(self) -> Iterator[None]:
        """Takes the place of whatever would build for a card, or launch on one."""
        with ExitStack() as stack:
            if self._has_extension:
                self._runtime.gpu, self._runtime.on_launch = self.emulated, self._report_launch
                stack.enter_context(building_with(self._load_extension))
            if self._is_tracked:
                self._tracker.poison = self.poison
                stack.enter_context(self._tracker)
            yield

    @contextmanager
    def launching(self) -> Iterator[None]:
        with (
            self.emulated.calling(self.poison),
            self.standing_in(),
            super().launching(),
            _skipping_real_cuda(),
            self._cuda.shown(),
        ):
            yield

    def _load_extension(self, given: Mapping[str, Any]) -> Any:
        from workers.backends.torch import emulated_extension  # It imports setuptools.

        with self.emulated.engine():
            library = emulated_extension.build(given, self.emulated.architecture)
        self.build_dir = str(library.parent)
        return emulated_extension.load(library, given["is_python_module"], self._runtime)

    def _report_launch(self, parameters: list[bytes]) -> None:
        """Any eight bytes of a parameter may be a pointer, since it may be a struct."""
        if not hasattr(self, "watcher"):  # The kernel is being imported.
            return
        words = [w for p in parameters for (w,) in struct.iter_unpack("Q", p[: len(p) // 8 * 8])]
        self.watcher.launched(
            storage
            for storage in (*self._tracker.seen, *self.guards.storages())
            if any(0 <= word - storage.data_ptr() < storage.nbytes() for word in words)
        )

    def _enter_node(self, *_: Any) -> None:
        super()._enter_node()
        self._cuda.mode.__enter__()

    def _leave_node(self, gradients: Arrays, others: Arrays) -> None:
        self._cuda.mode.__exit__(None, None, None)
        super()._leave_node(gradients, others)


@contextmanager
def _skipping_real_cuda() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if found := NEEDS_REAL_CUDA.search(str(error)):
            where = f" at {line}" if (line := own_line(error)) else ""
            raise Skipped(f"its use of CUDA{where} is not emulated: {found[0]}") from None
        raise
