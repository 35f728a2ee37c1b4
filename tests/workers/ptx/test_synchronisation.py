"""Barriers and the collectives of a warp: their results, and their misuse."""

import functools
import operator

import numpy as np
import pytest

from tests.workers.ptx.launching import fault, run

LOAD, STORE = "ld.global.u32 r1, [own_a];", "st.global.u32 [own_b], r2;"
VALUES = [(37 * lane) % 11 - 4 for lane in range(32)]


def results(body, threads=32, **options):
    a, b = np.array(VALUES, np.int32), np.zeros(threads, np.int32)
    return run(f"{LOAD} {body} {STORE}", threads, a=a, b=b, **options).tolist()


@pytest.mark.parametrize("width", [32, 8])
@pytest.mark.parametrize("by", [0, 3, 9])
@pytest.mark.parametrize("mode", ["up", "down", "bfly", "idx"])
def test_shuffles(mode, by, width):
    def expected(lane):  # As the programming guide puts it, with 100 added if the lane is valid.
        start = lane - lane % width
        source = {"up": lane - by, "down": lane + by, "bfly": lane ^ by, "idx": start + by % width}
        valid = start * (mode != "bfly") <= source[mode] < start + width
        return VALUES[source[mode]] + 100 if valid else VALUES[lane]

    control = (32 - width) << 8 | 31 * (mode != "up")
    body = f"shfl.sync.{mode}.b32 r2|p1, r1, {by}, {control}, -1; @p1 add.s32 r2, r2, 100;"
    assert results(body) == list(map(expected, range(32)))


def lanes(group, holds):
    return sum(1 << lane for lane in group if holds(VALUES[lane]))


def folded(function, unsigned=False):
    return lambda group, _: functools.reduce(
        function, [VALUES[lane] % 2**32 if unsigned else VALUES[lane] for lane in group]
    )


VOTE = "setp.gt.s32 p1, r1, -4; vote.sync.{}.pred p2, {}p1, r5; selp.u32 r2, 1, 0, p2;"
COLLECTIVES = {
    VOTE.format("all", ""): lambda group, _: all(VALUES[i] > -4 for i in group),
    VOTE.format("any", "!"): lambda group, _: any(VALUES[i] == -4 for i in group),
    VOTE.format("uni", "!"): lambda group, _: len({VALUES[i] > -4 for i in group}) == 1,
    "setp.gt.s32 p1, r1, 0; vote.sync.ballot.b32 r2, p1, r5;": lambda group, _: lanes(
        group, lambda x: x > 0
    ),
    "match.any.sync.b32 r2, r1, r5;": lambda group, own: lanes(group, lambda x: x == own),
    "mov.b64 x1, {0, r1}; match.any.sync.b64 r2, x1, r5;": lambda group, own: lanes(
        group, lambda x: x == own
    ),
    "shr.u32 r1, lane, 3; match.all.sync.b32 r2|p1, r1, r5; @!p1 mov.u32 r2, 5;": lambda group, _: (
        lanes(group, lambda _: True) if len(group) <= 8 else 5
    ),
    "redux.sync.add.s32 r2, r1, r5;": folded(operator.add),
    "redux.sync.min.s32 r2, r1, r5;": folded(min),
    "redux.sync.max.s32 r2, r1, r5;": folded(max),
    "redux.sync.min.u32 r2, r1, r5;": folded(min, unsigned=True),
    "redux.sync.max.u32 r2, r1, r5;": folded(max, unsigned=True),
    "redux.sync.and.b32 r2, r1, r5;": folded(operator.and_),
    "redux.sync.or.b32 r2, r1, r5;": folded(operator.or_),
    "redux.sync.xor.b32 r2, r1, r5;": folded(operator.xor),
}


@pytest.mark.parametrize("size", [32, 4])
def test_votes_matches_and_reductions_in_groups_of_lanes(size):
    masks = f"and.b32 r5, lane, {32 - size}; shl.b32 r5, {2**size - 1}, r5;"
    for body, expected in COLLECTIVES.items():
        groups = (range(lane - lane % size, lane - lane % size + size) for lane in range(32))
        wanted = [expected(group, own) % 2**32 for group, own in zip(groups, VALUES, strict=True)]
        assert [x % 2**32 for x in results(masks + body)] == wanted, body


