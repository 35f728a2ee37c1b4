"""What orders two accesses, and what does not."""

import numpy as np
import pytest

from tests.workers.ptx.launching import fault, run

pytestmark = pytest.mark.parametrize("seed", range(3))

TILE = ".shared .align 16 .b8 tile[1024]; mov.u32 r2, tile; ld.global.u32 r1, [own_a];\n"
FILES = '.file 1 "/home/user/swap.cu"\n.file 2 "/usr/local/cuda/include/cub/util.cuh"\n'


def swap(barrier, partner, kind="u32"):
    size = int(kind[1:]) // 8
    return f"""{TILE} mad.lo.u32 r3, tid, {size}, r2;
        .loc 1 10 1
        st.shared.{kind} [r3], r1;
        {barrier}
        xor.b32 r4, tid, {partner}; mad.lo.u32 r3, r4, {size}, r2;
        .loc 1 12 1
        .loc 2 700 3, function_name name, inlined_at 1 12 1
        ld.shared.{kind} r1, [r3];
        st.global.u32 [own_b], r1;"""


HALF_WARPS = "and.b32 r5, lane, 16; shl.b32 r5, 0xffff, r5; bar.warp.sync r5;"
WARP_PAIRS = "shr.u32 r5, tid, 6; add.u32 r5, r5, 1; bar.sync r5, 64;"


@pytest.mark.parametrize(
    ("barrier", "reach"),
    [("", 0), (HALF_WARPS, 15), ("bar.warp.sync -1;", 31), (WARP_PAIRS, 63)],
)
def test_a_barrier_orders_its_own_threads_and_no_others(barrier, reach, seed):
    swapped = run(swap(barrier, reach), 256, 2, seed=seed)
    assert swapped.tolist() == ((np.arange(512) ^ reach) + 1).tolist()
    assert fault(swap(barrier, reach + 1), 256, 2, seed=seed).cause == "shared_race"


def test_a_report_names_both_threads_and_the_users_lines(seed):
    found = fault(swap("", 1), 8, before=FILES, seed=seed)
    assert (found.kind, found.message) == (
        "race",
        "race on byte 4 of shared `tile`: thread 1 of block 0 writes it at swap.cu:10 and "
        "thread 0 reads it at swap.cu:12, with no barrier between them; "
        "even the lanes of one warp need `__syncwarp()` or `__syncthreads()`",
    )


def test_a_race_is_found_whatever_the_values(seed):
    run(swap("bar.sync 0;", 32), 64, a=np.zeros(64, np.uint32), seed=seed)
    assert fault(swap("", 32), 64, a=np.zeros(64, np.uint32), seed=seed).cause == "shared_race"


@pytest.mark.parametrize("kind", ["u8", "u16"])
def test_neighbours_in_one_word_do_not_race(kind, seed):
    assert run(swap("", 0, kind), 64, seed=seed).tolist() == list(range(1, 65))
    assert fault(swap("", 1, kind), 64, seed=seed).cause == "shared_race"


def test_a_narrow_access_meets_an_earlier_wide_one(seed):
    body = f"""{TILE} mad.lo.u32 r3, tid, 16, r2; st.shared.v4.u32 [r3], {{r1, r1, r1, r1}};
        ld.shared.u8 r1, [r3+OFFSET];"""
    run(body.replace("OFFSET", "15"), seed=seed)
    assert fault(body.replace("OFFSET", "16"), seed=seed).cause == "shared_race"


def test_order_passes_from_one_pair_of_lanes_to_the_next(seed):
    def pairs(bit):
        return f"""xor.b32 r5, lane, {bit}; shl.b32 r5, 1, r5; shl.b32 r6, 1, lane;
            or.b32 r5, r5, r6; bar.warp.sync r5;"""

    run(swap(pairs(1) + pairs(2), 3), seed=seed)
    assert fault(swap(pairs(1) + pairs(2), 4), seed=seed).cause == "shared_race"


@pytest.mark.parametrize("place", ["shared.u32 [tile]", "global.u32 [b]"])
def test_equal_values_are_benign_and_others_are_not(place, seed):
    space, address = place.split()
    run(f"{TILE} st.{place}, 7; ld.{space} r1, {address};", 96, 3, seed=seed)
    assert fault(f"{TILE} st.{place}, tid;", 96, seed=seed).kind == "race"
    last_changes_it = f"{TILE} st.{place}, 7; setp.eq.u32 p1, tid, 31; @p1 st.{place}, 8;"
    assert fault(last_changes_it, seed=seed).kind == "race"


