/* Which accesses happen before which.

Each access is stamped with the launch's time. It is ordered before a thread's present if since then:
- all threads of their block met at a barrier;
- the two lanes met in a warp collective;
- a named barrier or an mbarrier carried a vector clock from the one to the other; or
- it was fenced, its block then wrote atomically, and the thread has seen an atomic write made later.
The last rule follows a chain by time and not by address, so it errs towards silence. */
#include "engine.h"

static u64 serial_at(const Launch *launch, u32 time) {
    u64 low = 0, high = launch->turn_count;
    while (high - low > 1) {
        u64 middle = (low + high) / 2;
        if (launch->turns[middle].time <= time) low = middle; else high = middle;
    }
    return launch->turns[low].serial;
}

/* Up to when the accesses of a thread of the same block are ordered before this lane. */
static u32 known_until(const Warp *w, u32 lane, u32 other) {
    u32 time = w->known ? w->known[other] : 0;
    if (other - w->first_thread < 32) {
        time = MAX(time, w->synced);
        if (w->pair_synced) time = MAX(time, w->pair_synced[lane][other % 32]);
    }
    return time;
}

static int is_ordered(const Warp *w, u32 thread, Access earlier, int is_shared) {
    const Launch *launch = w->launch;
    const Block *b = w->block;
    u32 other = earlier & TAG_THREAD, time = TIME_OF(earlier);
    if (!time) return 1;
    u64 serial = is_shared || time >= b->resumed ? b->serial : serial_at(launch, time);
    if (serial == b->serial &&
        (other == thread || time < b->synced || time < known_until(w, thread % 32, other)))
        return 1;
    if (time >= w->acquired || serial >= launch->published_capacity) return 0;
    const Published *published = launch->published[serial];
    int scope = serial == b->serial ? WITHIN_BLOCK : WITHIN_GRID;
    return published && (time < published->all[scope] || time < published->threads[other][scope]);
}

/* Raises each lane's time to the latest at which it met one of these lanes. */
INLINE void join_pairs(const Warp *w, u32 lanes, u32 *times) {
    EACH_OF(w->pair_synced ? lanes : 0, lane) {
        const u32 *met = w->pair_synced[lane];
        EACH_LANE times[l] = MAX(times[l], met[l]);
    }
}

static void order_lanes(Warp *w, u32 lanes) {
    u32 now = tick(w->launch);
    if (lanes == w->live) {
        w->synced = now;
        return;
    }
    if (!w->pair_synced) w->pair_synced = allocate(w->launch, 32 * sizeof *w->pair_synced);
    u32 joined[32] ALIGNED = {0};
    join_pairs(w, lanes, joined);
    EACH_LANE put_u32(joined, l, lanes, now);
    EACH_OF(lanes, member) memcpy(w->pair_synced[member], joined, sizeof joined);
}

static void order_block(Launch *launch, Block *b) {
    u32 acquired = 0;
    for (u32 i = 0; i < launch->warps; i++) acquired = MAX(acquired, b->warps[i].acquired);
    for (u32 i = 0; i < launch->warps; i++) b->warps[i].acquired = acquired;
    b->synced = tick(launch);
    /* All that the shadow holds is now harmless, so its cells can be wide again. */
    b->shadow.shift = WIDEST_SHIFT;
    memset(b->shadow.has, 0, sizeof b->shadow.has);
    b->shadow.has_updates = b->list.count = b->list.read_zones = b->list.written_zones = 0;
}

/* A clock has a time for each thread of the block, and then the latest `acquired`. */
static u32 clock_length(const Launch *launch) { return 32 * launch->warps + 1; }

static u32 *new_clock(Launch *launch) { return allocate(launch, clock_length(launch) * sizeof(u32)); }

static void join_clocks(const Launch *launch, u32 *restrict into, const u32 *restrict from) {
    for (u32 i = 0, length = clock_length(launch); i < length; i++) into[i] = MAX(into[i], from[i]);
}

/* Raises the times of a warp's lanes to include all that is ordered before these lanes' present. */
static void cover(Warp *w, u32 lanes, u32 *times) {
    u32 now = tick(w->launch), synced = w->synced;
    EACH_LANE times[l] = MAX(times[l], synced);
    EACH_LANE put_u32(times, l, lanes, now);
    if (lanes != ALL_LANES) join_pairs(w, lanes, times);
}

static void give_clock(Warp *w, u32 lanes, u32 **clock) {
    Launch *launch = w->launch;
    if (!*clock) *clock = new_clock(launch);
    if (w->known) join_clocks(launch, *clock, w->known);
    cover(w, lanes, *clock + w->first_thread);
    u32 *acquired = *clock + clock_length(launch) - 1;
    *acquired = MAX(*acquired, w->acquired);
}

static void take_clock(Warp *w, const u32 *clock) {
    if (!clock) return;
    if (!w->known) w->known = new_clock(w->launch);
    join_clocks(w->launch, w->known, clock);
    u32 acquired = clock[clock_length(w->launch) - 1];
    if (acquired > w->block->started) w->acquired = MAX(w->acquired, acquired);
}

/* A fence covers the lanes' own accesses, and all that are ordered before them. */
static void fence(Warp *w, u32 lanes, int block_scope) {
    Block *b = w->block;
    for (int scope = 0; scope <= (block_scope ? WITHIN_BLOCK : WITHIN_GRID); scope++) {
        b->fenced[scope] = b->synced;
        cover(w, lanes, w->fenced[scope]);
        for (u32 i = 0; w->known && i < w->launch->warps; i++) {
            u32 *fenced = b->warps[i].fenced[scope];
            EACH_LANE fenced[l] = MAX(fenced[l], w->known[32 * i + l]);
        }
    }
    b->fenced_warps |= w->known ? low_bits(w->launch->warps) : BIT[w->first_thread / 32];
}

static void publish(Launch *launch, Block *b) {
    if (b->serial >= launch->published_capacity) {
        u64 capacity = 2 * b->serial + 64;
        launch->published = enlarge(launch, launch->published,
                                    launch->published_capacity * sizeof(Published *),
                                    capacity * sizeof(Published *));
        launch->published_capacity = capacity;
    }
    Published **published = &launch->published[b->serial];
    if (!*published)
        *published = allocate(launch, sizeof(Published) + 32 * launch->warps * sizeof(u32[SCOPES]));
    for (int scope = 0; scope < SCOPES; scope++) {
        (*published)->all[scope] = b->fenced[scope];
        EACH_OF(b->fenced_warps, i)
            EACH_LANE(*published)->threads[32 * i + l][scope] = b->warps[i].fenced[scope][l];
    }
    b->fenced_warps = 0;
}

INLINE u32 release_slot(u64 address) { return (address / 16 * 0x9e3779b1u >> 8) % RELEASE_SLOTS; }

static void release_at(Warp *w, u64 address) {
    Launch *launch = w->launch;
    if (w->block->fenced_warps) publish(launch, w->block);
    if (!launch->published) return;
    if (!launch->released) launch->released = allocate(launch, RELEASE_SLOTS * sizeof(u32));
    launch->released[release_slot(address)] = launch->now;
}

static void acquire_at(Warp *w, u64 address) {
    const u32 *released = w->launch->released;
    if (released) w->acquired = MAX(w->acquired, released[release_slot(address)]);
}

/* Arguments: whether it reaches only the block. */
STEP(ptx_fence) {
    fence(w, mask, s->arg[0]);
    if (!w->poll) w->poll = s; /* A loop with a fence may be waiting on a plain load. */
    return s + 1;
}
