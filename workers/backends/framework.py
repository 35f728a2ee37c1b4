"""What the back ends of array frameworks share: installation, entries, seeds and compile time."""

import hashlib
import inspect
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from workers.backends.arguments import RANDOM_ARGS
from workers.backends.base import (
    BUILD_KEYS,
    GRID_KEYS,
    ArrayProgram,
    Arrays,
    Backend,
    BuildRequest,
    Launches,
    Timer,
    wall_timer,
)
from workers.backends.cuda.context import PrimaryContext
from workers.backends.cuda.gpus import GPU, build_mismatch
from workers.backends.cuda.timer import CudaTimer
from workers.backends.python import Entry, load_entries
from workers.model.device import Device
from workers.model.dtypes import Array
from workers.model.kernel import Step
from workers.model.result import Skipped
from workers.model.watchdog import CompileClock

ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")


class Framework(Backend):
    convention = "array"
    packages: tuple[str, ...]
    """The top-level modules that it needs. The extra that installs them has the back end's name."""
    gpu_install = ""
    """How to get its build for a major version of CUDA, which takes the place of `{}`."""

    def missing(self) -> str | None:
        absent = [package for package in self.packages if find_spec(package) is None]
        if not absent:
            return None
        return f"pip install '.[{self.name}]' in a checkout, for {' and '.join(absent)}"

    def cuda_major(self) -> int | None:
        """The major version of CUDA that it is built for. Imports nothing, which takes seconds."""
        return None

    def cannot_use(self, kind: str) -> str | None:
        if kind != GPU.name:
            return None
        return build_mismatch(self.packages[0], self.cuda_major(), self.gpu_install)

    def unused_keys(self) -> tuple[str, ...]:
        return (*GRID_KEYS, *BUILD_KEYS)

    def environment(self, device: Device) -> dict[str, str]:
        return dict(ONE_THREAD)


def version_in(package: str, file: str, name: str) -> int | None:
    """The major version that a file of a package assigns to `name`, if it is a version."""
    spec = find_spec(package)
    with suppress(OSError):
        text = Path(spec.origin).parent.joinpath(file).read_text() if spec and spec.origin else ""
        if found := re.search(rf"^{name}\b.*= ['\"](\d+)", text, re.MULTILINE):
            return int(found[1])
    return None


class FrameworkProgram(ArrayProgram):
    def __init__(self, request: BuildRequest) -> None:
        self.request = request
        self.clock = CompileClock(request.watch)
        self.launches = Launches()
        self.timing = False
        self.gpu = PrimaryContext(request.device.index) if request.device.kind == GPU.name else None
        on_cpu = request.device.apparent_kind == "cpu"
        self.entries = load_entries(request.kernel, self.prepared, on_cpu)
        self.parameters = {
            direction: _parameter_names(entry) for direction, entry in self.entries.items()
        }

    def prepared(self, entry: Entry) -> Entry:
        """What to call in place of the user's function, in this build's mode."""
        return entry

    @contextmanager
    def waiting_for_gpu(self) -> Iterator[None]:
        """Surrounds a call. A broken context outranks what the framework raised because of it."""
        try:
            yield
        except Exception:
            if self.gpu:
                self.gpu.synchronize()
            raise
        if self.gpu and not self.timing:
            self.gpu.synchronize()

    def poison_free_memory(self, sizes: Sequence[int]) -> None:
        """A GPU's allocator hands out what was just freed, such as the last right answer."""
        import numpy as np

        if self.gpu and self.copies:
            with self.waiting_for_gpu():
                held = [self.to_device(np.full(size, self.poison, np.uint8)) for size in sizes]
            del held

    def stream(self) -> int | None:
        """The CUDA stream that the entry's work goes to, if the framework tells."""
        return None

    def timer(self, launch: Callable[[], object]) -> Timer:
        def timed_launch() -> None:
            self.timing = True
            try:
                launch()
            finally:
                self.timing = False

        if self.gpu:
            return CudaTimer(self.gpu, timed_launch, self.stream())
        return wall_timer(timed_launch)

    def split_seed(
        self, direction: Step, keywords: Mapping[str, Any]
    ) -> tuple[tuple[int, int] | None, dict[str, Any]]:
        """A sampler's seed and offset, and the keywords that its entry gets.

        A library's own sampler has no parameters for the two: it reads the library's generator.
        """
        if self.request.op.distribution is None or "seed" not in keywords:
            return None, dict(keywords)
        unwanted = set(RANDOM_ARGS) - self.parameters[direction]
        kept = {name: value for name, value in keywords.items() if name not in unwanted}
        return (keywords["seed"], keywords["offset"]), kept

    def launch_facts(self, direction: Step, keywords: dict[str, Any]) -> dict[str, Any]:
        position, keywords = self.split_seed(direction, keywords)
        return {"keywords": keywords, "framework_seed": position and mixed_seed(*position)}

    def checked_call(
        self, direction: Step, arrays: Arrays, keywords: dict[str, Any], kind: type, name: str
    ) -> Arrays:
        """Calls an entry, and checks that each output is a `kind`, which messages call `name`."""
        outputs = as_tuple(self.entries[direction](*arrays, **keywords))
        for output in outputs:
            require_array(output, kind, name)
        return outputs

    def writable(self, leaves: Arrays) -> Arrays:
        """Clones autograd's leaves for a kernel that writes to them, which autograd refuses."""
        memory = self.request.kernel.memory
        return [leaf.clone() for leaf in leaves] if memory.inplace or memory.clobbers else leaves

    def may_lack(self, dtype: str) -> bool:
        """Whether an op with no kernel for `dtype` is a skip, and not the entry's own mistake.

        It must be a dtype that the suite chose, and not float32, which every op on floats has.
        """
        dtypes, tensors = self.request.variant.dtypes, self.request.op.parsed.tensors
        return dtype != "float32" and dtype in {dtypes[t.name] for t in tensors if t.dtype is None}

    @property
    def needs_gradient(self) -> bool:
        """Whether the suite asks for the backward. If not, a missing gradient is only a skip."""
        return "backward" in (self.request.kernel.axes.directions or ())

    def no_gradient(self, why: str) -> Exception:
        return (RuntimeError if self.needs_gradient else Skipped)(
            f"it has no `backward`, and {why}"
        )

    @contextmanager
    def differentiating(self, no_derivative: re.Pattern[str]) -> Iterator[None]:
        """Turns a missing derivative into a skip. Frameworks report it only in a message's text."""
        try:
            yield
        except Exception as error:
            if self.needs_gradient or not (found := no_derivative.search(str(error))):
                raise
            raise self.no_gradient(f"autodiff has no rule for it: {found[0]}") from None


