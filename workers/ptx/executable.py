"""A translated kernel in the form that the runtime takes, and one run of it."""

import ctypes
import struct
import sys
from array import array
from bisect import bisect_right
from collections.abc import Sequence

import numpy as np

from workers.ptx import build, native
from workers.ptx.allocations import Allocation, merged
from workers.ptx.faults import Scene
from workers.ptx.limits import Extent
from workers.ptx.translate.origins import UNKNOWN, Origin
from workers.ptx.translate.program import LAUNCH_FACTS, Program, facts_offset

PRINTF_BYTES = 1 << 20
_WORKSPACE = 64
"""The bytes in which cooperative groups count the blocks that reach a grid's barrier."""


class Executable:
    def __init__(self, program: Program, notes_steps: bool = False) -> None:
        self.program = program
        steps = program.steps
        functions = build.addresses(step.code for step in steps)
        self._arguments = np.array(
            [
                each & 0xFFFFFFFF if isinstance(each, int) else each.value
                for step in steps
                for each in step.arguments
            ],
            np.uint32,
        )
        starts = np.cumsum([0, *(len(step.arguments) for step in steps[:-1])])
        self._steps = np.zeros(len(steps), native.STEP)
        self._steps["run"] = [functions[step.code] for step in steps]
        self._steps["arg"] = self._arguments.ctypes.data + 4 * starts
        self._steps["guard"] = [step.guard.value if step.guard else 0 for step in steps]
        self._steps["negate"] = [0xFFFFFFFF * step.negated for step in steps]
        self._presets = np.array(program.preset_rows(), native.PRESET)
        self.reached = np.zeros(len(steps), np.uint8)
        """With `notes_steps`, 1 for each step that a launch has come to."""
        self._template = native.Request(
            steps=self._steps.ctypes.data,
            presets=self._presets.ctypes.data,
            reached=self.reached.ctypes.data if notes_steps else None,
            step_count=len(steps),
            entry=program.entry.value,
            preset_count=len(self._presets),
            register_bytes=program.register_bytes,
            local_bytes=program.local_bytes,
            frame_bytes=program.frame_bytes,
            reserved_offset=program.reserved_shared.start,
            reserved_bytes=len(program.reserved_shared),
            is_triton=program.is_triton,
        )
        self._launch = build.runtime().ptx_launch
        self._launch.restype = None

    def run(
        self,
        grid: Extent,
        block: Extent,
        shared_bytes: int,
        parameters: bytes,
        allocations: Sequence[Allocation],
        seed: int,
        max_work: int,
        resident_blocks: int,
        cooperative: bool,
    ) -> int:
        program = self.program
        facts_at = facts_offset(len(parameters))
        workspace_at = facts_at + LAUNCH_FACTS.size
        values = ctypes.create_string_buffer(workspace_at + _WORKSPACE + 256)
        skip = -ctypes.addressof(values) % 256
        base = ctypes.addressof(values) + skip
        workspace = base + workspace_at if cooperative else 0
        facts = LAUNCH_FACTS.pack(*block, *grid, shared_bytes, workspace, base)
        ctypes.memmove(base, parameters.ljust(facts_at, b"\0") + facts, workspace_at)
        own = [Allocation(base, len(parameters), "the parameters", writable=False)]
        if cooperative:
            own.append(Allocation(workspace, _WORKSPACE, "the grid's barrier"))
        regions = merged([*allocations, *own]) + program.shared_regions(shared_bytes)
        targets = self._targets(regions, parameters)
        owners = array("i", [min(found) if len(found) == 1 else -1 for found in targets.values()])
        # Reads of a region that nothing writes cannot race, so they are not noted.
        read, written = (
            {index for origin in origins for index in targets[origin]}
            for origins in (program.read_origins, program.written_origins)
        )
        table = array("Q")
        for index, (address, size, _, slack, writable, _) in enumerate(regions):
            watched = writable and index in written
            flags = native.WRITABLE * writable | native.MAY_BE_WRITTEN * watched
            table.extend((address, size, slack, flags))

        request = native.Request.from_buffer_copy(self._template)
        request.parameters, request.owners = base, owners.buffer_info()[0]
        request.regions, request.region_count = table.buffer_info()[0], len(regions)
        request.may_doubt = program.may_read_undefined or not read.isdisjoint(written)
        request.grid, request.block = grid, block
        request.shared_bytes = program.dynamic_shared.value + shared_bytes
        request.resident_blocks, request.seed, request.max_work = resident_blocks, seed, max_work
        if program.prints:
            output = ctypes.create_string_buffer(PRINTF_BYTES)
            request.output, request.output_capacity = ctypes.addressof(output), PRINTF_BYTES
        self._launch(ctypes.byref(request))
        if request.output_size:
            sys.stdout.write(output.raw[: request.output_size].decode(errors="replace"))
            sys.stdout.flush()
        if request.fault.cause:
            steps = program.steps
            sources = frozenset(i + 1 for i, s in enumerate(steps) if s.code == "ptx_copy_async")
            instructions = [step.instruction for step in steps]
            raise Scene(request, instructions, sources, program.source.files, regions).fault()
        return int(request.work)

    def _targets(self, regions: Sequence[Allocation], parameters: bytes) -> dict[Origin, set[int]]:
        """The regions that the addresses of each origin may lie in."""
        starts = [region.address for region in regions]
        targets = {}
        for origin in self.program.origins:
            found = set()
            for root in () if UNKNOWN in origin else origin:
                if isinstance(root, int):
                    (address,) = struct.unpack_from("Q", parameters, root)
                else:
                    address = self.program.address_of_root(root)
                index = bisect_right(starts, address) - 1
                if index >= 0 and address <= starts[index] + regions[index].size:
                    found.add(index)
                    if whole := regions[index].whole:
                        found |= {at for at, each in enumerate(regions) if each.whole == whole}
            targets[origin] = found or set(range(len(regions)))
        return targets
