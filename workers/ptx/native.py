"""The structs of runtime/engine.h and runtime/step.h, and the constants that Python needs."""

from ctypes import Structure, c_char, c_char_p, c_int32, c_int64, c_uint64, c_void_p
from enum import IntEnum

import numpy as np

SHARED_WINDOW = 0x53 << 56
LOCAL_WINDOW = 0x4C << 56
MAX_STEPS = 1 << 19
WRITABLE, MAY_BE_WRITTEN = 1, 2

GENERIC, GLOBAL, SHARED, LOCAL = range(4)
STRONG, RELEASE, BLOCK_SCOPE, STRONG_IF_GLOBAL, LANES_AGREE, STORES = 4, 8, 16, 32, 64, 128
MERGED = 256
NOT_COHERENT = 512
OBSERVES = 1024

STEP = np.dtype([("run", "u8"), ("arg", "u8"), ("guard", "u4"), ("negate", "u4")])
PRESET = np.dtype(
    [("offset", "u4"), ("width", "u4"), ("kind", "u4"), ("size", "u4"), ("value", "u8")]
)


class Preset(IntEnum):
    CONSTANT = 0
    PARAMETER = 1
    THREAD_INDEX = 2
    BLOCK_INDEX = 3
    LANE = 4
    WARP = 5
    LANE_MASK = 6


class Party(Structure):
    _fields_ = (("block", c_uint64), ("thread", c_int32), ("step", c_int32))


class FaultRecord(Structure):
    _fields_ = (
        ("cause", c_char_p),
        ("first", Party),
        ("second", Party),
        ("address", c_uint64),
        ("detail", c_uint64),
        ("region", c_int64),
    )


def _each(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class Request(Structure):
    _fields_ = (
        *_each(c_void_p, "steps presets parameters regions owners output reached"),
        *_each(c_uint64, "step_count entry preset_count region_count register_bytes local_bytes"),
        *_each(c_uint64, "frame_bytes reserved_offset reserved_bytes shared_bytes"),
        *_each(c_uint64 * 3, "grid block"),
        *_each(c_uint64, "resident_blocks seed max_work output_capacity is_triton may_doubt"),
        *_each(c_uint64, "work output_size"),
        ("fault", FaultRecord),
        ("assertion", c_char * 512),
    )
