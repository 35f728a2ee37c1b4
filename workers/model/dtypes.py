"""The element types, their aliases, and the facts about them that bounds are derived from."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Kind = Literal["float", "int", "bool"]
_CUT_OFF = np.uint64(2**40 - 1)
_PIECE = 2**15
"""Elements that are rounded at once, so that they stay in the cache."""


@dataclass(frozen=True, eq=False)
class Dtype:
    name: str
    kind: Kind
    size: int
    aliases: tuple[str, ...] = ()
    digits: int = 0
    """Bits of a float's significand, the hidden one included."""
    min_exponent: int = 0
    """A float's smallest normal number is 2 to this power."""
    largest: float = 0.0
    """A float's largest finite value."""
    has_infinity: bool = True

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        if hasattr(np, self.name):
            return np.dtype(self.name)
        import ml_dtypes  # Most runs do without it.

        found: np.dtype[Any] = np.dtype(getattr(ml_dtypes, self.name))
        return found

    @cached_property
    def bits(self) -> np.dtype[Any]:
        """The unsigned type of the same size, for comparing elements bit by bit."""
        return np.dtype(f"u{self.size}")

    @cached_property
    def unit(self) -> float:
        """The unit roundoff: half the spacing of the values just above 1."""
        return 2.0**-self.digits if self.kind == "float" else 0.0

    @cached_property
    def tiny(self) -> float:
        return 2.0**self.min_exponent

    @cached_property
    def smallest_subnormal(self) -> float:
        return 2.0 ** (self.min_exponent - self.digits + 1)

    def __reduce__(self) -> tuple[Any, ...]:
        return find_dtype, (self.name,)

    def __repr__(self) -> str:
        return self.name


FLOAT16 = Dtype("float16", "float", 2, ("fp16", "f16", "half"), 11, -14, 65504.0)
BFLOAT16 = Dtype("bfloat16", "float", 2, ("bf16",), 8, -126, (2 - 2.0**-7) * 2.0**127)
FLOAT32 = Dtype(
    "float32", "float", 4, ("fp32", "f32", "float", "single"), 24, -126, (2 - 2.0**-23) * 2.0**127
)
FLOAT64 = Dtype(
    "float64", "float", 8, ("fp64", "f64", "double"), 53, -1022, (2 - 2.0**-52) * 2.0**1023
)
TF32 = Dtype("tf32", "float", 4, ("tfloat32",), 11, -126, (2 - 2.0**-10) * 2.0**127)
"""A precision that operands are rounded to. No tensor is stored in it."""
E8M0 = Dtype("float8_e8m0fnu", "float", 1, ("e8m0", "ue8m0"), 1, -127, 2.0**127, False)
"""The powers of two that scale MX blocks. It has no sign and no zero."""

DTYPES = {
    dtype.name: dtype
    for dtype in (
        FLOAT16,
        BFLOAT16,
        FLOAT32,
        FLOAT64,
        Dtype("float8_e4m3fn", "float", 1, ("e4m3", "fp8_e4m3", "f8e4m3"), 4, -6, 448.0, False),
        Dtype("float8_e5m2", "float", 1, ("e5m2", "fp8_e5m2", "f8e5m2"), 3, -14, 57344.0),
        Dtype("float8_e4m3fnuz", "float", 1, ("e4m3fnuz",), 4, -7, 240.0, False),
        Dtype("float8_e5m2fnuz", "float", 1, ("e5m2fnuz",), 3, -15, 57344.0, False),
        E8M0,
        Dtype("int8", "int", 1, ("i8",)),
        Dtype("int16", "int", 2, ("i16",)),
        Dtype("int32", "int", 4, ("i32", "int")),
        Dtype("int64", "int", 8, ("i64", "long")),
        Dtype("uint8", "int", 1, ("u8",)),
        Dtype("uint16", "int", 2, ("u16",)),
        Dtype("uint32", "int", 4, ("u32",)),
        Dtype("bool", "bool", 1, ("boolean",)),
    )
}
"""The types that a tensor can have."""

SPELLINGS = {
    spelling: dtype
    for dtype in (*DTYPES.values(), TF32)
    for spelling in (dtype.name, *dtype.aliases)
}


def find_dtype(spelling: str) -> Dtype:
    """The dtype with this name or alias, in any letter case. Raises `KeyError`."""
    return SPELLINGS[spelling.strip().lower()]


def convert(values: Array, dtype: Dtype) -> Array:
    """`round_to`, for callers that silence NumPy's warnings themselves."""
    if values.dtype == dtype.numpy:
        return values
    if dtype.size < 4 and values.dtype == np.longdouble:
        values = values.astype(np.float64)
    if dtype.size < 4 and dtype.kind == "float" and dtype is not FLOAT16:
        flat, narrow = values.reshape(-1), np.empty(values.size, dtype.numpy)
        for start in range(0, flat.size, _PIECE):
            piece = _rounded_to_odd(flat[start : start + _PIECE].astype(np.float64, copy=False))
            if dtype is E8M0:  # Releases of ml_dtypes disagree on what rounds to its least value.
                piece[(piece > 0) & (piece < 1.5 * E8M0.tiny)] = E8M0.tiny
            narrow[start : start + _PIECE] = piece.astype(np.float32)
        return narrow.reshape(values.shape)
    return values.astype(dtype.numpy, copy=False)


@np.errstate(all="ignore")  # Far cheaper than a `with` in each call.
def round_to(values: Array, dtype: Dtype) -> Array:
    """Values as stored in `dtype`: floats round and overflow silently, integers wrap."""
    return convert(values, dtype)


def _rounded_to_odd(values: Array) -> Array:
    """Cuts float64 values to 13 bits, of which the last is set if any that were cut off is.

    float32 holds these, and they round to a narrow type as the originals would. Before 0.7,
    ml_dtypes rounds through float32 and so twice, and a case's data would depend on its release.
    """
    bits = values.view(np.uint64)
    kept = bits & _CUT_OFF
    kept += _CUT_OFF
    kept |= bits
    kept &= ~_CUT_OFF
    return kept.view(np.float64)
