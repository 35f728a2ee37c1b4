"""A PTX module, and the launch of its kernels."""

import math
import operator
from collections.abc import Iterable, Sequence

from workers.ptx import limits
from workers.ptx.allocations import Allocation
from workers.ptx.errors import InvalidLaunch
from workers.ptx.executable import Executable
from workers.ptx.lines import lines_in, own_lines
from workers.ptx.parser import parse_module
from workers.ptx.syntax import Signature, signature_of
from workers.ptx.translate import translate
from workers.ptx.variables import Variables

UNLIMITED = 2**62


class Module:
    """Raises `InvalidPtx`. A kernel is translated and built when it is first needed."""

    def __init__(self, ptx: str, notes_lines: bool = False) -> None:
        self._notes_lines = notes_lines
        self._source = parse_module(ptx)
        self._variables = Variables(self._source)
        self._executables: dict[str, Executable] = {}
        self.architecture = self._source.architecture
        self.kernels: dict[str, Signature] = {
            name: signature_of(function.parameters)
            for name, function in self._source.functions.items()
            if function.is_kernel and function.text is not None
        }

    def variable(self, name: str) -> Allocation:
        """A `.global` or `.const` variable. It lasts as the module does. Raises `KeyError`."""
        variable = self._variables.declared(name)
        if variable is None or variable.space not in ("global", "const"):
            raise KeyError(name)
        return self._variables.allocation(variable)

    def prepare(self, name: str) -> None:
        """Builds a kernel ahead of its launch. Raises `Unsupported`."""
        self._executable(name)

    def lines(self, unlaunched: bool = False) -> dict[tuple[str, int], bool]:
        """With `notes_lines`, whether each source line of the prepared kernels has been reached.

        With `unlaunched`, the module's other kernels count too.
        """
        found: dict[tuple[str, int], bool] = {}
        for name in self.kernels.keys() - self._executables.keys() if unlaunched else ():
            text = self._source.functions[name].text or ""
            found |= dict.fromkeys(lines_in(text, self._source.files), False)
        for each in self._executables.values():
            for step, is_reached in zip(each.program.steps, each.reached.tolist(), strict=True):
                for place in own_lines(step.instruction, self._source.files):
                    found[place] = found.get(place) or bool(is_reached)
        return found

    def steps_reached(self) -> int:
        """Grows whenever `lines` may have changed."""
        return sum(1 + int(each.reached.sum()) for each in self._executables.values())

    def static_shared_bytes(self, name: str) -> int:
        return self._executable(name).program.static_shared_bytes

    def max_threads(self, name: str) -> int:
        """The most threads in a block that the kernel's launch bounds allow."""
        bounds = self._source.functions[name].directives.get("maxntid", (limits.MAX_THREADS,))
        return math.prod(bounds)

    def resident_blocks(self, name: str, threads: int, shared_bytes: int = 0) -> int:
        """How many blocks the emulated card holds at once: the most for a cooperative launch."""
        shared_bytes += self.static_shared_bytes(name)
        return limits.resident_blocks(self.architecture, threads, shared_bytes)

    def launch(
        self,
        name: str,
        grid: Sequence[int],
        block: Sequence[int],
        shared_bytes: int,
        parameters: bytes | Sequence[bytes],
        allocations: Iterable[Allocation | tuple[int, int, str]],
        *,
        seed: int = 0,
        max_work: int = UNLIMITED,
        cooperative: bool = False,
        max_shared_bytes: int | None = None,
    ) -> int:
        """Runs a kernel to its end, and returns how many warp instructions that took.

        `parameters` is the bytes of each, or all of them laid out as `kernels[name]` says. `seed`
        decides the order of blocks, warps and atomics. `max_shared_bytes` bounds `shared_bytes` as
        the kernel's attribute does on a card; without it only the card's size does. What the
        kernel prints goes to `sys.stdout`.

        Raises `Fault`, `InvalidLaunch`, `Unsupported`, `InvalidPtx` or `MachineError`.
        """
        executable = self._executable(name)
        grid, block = _extent(grid), _extent(block)
        limits.check_shape(self._source.functions[name], grid, block)
        static = executable.program.static_shared_bytes
        limits.check_shared(self.architecture, static, shared_bytes, max_shared_bytes)
        resident = self.resident_blocks(name, math.prod(block), shared_bytes)
        if cooperative and math.prod(grid) > resident:
            message = (
                f"a cooperative launch has {math.prod(grid):,} blocks, "
                f"and the card holds {resident:,} at once"
            )
            raise InvalidLaunch("cooperative_size", message)
        memory = [Allocation(*each) for each in allocations]
        memory += self._variables.allocations.values()
        packed = _packed(parameters, self.kernels[name])
        return executable.run(
            grid, block, shared_bytes, packed, memory, seed, max_work, resident, cooperative
        )

    def _executable(self, name: str) -> Executable:
        if name not in self._executables:
            if name not in self.kernels:
                raise InvalidLaunch("no_kernel", f"the PTX has no kernel `{name}`")
            program = translate(self._source, self._variables, name)
            self._executables[name] = Executable(program, self._notes_lines)
        return self._executables[name]


def _extent(sizes: Sequence[int]) -> limits.Extent:
    if not 1 <= len(sizes) <= 3:
        raise InvalidLaunch("dimensions", f"a grid or block has 1 to 3 sizes, not {tuple(sizes)}")
    x, y, z, *_ = (*map(operator.index, sizes), 1, 1)
    return x, y, z


def _packed(parameters: bytes | Sequence[bytes], signature: Signature) -> bytes:
    if isinstance(parameters, bytes | bytearray):
        if len(parameters) < signature.size:
            message = f"the kernel takes {signature.size} bytes, and got {len(parameters)}"
            raise InvalidLaunch("parameters", message)
        return bytes(parameters[: signature.size])
    if (sizes := tuple(map(len, parameters))) != signature.sizes:
        message = f"the kernel's parameters have {list(signature.sizes)} bytes, not {list(sizes)}"
        raise InvalidLaunch("parameters", message)
    packed = b""
    for offset, value in zip(signature.offsets, parameters, strict=True):
        packed = packed.ljust(offset, b"\0") + value
    return packed
