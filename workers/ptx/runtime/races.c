/* Finds two accesses that conflict with nothing to order them. */
#include "engine.h"

/* One instruction's accesses to one region, or to shared memory. */
typedef struct {
    Warp *warp;
    const Step *step;
    Shadow *shadow;
    const u64 *offset;
    u32 size;
    s32 region; /* -1 for shared memory. */
    int is_run; /* All 32 lanes, one after another. */
} Touch;

static Access *cells_at(Launch *launch, Shadow *shadow, int layer, u32 shift) {
    Access **cells = &shadow->cells[layer][shift];
    if (!*cells) *cells = allocate(launch, ((shadow->size >> shift) + 1) * sizeof(Access));
    return *cells;
}

INLINE Access *layer_to_write(Launch *launch, Shadow *shadow, int layer) {
    Access *cells = shadow->cells[layer][shadow->shift];
    shadow->has[layer] = 1;
    return cells ? cells : cells_at(launch, shadow, layer, shadow->shift);
}

INLINE const Access *layer_to_read(const Shadow *shadow, int layer) {
    return shadow->has[layer] ? shadow->cells[layer][shadow->shift] : NULL;
}

static void split_cells(Launch *launch, Block *b, Shadow *shadow, u32 shift) {
    u32 by = shadow->shift - shift, stale = shadow->is_shared ? b->synced : 1;
    for (int layer = 0; layer < LAYERS; layer++) {
        const Access *wide = layer_to_read(shadow, layer);
        if (!wide) continue;
        Access *narrow = cells_at(launch, shadow, layer, shift);
        for (u64 i = 0; i <= shadow->size >> shadow->shift; i++)
            if (TIME_OF(wide[i]) >= stale)
                for (u64 k = i << by; k < (i + 1) << by && k <= shadow->size >> shift; k++)
                    narrow[k] = wide[i];
    }
    shadow->shift = shift;
}

INLINE void fit_cells(const Touch *t) {
    if (LOWEST(t->size) < t->shadow->shift)
        split_cells(t->warp->launch, t->warp->block, t->shadow, LOWEST(t->size));
}

static int is_strong(u32 flags, int is_shared) {
    return flags & (is_shared ? STRONG : STRONG | STRONG_IF_GLOBAL);
}

/* Whether a polling load has seen an atomic write, and is itself ordered before this thread. That
   takes no fence, since all three touch one place. */
static int is_observed(const Touch *t, u32 thread, u64 cell, Access write) {
    const Access *reads = layer_to_read(t->shadow, LATEST_READS);
    if (!reads || reads[cell] == write || TIME_OF(reads[cell]) < TIME_OF(write)) return 0;
    u32 flags = t->warp->launch->steps[(u32)reads[cell] >> TAG_STEP_SHIFT].arg[ARG_FLAGS];
    return is_strong(flags, t->shadow->is_shared) && (!(flags & STORES) || flags & OBSERVES) &&
           is_ordered(t->warp, thread, reads[cell], t->shadow->is_shared);
}

/* Judges two accesses that may be unordered. Returns whether the value read is to be poisoned. */
static __attribute__((noinline)) int conflict(const Touch *t, u32 lane, u64 cell, Access earlier) {
    Warp *w = t->warp;
    Launch *launch = w->launch;
    int is_shared = t->shadow->is_shared;
    u32 thread = w->first_thread + lane, other = earlier & TAG_THREAD;
    const Step *step = launch->steps + ((u32)earlier >> TAG_STEP_SHIFT);
    u32 flags = t->step->arg[ARG_FLAGS], other_flags = step->arg[ARG_FLAGS];
    int both_strong = is_strong(flags, is_shared) && is_strong(other_flags, is_shared);
    if (both_strong && (is_shared || !((flags | other_flags) & BLOCK_SCOPE))) return 0;
    /* Triton's threads all write their copy of a sum, and the copies may be rounded differently. */
    if (launch->request->is_triton && is_shared && step == t->step) return 0;
    if (is_ordered(w, thread, earlier, is_shared)) return 0;
    u64 serial = is_shared ? w->block->serial : serial_at(launch, TIME_OF(earlier));
    int same_block = serial == w->block->serial;
    int same_warp = same_block && other / 32 == thread / 32;
    if (both_strong && same_block) return 0;
    if (!both_strong && other_flags & STORES && is_strong(other_flags, is_shared) &&
        is_observed(t, thread, cell, earlier))
        return 0;
    /* The reader may be one of the threads that all wrote this value. */
    if (!(flags & STORES) &&
        (earlier & TAG_OTHERS_AGREE || (same_warp && earlier & TAG_WARP_AGREES)))
        return 0;

    /* Triton keeps a warp's lanes together. */
    if (launch->request->is_triton && !is_shared && same_warp && step != t->step) return 0;

    u64 base = is_shared ? SHARED_WINDOW : launch->request->regions[t->region].address;
    Party before = {block_at(launch, serial), other, step - launch->steps};
    Fault fault = {is_shared ? "shared_race" : both_strong ? "narrow_scope" : "global_race",
                   party(w, t->step, lane), before, base + (cell << t->shadow->shift), t->size,
                   t->region};
    /* Right kernels load global memory that another thread owns, and then drop the value: those
       that clamp an index, and Triton's, whose warps repeat each other's work. */
    if (!is_shared && launch->request->may_doubt) {
        if (!(flags & STORES) && !is_strong(flags, 0)) return doubt(launch, fault);
        if (!(other_flags & STORES) && !is_strong(other_flags, 0)) {
            fault.second = fault.first, fault.first = before;
            doubt_earlier_load(launch, fault);
            return 0;
        }
    }
    fail(launch, fault);
}

