/* Which block, warp and lanes run next, and the steps that change the flow of control. */
#include "engine.h"

enum {
    /* A card starts about this many blocks at once, and later ones in order. */
    SHUFFLED_BLOCKS = 108,
    RUN_OF_BLOCKS = 12, /* In a large grid so many neighbours stay together, for the cache. */
    WAKES_IN_A_TURN = 64,
    /* Spinning this long with no change to memory is a deadlock. */
    IDLE_ROUNDS = 64,
    IDLE_WORK = 1 << 22,
};

static u32 tick(Launch *launch) {
    if (launch->now == UINT32_MAX - 1) fail(launch, (Fault){"too_much_work", NOBODY, NOBODY});
    return ++launch->now;
}

/* Element `i` of a permutation of `count` numbers. The strides are primes above any count. */
static u32 shuffled(u32 i, u32 count, u64 key) {
    static const u32 strides[] = {37, 41, 43, 47, 53, 59, 61, 67, 71, 73, 79, 97};
    return (i * strides[(key >> 32) % 12] + (u32)key % count) % count;
}

/* The same with far more permutations. Each round permutes the numbers below a power of two, and
   the rounds are repeated until the number is in range again. */
static u32 scrambled(u32 i, u32 count, u64 key) {
    u32 bits = 32 - __builtin_clz(count);
    do
        for (int at = 0; at < 64; at += 16) {
            i = (i * ((u8)(key >> at) | 1) + (u8)(key >> (at + 8))) & low_bits(bits);
            i ^= i >> (bits + 1) / 2;
        }
    while (i >= count);
    return i;
}

static u64 block_count(const Launch *launch) {
    return launch->request->grid[0] * launch->request->grid[1] * launch->request->grid[2];
}

static u64 block_at(const Launch *launch, u64 serial) {
    u64 first = serial - serial % SHUFFLED_BLOCKS;
    u32 count = MIN((u64)SHUFFLED_BLOCKS, block_count(launch) - first);
    u32 place = launch->is_backwards ? first + count - 1 - serial : serial - first;
    u32 run = count == SHUFFLED_BLOCKS ? RUN_OF_BLOCKS : 1;
    u64 key = mix(launch->request->seed / 2, first);
    return first + scrambled(place / run, count / run, key) * run + place % run;
}

/* Lanes. */

INLINE void set_pc(Warp *w, u32 lanes, const Step *at) {
    u32 pc = at - w->launch->steps;
    EACH_LANE put_u32(w->pc, l, lanes, pc);
}

static void suspend(Warp *w, u32 lanes, const Step *at) {
    set_pc(w, lanes, at);
    w->active &= ~lanes;
    if (!w->active) w->limit = w->launch->steps;
}

static void wake(Warp *w, u32 lanes, u32 advance) {
    EACH_LANE put_u32(w->pc, l, lanes, w->pc[l] + advance);
    w->ready |= lanes;
    w->limit = w->launch->steps;
}

INLINE u32 earliest(const Warp *w, u32 lanes) {
    u32 pc = UINT32_MAX;
    for (int l = 0; l < 32; l++) {
        u32 candidate = w->pc[l] | -(u32)!(lanes & BIT[l]);
        pc = MIN(pc, candidate);
    }
    return pc;
}

/* The lanes that are furthest behind go first, so lanes that parted meet again. */
static void run_warp(Warp *w) {
    Launch *launch = w->launch;
    u8 *r = w->registers, *reached = launch->request->reached;
    while (w->ready) {
        u32 pc = earliest(w, w->ready);
        w->active = w->ready & LANES_WHERE(w->pc[l] == pc);
        w->ready &= ~w->active;
        w->limit = launch->steps + (w->ready ? earliest(w, w->ready) : launch->request->step_count);
        const Step *s = launch->steps + pc;
        do {
            u32 mask = w->active;
            if (s->guard) {
                const u32 *guard = __builtin_assume_aligned(r + s->guard, 64);
                mask &= LANES_WHERE(guard[l]) ^ s->negate;
            }
            launch->work++;
            if (reached) reached[s - launch->steps] = 1;
            s = mask ? s->run(w, s, r, mask) : s + 1;
        } while (s < w->limit);
        if (w->active) set_pc(w, w->active, s);
        w->ready |= w->active;
        w->active = 0;
    }
}

