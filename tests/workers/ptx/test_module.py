"""The interface: what a module says of itself, what it refuses, and how control flows."""

import struct

import numpy as np
import pytest

from tests.workers.ptx.launching import aligned, entry, fault, header, launch, run
from workers.ptx import InvalidLaunch, InvalidPtx, Module, Signature, Unsupported

STORE = "st.global.u32 [own_b], r2;"


def test_parameters_are_laid_out_by_their_alignment():
    module = Module(
        header()
        + """.entry k(.param .s8 c, .param .align 8 .b8 s[12], .param .u16 h,
                      .param .u64 .ptr .global .align 1 y) {
            .reg .b32 r<4>; .reg .b64 x<2>;
            ld.param.s8 r0, [c]; ld.param.u32 r1, [s+8]; ld.param.u16 r2, [h];
            mov.u64 x0, s; ld.param.u32 r3, [x0+4];
            ld.param.u64 x1, [y]; st.global.v4.u32 [x1], {r0, r1, r2, r3};
        }"""
    )
    assert module.kernels == {"k": Signature((0, 8, 20, 24), (1, 12, 2, 8))}
    y = aligned(np.zeros(4, np.int32))
    launch(module, "k", 1, 1, b"\xfe", struct.pack("3i", 1, 2, 3), b"\xff\xff", y)
    assert y.tolist() == [-2, 3, 65535, 2]
    whole = struct.pack("b7x3iHQ", 4, 5, 6, 7, 8, y.ctypes.data)
    module.launch("k", [1], [1], 0, whole, [(y.ctypes.data, 16, "y")])
    assert y.tolist() == [4, 7, 8, 6]


def test_special_registers():
    names = [f"%{name}.{axis}" for name in ("ctaid", "tid", "nctaid", "ntid") for axis in "zyx"]
    names += ["%laneid", "%warpid", "%lanemask_lt", "%lanemask_ge", "%dynamic_smem_size", "WARP_SZ"]
    moves = "".join(f"mov.u32 r{10 + i}, {name};" for i, name in enumerate(names))
    index = "".join(f"mad.lo.u32 r10, r10, r{16 + i}, r{10 + i};" for i in range(1, 6))
    stores = "".join(f"st.global.u32 [x1+{4 * i}], r{10 + i};" for i in range(1, len(names)))
    body = f"{moves} {index} mad.wide.u32 x1, r10, {4 * len(names)}, b; {stores}"
    got = aligned(np.zeros((4, 3, 2, 2, 3, 7, len(names)), np.uint32))
    launch(Module(header() + entry(body)), "k", (2, 3, 4), (7, 3, 2), got, got, shared=24)
    for place in np.ndindex(got.shape[:-1]):
        warp, lane = divmod(21 * place[3] + 7 * place[4] + place[5], 32)
        lanes = [lane, warp, 2**lane - 1, 2**32 - 2**lane, 24, 32]
        assert got[place][1:].tolist() == [*place[1:], *got.shape[:-1], *lanes]


FUNCTIONS = """
.func (.reg .b32 result) factorial(.reg .b32 n) {
    .reg .pred small; .reg .b32 less;
    mov.u32 result, 1; setp.lt.u32 small, n, 2; @small ret;
    sub.u32 less, n, 1; call (result), factorial, (less); mul.lo.u32 result, result, n; ret;
}
.func (.param .b32 result) across(.param .b32 x) {
    .reg .b32 r; ld.param.b32 r, [x]; shfl.sync.bfly.b32 r, r, 1, 31, -1; bar.sync 0;
    st.param.b32 [result], r;
}
.func endless() { call endless; }
.extern .func elsewhere();
"""


def test_recursion_to_a_different_depth_in_each_lane():
    body = """rem.u32 r1, tid, 6; mov.u32 r2, 0; setp.ne.u32 p1, tid, 3;
        @p1 call (r2), factorial, (r1);"""
    expected = [0 if t == 3 else [1, 1, 2, 6, 24, 120][t % 6] for t in range(32)]
    assert run(body + STORE, before=FUNCTIONS).tolist() == expected


def test_collectives_inside_a_call_through_a_pointer():
    body = """mov.u64 x1, across;
        { .param .b32 x; .param .b32 y; st.param.b32 [x], tid;
          shape: .callprototype (.param .b32 _) _ (.param .b32 _);
          call (y), x1, (x), shape; ld.param.b32 r2, [y]; }"""
    assert run(body + STORE, 64, before=FUNCTIONS).tolist() == [t ^ 1 for t in range(64)]
    assert fault(body.replace("across", "99"), before=FUNCTIONS).cause == "bad_jump"