def test_all_lanes_may_store_a_sum_that_they_round_differently(seed):
    fold = "shfl.sync.bfly.b32 r3, r2, {}, 31, -1; add.f32 r2, r2, r3;"
    body = f"""ld.global.f32 r1, [own_a]; mul.f32 r2, r1, r1;
        shfl.sync.bfly.b32 r3, r2, 16, 31, -1; fma.rn.f32 r2, r1, r1, r3;
        {"".join(map(fold.format, (8, 4, 2, 1)))} st.global.f32 [own_b], r2;
        shr.u32 r4, tid, SHIFT; mad.wide.u32 x1, r4, 4, b; st.global.f32 [x1+4096], r2;"""
    a, b = np.random.default_rng(0).normal(size=1024).astype("f4"), np.zeros(1056, "f4")
    sums = run(body.replace("SHIFT", "5"), 1024, a=a, b=b, seed=seed)
    assert len(set(sums)) > 32
    np.testing.assert_allclose(sums[1024:], (a * a).reshape(32, 32).sum(1), rtol=1e-6)
    assert fault(body.replace("SHIFT", "6"), 1024, a=a, b=b, seed=seed).cause == "global_race"


def test_a_value_that_one_warp_agrees_on_still_needs_a_barrier_for_another(seed):
    body = f"{TILE} setp.lt.u32 p1, tid, 32; @p1 st.shared.u32 [tile], 7; ld.shared.u32 r1, [tile];"
    assert fault(body, 64, seed=seed).cause == "shared_race"


def test_a_write_meets_any_of_many_readers(seed):
    body = """ld.global.u32 r1, [b]; st.global.u32 [own_a], r1; bar.sync 0;
        setp.eq.u32 p1, r0, 70; @p1 st.global.u32 [b], 5;"""
    found = fault(body, 64, 2, seed=seed)
    assert (found.cause, found.label) == ("global_race", "b")
    assert "of block 0" in found.message and "thread 6 of block 1" in found.message
    run(body.replace("70", "40"), 64, seed=seed)


def test_a_clamped_load_is_a_race_only_if_its_value_is_kept(seed):
    body = """min.u32 r2, r0, 69; mad.wide.u32 x1, r2, 4, b; ld.global.u32 r1, [x1];
        add.u32 r1, r1, 1; setp.le.u32 p1, r0, LAST; @p1 st.global.u32 [own_b], r1;"""
    assert run(body.replace("LAST", "69"), 64, 3, seed=seed).tolist() == [1] * 70 + [0] * 122
    assert fault(body.replace("LAST", "191"), 64, 3, seed=seed).cause == "global_race"


def handover(release, acquire):
    """Block 1 hands a value to block 0, which spins until a flag is set."""
    return f"""setp.eq.u32 p1, bid, 0; @p1 bra wait;
        st.global.u32 [a], 42; {release} ret;
        wait: {acquire} setp.eq.u32 p1, r1, 0; @p1 bra wait;
        ld.global.u32 r1, [a]; st.global.u32 [b], r1;"""


ACQUIRE = "ld.acquire.gpu.global.u32 r1, [b+4];"


@pytest.mark.parametrize(
    "release",
    [
        "st.release.gpu.global.u32 [b+4], 1;",
        "fence.acq_rel.gpu; st.relaxed.gpu.global.u32 [b+4], 1;",
        "membar.gl; atom.global.exch.b32 r1, [b+4], 1;",
        "membar.sys; st.volatile.global.u32 [b+4], 1;",
        "red.release.gpu.global.add.u32 [b+4], 1;",
    ],
)
def test_a_fence_and_a_flag_order_two_blocks(release, seed):
    assert run(handover(release, ACQUIRE), 1, 2, seed=seed)[0] == 42


@pytest.mark.parametrize(
    "release",
    [
        "st.relaxed.gpu.global.u32 [b+4], 1;",
        "membar.cta; atom.global.exch.b32 r1, [b+4], 1;",
        "atom.global.exch.b32 r1, [b+4], 1; membar.gl;",
        "membar.gl; st.global.u32 [a], 43; atom.global.exch.b32 r1, [b+4], 1;",
        "membar.gl; st.global.u32 [b+4], 1;",
    ],
)
def test_a_chain_with_a_link_missing_does_not(release, seed):
    assert fault(handover(release, ACQUIRE), 1, 2, seed=seed).cause == "global_race"