static void check_work(Warp *w, const Step *s, u32 mask) {
    if (w->launch->work > w->launch->max_work)
        fail(w->launch, (Fault){"too_much_work", party(w, s, LOWEST(mask)), NOBODY});
}

/* Whether the turn of a loop that ends now read just what a recent one did. */
static int is_spinning(Warp *w) {
    u64 trace = w->trace;
    int repeats = 0;
    for (int i = 0; i < RECENT_POLLS; i++) repeats |= w->polls[i] == trace;
    w->polls[w->poll_count++ % RECENT_POLLS] = trace;
    w->trace = 0, w->poll = NULL;
    return repeats;
}

static const Step *jump(Warp *w, const Step *s, u32 mask, const Step *target) {
    if (target <= s) {
        check_work(w, s, mask);
        const Step *poll = w->poll;
        if (poll && is_spinning(w)) {
            suspend(w, mask, target);
            w->asleep |= mask;
            EACH_OF(mask, l) w->members[l] = poll - w->launch->steps; /* For the report. */
            return s + 1;
        }
    }
    if (mask == w->active) return target;
    suspend(w, mask, target);
    w->ready |= mask;
    w->limit = MIN(w->limit, target);
    return s + 1;
}

/* Arguments: the target. */
STEP(ptx_branch) { return jump(w, s, mask, w->launch->steps + s->arg[0]); }

/* Arguments: a register of indices, how many targets there are, and the targets or -1. */
STEP(ptx_branch_by_index) {
    const u32 *index = REGISTER(u32, 0);
    check_work(w, s, mask);
    EACH_OF(mask, l) {
        if (index[l] >= s->arg[1] || s->arg[2 + index[l]] == UINT32_MAX)
            fail(w->launch, (Fault){"bad_jump", party(w, s, l), NOBODY});
        suspend(w, BIT[l], w->launch->steps + s->arg[2 + index[l]]);
    }
    wake(w, mask, 0);
    return s + 1;
}

/* Arguments: a register of step numbers. */
STEP(ptx_return) {
    const u32 *target = REGISTER(u32, 0);
    check_work(w, s, mask);
    suspend(w, mask, s);
    EACH_OF(mask, l) {
        if (target[l] >= w->launch->request->step_count)
            fail(w->launch, (Fault){"bad_jump", party(w, s, l), NOBODY});
        w->pc[l] = target[l];
    }
    wake(w, mask, 0);
    return s + 1;
}

STEP(ptx_exit) {
    check_work(w, s, mask);
    suspend(w, mask, s);
    w->live &= ~mask;
    if (!w->live) w->block->live_warps &= ~BIT[w->first_thread / 32];
    if (w->gathering) { /* They try again, since they need not wait for these lanes. */
        wake(w, w->gathering, 0);
        w->gathering = 0;
    }
    barriers_after_exit(w);
    return s + 1;
}

STEP(ptx_trap) { fail(w->launch, (Fault){"trap", party(w, s, LOWEST(mask)), NOBODY}); }

/* Arguments: a 64-bit register. Time is counted work, so that it is the same on every machine. */
STEP(ptx_clock) {
    EACH_OF(mask, l) REGISTER(u64, 0)[l] = w->launch->work;
    return s + 1;
}

/* Blocks. */

static u64 coordinate(u64 index, const u64 *extent, u64 axis) {
    return axis == 0 ? index % extent[0]
           : axis == 1 ? index / extent[0] % extent[1] : index / extent[0] / extent[1];
}

static void fill_register(Warp *w, const Preset *preset, u64 value) {
    void *lanes = w->registers + preset->offset;
    if (preset->width == 8)
        EACH_LANE((u64 *)lanes)[l] = value;
    else
        EACH_LANE((u32 *)lanes)[l] = value;
}

