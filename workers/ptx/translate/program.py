"""One kernel with the functions that it calls: its steps, registers and shared memory."""

import struct

from workers.ptx.allocations import Allocation
from workers.ptx.errors import InvalidPtx, Unsupported
from workers.ptx.native import MAX_STEPS, SHARED_WINDOW, Preset
from workers.ptx.syntax import Function, Source, Variable, aligned, signature_of
from workers.ptx.translate.origins import Origin
from workers.ptx.translate.steps import Late, Slot, Step
from workers.ptx.variables import Variables, plain_name

_RESERVED_BYTES = 288
LAUNCH_FACTS = struct.Struct("7I4x2Q")
"""After the parameters: the block, the grid, the dynamic shared bytes, and the addresses of the
grid's barrier and of the parameters."""


def facts_offset(parameter_bytes: int) -> int:
    return aligned(parameter_bytes + 1, 16)


class Program:
    def __init__(self, source: Source, variables: Variables, kernel: Function) -> None:
        self.source, self.variables, self.kernel = source, variables, kernel
        self.signature = signature_of(kernel.parameters)
        self.is_triton = source.from_llvm and "reqntid" in kernel.directives
        self.may_read_undefined = False
        self.prints = False
        self.steps: list[Step] = []
        self.labels: dict[tuple[str, str], Late] = {}
        """By function and name. A function's start has the empty name."""
        self.frames: dict[str, int] = {}
        self.places: dict[object, int] = {}
        """A number for each place in the source that has a barrier."""
        self.origins: dict[Origin, int] = {frozenset(): 0}
        self.read_origins: set[Origin] = set()
        self.written_origins: set[Origin] = set()

        self.register_bytes = self.local_bytes = self.frame_bytes = 0
        self.sink = self.new_slot(8)
        """Takes results that nothing reads. It has offset 0, which no guard may have."""
        self.stack_pointer = self.new_slot(8)
        self.return_step = self.new_slot(4)
        self._presets: dict[tuple[Preset, int | Late, int, int], Slot] = {}

        self.static_shared_bytes = self._shared_end = 0
        self.dynamic_shared = Late()
        self.reserved_shared = range(0)
        self._dynamic_alignment = 16
        self._shared: dict[str, Allocation] = {}

    @property
    def entry(self) -> Late:
        return self.labels[self.kernel.name, ""]

    def new_slot(self, width: int) -> Slot:
        slot = Slot(width, self.register_bytes)
        self.register_bytes += 32 * width
        return slot

    def preset(self, kind: Preset, value: int | Late, width: int = 4, size: int = 0) -> Slot:
        key = (kind, value, width, size)
        if key not in self._presets:
            self._presets[key] = self.new_slot(width)
            self._presets[key].is_preset = True
        return self._presets[key]

    def constant(self, value: int | Late, width: int = 4) -> Slot:
        return self.preset(Preset.CONSTANT, value, width)

    def launch_fact(self, offset: int, width: int = 4) -> Slot:
        at = facts_offset(self.signature.size) + offset
        return self.preset(Preset.PARAMETER, at, width, width)

    def preset_rows(self) -> list[tuple[int, int, int, int, int]]:
        rows = [
            (slot.value, width, int(kind), size, value if isinstance(value, int) else value.value)
            for (kind, value, width, size), slot in self._presets.items()
        ]
        return sorted(rows, key=lambda row: row[2] != Preset.BLOCK_INDEX)

    def shared_offset(self, key: str, variable: Variable) -> int | Late:
        self.may_read_undefined = True
        if not variable.length:
            self._dynamic_alignment = max(self._dynamic_alignment, variable.alignment)
            return self.dynamic_shared
        if key not in self._shared:
            # Kernels read arrays by vectors without declaring it, and ptxas mostly obliges.
            offset = aligned(self._shared_end, max(variable.alignment, 16))
            label = plain_name(variable.name)
            self._shared[key] = Allocation(SHARED_WINDOW + offset, variable.size, label)
            self._shared_end = offset + variable.size
            self.static_shared_bytes += variable.size
        return self._shared[key].address - SHARED_WINDOW

    def reserve_shared(self) -> int:
        """The scratch memory of cooperative groups, which a card keeps beside a kernel's own."""
        if not self.reserved_shared:
            start = aligned(self._shared_end, 16)
            self._shared_end = start + _RESERVED_BYTES
            self.reserved_shared = range(start, self._shared_end)
        return self.reserved_shared.start

    def shared_regions(self, dynamic_bytes: int) -> list[Allocation]:
        dynamic = Allocation(SHARED_WINDOW + self.dynamic_shared.value, dynamic_bytes, "")
        return [*self._shared.values(), dynamic]

    def address_of_root(self, key: str) -> int:
        """The generic address of a shared variable, or of one of the module's."""
        found = self._shared.get(key) or self.variables.allocations.get(key)
        return found.address if found else SHARED_WINDOW + self.dynamic_shared.value

    def origin_number(self, origin: Origin) -> int:
        return self.origins.setdefault(origin, len(self.origins))

    def link(self, stack_bytes: int) -> None:
        if len(self.steps) >= MAX_STEPS:
            raise Unsupported(f"a kernel of more than {MAX_STEPS:,} instructions")
        for (function, name), label in self.labels.items():
            if label.value < 0:
                raise InvalidPtx(f"`{function}` jumps to `{name}`, which is no label of its own")
        self.local_bytes, self.frame_bytes = stack_bytes, self.frames[self.kernel.name]
        self.dynamic_shared.value = aligned(self._shared_end, self._dynamic_alignment)
