"""`mma` and the moves of its fragments, against the PTX ISA's formulas for their layouts."""

import ml_dtypes
import numpy as np
import pytest

from tests.workers.ptx.launching import run

DTYPES = {"f16": "f2", "f32": "f4", "tf32": "f4", "f64": "f8", "s32": "i4", "s8": "i1", "u8": "u1"}
DTYPES |= {"bf16": ml_dtypes.bfloat16, "e4m3": ml_dtypes.float8_e4m3fn}
LANE = np.arange(32)[:, None]
G, T, HIGH = LANE >> 2, LANE % 4, 4 * (LANE >= 16)

# By shape and the bits of a factor: the row and column of element i of A, and the row of that of B.
LAYOUTS = {
    ("m16n8k8", 16): lambda i: (G + 8 * (i >= 2), 2 * T + i % 2, 2 * T + i),
    ("m16n8k16", 16): lambda i: (
        G + 8 * (i % 4 >= 2),
        2 * T + i % 2 + 8 * (i >= 4),
        2 * T + i % 2 + 8 * (i >= 2),
    ),
    ("m16n8k4", 32): lambda i: (G + 8 * i, T, T),
    ("m16n8k8", 32): lambda i: (G + 8 * (i % 2), T + 4 * (i >= 2), T + 4 * i),
    ("m8n8k4", 64): lambda i: (G, T + i, T + i),
    ("m8n8k16", 8): lambda i: (G, 4 * T + i, 4 * T + i),
    ("m16n8k16", 8): lambda i: (G + 8 * (i >= 4), 4 * T + i % 4, 4 * T + i),
    ("m16n8k32", 8): lambda i: (
        G + 8 * (i % 8 >= 4),
        4 * T + i % 4 + 16 * (i >= 8),
        4 * T + i % 4 + 16 * (i >= 4),
    ),
    ("m16n8k64", 4): lambda i: (
        G + 8 * (i % 16 >= 8),
        8 * T + i % 8 + 32 * (i >= 16),
        8 * T + i % 8 + 32 * (i >= 8),
    ),
    ("m8n8k128", 1): lambda i: (G, 32 * T + i, 32 * T + i),
}


def packed(values, kind):
    """Each lane's elements as bytes."""
    if kind == "b1":
        return np.packbits(values, axis=1, bitorder="little")
    if kind in ("s4", "u4"):
        return (values[:, ::2] & 15 | values[:, 1::2] << 4).astype(np.uint8)
    return np.ascontiguousarray(values.astype(DTYPES[kind])).view(np.uint8)


