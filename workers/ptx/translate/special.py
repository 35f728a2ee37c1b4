"""The special registers whose values are known before a block starts."""

from workers.ptx.limits import MULTIPROCESSORS
from workers.ptx.native import Preset
from workers.ptx.translate.program import Program
from workers.ptx.translate.steps import Slot

CLOCKS = {"%clock": 0, "%clock64": 0, "%globaltimer": 0, "%globaltimer_lo": 0}
CLOCKS |= {"%clock_hi": 32, "%globaltimer_hi": 32}
"""By how many bits each is shifted."""

_AXES = list(enumerate("xyz"))
_PRESETS = {
    **{f"%tid.{axis}": (Preset.THREAD_INDEX, index) for index, axis in _AXES},
    **{f"%ctaid.{axis}": (Preset.BLOCK_INDEX, index) for index, axis in _AXES},
    "%laneid": (Preset.LANE, 0),
    "%warpid": (Preset.WARP, 0),
    "%lanemask_lt": (Preset.LANE_MASK, 1),
    "%lanemask_eq": (Preset.LANE_MASK, 2),
    "%lanemask_le": (Preset.LANE_MASK, 3),
    "%lanemask_gt": (Preset.LANE_MASK, 4),
    "%lanemask_ge": (Preset.LANE_MASK, 6),
    "%nwarpid": (Preset.CONSTANT, 64),
    "%smid": (Preset.CONSTANT, 0),
    "%nsmid": (Preset.CONSTANT, MULTIPROCESSORS),
    "%gridid": (Preset.CONSTANT, 1),
}
_LAUNCH_FACTS = {
    **{f"%ntid.{axis}": 4 * index for index, axis in _AXES},
    **{f"%nctaid.{axis}": 12 + 4 * index for index, axis in _AXES},
    "%dynamic_smem_size": 24,
    "%envreg2": 32,  # With the next, where cooperative groups look for the grid's barrier.
    "%envreg1": 36,
}
PARAMETERS_ADDRESS = 40


def special_register(program: Program, name: str) -> Slot | None:
    if name == "%reserved_smem_offset_1":
        return program.constant(program.reserve_shared())
    if name in _LAUNCH_FACTS:
        return program.launch_fact(_LAUNCH_FACTS[name])
    return program.preset(*_PRESETS[name]) if name in _PRESETS else None