static void apply_preset(Warp *w, const Preset *preset) {
    const Request *request = w->launch->request;
    u32 *lanes = (u32 *)(w->registers + preset->offset);
    u64 value = 0;
    switch (preset->kind) {
    case CONSTANT: fill_register(w, preset, preset->value); break;
    case WARP: fill_register(w, preset, w->first_thread / 32); break;
    case PARAMETER:
        memcpy(&value, request->parameters + preset->value, preset->size);
        fill_register(w, preset, value);
        break;
    case THREAD_INDEX: {
        u32 extent = request->block[preset->value], first = w->first_thread, below = 1;
        for (u64 axis = 0; axis < preset->value; axis++) below *= request->block[axis];
        EACH_LANE { /* Floats divide such small numbers exactly, and are vectorised. */
            s32 index = (float)(s32)(first + l) / below;
            lanes[l] = index - extent * (s32)((float)index / extent);
        }
        break;
    }
    case LANE: EACH_LANE lanes[l] = l; break;
    case LANE_MASK: /* The value's bits ask for the lanes below, at and above this one. */
        EACH_LANE lanes[l] = (preset->value & 1 ? BIT[l] - 1 : 0) | (preset->value & 2 ? BIT[l] : 0) |
                             (preset->value & 4 ? -BIT[l] - BIT[l] : 0);
    }
}

static Block *new_block(Launch *launch) {
    const Request *request = launch->request;
    Block *b = allocate(launch, sizeof *b);
    b->warps = allocate(launch, launch->warps * sizeof(Warp));
    b->shared = allocate(launch, request->shared_bytes);
    b->state = allocate(launch, request->shared_bytes);
    b->shadow = (Shadow){.size = request->shared_bytes, .is_shared = 1};
    for (b->list.zone_shift = WIDEST_SHIFT; request->shared_bytes > 64u << b->list.zone_shift;)
        b->list.zone_shift++;
    for (u32 i = 0; i < launch->warps; i++) {
        Warp *w = &b->warps[i];
        *w = (Warp){{load, store, update}, launch, b, .first_thread = 32 * i};
        w->registers = allocate(launch, request->register_bytes);
        w->local = allocate(launch, 32 * request->local_bytes);
        for (u64 p = 0; p < request->preset_count; p++) apply_preset(w, &request->presets[p]);
    }
    return b;
}

/* A block's memory is used again. The times in it are all before the start, so they order nothing. */
static void start_block(Launch *launch, Block *b, u64 serial) {
    const Request *request = launch->request;
    b->serial = serial, b->index = block_at(launch, serial);
    b->rounds = b->fenced_warps = 0;
    b->bypass = NULL;
    b->live_warps = low_bits(launch->warps);
    memset(b->shared, 0, request->shared_bytes);
    memset(b->state, NEVER_WRITTEN, request->shared_bytes);
    memset(b->state + request->reserved_offset, DEFINED, request->reserved_bytes);
    for (u32 i = 0; i < launch->warps; i++) {
        Warp *w = &b->warps[i];
        w->live = w->ready = low_bits(MIN(32u, launch->threads - 32 * i));
        w->acquired = w->copy_count = w->trace = 0;
        w->poll = NULL;
        memset(w->stored, 0, sizeof w->stored);
        memset(w->polls, 0, sizeof w->polls);
        EACH_LANE w->pc[l] = request->entry;
        if (request->frame_bytes) /* A local array that is read before it is written holds NaNs. */
            EACH_LANE memset(w->local + l * request->local_bytes, 0xff, request->frame_bytes);
    }
    /* The presets that differ between blocks come first. */
    const Preset *end = request->presets + request->preset_count;
    for (const Preset *p = request->presets; p < end && p->kind == BLOCK_INDEX; p++) {
        u64 value = coordinate(b->index, request->grid, p->value);
        for (u32 i = 0; i < launch->warps; i++) fill_register(&b->warps[i], p, value);
    }
    for (u32 i = 0; i < BARRIERS; i++)
        if (b->barriers[i].step) b->barriers[i] = (Barrier){.clock = b->barriers[i].clock};
    order_block(launch, b);
    b->started = b->synced;
}

