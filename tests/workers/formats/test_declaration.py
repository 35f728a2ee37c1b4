"""What a user may get wrong in a declaration, and the formulas in it."""

import re

import msgspec
import numpy as np
import pytest

from orchestrator import Field, Format
from workers.formats.built_in import built_in
from workers.formats.formulas import evaluate, intervals
from workers.model.case import Variant

CODES, SCALE = Field("q", "int4"), Field("s", "float16", 32, "amax / 7")


@pytest.mark.parametrize(
    ("declare", "words"),
    [
        (lambda: Field("q", "int4x"), "unknown type `int4x`"),
        (lambda: Field("q", [0, 1, 2]), "a finite value for each code"),
        (lambda: Field("s", "e4m3", "rows"), "`per` of `s` is a count"),
        (lambda: Field("s", "e4m3", 0), "`per` of `s` is a count"),
        (lambda: Field("lo", "e4m3"), "has a meaning in rules"),
        (lambda: Format("a b", [CODES], "q"), "a format's name"),
        (lambda: Format("f", [SCALE], "s"), "one field holds the codes"),
        (lambda: Format("f", [CODES, SCALE], "d * q"), "`d * q` uses `d`; there are q, s"),
        (lambda: Format("f", [CODES, SCALE], "s * q * q"), "is not linear in `q`"),
        (lambda: Format("f", [CODES, SCALE], "s * exp(q)"), "uses `exp`"),
        (lambda: Format("f", [CODES, SCALE], "s ** q"), "`s ** q` is not allowed"),
        (lambda: Format("f", [CODES, SCALE], "s * ("), "is not a formula"),
        (lambda: Format("f", [CODES, SCALE], "s * q", struct=48), "holds no whole `s`"),
        (lambda: Format("f", [Field("q", "int4", at="3 * i")], "q"), "leaves bit 7 of the 8"),
        (lambda: Format("f", [Field("q", "int3")], "q", struct=4), "12 bits of `q` fill no whole"),
        (
            lambda: Format(
                "f", [CODES, Field("a", "fp16", 8, "b"), Field("b", "fp16", 8, "a")], "q"
            ),
            "need each other",
        ),
        (
            lambda: Format("f", [CODES, SCALE, Field("t", "fp16", "row", "s")], "q"),
            "`t` uses `s`, of a smaller group",
        ),
    ],
)
def test_a_mistake_is_named(declare, words):
    with pytest.raises(ValueError, match=re.escape(words)):
        declare()


@pytest.mark.parametrize("name", ["nf4", "q4_k", "fp8_128x128", "awq_g64"])
def test_a_format_travels_whole(name):
    variant = Variant({}, name, formats={"w": built_in(name)})
    for codec in (msgspec.msgpack, msgspec.json):
        assert codec.decode(codec.encode(variant), type=Variant) == variant


def test_an_interval_holds_what_float32_gives_for_any_formula():
    rng = np.random.default_rng(0)
    shapes = ["({} + {})", "({} - {})", "{} * {}", "{} / ({})", "min({}, {})", "max(-{}, {})"]

    def formula(depth):
        if not depth:
            return rng.choice(["a", "b", "c", "7", "0.25"])
        return rng.choice(shapes).format(formula(depth - 1), formula(depth - 1))

    points = {name: rng.standard_normal(50).astype(np.float32) for name in "abc"}
    ranges = {name: (np.float64(x), np.float64(x)) for name, x in points.items()}
    for text in (formula(3) for _ in range(200)):
        with np.errstate(all="ignore"):
            low, high = evaluate(text, ranges, intervals(2.0**-24))
            got = evaluate(text, points)
        assert not np.any((got < low) | (got > high)), text
