"""The formats that a suite can name. Each is declared as a user would declare it."""

from collections.abc import Callable
from functools import cache, partial

from .declaration import Field, Format, Rounding

HIGH_FIRST = "4 - 4 * i"
AWQ_ORDER = "4 * (i // 2) + 16 * (i % 2)"
NORMAL_FLOATS = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635),
    *(-0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725),
    *(0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941),
    *(0.7229568362236023, 1.0),
)
"""QLoRA's NF4: quantiles of the normal distribution."""
RANGE = "(max(hi, 0) - min(lo, 0))"
GROUPS = (32, 64, 128)

Per = int | str | tuple[int, int]


def _bare(dtype: str, at: str | None, name: str) -> Format:
    return Format(name, (Field("q", dtype, at=at),), "q")


def _scaled(dtype: str, top: int, scale: str, per: Per, name: str, given: bool = False) -> Format:
    scales = Field("scale", scale, per, f"amax / {top}", given=given)
    return Format(name, (Field("q", dtype), scales), "scale * q")


def _with_zero(dtype: str, top: int, scale: str, per: Per, name: str) -> Format:
    scales = Field("scale", scale, per, f"{RANGE} / {top}")
    zeros = Field("zero", "uint8", per, "-min(lo, 0) / scale")
    return Format(name, (Field("q", dtype), scales, zeros), "scale * (q - zero)")


def _gptq(group: int, name: str) -> Format:
    """The first checkpoint format, which stores each zero point less one."""
    fields = (
        Field("q", "uint4", word="int32"),
        Field("scale", "float16", group, f"{RANGE} / 15"),
        Field("zero", "uint4", group, "-min(lo, 0) / scale - 1", word="int32", axis=-2),
    )
    return Format(name, fields, "scale * (q - zero - 1)", transposed=True)


def _awq(group: int, name: str) -> Format:
    fields = (
        Field("q", "uint4", word="int32", axis=-2, at=AWQ_ORDER),
        Field("scale", "float16", group, "(hi - lo) / 15"),
        Field("zero", "uint4", group, "-lo / scale", word="int32", axis=-2, at=AWQ_ORDER),
    )
    return Format(name, fields, "scale * (q - zero)", transposed=True)


def _mx(dtype: str, divisor: int, name: str) -> Format:
    """OCP's rule divides by the largest power of two of the codes. Rounding up avoids clamping."""
    rule = f"amax / {divisor}"
    rounding: Rounding = "up" if name.endswith("_ceil") else "down"
    scales = Field("scale", "e8m0", 32, rule, rounding=rounding, word="uint8")
    return Format(name, (Field("q", dtype), scales), "scale * q")


def _nvfp4(name: str) -> Format:
    fields = (
        Field("q", "e2m1"),
        Field("scale", "e4m3", 16, "amax / 6 / tensor_scale"),
        Field("tensor_scale", "float32", "tensor", "amax / 6 / 64", given=True),
    )
    return Format(name, fields, "tensor_scale * scale * q")


def _nf4(name: str) -> Format:
    fields = Field("q", NORMAL_FLOATS, at=HIGH_FIRST), Field("scale", "float32", 64, "amax")
    return Format(name, fields, "scale * q", ties="any")


def _halves(dtype: str, start: int) -> Field:
    """ggml's order: the first 16 codes in the low halves of 16 bytes, the rest in the high."""
    return Field("q", dtype, at=f"8 * ({start} + i % 16) + 4 * (i // 16)")


def _q4_0(name: str) -> Format:
    fields = Field("d", "float16", 32, "peak / -8"), _halves("uint4", 2)
    return Format(name, fields, "d * (q - 8)", struct=32, ties="up")


def _q4_1(name: str) -> Format:
    scales = Field("d", "float16", 32, "(hi - lo) / 15"), Field("m", "float16", 32, "lo")
    return Format(name, (*scales, _halves("uint4", 4)), "d * q + m", struct=32, ties="up")


def _q8_0(name: str) -> Format:
    """ggml's scalar quantiser rounds ties away from zero, and its AVX one to even."""
    fields = Field("d", "float16", 32, "amax / 127"), Field("q", "int8")
    return Format(name, fields, "d * q", struct=32, ties="any")


def _q8_k(name: str) -> Format:
    scales, sums = Field("d", "float32", 256, "peak / -127"), Field("bsums", "int16", 16, "sum")
    return Format(name, (scales, Field("q", "int8"), sums), "d * q", struct=256)


