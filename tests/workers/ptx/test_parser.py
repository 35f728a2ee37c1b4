import contextlib
import struct

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.workers.ptx.launching import entry, header
from workers.ptx import InvalidPtx, Unsupported
from workers.ptx.parser import parse_body, parse_module
from workers.ptx.syntax import Address, Single
from workers.ptx.translate import translate
from workers.ptx.variables import Variables, plain_name

gaps = st.sampled_from(["", " ", "\t", "\r\n", " // a; {comment}\n", "/* } \n ; */"])
names = st.from_regex(r"(%r|\$L__|_Z|x)[a-z0-9_$]{1,4}", fullmatch=True)
sizes = st.integers(0, 2**64 - 1)
integers = st.one_of(
    sizes.map(lambda n: (str(n), n)),
    sizes.map(lambda n: (f"-{n}", -n)),
    sizes.map(lambda n: (f"{n:#x}U", n)),
    sizes.map(lambda n: (f"0{n:o}", n)),
    sizes.map(lambda n: (f"{n:#b}", n)),
)
doubles = st.floats(allow_nan=False, allow_infinity=False)
scalars = st.one_of(
    names.map(lambda name: (name, name)),
    integers,
    st.integers(0, 2**32 - 1).map(lambda bits: (f"0f{bits:08X}", Single(bits))),
    doubles.map(lambda x: (f"0d{struct.pack('>d', x).hex()}", x)),
    doubles.map(lambda x: (repr(x), x)),
)
operands = st.one_of(
    scalars,
    st.builds(lambda a, b: (f"{a}|{b}", (a, b)), names, names),
    st.builds(
        lambda base, n, gap: (f"[{gap}{base}{gap}+{gap}{n[0]}]", Address(base, n[1])),
        names,
        integers,
        gaps,
    ),
    st.builds(
        lambda items, gap: (
            "{" + gap + f",{gap}".join(text for text, _ in items) + gap + "}",
            tuple(value for _, value in items),
        ),
        st.lists(scalars, min_size=1, max_size=4),
        gaps,
    ),
)
instructions = st.tuples(
    st.none() | names | names.map("!{}".format),
    st.sampled_from(["add.s32", "ld.global.L2::128B.v2.f32", "ret"]),
    st.lists(operands, max_size=4),
)


def statements(text):
    return parse_body(parse_module(f"{header()}.entry k() {{{text}}}").functions["k"]).statements


@settings(max_examples=60)
@given(st.lists(instructions, max_size=4), gaps)
def test_instructions_are_read_back_however_they_are_spaced(written, gap):
    text = "".join(
        gap.join(["", f"@{guard} " * bool(guard), f"{opcode} ", ""])
        + f"{gap},{gap}".join(x for x, _ in items)
        + f"{gap};"
        for guard, opcode, items in written
    )
    assert [(each.guard, each.opcode, each.operands) for each in statements(text)] == [
        (guard, opcode, tuple(value for _, value in items)) for guard, opcode, items in written
    ]


SAMPLE = (
    header()
    + """.file 1 "a.cu"
.global .align 4 .u32 table[2] = {1, 2}; .global .u64 where = generic(table)+4;
.func (.param .b32 r) f(.param .b32 x) { .reg .b32 t; ld.param.b32 t, [x]; st.param.b32 [r], t; }
"""
    + entry(""".shared .b64 tile[4];
    .loc 1 2 3
    { .param .b32 x; .param .b32 y; call.uni (y), f, (x); }
    top: setp.lt.s32 p1|p2, r1, 0x10; @!p1 bra top; mov.b64 {r1, r2}, x1; mov.u64 x1, where;
    atom.cas.b32 r1, [a+4], r2, r3; shfl.sync.up.b32 r1, r2, 1, 0, -1; bar.red.or.pred p1, 0, p2;
    cp.async.ca.shared.global [tile], [a], 4; mbarrier.init.shared.b64 [tile], 1;
    mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {x1, x2}, {x3}, {x4}, {x1, x2};""")
)


@settings(max_examples=400)
@given(
    st.integers(0, len(SAMPLE)), st.integers(0, 12), st.text('{}[](),;.:"@!-|<>0x \n', max_size=2)
)
def test_damaged_ptx_is_translated_or_refused_with_a_reason(at, removed, inserted):
    with contextlib.suppress(InvalidPtx, Unsupported):
        source = parse_module(SAMPLE[:at] + inserted + SAMPLE[at + removed :])
        if "k" in source.functions:
            assert translate(source, Variables(source), "k").steps


def test_names_in_braces_hide_those_outside():
    outer, label, inner, other_label, other = statements(
        ".reg .b32 t; not.b32 t, t; { .reg .b32 t; L: @t bra L; } { L: @t bra L; }"
    )
    assert outer.operands[0] == other.guard != inner.guard
    assert inner.operands == (label,) != (other_label,) == other.operands


def test_text_as_tools_hand_it_over():
    text = (
        "\ufeff" + header() + '.file 1 "C:\\\\my // caf\\303\\251.cu", 12, 34\n' + entry("") + "\0"
    )
    source = parse_module(text.replace("\n", "\r\n"))
    assert (source.architecture, source.files) == (80, {1: "C:\\my // café.cu"})
    with pytest.raises(InvalidPtx, match="line 1 "):
        parse_module("__global__ void k() {}")


@pytest.mark.parametrize(
    ("symbol", "name"),
    [
        ("_ZZ6kernelPfE4tile", "tile"),
        ("_ZZ4gemmILi128EEvPKfE3s_a_0", "s_a"),
        ("_ZZ1kE10a_tile2x2y", "a_tile2x2y"),
        ("_ZN5outer5tableE", "table"),
        ("global_smem", "global_smem"),
    ],
)
def test_variables_are_named_as_in_their_source(symbol, name):
    assert plain_name(symbol) == name
