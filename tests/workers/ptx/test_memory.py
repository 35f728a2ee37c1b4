"""Address spaces, atomics, and the checks of each access."""

import ctypes
import struct

import ml_dtypes
import numpy as np
import pytest

from tests.workers.ptx.launching import aligned, entry, fault, header, launch, run
from workers.ptx import Allocation, Fault, Module

COUNT = list(range(1, 33))


@pytest.mark.parametrize(
    ("kind", "dtype"), [("s8", "i1"), ("u8", "u1"), ("s16", "i2"), ("u16", "u2"), ("s32", "i4")]
)
def test_a_load_extends_its_value_to_the_register(kind, dtype):
    a = np.arange(-16, 16).astype(dtype)
    body = f"""mad.wide.u32 x1, tid, {a.itemsize}, a; ld.global.nc.L1::evict_last.{kind} x2, [x1];
        mad.wide.u32 x1, tid, 8, b; st.global.cs.b64 [x1], x2;"""
    assert run(body, a=a, b=np.zeros(32, np.int64)).tolist() == a.tolist()


def test_vectors_keep_their_order():
    a = np.arange(128, dtype=np.uint16)
    body = """mul.wide.u32 x0, tid, 8; add.u64 x1, a, x0; add.u64 x2, b, x0;
        ld.global.v4.u16 {h0, _, h2, h3}, [x1]; st.global.v4.u16 [x2], {h3, h2, 9, h0};"""
    expected = a.reshape(32, 4)[:, ::-1].copy()
    expected[:, 2] = 9
    assert run(body, a=a, b=a * 0).tolist() == expected.ravel().tolist()


def test_each_lane_of_a_generic_access_goes_to_its_own_space():
    body = """.shared .u32 tile[32]; .local .u32 own[2];
        cvta.shared.u64 x1, tile; mad.wide.u32 x1, tid, 4, x1;
        mov.u64 x2, own; cvta.local.u64 x2, x2;
        rem.u32 r1, tid, 3; setp.eq.u32 p1, r1, 1; setp.eq.u32 p2, r1, 2;
        selp.b64 x3, x1, own_a, p1; selp.b64 x3, x2, x3, p2;
        st.u32 [x3], tid; ld.u32 r2, [x3];
        cvta.to.shared.u64 x4, x3; @p1 ld.shared.u32 r2, [x4]; @p2 ld.local.u32 r2, [own];
        isspacep.global p3, x3; @p3 add.u32 r2, r2, 100;
        isspacep.shared p3, x3; @p3 add.u32 r2, r2, 200;
        isspacep.local p3, x3; @p3 add.u32 r2, r2, 300;
        st.u32 [own_b], r2;"""
    assert run(body).tolist() == [t + 100 * (1 + t % 3) for t in range(32)]


def test_an_address_may_be_either_a_tensors_or_a_local_arrays():
    body = """.local .u32 own; cvta.local.u64 x2, own; setp.lt.u32 p1, tid, 9;
        selp.b64 x3, x2, own_b, p1; st.u32 [x3], 1;"""
    assert run(body).tolist() == [0] * 9 + [1] * 23


def test_variables_of_the_module_last_and_the_host_reaches_them():
    variables = """.const .align 4 .f32 scale[2] = {0f40000000, 1.5};
        .global .align 4 .u32 counts[3] = {5, -1}; .global .u64 last = generic(counts)+8;
        .const .align 1 .b8 packed[9] = {7, 0xFF(generic(counts)), 0xFF00(generic(counts))};"""
    body = """ld.global.u64 x1, [last]; red.add.u32 [x1], 1;
        ld.const.f32 r1, [scale+4]; st.global.f32 [own_b], r1;"""
    module = Module(header() + variables + entry(body))
    a, b = aligned(np.zeros(32, np.float32)), aligned(np.zeros(32, np.float32))
    launch(module, "k", 1, 32, a, b)
    assert set(b) == {1.5}
    ctypes.memmove(module.variable("scale").address + 4, struct.pack("f", 8), 4)
    launch(module, "k", 1, 32, a, b)
    counts = module.variable("counts")
    assert set(b) == {8}
    assert struct.unpack("3i", ctypes.string_at(counts.address, counts.size)) == (5, -1, 64)
    packed = ctypes.string_at(module.variable("packed").address, 3)
    assert packed == b"\7" + struct.pack("Q", counts.address)[:2]
    with pytest.raises(KeyError):
        module.variable("absent")