/* The accesses that are surely this block's, and of those the ones from before its last barrier.
   They let most cells be judged with no call. */
typedef struct {
    u64 own_from, settled_span;
} Horizon;

INLINE Horizon horizon_of(const Touch *t) {
    const Block *b = t->warp->block;
    u64 since = t->shadow->is_shared ? 0 : b->resumed;
    return (Horizon){since << 32, b->synced > since ? (b->synced - since) << 32 : 0};
}

INLINE u64 is_settled(Horizon h, Access a) { return (a == 0) | (a - h.own_from < h.settled_span); }

INLINE u64 is_harmless(Horizon h, Access a, Access own) {
    return is_settled(h, a) | ((a >= h.own_from) & (((a ^ own) & TAG_THREAD) == 0));
}

/* How unlikely it is that something will order a read before this thread's neighbours. */
INLINE u64 distance(Horizon h, Access a, Access own) {
    u64 apart = (a ^ own) & TAG_THREAD;
    u64 level = a < h.own_from ? 6 : apart > 31 ? 4 : apart ? 2 : 0;
    return is_settled(h, a) ? 0 : level + (a / TAG_UPDATE & 1);
}

/* Keeps the latest read, and the more distant of the two before it. */
INLINE void add_read(Launch *launch, Shadow *shadow, Horizon h, u64 cell, Access read) {
    Access *latest = shadow->cells[LATEST_READS][shadow->shift] + cell;
    u64 far = is_settled(h, *latest) ? 0 : distance(h, *latest, read);
    if (far) {
        Access *distant = layer_to_write(launch, shadow, DISTANT_READS) + cell;
        if (far >= distance(h, *distant, read)) *distant = *latest;
    }
    *latest = read;
}

INLINE Access stamp(const Touch *t) {
    const Warp *w = t->warp;
    u64 step = t->step - w->launch->steps;
    return (u64)w->launch->now << 32 | step << TAG_STEP_SHIFT | w->first_thread;
}

/* Whether a run's cells hold only what is harmless to each lane, with none of these tags. */
static int is_calm_run(const Touch *t, int layer, u64 tags) {
    const Access *cells = layer_to_read(t->shadow, layer);
    if (!cells) return 1;
    u64 per_lane = LOWEST(t->size) - t->shadow->shift, own = stamp(t), trouble = 0;
    Horizon h = horizon_of(t);
    cells += t->offset[0] >> t->shadow->shift;
    for (u64 first = 0; first < 32u << per_lane; first += 32)
        for (u64 i = 0; i < 32; i++) {
            Access a = cells[first + i];
            trouble |= (is_harmless(h, a, own | (first + i) >> per_lane) ^ 1) | (a & tags);
        }
    return !trouble;
}

static void stamp_run(const Touch *t, int layer) {
    u64 per_lane = LOWEST(t->size) - t->shadow->shift, own = stamp(t);
    Access *cells = layer_to_write(t->warp->launch, t->shadow, layer);
    cells += t->offset[0] >> t->shadow->shift;
    for (u64 first = 0; first < 32u << per_lane; first += 32) {
        for (u64 i = 0; i < 32; i++) cells[first + i] = own | (first + i) >> per_lane;
        prefetch_ahead(t->warp->launch, cells + first, 32 * sizeof(Access));
    }
}

/* The zones of shared memory that the lanes touch. A zone is no narrower than an access. */
static u64 zones_of(const Touch *t, u32 mask) {
    u64 zones = 0, shift = t->warp->block->list.zone_shift;
    const u64 *offset = t->offset;
    for (u64 l = 0; l < 32; l++) zones |= ((u64)mask >> l & 1) << (offset[l] >> shift & 63);
    return zones;
}

