"""What is read from a kernel's source."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from workers.cases.source_numbers import numbers_of
from workers.model.kernel import Kernel, Launch


def read(text, name="k.c", **keys):
    files = {name: text if isinstance(text, bytes) else text.encode()}
    about = {"name": "k", "op": "relu", "backend": "c", "forward": Launch("f"), "variants": ()}
    return numbers_of(Kernel(**about, files=files, sources=(name,), **keys))


def compared(*arguments, **keys):
    return [c[:3] for each in read(*arguments, **keys).comparisons for c in each]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("if (k == 128 && top >= 8u)", [("k", "==", 128), ("top", ">=", 8)]),
        ("if (20.f < x[i])", [("x[i]", ">", 20.0)]),
        ("if (x <= -1e4f || x > (real)0x1p4)", [("x", "<=", -10000.0), ("x", ">", 16.0)]),
        ("#define N (1 << 14)\nint f() { return n > N + 1; }", [("n", ">", 16385)]),
        ("enum { A = 96, B = A * 2 };\nint f() { return n % B; }", [("n", "%", 192)]),
        ("constexpr int kMax = 1'000;\r\nint f() { return n < kMax; }", [("n", "<", 1000)]),
        ("switch (d) { case 64: case 80: }", [("d", "==", 64), ("d", "==", 80)]),
        ("if (bits > 0x42b00000)", [("bits", ">", 0x42B00000), ("bits", ">", 88.0)]),
        ("/* k == 5 */ a = b >> 7; p->q << 9; // n > 3", []),
    ],
)
def test_comparisons_in_c(text, expected):
    assert compared(text) == expected


def test_comparisons_in_python():
    text = """
BLOCK: tl.constexpr = tl.constexpr(2**10)  # k > 5
def f(x, top=2):
    if x.shape[-1] in (768, 4_096) and x.size(0) > BLOCK // 4 and top == BLOCK: ...
"""
    sizes = [("x.shape[-1]", "==", 768), ("x.shape[-1]", "==", 4096), ("x.size(0)", ">", 256)]
    assert compared(text, "k.py") == [*sizes, ("top", "==", 1024)]


def test_defines_flags_and_every_tuning_value_count():
    keys = {"defines": {"A": 48}, "flags": ("-DB=3000",), "tune": {"TILE": (24, 40)}}
    text = "#ifndef A\n#define A 1\n#endif\nint f() { return m > A && k > B; }"
    assert compared(text, **keys) == [("m", ">", 48), ("k", ">", 3000)]
    assert {24, 40} <= set(read(text, **keys).mentioned)


def test_what_the_entry_uses_comes_first():
    text = "int other() { return a > 11; }\nint used() { return b > 12; }\nint f() { used(); }"
    assert [value for _, _, value in compared(text)] == [12, 11]


PIECES = [*"()<>=-*/%.#\n ;{}ex_'", "<<", "**", "0x", "9" * 30, "1e999", "0", "7", "A", "case "]


@settings(max_examples=150)
@given(st.lists(st.sampled_from([*PIECES, "#define A ", " in ("]), max_size=30), st.booleans())
def test_any_text_gives_finite_numbers(pieces, is_python):
    numbers = read("".join(pieces).encode() + b"\xff", "k.py" if is_python else "k.c")
    found = [*numbers.mentioned, *(c.value for each in numbers.comparisons for c in each)]
    assert all(abs(number) < float("inf") for number in found)