UPDATES = [
    ("add.u32", "u4", lambda a, b: a + b),
    ("add.u64", "u8", lambda a, b: a + b),
    ("min.s32", "i4", np.minimum),
    ("max.u32", "u4", np.maximum),
    ("max.s64", "i8", np.maximum),
    ("and.b32", "u4", np.bitwise_and),
    ("or.b64", "u8", np.bitwise_or),
    ("xor.b32", "u4", np.bitwise_xor),
    ("exch.b64", "u8", lambda a, b: b),
    ("inc.u32", "u4", lambda a, b: np.where(a >= b, 0, a + 1)),
    ("dec.u32", "u4", lambda a, b: np.where((a == 0) | (a > b), b, a - 1)),
    ("cas.b16", "u2", lambda a, b: np.where(a == b, 77, a)),
    ("cas.b64", "u8", lambda a, b: np.where(a == b, 77, a)),
    ("add.f32", "f4", np.add),
    ("add.f64", "f8", np.add),
    ("add.noftz.f16", "f2", np.add),
    ("add.noftz.f16x2", "f2", np.add),
]


def test_each_atomic_returns_the_old_value_and_leaves_the_new():
    def kernel(opcode, size):
        name = {2: "h", 4: "r", 8: "x"}[size]
        return f"""mul.wide.u32 x0, tid, {size}; add.u64 x4, a, x0; add.u64 x5, b, x0;
            ld.global.b{8 * size} {name}1, [x5];
            atom.global.{opcode} {name}2, [x4], {name}1 {", 77" * ("cas" in opcode)};
            st.global.b{8 * size} [x5], {name}2;"""

    rows = [*UPDATES, ("add.noftz.bf16x2", ml_dtypes.bfloat16, np.add)]
    sizes = [np.dtype(dtype).itemsize * (1 + opcode.endswith("x2")) for opcode, dtype, _ in rows]
    kernels = (entry(kernel(rows[i][0], size), f"k{i}") for i, size in enumerate(sizes))
    module = Module(header(90) + "".join(kernels))
    for index, (opcode, dtype, update) in enumerate(rows):
        old, operand = (each.ravel().astype(dtype) for each in np.mgrid[-4:4, -4:4])
        a, b = aligned(old), aligned(operand)
        launch(module, f"k{index}", 1, a.nbytes // sizes[index], a, b)
        assert (a.tolist(), b.tolist()) == (update(old, operand).tolist(), old.tolist()), opcode


def test_the_seed_decides_the_order_of_blocks_warps_and_lanes():
    body = "atom.global.add.u32 r1, [a], 1; st.global.u32 [own_b], r1;"
    tickets = [run(body, 128, 4, seed=seed).reshape(4, 4, 32) for seed in (0, *range(8))]
    assert (tickets[0] == tickets[1]).all()
    assert all(sorted(each.ravel()) == list(range(1, 513)) for each in tickets)
    firsts = np.array([np.unravel_index(each.argmin(), each.shape) for each in tickets])
    assert all(len(set(axis)) > 1 for axis in firsts.T)


@pytest.mark.parametrize("blocks", [9, 108, 250])
def test_every_block_runs_once_in_an_order_that_each_seed_changes(blocks):
    body = "atom.global.add.u32 r1, [a], 1; st.global.u32 [own_b], r1;"
    orders = [tuple(run(body, 1, blocks, seed=seed).argsort()) for seed in range(20)]
    assert all(sorted(order) == list(range(blocks)) for order in orders)
    assert len(set(orders)) == 20
    assert orders[0][:108] == orders[1][:108][::-1]


@pytest.mark.parametrize(
    ("body", "cause", "words"),
    [
        ("ld.global.u32 r1, [own_a+4];", "out_of_bounds", "byte 128 of `a`, which has 128 bytes"),
        ("st.u32 [own_b+-4], 1;", "out_of_bounds", "thread 0 of block 0 writes 4 bytes"),
        ("mov.u64 x1, 0; ld.global.u8 r1, [x1];", "out_of_bounds", "0x0, which is in no alloc"),
        ("ld.global.v2.u32 {r1, r2}, [a+4];", "misaligned", "no multiple of 8"),
        ("red.global.add.u32 [b+2], 1;", "misaligned", "byte 2 of `b`"),
        (".shared .u32 s[4]; st.shared.u32 [s+16], 1;", "out_of_bounds", "byte 16 of shared `s`"),
        ("st.shared.u32 [dynamic+64], 1;", "out_of_bounds", "byte 64 of dynamic shared memory"),
        (".local .u32 own[4]; ld.local.u32 r1, [own+16];", "out_of_bounds", "16 of its local"),
        ("cvta.const.u64 x1, fixed; st.u32 [x1], 1;", "read_only", "`fixed`"),
        ("ld.const.u32 r1, [fixed+4];", "out_of_bounds", "`fixed`"),
        ("cp.async.cg.shared.global [dynamic], [a+128], 16, 1;", "out_of_bounds", "reads 1 bytes"),
        ("cp.async.ca.shared.global [dynamic+4], [a], 8;", "misaligned", "writes 8 bytes"),
    ],
)
def test_a_stray_access_is_a_fault_even_if_its_value_is_unused(body, cause, words):
    before = ".extern .shared .align 16 .b8 dynamic[]; .const .u32 fixed;"
    found = fault(body, before=before, shared=64)
    assert (found.kind, found.cause) == ("memory", cause)
    assert words in found.message


def test_an_access_may_not_leave_its_allocation_for_the_next():
    memory = aligned(np.zeros(64, np.uint32))
    module = Module(header() + entry("ld.global.u32 r1, [own_a+128];"))
    with pytest.raises(Fault, match="byte 128 of `a`"):
        launch(module, "k", 1, 32, memory[:32], memory[32:])
    launch(module, "k", 1, 32, memory, memory[32:])  # Views that overlap are one allocation.


def test_slack_may_be_read_and_not_written():
    memory = aligned(np.zeros(64, np.uint32))
    text = entry("ld.global.u32 r1, [own_a+16];") + entry("st.global.u32 [own_a+4], 1;", "writes")
    module, parameters = Module(header() + text), struct.pack("2Q", memory.ctypes.data, 0)

    def go(name, slack):
        module.launch(
            name, [1], [32], 0, parameters, [Allocation(memory.ctypes.data, 128, "x", slack)]
        )

    go("k", 16)
    for name, slack in (("k", 15), ("writes", 16)):
        with pytest.raises(Fault, match="out of bounds"):
            go(name, slack)


def test_a_pointer_from_memory_may_point_to_any_allocation():
    table, target = aligned([0], np.uint64), aligned(np.zeros(32, np.uint32))
    table[0] = target.ctypes.data
    body = "ld.global.u64 x1, [a]; mad.wide.u32 x1, tid, 4, x1; st.u32 [x1], 3;"
    launch(Module(header() + entry(body)), "k", 1, 32, table, target)
    assert set(target) == {3}


def test_a_short_copy_reads_only_its_bytes_and_fills_with_zeros():
    body = """.shared .align 16 .b8 tile[512]; mov.u32 r2, tile; mad.lo.u32 r2, tid, 16, r2;
        min.u32 r1, tid, 16; cp.async.cg.shared.global.L2::128B [r2], [a], 16, r1;
        cp.async.wait_all; ld.shared.v4.u32 {r4, r5, r6, r7}, [r2];
        mad.wide.u32 x1, tid, 16, b; st.global.v4.u32 [x1], {r4, r5, r6, r7};"""
    got = run(body, 8, a=np.arange(1, 8, dtype=np.uint8), b=np.ones((8, 16), np.uint8))
    assert got.tolist() == [[*range(1, n + 1), *[0] * (16 - n)] for n in range(8)]


UNWRITTEN = """.shared .u32 tile[2]; ld.global.u32 r2, [own_b];
    .loc 1 5 1
    ld.shared.u32 r3, [tile+4];
    .loc 1 7 1
    ld.shared.u32 r1, [tile];
"""


@pytest.mark.parametrize(
    "use",
    [
        "add.u32 r2, r2, r1;",
        "mul.f32 r2, r1, 0f00000000;",
        "max.f32 r2, r1, 0f3f800000;",
        "min.f32 r2, r1, 0fbf800000;",
        "setp.ne.u32 p1, r1, 0; @p1 ret; mov.u32 r2, 1;",
        "mad.wide.u32 x1, r1, 4, a; ld.global.u32 r1, [x1];",
    ],
)
def test_unwritten_shared_memory_that_reaches_a_result_is_a_fault(use):
    found = fault(f"{UNWRITTEN} {use} st.global.u32 [own_b], r2;", before='.file 1 "k.cu"\n')
    assert found.cause == "uninitialised_shared"
    assert "byte 0 of shared `tile` at k.cu:7" in found.message


@pytest.mark.parametrize(
    "use",
    [
        "and.b32 r1, r1, 0;",
        "setp.lt.u32 p1, tid, 99; selp.u32 r1, 0, r1, p1;",
        "sub.u32 r1, r1, r1;",
    ],
)
def test_unwritten_shared_memory_that_changes_nothing_is_none(use):
    body = f"{UNWRITTEN} {use} add.u32 r2, r2, r1; add.u32 r2, r2, 1; st.global.u32 [own_b], r2;"
    assert run(body, b=np.arange(32, dtype=np.uint32)).tolist() == COUNT  # It adds 1 just once.


def test_shared_memory_keeps_nothing_of_an_earlier_block():
    body = """.shared .u32 word; setp.eq.u32 p1, r0, 0; @p1 st.shared.u32 [word], 1;
        atom.shared.add.u32 r1, [word], 1; st.global.u32 [own_b], r1;"""
    assert {fault(body, 1, 2, seed=seed).cause for seed in range(4)} == {"uninitialised_shared"}