def test_lanes_meet_in_a_shuffle_from_two_branches():
    body = """setp.lt.u32 p1, lane, 16; @p1 bra low;
        add.s32 r3, r1, 100; shfl.sync.bfly.b32 r2, r3, 16, 31, -1; bra end;
        low: shfl.sync.bfly.b32 r4, r1, 16, 31, -1; neg.s32 r2, r4; end:"""
    assert results(body) == [-x - 100 for x in VALUES[16:]] + VALUES[:16]


def test_lanes_run_together_again_wherever_the_compiler_put_their_blocks():
    body = """setp.lt.u32 p1, lane, 5; mov.u32 r3, 0; @p1 bra aside;
        back: add.u32 r3, r3, 1; bra again;
        out: activemask.b32 r2; add.u32 r2, r2, r4; bra end;
        again: setp.gt.u32 p2, r3, lane; @p2 bra out; bra back;
        aside: activemask.b32 r4; bra back; end:"""
    assert results("mov.u32 r4, 0;" + body) == [30] * 5 + [-1] * 27


def test_lanes_that_have_exited_are_not_waited_for():
    leave = "setp.ge.u32 p1, tid, 20; @p1 bra late;"
    body = f"{leave} redux.sync.add.s32 r2, r1, -1; bar.sync 0; {STORE} ret; late: ret;"
    assert results(body) == [sum(VALUES[:20])] * 20 + [0] * 12


def test_a_shuffle_from_an_absent_lane_is_a_fault_only_if_its_value_is_kept():
    body = "shfl.sync.down.b32 r2, r1, 4, 31, -1; setp.ge.u32 p1, lane, FIRST; @p1 mov.u32 r2, 0;"
    assert results(body.replace("FIRST", "16"), 20) == VALUES[4:20] + [0] * 4
    found = fault(LOAD + body.replace("FIRST", "17") + STORE, 20)
    assert (found.kind, found.cause) == ("barrier", "absent_lane")


def test_barriers_that_count_and_vote():
    body = """setp.lt.u32 p1, tid, 70; bar.red.popc.u32 r2, 0, p1;
        barrier.red.and.aligned.pred p2, 0, p1; @p2 add.u32 r2, r2, 1000;
        bar.red.or.pred p2, 1, 128, !p1; @p2 add.u32 r2, r2, 100;"""
    assert set(run(body + STORE, 100)) == {170}


PRODUCER = """.shared .u32 tile[32]; mov.u32 r3, tile; mad.lo.u32 r3, lane, 4, r3;
    mov.u32 r2, 0; mov.u32 r4, 0; setp.lt.u32 p1, tid, 32; SETUP
    round: add.u32 r4, r4, 1; @p1 bra produce;
    WAIT_FULL ld.shared.u32 r1, [r3]; add.u32 r2, r2, r1; GIVE_EMPTY bra next;
    produce: st.shared.u32 [r3], r4; GIVE_FULL WAIT_EMPTY
    next: setp.lt.u32 p2, r4, 4; @p2 bra round;"""
NAMED = {
    "SETUP": "",
    "WAIT_FULL": "bar.sync 1, 64;",
    "GIVE_FULL": "bar.arrive 1, 64;",
    "WAIT_EMPTY": "bar.sync 2, 64;",
    "GIVE_EMPTY": "bar.arrive 2, 64;",
}
SPIN = """{{ .reg .pred done; sub.u32 r5, r4, 1; and.b32 r5, r5, 1;
    spin: mbarrier.test_wait.parity.shared.b64 done, [{}], r5; @!done bra spin; }}"""
PHASED = {
    "SETUP": """.shared .b64 full, empty; setp.eq.u32 p2, tid, 0;
        @p2 mbarrier.init.shared.b64 [full], 32; @p2 mbarrier.init.shared.b64 [empty], 32;
        bar.sync 0;""",
    "WAIT_FULL": SPIN.format("full"),
    "GIVE_FULL": "mbarrier.arrive.shared.b64 x1, [full];",
    "WAIT_EMPTY": SPIN.format("empty"),
    "GIVE_EMPTY": "mbarrier.arrive.shared.b64 _, [empty];",
}