def _parameter_names(entry: Entry) -> frozenset[str]:
    try:
        return frozenset(inspect.signature(entry).parameters)
    except (TypeError, ValueError):  # A function written in C has no signature.
        return frozenset()


@contextmanager
def swapped(owner: Any, **attributes: Any) -> Iterator[None]:
    """Replaces attributes of a library's object for the duration of the block."""
    before = {name: getattr(owner, name) for name in attributes}
    for name, value in attributes.items():
        setattr(owner, name, value)
    try:
        yield
    finally:
        for name, value in before.items():
            setattr(owner, name, value)


@contextmanager
def opening_gpu(framework: str) -> Iterator[None]:
    """Surrounds a first use of the GPU, whose seconds belong to the build. No kernel has run yet,
    so a failure is the installation's, such as a build without this GPU's architecture.
    """
    try:
        yield
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise Skipped(f"{framework} cannot use this GPU: {reason}") from None


def mixed_seed(seed: int, offset: int) -> int:
    """A 64-bit seed for a generator that cannot skip ahead, in which every bit of both counts."""
    return int.from_bytes(hashlib.sha256(f"{seed} {offset}".encode()).digest()[:8])


def as_tuple(returned: Any) -> tuple[Any, ...]:
    """An entry's outputs, whether it returned one array or a sequence of them."""
    return tuple(returned) if isinstance(returned, tuple | list) else (returned,)


def require_array(value: Any, array_type: type, wanted: str) -> None:
    if not isinstance(value, array_type):
        kind = f"{type(value).__module__}.{type(value).__qualname__}".removeprefix("builtins.")
        raise TypeError(f"the entry returned a {kind}, not a {wanted}")


def flatten_view(array: Array) -> tuple[Array, tuple[int, ...]]:
    """The memory from a view's first element to its last, as integers, and its strides in it.

    Frameworks take neither negative strides nor the NumPy types of bfloat16 and float8.
    """
    from numpy.lib.stride_tricks import as_strided

    if any(stride < 0 for stride in array.strides):
        array = array.copy()
    strides = tuple(stride // array.itemsize for stride in array.strides)
    last = sum((size - 1) * stride for size, stride in zip(array.shape, strides, strict=True))
    span = last + 1 if array.size else 0
    return as_strided(array.view(f"i{array.itemsize}"), (span,), (array.itemsize,)), strides
