/* The barriers of a block: `bar`, `barrier` and `mbarrier`. */
#include "engine.h"

/* A barrier's arguments. Two steps have the same place if they are copies of one in the source. */
enum { BAR_KIND, BAR_PLACE, BAR_NUMBER, BAR_COUNT, BAR_VOTE, BAR_RESULT };
enum { BAR_SYNC, BAR_ARRIVE, BAR_POPC, BAR_AND, BAR_OR };

/* Whether the kernel's step `later` may be in one loop with the step `earlier`. */
static int may_loop_back(const Launch *launch, u32 later, u32 earlier) {
    const Request *request = launch->request;
    for (const Step *s = launch->steps + later; s < launch->steps + request->step_count; s++)
        if (s->run == ptx_branch && s->arg[0] >= request->entry && s->arg[0] <= earlier) return 1;
    return earlier < request->entry; /* In a function, which a loop may call. */
}

/* A thread may exit instead of coming to a barrier. But if it made a store on its way out that the
   others make after the barrier, then it did not leave early: it went round the barrier. */
static void find_bypass(Launch *launch, Block *b, const Barrier *barrier) {
    u32 step = barrier->step - launch->steps, judged = 0;
    for (Warp *w = b->warps; w < b->warps + launch->warps; w++) {
        if (w->live == ALL_LANES) continue;
        EACH_OF(~w->live & LANES_WHERE(w->stored[l] > step), l) {
            if (w->stored[l] != judged && !may_loop_back(launch, judged = w->stored[l], step)) {
                b->bypass = launch->steps + w->stored[l];
                b->bypasser = party(w, b->bypass, l);
                b->bypassed = (Party){b->index, barrier->thread, step};
            }
            w->stored[l] = 0;
        }
    }
}

static void open_barrier(Launch *launch, Block *b, u32 number) {
    Barrier *barrier = &b->barriers[number];
    if (barrier->step->arg[BAR_PLACE]) find_bypass(launch, b, barrier);
    int all_wait = 1;
    EACH_OF(b->live_warps, i)
        all_wait &= barrier->warps & BIT[i] && b->warps[i].at_barrier[number] == b->warps[i].live;
    if (all_wait) order_block(launch, b);
    else
        EACH_OF(barrier->warps, i)
            if (b->warps[i].at_barrier[number])
                give_clock(&b->warps[i], b->warps[i].at_barrier[number], &barrier->clock);
    EACH_OF(barrier->warps, i) {
        Warp *w = &b->warps[i];
        u32 waiting = w->at_barrier[number];
        if (waiting && !all_wait) take_clock(w, barrier->clock);
        if (barrier->voters)
            EACH_OF(waiting, l) {
                const u32 *arg = launch->steps[w->pc[l]].arg;
                ((u32 *)(w->registers + arg[BAR_RESULT]))[l] =
                    arg[BAR_KIND] == BAR_POPC  ? barrier->votes
                    : arg[BAR_KIND] == BAR_AND ? barrier->votes == barrier->voters
                                               : barrier->votes != 0;
            }
        wake(w, waiting, 1);
        w->at_barrier[number] = barrier->arrived[i] = 0;
    }
    if (barrier->clock) memset(barrier->clock, 0, clock_length(launch) * sizeof(u32));
    barrier->warps = barrier->votes = barrier->voters = 0;
    barrier->step = NULL;
    for (u32 i = 0; i < launch->warps; i++) /* A warp may have begun to arrive for the next time. */
        if (barrier->arrived[i] && b->warps[i].at_barrier[number]) {
            u32 lane = LOWEST(b->warps[i].at_barrier[number]);
            barrier->step = launch->steps + b->warps[i].pc[lane], barrier->thread = 32 * i + lane;
        }
}

