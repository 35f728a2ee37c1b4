/* `cp.async`, whose data lands only when its thread waits for it. */
#include "engine.h"

/* Further arguments: the size, and a register with how many of the bytes are read. The next step
   holds the source's arguments, and is skipped. */
STEP(ptx_copy_async) {
    u32 size = s->arg[ARG_REST];
    const u32 *wanted = REGISTER(u32, ARG_REST + 1);
    if (w->copy_count == w->copy_capacity) {
        w->copy_capacity = 2 * w->copy_capacity + 8;
        w->copies = enlarge(w->launch, w->copies, w->copy_count * sizeof(Copy),
                            w->copy_capacity * sizeof(Copy));
    }
    Copy *copy = &w->copies[w->copy_count++];
    copy->step = s, copy->lanes = mask, copy->size = size;
    memcpy(copy->group, w->groups, sizeof w->groups);

    const Step *source = s + 1;
    u64 address[32] ALIGNED;
    addresses_of(source, r, address);
    u32 whole = mask & LANES_WHERE(wanted[l] >= size);
    if (whole != mask) memset(copy->data, 0, 32 * size);
    load(w, source, whole, address, size, copy->data);
    EACH_OF(mask & ~whole, l) {
        if (wanted[l] && address[l] % size)
            fail_access(w, source, BIT[l], address, size, "misaligned", -1);
        for (u32 i = 0; i < wanted[l]; i++, address[l]++) {
            u8 bytes[32];
            load(w, source, BIT[l], address, 1, bytes);
            copy->data[l * size + i] = bytes[l];
        }
    }

    /* It may land at any time from now, so it is a write now as well as at the wait. */
    Part part;
    addresses_of(s, r, address);
    locate(w, s, mask, address, size, 1, &part);
    if (part.lanes != mask) fail_access(w, s, mask & ~part.lanes, address, size, "out_of_bounds", -1);
    memcpy(copy->offset, part.offset, sizeof part.offset);
    u8 before[32 * 16] ALIGNED;
    gather(&part, part.memory, size, before);
    Touch touch = touch_of(w, s, &part, size);
    write_noted(&touch, mask, part.memory, copy->data);
    EACH_OF(mask, l) copy_bytes(part.memory + part.offset[l], before + l * size, size);
    set_state(w->block, mask, part.offset, size, IN_FLIGHT);
    return s + 2;
}

STEP(ptx_commit_copies) {
    EACH_LANE put_u32(w->groups, l, mask, w->groups[l] + 1);
    return s + 1;
}

/* Lands the lanes' copies but for the `pending` latest groups, or all if that is -1. */
static void land_copies(Warp *w, u32 mask, s32 pending) {
    Block *b = w->block;
    u32 kept = 0;
    for (u32 i = 0; i < w->copy_count; i++) {
        Copy *copy = &w->copies[i];
        u32 due = copy->lanes & mask & LANES_WHERE((s32)(w->groups[l] - copy->group[l]) > pending);
        if (due) {
            Touch touch = {w, copy->step, &b->shadow, copy->offset, copy->size, -1};
            EACH_OF(due, l)
                copy_bytes(b->shared + copy->offset[l], copy->data + l * copy->size, copy->size);
            write_noted(&touch, due, b->shared, copy->data);
            set_state(b, due, copy->offset, copy->size, DEFINED);
        }
        copy->lanes &= ~due;
        if (copy->lanes && kept++ != i) w->copies[kept - 1] = *copy;
    }
    w->copy_count = kept;
}

/* Arguments: how many groups may stay pending, or -1. */
STEP(ptx_wait_for_copies) {
    land_copies(w, mask, s->arg[0]);
    return s + 1;
}