@pytest.mark.parametrize("load", ["membar.gl; ld.global", "ld.global.cg"])
def test_a_plain_flag_is_a_race_and_not_a_hang(load, seed):
    body = handover("membar.gl; st.global.u32 [b+4], 1;", f"{load}.u32 r1, [b+4];")
    assert fault(body, 1, 2, seed=seed, max_work=10**5).cause == "global_race"


def test_a_fence_covers_other_threads_only_after_a_barrier(seed):
    body = """setp.eq.u32 p1, bid, 0; @p1 bra wait;
        st.global.u32 [own_a], 42; BARRIER
        setp.eq.u32 p1, tid, 0; @p1 st.release.gpu.global.u32 [b], 1; ret;
        wait: ld.acquire.gpu.global.u32 r1, [b]; setp.eq.u32 p1, r1, 0; @p1 bra wait;
        ld.global.u32 r1, [own_a+256]; st.global.u32 [own_a], r1;"""
    run(body.replace("BARRIER", "bar.sync 0;"), 64, 2, seed=seed)
    assert fault(body.replace("BARRIER", ""), 64, 2, seed=seed).cause == "global_race"


def test_a_volatile_flag_in_shared_memory_may_be_polled(seed):
    body = f"""{TILE} setp.eq.u32 p2, tid, 0; @p2 st.shared.u32 [tile], 0; bar.sync 0;
        setp.ne.u32 p1, tid, 40; @p1 bra wait;
        st.shared.u32 [tile+4], 9; membar.cta; st.volatile.shared.u32 [tile], 1;
        wait: ld.volatile.shared.u32 r1, [tile]; setp.eq.u32 p1, r1, 0; @p1 bra wait;
        ld.shared.u32 r1, [tile+4]; st.global.u32 [own_b], r1;"""
    assert set(run(body, 64, seed=seed)) == {9}


def test_a_load_that_only_saves_an_atomic_is_no_race(seed):
    body = """ld.global.u32 r1, [b]; setp.le.u32 p1, r0, r1; @p1 bra done;
        atom.global.max.u32 r1, [b], r0; done:"""
    assert run(body, 64, 4, seed=seed)[0] == 255
    assert fault(body.replace("max", "add"), 64, 4, seed=seed).cause == "global_race"


def copy(wait):
    """Each thread copies its word in one group and a second word in the next."""
    return f"""{TILE} mad.lo.u32 r3, tid, 4, r2;
        cp.async.ca.shared.global [r3], [own_a], 4; cp.async.commit_group;
        cp.async.ca.shared.global [r3+512], [own_a], 4; cp.async.commit_group;
        {wait}
        xor.b32 r3, r3, 128; ld.shared.u32 r1, [r3+OFFSET]; st.global.u32 [own_b], r1;"""


def test_an_asynchronous_copy_lands_at_its_wait(seed):
    def body(wait, offset):
        return copy(wait).replace("OFFSET", str(offset))

    expected = ((np.arange(64) ^ 32) + 1).tolist()
    assert run(body("cp.async.wait_group 1; bar.sync 0;", 0), 64, seed=seed).tolist() == expected
    assert run(body("cp.async.wait_all; bar.sync 0;", 512), 64, seed=seed).tolist() == expected
    too_early = body("cp.async.wait_group 1; bar.sync 0;", 512)
    assert fault(too_early, 64, seed=seed).cause == "copy_in_flight"
    assert fault(body("bar.sync 0; cp.async.wait_all;", 0), 64, seed=seed).cause == "shared_race"


def test_an_asynchronous_copy_may_not_start_while_others_read(seed):
    body = f"""{TILE} mad.lo.u32 r3, tid, 4, r2; st.shared.u32 [r3], 0; bar.sync 0;
        xor.b32 r4, r3, 128; ld.shared.u32 r1, [r4];
        cp.async.ca.shared.global [r3], [own_a], 4; bar.sync 0; cp.async.wait_all;"""
    assert fault(body, 64, seed=seed).cause == "shared_race"