def multiply(opcode, kinds, *fragments):
    """Each lane's elements of D, from its elements of A, B and C."""
    parts = list(map(packed, fragments, kinds[1:]))
    size = 8 if kinds[0] == "f64" else 4
    d_bytes = fragments[2].shape[1] * np.dtype(DTYPES[kinds[0]]).itemsize
    counts = [length // size for length in (*(part.shape[1] for part in parts), d_bytes)]
    names = [f"m{i}" for i in range(sum(counts))]
    a, b, c, d = (f"{{{', '.join(x)}}}" for x in np.split(names, np.cumsum(counts)[:-1]))
    inputs, outputs = names[: -counts[3]], names[-counts[3] :]
    body = f"""
        .reg .b{8 * size} m<{len(names)}>;
        mad.wide.u32 x1, tid, {size * len(inputs)}, a; mad.wide.u32 x2, tid, {d_bytes}, b;
        {"".join(f"ld.global.b{8 * size} {x}, [x1+{size * i}];" for i, x in enumerate(inputs))}
        mma.sync.aligned.{opcode} {d}, {a}, {b}, {c};
        {"".join(f"st.global.b{8 * size} [x2+{size * i}], {x};" for i, x in enumerate(outputs))}"""
    result = np.zeros(fragments[2].shape, DTYPES[kinds[0]])
    return run(body, a=np.hstack(parts), b=result, architecture=89)


@pytest.mark.parametrize(
    ("shape", "bits", "types"),
    [
        ("m16n8k8", 16, "f16.f16.f16.f16"),
        ("m16n8k16", 16, "f32.f16.f16.f32"),
        ("m16n8k16", 16, "f32.bf16.bf16.f32"),
        ("m16n8k4", 32, "f32.tf32.tf32.f32"),
        ("m16n8k8", 32, "f32.tf32.tf32.f32"),
        ("m8n8k4", 64, "f64.f64.f64.f64"),
        ("m8n8k16", 8, "s32.u8.s8.s32"),
        ("m16n8k16", 8, "satfinite.s32.s8.s8.s32"),
        ("m16n8k32", 8, "s32.s8.u8.s32"),
        ("m16n8k32", 8, "f32.e4m3.e4m3.f32"),
        ("m16n8k64", 4, "s32.s4.u4.s32"),
        ("m8n8k128", 1, "s32.b1.b1.s32.and.popc"),
        ("m8n8k128", 1, "s32.b1.b1.s32.xor.popc"),
    ],
)
def test_mma(shape, bits, types):
    m, k = int(shape[1:].partition("n")[0]), int(shape.partition("k")[2])
    kinds = types.removeprefix("satfinite.").split(".")[:4]
    draw = np.random.default_rng(0).integers
    ranges = {"b1": (0, 2), "u4": (0, 16), "u8": (0, 256), "s8": (-128, 128)}
    a, b = (
        draw(*ranges.get(kind, (-8, 8)), size)
        for kind, size in zip(kinds[1:3], [(m, k), (k, 8)], strict=True)
    )
    c = draw(-9, 9, (m, 8)) + (2**31 - 10) * ("satfinite" in types)
    d = (a[:, :, None] ^ b).sum(1) + c if "xor" in types else np.minimum(a @ b + c, 2**31 - 1)
    rows, columns, _ = LAYOUTS[shape, bits](np.arange(m * k // 32))
    depths = LAYOUTS[shape, bits](np.arange(k // 4))[2]
    i = np.arange(m // 4)
    cells = G + 8 * (i >= 2), 2 * T + i % 2
    got = multiply(f"{shape}.row.col.{types}", kinds, a[rows, columns], b[depths, G], c[cells])
    np.testing.assert_array_equal(got, d[cells])


def test_tf32_drops_the_low_bits_of_its_factors():
    a, b, c = np.full((32, 2), 1 + 2.0**-10 + 0.99 * 2.0**-10), np.ones((32, 1)), np.zeros((32, 4))
    got = multiply("m16n8k4.row.col.f32.tf32.tf32.f32", ["f32", "tf32", "tf32", "f32"], a, b, c)
    assert set(got.ravel()) == {4 * (1 + 2.0**-10)}


@pytest.mark.parametrize(("layouts", "total"), [("row.col", "f32"), ("col.row", "f16")])
def test_the_four_products_of_volta(layouts, total):
    draw = np.random.default_rng(0).integers
    a, b, c = draw(-8, 8, (4, 8, 4)), draw(-8, 8, (4, 4, 8)), draw(-8, 8, (4, 8, 8))
    which, i, j = G % 4, np.arange(4), np.arange(8)
    if layouts == "row.col":
        factors = a[which, T + HIGH, i], b[which, i, T + HIGH]
    else:
        factors = a[which, i + HIGH, T], b[which, T, i + HIGH]
    cells = (which, T + HIGH, j)
    if total == "f32":
        cells = (which, (LANE & 1) + (j & 2) + HIGH, (j & 4) + (LANE & 2) + (j & 1))
    kinds = [total, "f16", "f16", total]
    got = multiply(f"m8n8k4.{layouts}.{'.'.join(kinds)}", kinds, *factors, c[cells])
    np.testing.assert_array_equal(got, (a @ b + c)[cells])


ROWS = """.shared .align 16 .b8 tile[512]; mov.u32 r2, tile; mad.lo.u32 r3, tid, 16, r2;
    mad.wide.u32 x1, tid, 16, a; mad.wide.u32 x2, tid, 16, b;
    ld.global.v4.u32 {r4, r5, r6, r7}, [x1];"""
MATRICES = np.arange(256, dtype=np.uint16).reshape(4, 8, 8)


def fragments(matrices):
    return matrices.reshape(4, 32, 2).transpose(1, 0, 2)


@pytest.mark.parametrize("count", [1, 2, 4])
@pytest.mark.parametrize("trans", ["", ".trans"])
def test_ldmatrix(count, trans):
    registers = ", ".join(f"r{4 + i}" for i in range(count))
    body = f"""{ROWS} st.shared.v4.u32 [r3], {{r4, r5, r6, r7}}; bar.sync 0;
        xor.b32 r3, r3, 16; setp.ge.u32 p1, tid, {8 * count}; @p1 mov.u32 r3, -1;
        ldmatrix.sync.aligned.m8n8.x{count}{trans}.shared.b16 {{{registers}}}, [r3];
        st.global.v4.u32 [x2], {{r4, r5, r6, r7}};"""
    got = run(body, a=MATRICES, b=np.zeros((32, 4, 2), np.uint16))
    addressed = MATRICES[:, np.arange(8) ^ 1]
    expected = fragments(addressed.swapaxes(1, 2) if trans else addressed)
    np.testing.assert_array_equal(got[:, :count], expected[:, :count])


def test_stmatrix_and_movmatrix():
    body = f"""{ROWS} movmatrix.sync.aligned.m8n8.trans.b16 r4, r4;
        stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [r3], {{r4, r5, r6, r7}};
        ld.shared.v4.u32 {{r4, r5, r6, r7}}, [r3]; st.global.v4.u32 [x2], {{r4, r5, r6, r7}};"""
    got = run(body, a=fragments(MATRICES), b=MATRICES * 0, architecture=90)
    np.testing.assert_array_equal(got, [MATRICES[0], *MATRICES[1:].swapaxes(1, 2)])
