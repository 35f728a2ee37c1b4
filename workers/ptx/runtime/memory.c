/* Loads, stores and atomics: which memory an address names, and whether it may be touched. */
#include "engine.h"

/* The lanes of one instruction that fall in one region, in shared memory, or in local memory. */
typedef struct {
    u64 offset[32] ALIGNED;
    u8 *memory;
    u32 lanes, space;
    s32 region;
    int is_run; /* All 32 lanes, one after another. */
} Part;

static _Noreturn void fail_access(Warp *w, const Step *s, u32 lanes, const u64 *address, u32 size,
                                  const char *cause, s32 region) {
    static const u64 windows[] = {[SHARED] = SHARED_WINDOW, [LOCAL] = LOCAL_WINDOW};
    u32 lane = LOWEST(lanes);
    u64 window = windows[s->arg[ARG_FLAGS] & SPACE];
    u64 generic = window ? window + (s32)address[lane] : address[lane];
    fail(w->launch, (Fault){cause, party(w, s, lane), NOBODY, generic, size, region});
}

static s32 find_region(Launch *launch, u64 address) {
    const Region *regions = launch->request->regions, *last = regions + launch->last_region;
    u32 low = 0, high = launch->request->region_count;
    if (!high || address < regions[0].address) return -1;
    if (address - last->address < last->size) return launch->last_region;
    while (high - low > 1) {
        u32 middle = (low + high) / 2;
        if (regions[middle].address <= address) low = middle; else high = middle;
    }
    if (address - regions[low].address >= regions[low].size + regions[low].slack) return -1;
    return launch->last_region = low;
}

/* Takes from `mask` the lanes that go where its first lane goes, and checks them. */
static void locate(Warp *w, const Step *s, u32 mask, const u64 *address, u32 size, int writes,
                   Part *part) {
    const Request *request = w->launch->request;
    u32 space = s->arg[ARG_FLAGS] & SPACE;
    s32 region = request->owners[s->arg[ARG_ORIGIN]];
    u64 first = address[LOWEST(mask)], start = 0, length, kept = ~0ull, base = 0;
    if (space == GENERIC) {
        base = first & ~0xffffffffull;
        space = base == SHARED_WINDOW ? SHARED : base == LOCAL_WINDOW ? LOCAL : GLOBAL;
    } else if (space != GLOBAL) {
        kept = 0xffffffff;
    }
    int is_owned = region >= 0;
    if (space == GLOBAL) {
        if (!is_owned) region = find_region(w->launch, first);
        if (region < 0 || IN_WINDOW(request->regions[region].address, SHARED_WINDOW))
            fail_access(w, s, mask, address, size, "out_of_bounds", region);
        const Region *found = &request->regions[region];
        if (writes && !(found->flags & WRITABLE))
            fail_access(w, s, mask, address, size, "read_only", region);
        base = found->address, length = found->size + (writes ? 0 : found->slack);
        part->memory = (u8 *)base;
    } else if (space == SHARED) {
        length = request->shared_bytes, part->memory = w->block->shared;
        if (is_owned && IN_WINDOW(request->regions[region].address, SHARED_WINDOW))
            start = (u32)request->regions[region].address, length = request->regions[region].size;
        else
            region = -1;
    } else {
        length = request->local_bytes, part->memory = w->local, region = -1;
    }

    u64 room = length >= size ? length - size + 1 : 0, lead = (first & kept) - base;
    u64 strays = 0, all = 0;
    for (int l = 0; l < 32; l++) {
        u64 offset = part->offset[l] = (address[l] & kept) - base;
        strays |= offset ^ (lead + (u64)(u32)(l * size));
        all |= address[l];
    }
    part->is_run = mask == ALL_LANES && !strays && space != LOCAL;
    u32 inside = part->is_run && lead - start < room && lead + 31 * size - start < room
                     ? ALL_LANES
                     : mask & LANES_WHERE(part->offset[l] - start < room);
    if (!(inside & mask & -mask) || (is_owned && inside != mask))
        fail_access(w, s, mask & ~inside, address, size, "out_of_bounds", region);
    if (all & (size - 1)) {
        u32 misaligned = inside & LANES_WHERE(((u32)address[l] & (size - 1)) != 0);
        if (misaligned) fail_access(w, s, misaligned, address, size, "misaligned", region);
    }
    if (space == GLOBAL && part->is_run) prefetch_ahead(w->launch, (void *)first, 32 * size);
    if (space == LOCAL) EACH_LANE part->offset[l] += l * length;
    part->is_run &= inside == ALL_LANES;
    part->lanes = inside, part->space = space, part->region = space == GLOBAL ? region : -1;
}

