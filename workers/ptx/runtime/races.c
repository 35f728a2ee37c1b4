/* The shadow of memory, which finds two accesses that conflict with nothing to order them. */
#include "engine.h"

/* One instruction's accesses to one region, or to shared memory. */
typedef struct {
    Warp *warp;
    const Step *step;
    Shadow *shadow;
    const u64 *offset;
    u32 size;
    s32 region; /* -1 for shared memory. */
} Touch;

static Access *cells(Launch *launch, Access **level, const Shadow *shadow, u32 shift, u32 each) {
    if (!level[shift])
        level[shift] = allocate(launch, ((shadow->size >> shift) + 1) * each * sizeof(Access));
    return level[shift];
}

static void split_cells(Launch *launch, Access **level, const Shadow *shadow, u32 shift, u32 each) {
    const Access *wide = level[shadow->shift];
    Access *narrow = cells(launch, level, shadow, shift, each);
    u32 by = shadow->shift - shift;
    for (u64 i = 0; i <= shadow->size >> shift; i++)
        for (u32 k = 0; k < each; k++)
            if (wide[(i >> by) * each + k].time) narrow[i * each + k] = wide[(i >> by) * each + k];
}

static void fit_cells(Launch *launch, Shadow *shadow, u32 size) {
    u32 shift = LOWEST(size);
    if (shift >= shadow->shift) return;
    if (shadow->has_writes) split_cells(launch, shadow->writes, shadow, shift, 1);
    if (shadow->has_reads) split_cells(launch, shadow->reads, shadow, shift, 2);
    shadow->shift = shift;
}

static int is_strong(u32 flags, int is_shared) {
    return flags & (is_shared ? STRONG : STRONG | STRONG_IF_GLOBAL);
}

enum { READ_AFTER_WRITE, WRITE_AFTER_READ, WRITE_AFTER_WRITE };

/* Judges two accesses that may be unordered. Returns whether the value read is to be poisoned. */
static __attribute__((noinline)) int conflict(const Touch *t, u32 lane, Access earlier, int kind) {
    Warp *w = t->warp;
    Launch *launch = w->launch;
    int is_shared = t->shadow->is_shared;
    u32 thread = w->first_thread + lane, other = earlier.tag & TAG_THREAD;
    const Step *step = launch->steps + (earlier.tag >> TAG_STEP_SHIFT);
    u32 flags = t->step->arg[ARG_FLAGS], other_flags = step->arg[ARG_FLAGS];
    int both_strong = is_strong(flags, is_shared) && is_strong(other_flags, is_shared);
    if (both_strong && (is_shared || !((flags | other_flags) & BLOCK_SCOPE))) return 0;
    if (is_ordered(w, thread, earlier, is_shared)) return 0;
    u64 serial = is_shared ? w->block->serial : serial_at(launch, earlier.time);
    int same_block = serial == w->block->serial, same_warp = same_block && other / 32 == thread / 32;
    if (both_strong && same_block) return 0;
    /* The reader may be one of the threads that all wrote this value. */
    if (kind == READ_AFTER_WRITE && !(earlier.tag & TAG_UPDATE) &&
        (earlier.tag & TAG_OTHERS_AGREE || (same_warp && earlier.tag & TAG_WARP_AGREES)))
        return 0;

    u64 base = is_shared ? SHARED_WINDOW : launch->request->regions[t->region].address;
    Fault fault = {is_shared ? "shared_race" : both_strong ? "narrow_scope" : "global_race",
                   party(w, t->step, lane), {block_at(launch, serial), other, step - launch->steps},
                   base + t->offset[lane], t->size, t->region};
    if (launch->request->replicated && same_block && !is_shared) {
        /* Triton keeps a warp's lanes together, and has many threads load what one will use. */
        if (kind == WRITE_AFTER_READ || (same_warp && step != t->step)) return 0;
        if (kind == READ_AFTER_WRITE) return doubt(launch, fault);
    }
    fail(launch, fault);
}