static void begin_turn(Launch *launch, Block *b) {
    if (launch->turn_count && launch->turns[launch->turn_count - 1].serial == b->serial) return;
    if (launch->turn_count == launch->turn_capacity) {
        launch->turn_capacity = 2 * launch->turn_capacity + 64;
        launch->turns = enlarge(launch, launch->turns, launch->turn_count * sizeof(Turn),
                                launch->turn_capacity * sizeof(Turn));
    }
    b->resumed = tick(launch);
    launch->turns[launch->turn_count++] = (Turn){b->resumed, b->serial};
}

static u32 wake_sleepers(Launch *launch, Block *b) {
    u32 woken = 0;
    for (u32 i = 0; i < launch->warps; i++) {
        Warp *w = &b->warps[i];
        woken |= w->asleep;
        w->ready |= w->asleep;
        w->asleep = 0;
    }
    return woken;
}

/* Runs a block until it ends, or until it only spins. Returns whether it has ended. */
static int run_block(Launch *launch, Block *b) {
    begin_turn(launch, b);
    u64 changes = launch->changes;
    for (u32 wakes = 0;;) {
        u64 key = mix(mix(launch->request->seed, b->index), b->rounds++);
        u32 ran = 0, first = shuffled(0, launch->warps, key);
        u32 stride = shuffled(1, launch->warps, key) + launch->warps - first;
        if (stride >= launch->warps) stride -= launch->warps;
        for (u32 i = 0, at = first; i < launch->warps; i++) {
            ran |= b->warps[at].ready;
            run_warp(&b->warps[at]);
            at += stride;
            if (at >= launch->warps) at -= launch->warps;
        }
        if (!b->live_warps) return 1;
        if (ran) continue;
        if (!wake_sleepers(launch, b)) fail_stuck(launch, b);
        if (changes == launch->changes || ++wakes == WAKES_IN_A_TURN) return 0;
        changes = launch->changes;
    }
}

static _Noreturn void fail_spinning(Launch *launch, Block *b, u64 unstarted) {
    Warp *w = b->warps;
    while (!w->ready) w++;
    u32 lane = LOWEST(w->ready);
    Party spinner = party(w, launch->steps + w->members[lane], lane);
    fail(launch, (Fault){"endless_wait", spinner, NOBODY, .detail = unstarted});
}

/* Blocks run one after another. Those that wait stay resident, and ever more are started for them. */
static void run_grid(Launch *launch) {
    u64 total = block_count(launch), started = 0, batch = 1, idle_rounds = 0, idle_since = 0;
    u64 capacity = MIN(total, launch->request->resident_blocks), waiting = 0;
    Block **blocks = allocate(launch, capacity * sizeof *blocks); /* The waiting ones come first. */
    while (started < total || waiting) {
        u64 changes = launch->changes, started_before = started, ended = 0;
        for (u64 i = 0; i < waiting;) {
            Block *b = blocks[i];
            if (run_block(launch, b))
                blocks[i] = blocks[--waiting], blocks[waiting] = b, ended++;
            else
                i++;
        }
        batch = ended || !waiting ? 1 : MIN(2 * batch, capacity);
        for (u64 i = 0; i < batch && started < total && waiting < capacity; i++) {
            if (!blocks[waiting]) blocks[waiting] = new_block(launch);
            start_block(launch, blocks[waiting], started++);
            waiting += !run_block(launch, blocks[waiting]);
        }
        if (ended || started != started_before || changes != launch->changes)
            idle_rounds = 0, idle_since = launch->work;
        else if (++idle_rounds > IDLE_ROUNDS && launch->work - idle_since > IDLE_WORK)
            fail_spinning(launch, blocks[0], total - started);
    }
}