INLINE Touch touch_of(Warp *w, const Step *s, const Part *part, u32 size) {
    Shadow *shadow =
        part->space == SHARED ? &w->block->shadow : &w->launch->regions[part->region].shadow;
    return (Touch){w, s, shadow, part->offset, size, part->region, part->is_run};
}

INLINE int is_strong_here(const Step *s, const Part *part) {
    return part->space != LOCAL && is_strong(s->arg[ARG_FLAGS], part->space == SHARED);
}

static void gather(const Part *part, const u8 *memory, u32 size, u8 *data) {
#define GATHER(bytes) \
    case bytes: \
        if (part->is_run) \
            memcpy(data, memory + part->offset[0], 32 * bytes); \
        else if (part->lanes == ALL_LANES) \
            for (int l = 0; l < 32; l++) memcpy(data + l * bytes, memory + part->offset[l], bytes); \
        else \
            EACH_OF(part->lanes, l) memcpy(data + l * bytes, memory + part->offset[l], bytes); \
        break;
    switch (size) { GATHER(1) GATHER(2) GATHER(4) GATHER(8) GATHER(16) GATHER(32) }
#undef GATHER
}

static void set_state(Block *b, u32 lanes, const u64 *offset, u32 size, u8 state) {
    u8 bytes[32];
    memset(bytes, state, sizeof bytes);
    EACH_OF(lanes, l) copy_bytes(b->state + offset[l], bytes, size);
}

/* Doubts the shared bytes that nothing has written yet, or that a `cp.async` is on its way to. */
static void check_defined(Warp *w, const Step *s, const Part *part, u32 size, u8 *data) {
    u8 state[32 * 32] ALIGNED;
    u64 any = 0;
    if (part->lanes != ALL_LANES) memset(state, DEFINED, 32 * size);
    gather(part, w->block->state, size, state);
    for (u32 i = 0; i < 4 * size; i++) any |= ((u64 *)state)[i];
    if (!any) return;
    u32 first = 0;
    while (!state[first]) first++;
    Fault fault = {state[first] == IN_FLIGHT ? "copy_in_flight" : "uninitialised_shared",
                   party(w, s, first / size), NOBODY,
                   SHARED_WINDOW + part->offset[first / size] + first % size, size, -1};
    if (doubt(w->launch, fault))
        for (u32 i = first; i < 32 * size; i++)
            if (state[i]) data[i] = w->launch->poison;
}

static void note_poll(Warp *w, const Step *s, u64 address, const void *value, u32 size) {
    u64 bits = 0;
    memcpy(&bits, value, MIN(size, sizeof bits));
    w->trace = mix(w->trace + address, bits);
    w->poll = s;
}

static void load(Warp *w, const Step *s, u32 mask, const u64 *address, u32 size, void *data) {
    Launch *launch = w->launch;
    for (Part part; mask; mask &= ~part.lanes) {
        locate(w, s, mask, address, size, 0, &part);
        gather(&part, part.memory, size, data);
        if (part.space == LOCAL) continue;
        if (is_strong_here(s, &part))
            EACH_OF(part.lanes, l) {
                acquire_at(w, (u64)part.memory + part.offset[l]);
                note_poll(w, s, address[l], (u8 *)data + l * size, size);
            }
        if (part.space == SHARED) {
            check_defined(w, s, &part, size, data);
        } else {
            w->trace += address[LOWEST(mask)]; /* A loop that moves through memory does not spin. */
            if (!(launch->request->regions[part.region].flags & MAY_BE_WRITTEN) &&
                !launch->regions[part.region].shadow.has[WRITES])
                continue;
        }
        Touch touch = touch_of(w, s, &part, size);
        u32 poisoned = note_reads(&touch, part.lanes, 0);
        if (s->arg[ARG_FLAGS] & NOT_COHERENT) poisoned |= stale_reads(&touch, part.lanes);
        if (launch->probing && launch->overtaken && part.space == GLOBAL)
            EACH_OF(part.lanes, l)
                if (is_overtaken(launch, party(w, s, l), address[l], size)) poisoned |= BIT[l];
        EACH_OF(poisoned, l) memset((u8 *)data + l * size, launch->poison, size);
    }
}

static void begin_write(Warp *w, const Step *s, u32 mask) {
    u32 flags = s->arg[ARG_FLAGS], step = flags & MERGED ? 0 : s - w->launch->steps;
    if (s == w->block->bypass)
        fail(w->launch, (Fault){"skipped_barrier", w->block->bypasser, w->block->bypassed});
    EACH_LANE put_u32(w->stored, l, mask, step);
    if (flags & RELEASE) fence(w, mask, flags & BLOCK_SCOPE);
    if (flags & (STRONG | STRONG_IF_GLOBAL)) tick(w->launch);
}