/* A barrier counts whole warps. Threads that have exited are not waited for. */
static void count_warp(Warp *w, u32 number) {
    Block *b = w->block;
    Barrier *barrier = &b->barriers[number];
    u32 index = w->first_thread / 32;
    if (barrier->arrived[index] && !(w->live & ~barrier->arrived[index]))
        barrier->warps |= BIT[index];
    u32 exited = w->launch->warps - __builtin_popcount(b->live_warps | barrier->warps);
    u32 threads = 32 * __builtin_popcount(barrier->warps);
    int has_all = !(b->live_warps & ~barrier->warps) && threads + 32 * exited >= barrier->expected;
    if (barrier->warps && (has_all || (barrier->expected && threads >= barrier->expected)))
        open_barrier(w->launch, b, number);
}

static void barriers_after_exit(Warp *w) {
    for (u32 number = 0; number < BARRIERS; number++)
        if (w->block->barriers[number].step) count_warp(w, number);
}

STEP(ptx_barrier) {
    Launch *launch = w->launch;
    u32 lane = LOWEST(mask), kind = s->arg[BAR_KIND];
    const u32 *numbers = REGISTER(u32, BAR_NUMBER), *votes = REGISTER(u32, BAR_VOTE);
    u32 number = numbers[lane], count = REGISTER(u32, BAR_COUNT)[lane];
    if (number >= BARRIERS || count % 32)
        fail(launch, (Fault){"bad_barrier", party(w, s, lane), NOBODY, number, count});
    u32 others = mask & LANES_WHERE(numbers[l] != number);
    if (others) { /* They come to this step again, for their own barrier. */
        suspend(w, others, s);
        wake(w, others, 0);
        mask &= ~others;
    }
    Barrier *barrier = &w->block->barriers[number];
    if (!barrier->step) {
        barrier->step = s, barrier->thread = w->first_thread + lane, barrier->expected = count;
    } else {
        u32 place = s->arg[BAR_PLACE], first_place = barrier->step->arg[BAR_PLACE];
        u32 whole = 32 * launch->warps, expected = barrier->expected ? barrier->expected : whole;
        Party first = {w->block->index, barrier->thread, barrier->step - launch->steps};
        if (place && first_place && place != first_place)
            fail(launch, (Fault){"divergent_barrier", party(w, s, lane), first});
        if ((count ? count : whole) != expected)
            fail(launch, (Fault){"barrier_counts_differ", party(w, s, lane), first});
    }
    if (kind >= BAR_POPC) {
        barrier->voters += __builtin_popcount(mask);
        barrier->votes += __builtin_popcount(mask & LANES_WHERE(votes[l]));
    }
    barrier->arrived[w->first_thread / 32] |= mask;
    EACH_LANE put_u32(w->stored, l, mask, 0);
    if (kind == BAR_ARRIVE) {
        give_clock(w, mask, &barrier->clock);
    } else {
        suspend(w, mask, s);
        w->at_barrier[number] |= mask;
    }
    count_warp(w, number);
    return s + 1;
}

static Party waiter(const Warp *w, u32 lanes) {
    return party(w, w->launch->steps + w->pc[LOWEST(lanes)], LOWEST(lanes));
}

/* Every live thread of the block waits for another. */
static _Noreturn void fail_stuck(Launch *launch, Block *b) {
    EACH_OF(b->live_warps, i) {
        const Warp *w = &b->warps[i];
        if (!w->gathering) continue;
        u32 lane = LOWEST(w->gathering), members = w->members[lane];
        u32 with_it = w->gathering & LANES_WHERE(w->pc[l] == w->pc[lane] && w->members[l] == members);
        fail(launch, (Fault){"lane_never_arrives", waiter(w, BIT[lane]),
                             waiter(w, members & w->live & ~with_it), .detail = members});
    }
    const Warp *first = &b->warps[LOWEST(b->live_warps)];
    u32 number = 0;
    while (!first->at_barrier[number]) number++;
    Party one = waiter(first, first->at_barrier[number]);
    EACH_OF(b->live_warps, i) {
        u32 elsewhere = b->warps[i].live & ~b->warps[i].at_barrier[number];
        if (elsewhere)
            fail(launch, (Fault){"divergent_barrier", one, waiter(&b->warps[i], elsewhere)});
    }
    fail(launch, (Fault){"barrier_never_fills", one, NOBODY, .detail = b->barriers[number].expected});
}