@pytest.mark.parametrize("parts", [NAMED, PHASED], ids=["named", "mbarrier"])
@pytest.mark.parametrize("seed", range(3))
def test_a_producer_and_a_consumer(parts, seed):
    def filled(text):
        return functools.reduce(lambda text, part: text.replace(*part), parts.items(), text)

    assert run(filled(PRODUCER + STORE), 64, 2, seed=seed).tolist() == ([0] * 32 + [10] * 32) * 2
    too_soon = PRODUCER.replace("GIVE_EMPTY", "").replace("WAIT_FULL", "WAIT_FULL GIVE_EMPTY")
    assert fault(filled(too_soon), 64, seed=seed).cause == "shared_race"


LOW = "setp.lt.u32 p1, tid, 16;"


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (f"{LOW} @p1 bar.sync 0; bar.sync 0;", "divergent_barrier"),
        (f"{LOW} @p1 barrier.sync 1; @!p1 barrier.sync 2;", "divergent_barrier"),
        (f"{LOW} @p1 bra end; bar.sync 0; end: st.global.u32 [own_b], tid;", "skipped_barrier"),
        ("bar.sync 1, 96;", "barrier_never_fills"),
        (
            "setp.lt.u32 p1, tid, 32; selp.u32 r1, 64, 96, p1; bar.sync 1, r1;",
            "barrier_counts_differ",
        ),
        ("mov.u32 r1, 40; bar.sync 1, r1;", "bad_barrier"),
        (".shared .b64 never; mbarrier.arrive.shared.b64 _, [never];", "bad_mbarrier"),
        ("bar.warp.sync 0xffff;", "lane_not_in_mask"),
        (f"{LOW} @p1 bar.warp.sync -1; bar.sync 0;", "lane_never_arrives"),
        (f"{LOW} @p1 bar.warp.sync -1; @!p1 vote.sync.any.pred p2, p1, -1;", "lane_never_arrives"),
        (f"{LOW} @p1 ret; movmatrix.sync.aligned.m8n8.trans.b16 r1, r2;", "partial_warp"),
    ],
)
def test_misuse_is_a_fault(body, cause):
    found = fault(body, 64)
    assert (found.kind, found.cause) == ("barrier", cause)


def test_an_early_return_that_shares_its_store_skips_no_barrier():
    body = f"{LOW} mov.u32 r2, 7; @p1 bra end; bar.sync 0; mov.u32 r2, 8; end: {STORE}"
    assert run(body, 64).tolist() == [7] * 16 + [8] * 48


def test_a_thread_may_leave_a_loop_of_barriers_for_good():
    body = """mov.u32 r2, tid; again: bar.sync 0; st.global.u32 [own_b], tid;
        add.u32 r2, r2, 64; setp.lt.u32 p1, r2, 100; @p1 bra again;"""
    assert run(body, 64).tolist() == list(range(64))


def test_a_barrier_that_is_not_aligned_may_be_reached_in_two_places():
    assert set(
        run(f"{LOW} @p1 barrier.sync 0; @!p1 barrier.sync 0; mov.u32 r2, 1; {STORE}", 64)
    ) == {1}


GRID_BARRIER = """setp.ne.u32 p1, tid, 0; @p1 ret; red.global.add.u32 [b], 1; mov.u32 r2, %nctaid.x;
    spin: ld.volatile.global.u32 r1, [b]; setp.lt.u32 p1, r1, r2; @p1 bra spin;"""


def test_blocks_can_wait_for_each_other_only_while_the_card_holds_them_all():
    words = np.zeros(1, np.uint32)
    assert run(GRID_BARRIER, 1024, 216, words, words)[0] == 216
    found = fault(GRID_BARRIER, 1024, 219, words, words)
    assert (found.kind, found.cause) == ("deadlock", "endless_wait")
    assert "3 blocks cannot start" in found.message