/* Moves the listed reads that touch these zones into the shadow. No write is in their way. */
static void enter_listed_reads(Warp *w, u64 zones) {
    Block *b = w->block;
    ReadList *list = &b->list;
    u32 kept = 0;
    list->read_zones = 0;
    for (const ListedRead *read = list->reads; read < list->reads + list->count; read++) {
        if (!(read->zones & zones)) {
            list->read_zones |= read->zones;
            if (list->reads + kept++ != read) list->reads[kept - 1] = *read;
            continue;
        }
        Touch t = {w, NULL, &b->shadow, NULL, read->size};
        fit_cells(&t);
        layer_to_write(w->launch, &b->shadow, LATEST_READS);
        Horizon h = horizon_of(&t);
        u32 shift = b->shadow.shift, count = read->size >> shift;
        EACH_OF(read->lanes, l)
            for (u64 i = read->offset[l] >> shift, end = i + count; i < end; i++)
                add_read(w->launch, &b->shadow, h, i, read->access | l);
    }
    list->count = kept;
}

/* Lists a read of shared memory if nothing has written near it since the last barrier. */
static int list_read(const Touch *t, u32 mask) {
    ReadList *list = &t->warp->block->list;
    u64 zones = zones_of(t, mask);
    if (zones & list->written_zones) return 0;
    if (list->count == MAX_LISTED_READS) enter_listed_reads(t->warp, ~0ull);
    if (list->count == list->capacity) {
        list->capacity = MAX(4 * list->capacity, 32u);
        list->reads = enlarge(t->warp->launch, list->reads, list->count * sizeof(ListedRead),
                              list->capacity * sizeof(ListedRead));
    }
    ListedRead *read = &list->reads[list->count++];
    const u64 *offset = t->offset;
    EACH_LANE read->offset[l] = offset[l];
    read->access = stamp(t), read->zones = zones, read->lanes = mask, read->size = t->size;
    list->read_zones |= zones;
    return 1;
}

static void before_shared_write(const Touch *t, u32 mask) {
    ReadList *list = &t->warp->block->list;
    u64 zones = zones_of(t, mask);
    if (zones & list->read_zones) enter_listed_reads(t->warp, zones);
    list->written_zones |= zones;
}

/* An atomic whose result is used stands for those before it: what follows it follows them. So the
   thread that draws the last ticket may reset the counter. */
INLINE void forget_updates(Shadow *shadow, u64 cell) {
    for (int layer = LATEST_READS; layer < LAYERS; layer++) {
        Access *cells = shadow->cells[layer][shadow->shift];
        if (shadow->has[layer] && cells[cell] & TAG_UPDATE) cells[cell] = 0;
    }
}

/* Notes reads, or atomics if `tag` is TAG_UPDATE. Returns the lanes whose value is to be poisoned. */
static u32 note_reads(const Touch *t, u32 mask, u32 tag) {
    Launch *launch = t->warp->launch;
    Shadow *shadow = t->shadow;
    if (shadow->is_shared && tag) before_shared_write(t, mask);
    if (shadow->is_shared && !tag && list_read(t, mask)) return 0;
    fit_cells(t);
    if (t->is_run && !tag && is_calm_run(t, LATEST_READS, TAG_UPDATE) &&
        is_calm_run(t, WRITES, 0) && is_calm_run(t, DISTANT_READS, 0)) {
        stamp_run(t, LATEST_READS);
        return 0;
    }
    /* If all lanes read one place, the first and the last stand for them all. */
    u32 ends = BIT[LOWEST(mask)] | BIT[31 - __builtin_clz(mask)], spread = 0;
    const u64 *offset = t->offset, first = offset[LOWEST(mask)];
    if (!tag && !t->warp->pair_synced && !(mask & LANES_WHERE(offset[l] != first)))
        spread = mask, mask = ends;
    u32 shift = shadow->shift, count = t->size >> shift, poisoned = 0;
    const Access *writes = layer_to_read(shadow, WRITES);
    const Access *latest = layer_to_write(launch, shadow, LATEST_READS);
    Access now = stamp(t) | tag;
    Horizon h = horizon_of(t);
    shadow->has_updates |= tag != 0;
    EACH_OF(mask, l)
        for (u64 i = t->offset[l] >> shift, end = i + count; i < end; i++) {
            if (writes && !is_harmless(h, writes[i], now | l) &&
                conflict(t, l, i, writes[i]))
                poisoned |= BIT[l];
            if (shadow->has_updates) {
                const Access *distant = layer_to_read(shadow, DISTANT_READS);
                Access pair[] = {latest[i], distant ? distant[i] : 0};
                for (int k = 0; k < 2; k++)
                    if ((pair[k] | tag) & TAG_UPDATE && !is_harmless(h, pair[k], now | l) &&
                        conflict(t, l, i, pair[k]))
                        poisoned |= BIT[l];
            }
            if (tag && t->step->arg[ARG_FLAGS] & OBSERVES) forget_updates(shadow, i);
            add_read(launch, shadow, h, i, now | l);
        }
    return poisoned ? poisoned | spread : 0;
}