/* An mbarrier, as it lies in its 8 bytes of shared memory. */
typedef struct {
    u64 pending : 21, expected : 21, phase : 14, mark : 8;
} Phases;
enum { VALID_MARK = 0xb5, MAX_ARRIVALS = (1 << 20) - 1 };
enum {
    M_INIT, M_INVALIDATE, M_ARRIVE, M_ARRIVE_DROP, M_TEST, M_TEST_PARITY, M_COPIES, M_COPIES_ARRIVE,
};

static PhaseClocks *clocks_at(Warp *w, u32 offset) {
    Block *b = w->block;
    for (u32 i = 0; i < b->phase_count; i++)
        if (b->phases[i].offset == offset) return &b->phases[i];
    u64 bytes = b->phase_count * sizeof(PhaseClocks);
    b->phases = enlarge(w->launch, b->phases, bytes, bytes + sizeof(PhaseClocks));
    b->phases[b->phase_count] = (PhaseClocks){offset, new_clock(w->launch), new_clock(w->launch)};
    return &b->phases[b->phase_count++];
}

static void arrive(Warp *w, const Step *s, u32 lane, Phases *phases, PhaseClocks *clocks, u64 count) {
    if (count > phases->pending) fail(w->launch, (Fault){"bad_mbarrier", party(w, s, lane), NOBODY});
    give_clock(w, BIT[lane], &clocks->gathered);
    w->launch->changes++;
    if ((phases->pending -= count)) return;
    phases->pending = phases->expected;
    phases->phase++;
    join_clocks(w->launch, clocks->completed, clocks->gathered);
}

/* Further arguments: the operation, and 64-bit registers for its operand and its result. */
STEP(ptx_mbarrier) {
    u32 operation = s->arg[ARG_REST];
    u64 address[32] ALIGNED, *result = REGISTER(u64, ARG_REST + 2);
    const u64 *operand = REGISTER(u64, ARG_REST + 1);
    addresses_of(s, r, address);
    Part part;
    locate(w, s, mask, address, 8, 1, &part);
    if (part.lanes != mask || part.space != SHARED)
        fail(w->launch, (Fault){"bad_mbarrier", party(w, s, LOWEST(mask)), NOBODY});
    if (operation >= M_COPIES) land_copies(w, mask, -1);
    const PhaseClocks *taken = NULL;
    EACH_OF(mask, l) {
        Phases *phases = (Phases *)(part.memory + part.offset[l]), before = *phases;
        PhaseClocks *clocks = clocks_at(w, part.offset[l]);
        if (operation == M_INIT ? operand[l] - 1 >= MAX_ARRIVALS : before.mark != VALID_MARK)
            fail(w->launch, (Fault){"bad_mbarrier", party(w, s, l), NOBODY});
        switch (operation) {
        case M_INIT:
            *phases = (Phases){operand[l], operand[l], 0, VALID_MARK};
            set_state(w->block, BIT[l], part.offset, 8, DEFINED);
            break;
        case M_INVALIDATE: phases->mark = 0; break;
        case M_COPIES: give_clock(w, BIT[l], &clocks->gathered); break;
        case M_ARRIVE_DROP: phases->expected -= operand[l]; /* Falls through. */
        case M_ARRIVE:
        case M_COPIES_ARRIVE:
            arrive(w, s, l, phases, clocks, operand[l]);
            memcpy(&result[l], &before, 8);
            break;
        default: {
            Phases token;
            memcpy(&token, &operand[l], 8);
            u64 done = ((operation == M_TEST ? token.phase : operand[l]) ^ before.phase) & 1;
            if (done && clocks != taken) take_clock(w, (taken = clocks)->completed);
            if (!done) note_poll(w, s, address[l], &before, 8);
            result[l] = done;
        }
        }
    }
    return s + 1;
}
