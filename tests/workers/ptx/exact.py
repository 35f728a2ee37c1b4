"""Floating point by its definition, in rationals. It shares nothing with the engine."""

import math
from fractions import Fraction
from functools import cache

NAN = math.nan
FORMATS = {  # The bits of the exponent and of the fraction.
    "f64": (11, 52),
    "f32": (8, 23),
    "tf32": (8, 10),
    "f16": (5, 10),
    "bf16": (8, 7),
    "e5m2": (5, 2),
    "e4m3": (4, 3),
}


def width(kind):
    return 1 + sum(FORMATS[kind])


def infinity_bits(kind):
    exponent, fraction = FORMATS[kind]
    return 0x7F if kind == "e4m3" else ((1 << exponent) - 1) << fraction


@cache
def decode(kind, bits, flush=False):
    """A Python float holds a value of any of these formats."""
    exponent_bits, fraction_bits = FORMATS[kind]
    sign, size = (-1.0) ** (bits >> width(kind) - 1), bits % (1 << width(kind) - 1)
    if size >= infinity_bits(kind):
        is_infinite = size == infinity_bits(kind) and kind != "e4m3"
        return math.copysign(math.inf if is_infinite else NAN, sign)
    exponent, fraction = divmod(size, 1 << fraction_bits)
    whole = fraction + (1 << fraction_bits) if exponent else 0 if flush else fraction
    bias = (1 << exponent_bits - 1) - 1
    return sign * math.ldexp(whole, max(exponent, 1) - bias - fraction_bits)


def encode(kind, value, mode="rn", flush=False, finite=False):
    """The bits of a float or a Fraction, rounded once. None stands for any NaN."""
    if value != value:
        return None
    exponent_bits, fraction_bits = FORMATS[kind]
    negative = value < 0 or (value == 0 and math.copysign(1, value) < 0)
    sign, infinity = negative << width(kind) - 1, infinity_bits(kind)
    if value in (math.inf, -math.inf):
        return sign | infinity - finite
    if value == 0:
        return sign
    top, bottom = abs(value).as_integer_ratio()
    lowest = 2 - (1 << exponent_bits - 1)
    exponent = top.bit_length() - bottom.bit_length()
    exponent -= top << max(-exponent, 0) < bottom << max(exponent, 0)
    exponent = max(exponent, lowest)
    scale = fraction_bits - exponent
    bottom <<= max(-scale, 0)
    units, rest = divmod(top << max(scale, 0), bottom)
    outwards = mode == ("rm" if negative else "rp")
    if mode in ("rn", "rna"):
        units += 2 * rest > bottom or (2 * rest == bottom and (mode == "rna" or units % 2 == 1))
    else:
        units += outwards and rest > 0
    size = ((exponent - lowest) << fraction_bits) + units
    if size >= infinity:
        size = infinity - (finite or not (outwards or mode in ("rn", "rna")))
    return sign | (0 if flush and size < 1 << fraction_bits else size)


def fused(a, b, c, mode):
    """a * b + c."""
    if not (math.isfinite(a) and math.isfinite(b)):
        return a * b + c
    if not math.isfinite(c):
        return c
    if total := Fraction(a) * Fraction(b) + Fraction(c):
        return total
    signs = math.copysign(1, a) * math.copysign(1, b), math.copysign(1, c)
    return -0.0 if signs == (-1, -1) or (mode == "rm" and signs != (1, 1)) else 0.0


def product(a, b):
    return Fraction(a) * Fraction(b) if all(math.isfinite(x) and x for x in (a, b)) else a * b


def quotient(a, b):
    if b == 0:
        return a * math.copysign(math.inf, b)
    return Fraction(a) / Fraction(b) if a and math.isfinite(a) and math.isfinite(b) else a / b


def root(a):
    """So near the square root that it rounds alike."""
    if not 0 < a < math.inf:
        return a if a >= 0 else NAN
    scaled = int(Fraction(a) * 4**700)
    whole = math.isqrt(scaled)
    return Fraction(2 * whole + (whole * whole != scaled), 2**701)