/* The times that are surely ordered, or surely this block's, so that most cells need no call. */
typedef struct {
    u32 own_since, settled_span;
} Horizon;

INLINE Horizon horizon_of(const Touch *t) {
    const Block *b = t->warp->block;
    u32 since = t->shadow->is_shared ? 0 : b->resumed;
    return (Horizon){since, b->synced > since ? b->synced - since : 0};
}

INLINE int is_settled(Horizon h, Access a) { return !a.time | (a.time - h.own_since < h.settled_span); }

INLINE int is_harmless(Horizon h, Access a, u32 thread) {
    return is_settled(h, a) | ((a.time >= h.own_since) & ((a.tag & TAG_THREAD) == thread));
}

/* How unlikely it is that something will order a read before this thread's neighbours. */
INLINE u32 distance(Horizon h, Access a, u32 thread) {
    u32 apart = (a.tag & TAG_THREAD) ^ thread;
    u32 level = a.time < h.own_since ? 3 : (apart > 31) + (apart > 0);
    return is_settled(h, a) ? 0 : 2 * level + !!(a.tag & TAG_UPDATE);
}

/* Keeps the latest read, and the more distant of the two before it. */
INLINE void add_read(Horizon h, Access *pair, Access read, u32 thread) {
    if (!is_settled(h, pair[0]) && distance(h, pair[0], thread) >= distance(h, pair[1], thread))
        pair[1] = pair[0];
    pair[0] = read;
}

INLINE Access stamp(const Touch *t) {
    const Warp *w = t->warp;
    return (Access){w->launch->now, (u32)(t->step - w->launch->steps) << TAG_STEP_SHIFT | w->first_thread};
}

/* Notes reads, or atomics if `tag` is TAG_UPDATE. Returns the lanes whose value is to be poisoned. */
static u32 note_reads(const Touch *t, u32 mask, u32 tag) {
    Launch *launch = t->warp->launch;
    Shadow *shadow = t->shadow;
    fit_cells(launch, shadow, t->size);
    u32 shift = shadow->shift, count = t->size >> shift, poisoned = 0;
    const Access *writes = shadow->has_writes ? shadow->writes[shift] : NULL;
    Access *reads = cells(launch, shadow->reads, shadow, shift, 2), now = stamp(t);
    shadow->has_reads = 1;
    Horizon h = horizon_of(t);
    EACH_OF(mask, l) {
        Access read = {now.time, now.tag | tag | l};
        u32 thread = read.tag & TAG_THREAD;
        for (u64 i = t->offset[l] >> shift, end = i + count; i < end; i++) {
            if (writes && !is_harmless(h, writes[i], thread) &&
                conflict(t, l, writes[i], tag ? WRITE_AFTER_WRITE : READ_AFTER_WRITE))
                poisoned |= BIT[l];
            Access *pair = reads + 2 * i;
            if ((pair[0].tag | pair[1].tag | tag) & TAG_UPDATE)
                for (int k = 0; k < 2; k++)
                    if ((pair[k].tag | tag) & TAG_UPDATE && !is_harmless(h, pair[k], thread) &&
                        conflict(t, l, pair[k], tag ? WRITE_AFTER_READ : READ_AFTER_WRITE))
                        poisoned |= BIT[l];
            add_read(h, pair, read, thread);
        }
    }
    return poisoned;
}