def test_a_jump_table():
    body = """table: .branchtargets one, two, one; rem.u32 r1, tid, LENGTH; mov.u32 r2, 0;
        brx.idx r1, table; one: add.u32 r2, r2, 1; two: add.u32 r2, r2, 10;"""
    assert run(body.replace("LENGTH", "3") + STORE, 6).tolist() == [11, 10, 11] * 2
    assert fault(body.replace("LENGTH", "4")).cause == "bad_jump"


def test_endless_recursion_and_traps():
    assert fault("call endless;", 1, before=FUNCTIONS).cause == "stack_overflow"
    found = fault("setp.eq.u32 p1, r0, 37; @p1 trap;", blocks=2)
    assert (found.kind, found.message) == (
        "trap",
        "thread 5 of block 1 traps at line 11 of the PTX",
    )


def test_work_is_counted_and_bounded():
    def work(turns, **options):
        loop = f"mov.u32 r1, 0; more: add.u32 r1, r1, 1; setp.lt.u32 p1, r1, {turns}; @p1 bra more;"
        return launch(Module(header() + entry(loop)), "k", 2, 40, **options)

    assert work(110) - work(10) == 100 * 3 * 2 * 2  # Three instructions in each of four warps.
    assert work(10, seed=5, max_work=work(10)) == work(10)
    for body in ("forever: bra forever;", ""):
        assert fault(body, 32, 100, max_work=100).kind == "work"


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("wgmma.fence.sync.aligned;", "`wgmma.fence.sync.aligned`"),
        ("cp.async.bulk.commit_group;", "`cp.async.bulk.commit_group`"),
        ("cp.async.bulk.tensor.1d.global.shared::cta [a, {r1}], [r2];", "`cp.async.bulk.tensor"),
        ("tex.1d.v4.f32.s32 {r1, r2, r3, r4}, [a, {r1}];", "`tex.1d.v4.f32.s32`"),
        ("add.rn.strange.f32 r1, r1, r1;", "`add.rn.strange.f32`"),
        ("add.f32x2 x1, x1, x1;", "`add.f32x2`"),
        ("ld.shared::cluster.u32 r1, [r2];", "`ld.shared::cluster.u32`"),
        ("barrier.cluster.arrive;", "`barrier.cluster.arrive`"),
        ("mov.u32 r1, %cluster_ctarank;", "`%cluster_ctarank`"),
        ("call elsewhere;", "a call of `elsewhere`"),
    ],
)
def test_what_is_not_implemented_is_named_and_spoils_only_its_own_kernel(text, named):
    module = Module(header(90) + FUNCTIONS + entry(text, "new") + entry("", "plain"))
    assert launch(module, "plain", 1, 1) > 0
    with pytest.raises(Unsupported) as caught:
        launch(module, "new", 1, 1)
    assert named in str(caught.value)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("bra nowhere;", "`nowhere`"),
        ("add.u32 r1, r1, missing;", "`missing` on line 11"),
        ("ld.global.v2.u32 {r1}, [a];", "moves 2 values"),
        ("ld.param.u64 x1, [second+4];", "outside the parameters"),
        ("???;", "line 11 of the PTX cannot be read: `\\?\\?\\?;`"),
    ],
)
def test_bad_ptx_is_refused_with_its_place(text, words):
    with pytest.raises(InvalidPtx, match=words):
        run(text)


@pytest.mark.parametrize(
    ("directives", "grid", "block", "options", "cause"),
    [
        ("", 0, 32, {}, "grid_size"),
        ("", (1, 65536), 32, {}, "grid_size"),
        ("", 1, (1, 1, 65), {}, "block_size"),
        ("", 1, (32, 33), {}, "block_size"),
        ("", (1, 1, 1, 1), 1, {}, "dimensions"),
        (".maxntid 64, 2", 1, 129, {}, "launch_bounds"),
        (".reqntid 128", 1, (64, 2), {}, "launch_bounds"),
        ("", 1, 32, {"shared": 163 * 1024 - 3}, "shared_size"),
        ("", 1, 32, {"shared": 49153, "max_shared_bytes": 49152}, "shared_size"),
        ("", 217, 1024, {"cooperative": True}, "cooperative_size"),
    ],
)
def test_a_launch_that_a_card_would_refuse_is_refused(directives, grid, block, options, cause):
    module = Module(header() + entry(".shared .u32 s; st.shared.u32 [s], 1;", "k", directives))
    launch(module, "k", 1, 128, shared=163 * 1024 - 4)
    with pytest.raises(InvalidLaunch) as caught:
        launch(module, "k", grid, block, **options)
    assert caught.value.cause == cause


@pytest.mark.parametrize("parameters", [bytes(15), [bytes(8)], [bytes(8), bytes(4)]])
def test_parameters_of_the_wrong_size_are_refused(parameters):
    with pytest.raises(InvalidLaunch, match="bytes"):
        Module(header() + entry("")).launch("k", [1], [1], 0, parameters, [])