def _q4_k(name: str) -> Format:
    def six_bits(byte: int, shift: int) -> str:
        low, high = f"8 * (8 + i) + {shift} + b", f"8 * ({byte} + i - 4) + 2 + b"
        return f"8 * ({byte} + i) + b if i < 4 else {low} if b < 4 else {high}"

    fields = (
        Field("d", "float16", 256, "(hi - min(lo, 0)) / 15 / 63"),
        Field("dmin", "float16", 256, "-min(lo, 0) / 63"),
        Field("sc", "uint6", 32, "(hi - min(lo, 0)) / 15 / d", at=six_bits(4, 0)),
        Field("m", "uint6", 32, "-min(lo, 0) / dmin", at=six_bits(8, 4)),
        Field("q", "uint4", at="8 * (16 + i // 64 * 32 + i % 32) + 4 * (i // 32 % 2)"),
    )
    return Format(name, fields, "d * sc * q - dmin * m", struct=256, ties="any", searched=True)


def _q6_k(name: str) -> Format:
    low = "8 * (i // 128 * 64 + i % 64) + 4 * (i // 64 % 2) + b"
    high = "8 * (128 + i // 128 * 32 + i % 32) + 2 * (i // 32 % 4) + b - 4"
    fields = (
        Field("q", "uint6", at=f"{low} if b < 4 else {high}"),
        Field("sc", "int8", 16, "peak / -32 / d"),
        Field("d", "float16", 256, "peak / 32 / 128"),
    )
    return Format(name, fields, "d * sc * (q - 32)", struct=256, ties="any", searched=True)


def _ggml_mxfp4(name: str) -> Format:
    fields = Field("e", "e8m0", 32, "amax / 4", rounding="down"), _halves("e2m1", 1)
    return Format(name, fields, "e * q", struct=32, ties="toward_zero")


def _eight_bits(prefix: str, dtype: str, top: int) -> dict[str, Callable[[str], Format]]:
    scaled = partial(_scaled, dtype, top, "float32")
    return {
        f"{prefix}_static": partial(scaled, "tensor", given=True),
        f"{prefix}_tensor": partial(scaled, "tensor"),
        f"{prefix}_row": partial(scaled, "row"),
        **{f"{prefix}_g{group}": partial(scaled, group) for group in GROUPS},
        f"{prefix}_128x128": partial(scaled, (128, 128)),
    }


DECLARATIONS: dict[str, Callable[[str], Format]] = {
    **{dtype: partial(_bare, dtype, None) for dtype in ("int4", "uint4")},
    **{f"{dtype}_high_first": partial(_bare, dtype, HIGH_FIRST) for dtype in ("int4", "uint4")},
    **{d: partial(_bare, d, None) for d in ("float4_e2m1", "float6_e2m3", "float6_e3m2")},
    **{f"int4_g{group}": partial(_scaled, "int4", 7, "float16", group) for group in GROUPS},
    **{f"uint4_g{group}": partial(_with_zero, "uint4", 15, "float16", group) for group in GROUPS},
    **{f"gptq_g{group}": partial(_gptq, group) for group in GROUPS},
    **{f"awq_g{group}": partial(_awq, group) for group in GROUPS},
    **_eight_bits("int8", "int8", 127),
    "uint8_row": partial(_with_zero, "uint8", 255, "float32", "row"),
    **_eight_bits("fp8", "e4m3", 448),
    "mxfp4": partial(_mx, "e2m1", 4),
    "mxfp4_ceil": partial(_mx, "e2m1", 6),
    "mxfp6_e2m3": partial(_mx, "e2m3", 4),
    "mxfp6_e3m2": partial(_mx, "e3m2", 16),
    "mxfp8": partial(_mx, "e4m3", 256),
    "mxfp8_ceil": partial(_mx, "e4m3", 448),
    "mxfp8_e5m2": partial(_mx, "e5m2", 32768),
    "nvfp4": _nvfp4,
    "nf4": _nf4,
    "q4_0": _q4_0,
    "q4_1": _q4_1,
    "q8_0": _q8_0,
    "q4_k": _q4_k,
    "q6_k": _q6_k,
    "q8_k": _q8_k,
    "ggml_mxfp4": _ggml_mxfp4,
}
"""A format is made when it is first named, since its layout is checked then."""


@cache
def built_in(name: str) -> Format:
    """Raises `KeyError`."""
    return DECLARATIONS[name](name)