/* A write to a cell that others have touched lately. Returns what to add to its tag. */
static __attribute__((noinline)) u32 contested_write(const Touch *t, u32 lane, u64 cell, int changes) {
    Warp *w = t->warp;
    Shadow *shadow = t->shadow;
    Horizon h = horizon_of(t);
    u32 thread = w->first_thread + lane, shift = shadow->shift;
    for (int k = 0; k < 2 && shadow->has_reads; k++) {
        Access read = shadow->reads[shift][2 * cell + k];
        if (!is_harmless(h, read, thread) && (changes || read.tag & TAG_UPDATE))
            conflict(t, lane, read, read.tag & TAG_UPDATE ? WRITE_AFTER_WRITE : WRITE_AFTER_READ);
    }
    Access last = shadow->writes[shift][cell];
    u32 agreed = last.tag & (TAG_WARP_AGREES | TAG_OTHERS_AGREE);
    if (is_settled(h, last)) return 0;
    if (changes) return conflict(t, lane, last, WRITE_AFTER_WRITE);
    if (is_ordered(w, thread, last, shadow->is_shared)) return agreed;
    /* An equal value is benign. The earlier write is kept as a read, which a new value will meet. */
    Access *reads = cells(w->launch, shadow->reads, shadow, shift, 2);
    shadow->has_reads = 1;
    add_read(h, reads + 2 * cell, last, thread);
    int same_warp = last.time >= h.own_since && (last.tag & TAG_THREAD) / 32 == thread / 32;
    return agreed | (same_warp ? TAG_WARP_AGREES : TAG_OTHERS_AGREE);
}

/* Whether a whole warp writes one run of cells that nobody has touched lately, and if so notes it. */
static int note_fresh_run(const Touch *t, Access *writes) {
    const Shadow *shadow = t->shadow;
    u64 first = t->offset[0] >> shadow->shift;
    u32 per_lane = LOWEST(t->size) - shadow->shift, count = 32 << per_lane, contested = 0;
    Horizon h = horizon_of(t);
    Access now = stamp(t);
    writes += first;
    for (u32 i = 0; i < count; i++)
        contested |= !is_settled(h, writes[i]);
    if (shadow->has_reads) {
        const Access *reads = shadow->reads[shadow->shift] + 2 * first;
        for (u32 i = 0; i < 2 * count; i++)
            contested |= !is_harmless(h, reads[i], (now.tag & TAG_THREAD) | i >> (per_lane + 1));
    }
    if (contested) return 0;
    for (u32 i = 0; i < count; i++) writes[i] = (Access){now.time, now.tag | i >> per_lane};
    return 1;
}

INLINE void copy_bytes(void *to, const void *from, u32 size) {
    switch (size) {
    case 1: memcpy(to, from, 1); break;
    case 2: memcpy(to, from, 2); break;
    case 4: memcpy(to, from, 4); break;
    case 8: memcpy(to, from, 8); break;
    case 16: memcpy(to, from, 16); break;
    default: memcpy(to, from, size);
    }
}

/* Notes writes and makes them, lane by lane, since an equal value is told from what memory holds. */
static void write_noted(const Touch *t, u32 mask, int is_run, u8 *memory, const u8 *data) {
    Launch *launch = t->warp->launch;
    Shadow *shadow = t->shadow;
    fit_cells(launch, shadow, t->size);
    u32 shift = shadow->shift, size = t->size;
    Access *writes = cells(launch, shadow->writes, shadow, shift, 1), now = stamp(t);
    shadow->has_writes = 1;
    if (is_run && note_fresh_run(t, writes)) {
        memcpy(memory + t->offset[0], data, 32 * size);
        return;
    }
    Horizon h = horizon_of(t);
    EACH_OF(mask, l) {
        u32 thread = (now.tag & TAG_THREAD) | l;
        const u8 *value = data + l * size;
        u8 *target = memory + t->offset[l];
        for (u64 i = t->offset[l] >> shift, at = 0; at < size; i++, at += 1u << shift) {
            u32 agreed = 0;
            int calm = is_harmless(h, writes[i], thread) &
                       !(writes[i].tag & (TAG_WARP_AGREES | TAG_OTHERS_AGREE));
            if (shadow->has_reads)
                calm &= is_harmless(h, shadow->reads[shift][2 * i], thread) &
                        is_harmless(h, shadow->reads[shift][2 * i + 1], thread);
            if (!calm) agreed = contested_write(t, l, i, memcmp(target + at, value + at, 1u << shift));
            writes[i] = (Access){now.time, now.tag | agreed | l};
        }
        copy_bytes(target, value, size);
    }
}