static void store(Warp *w, const Step *s, u32 mask, const u64 *address, u32 size, void *data) {
    u8 *values = data;
    begin_write(w, s, mask);
    for (Part part; mask; mask &= ~part.lanes) {
        locate(w, s, mask, address, size, 1, &part);
        if (part.space == LOCAL) {
            EACH_OF(part.lanes, l) copy_bytes(part.memory + part.offset[l], values + l * size, size);
            continue;
        }
        if (s->arg[ARG_FLAGS] & LANES_AGREE && !part.is_run)
            EACH_OF(part.lanes & part.lanes << 1, l)
                if (address[l] == address[l - 1])
                    copy_bytes(values + l * size, values + (l - 1) * size, size);
        if (part.space == GLOBAL) {
            keep_original(w->launch, part.region);
            w->trace += address[LOWEST(mask)];
        } else if (part.is_run) {
            memset(w->block->state + part.offset[0], DEFINED, 32 * size);
        } else {
            set_state(w->block, part.lanes, part.offset, size, DEFINED);
        }
        if (is_strong_here(s, &part))
            EACH_OF(part.lanes, l) {
                u8 *target = part.memory + part.offset[l];
                w->launch->changes += memcmp(target, values + l * size, size) != 0;
                release_at(w, (u64)target);
            }
        Touch touch = touch_of(w, s, &part, size);
        write_noted(&touch, part.lanes, part.memory, values);
    }
}

static void update(Warp *w, const Step *s, u32 mask, const u64 *address, u32 size, Combine *combine,
                   const u64 *b, const u64 *c, u64 *old) {
    Launch *launch = w->launch;
    begin_write(w, s, mask);
    u32 order = mix(launch->request->seed + w->first_thread, w->block->index) % 32;
    for (Part part; mask; mask &= ~part.lanes) {
        locate(w, s, mask, address, size, 1, &part);
        if (part.space == LOCAL) fail_access(w, s, mask, address, size, "local_atomic", -1);
        if (part.space == GLOBAL) keep_original(launch, part.region);
        Touch touch = touch_of(w, s, &part, size);
        int notes_in_turn = s->arg[ARG_FLAGS] & OBSERVES; /* It matters which lane comes last. */
        for (u32 i = 0; i < 32; i++) {
            u32 l = i ^ order;
            if (!(part.lanes & BIT[l])) continue;
            u8 *target = part.memory + part.offset[l];
            u64 before = 0, state = 0;
            memcpy(&before, target, size);
            if (part.space == SHARED) memcpy(&state, w->block->state + part.offset[l], size);
            if (state) {
                Fault fault = {"uninitialised_shared", party(w, s, l), NOBODY,
                               SHARED_WINDOW + part.offset[l], size, -1};
                int poisoned = doubt(launch, fault);
                for (u32 k = 0; k < size; k++)
                    if (poisoned && (u8)(state >> 8 * k)) ((u8 *)&before)[k] = launch->poison;
                set_state(w->block, BIT[l], part.offset, size, DEFINED);
            }
            u64 after = combine(before, b[l], c[l]) & low_bits(8 * size);
            memcpy(target, &after, size);
            old[l] = before;
            launch->changes += after != before;
            acquire_at(w, (u64)target);
            release_at(w, (u64)target);
            note_poll(w, s, address[l], &before, sizeof before);
            if (notes_in_turn) note_reads(&touch, BIT[l], TAG_UPDATE);
        }
        if (!notes_in_turn) note_reads(&touch, part.lanes, TAG_UPDATE);
    }
}

/* The addresses of a runtime step. Its address register has 64 bits. */
INLINE void addresses_of(const Step *s, const u8 *r, u64 *address) {
    const u64 *base = REGISTER(u64, ARG_ADDRESS);
    s64 offset = (s32)s->arg[ARG_OFFSET];
    EACH_LANE address[l] = base[l] + offset;
}

/* The stack, for calls. Its pointer is a 64-bit register. */

static u8 *stack_at(Warp *w, const Step *s, u32 lane, u64 offset, u64 size) {
    u64 bytes = w->launch->request->local_bytes;
    if (offset > bytes || size > bytes - offset)
        fail(w->launch, (Fault){"stack_overflow", party(w, s, lane), NOBODY});
    return w->local + lane * bytes + offset;
}

/* Arguments: the stack pointer, the offsets to and from, and the size. */
STEP(ptx_copy_in_stack) {
    EACH_OF(mask, l) {
        u64 top = REGISTER(u64, 0)[l], size = s->arg[3];
        u8 *to = stack_at(w, s, l, top + s->arg[1], size);
        memmove(to, stack_at(w, s, l, top + s->arg[2], size), size);
    }
    return s + 1;
}

/* Arguments: the stack pointer and the size of the frame at it. */
STEP(ptx_check_stack) {
    EACH_OF(mask, l) stack_at(w, s, l, REGISTER(u64, 0)[l], s->arg[1]);
    return s + 1;
}