/* The read-only cache need not see what another thread wrote in this launch, whatever orders the
   two. Returns the lanes whose value is to be poisoned. */
static u32 stale_reads(const Touch *t, u32 mask) {
    const Access *writes = layer_to_read(t->shadow, WRITES);
    Launch *launch = t->warp->launch;
    u32 poisoned = 0;
    EACH_OF(writes && launch->request->may_doubt ? mask : 0, l) {
        Access last = writes[t->offset[l] >> t->shadow->shift];
        if (!last) continue;
        Party reader = party(t->warp, t->step, l);
        Party writer = {block_at(launch, serial_at(launch, TIME_OF(last))), last & TAG_THREAD,
                        (u32)last >> TAG_STEP_SHIFT};
        if (writer.block == reader.block && writer.thread == reader.thread) continue;
        u64 address = launch->request->regions[t->region].address + t->offset[l];
        if (doubt(launch, (Fault){"stale_read", reader, writer, address, t->size, t->region}))
            poisoned |= BIT[l];
    }
    return poisoned;
}

enum { AGREES = TAG_WARP_AGREES | TAG_OTHERS_AGREE };

/* A write to a cell that others have touched lately. Returns what to add to its tag. */
static __attribute__((noinline)) u32 contested_write(const Touch *t, u32 lane, u64 cell,
                                                     int changes) {
    Warp *w = t->warp;
    Shadow *shadow = t->shadow;
    Horizon h = horizon_of(t);
    u32 thread = w->first_thread + lane;
    for (int layer = LATEST_READS; layer < LAYERS; layer++) {
        Access read = shadow->has[layer] ? layer_to_read(shadow, layer)[cell] : 0;
        if (!is_harmless(h, read, thread) && (changes || read & TAG_UPDATE))
            conflict(t, lane, cell, read);
    }
    Access last = layer_to_read(shadow, WRITES)[cell];
    if (is_settled(h, last)) return 0;
    if (changes) return conflict(t, lane, cell, last);
    if (is_ordered(w, thread, last, shadow->is_shared)) return last & AGREES;
    /* An equal value is benign. The earlier write is kept as a read, which a new value will meet. */
    layer_to_write(w->launch, shadow, LATEST_READS);
    add_read(w->launch, shadow, h, cell, last);
    int same_warp = last >= h.own_from && (last & TAG_THREAD) / 32 == thread / 32;
    return (last & AGREES) | (same_warp ? TAG_WARP_AGREES : TAG_OTHERS_AGREE);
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
static void write_noted(const Touch *t, u32 mask, u8 *memory, const u8 *data) {
    Shadow *shadow = t->shadow;
    if (shadow->is_shared) before_shared_write(t, mask);
    fit_cells(t);
    u32 shift = shadow->shift, size = t->size;
    if (t->is_run && is_calm_run(t, WRITES, AGREES) && is_calm_run(t, LATEST_READS, 0) &&
        is_calm_run(t, DISTANT_READS, 0)) {
        stamp_run(t, WRITES);
        memcpy(memory + t->offset[0], data, 32 * size);
        return;
    }
    Access *writes = layer_to_write(t->warp->launch, shadow, WRITES), now = stamp(t);
    Horizon h = horizon_of(t);
    EACH_OF(mask, l) {
        const u8 *value = data + l * size;
        u8 *target = memory + t->offset[l];
        for (u64 i = t->offset[l] >> shift, at = 0; at < size; i++, at += 1u << shift) {
            u64 calm = is_settled(h, writes[i]) ||
                       (is_harmless(h, writes[i], now | l) && !(writes[i] & AGREES));
            if (shadow->has[LATEST_READS])
                calm &= is_harmless(h, shadow->cells[LATEST_READS][shift][i], now | l);
            if (shadow->has[DISTANT_READS])
                calm &= is_harmless(h, shadow->cells[DISTANT_READS][shift][i], now | l);
            u32 tags = 0;
            if (!calm) tags = contested_write(t, l, i, memcmp(target + at, value + at, 1u << shift));
            writes[i] = now | tags | l;
        }
        copy_bytes(target, value, size);
    }
}
