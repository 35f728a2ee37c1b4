/* What the lanes of a warp do together: shuffles, votes, matches and reductions. */
#include "engine.h"

/* A collective's arguments. B holds the upper half of a 64-bit value to match. */
enum { CO_KIND, CO_MEMBERS, CO_RESULT, CO_FLAG, CO_A, CO_B, CO_C };
enum {
    SYNC, SHUFFLE_UP, SHUFFLE_DOWN, SHUFFLE_BFLY, SHUFFLE_IDX, VOTE_ALL, VOTE_ANY, VOTE_UNI, BALLOT,
    MATCH_ANY, MATCH_ALL, SUM, MIN_U32, MAX_U32, MIN_S32, MAX_S32, AND, OR, XOR,
};

typedef struct {
    u32 result[32] ALIGNED, flag[32];
} Outcome;

static void shuffle(Warp *w, const Step *s, u32 group, const u32 *a, const u32 *b, const u32 *c,
                    Outcome *out) {
    u32 kind = s->arg[CO_KIND], source[32] ALIGNED;
#define SOURCES(choice, sign) \
    EACH_LANE { \
        s32 segment = c[l] >> 8 & 31, by = b[l] & 31, first = l & segment; \
        s32 from = choice, is_valid = from sign(s32)(first | (c[l] & 31 & ~segment)); \
        out->flag[l] = is_valid, source[l] = is_valid ? from : l; \
    }
    if (kind == SHUFFLE_UP) SOURCES(l - by, >=)
    if (kind == SHUFFLE_DOWN) SOURCES(l + by, <=)
    if (kind == SHUFFLE_BFLY) SOURCES(l ^ by, <=)
    if (kind == SHUFFLE_IDX) SOURCES(first | (by & ~segment), <=)
#undef SOURCES
#if defined(__AVX512F__) && !defined(__clang__)
    typedef u32 Half __attribute__((vector_size(64)));
    for (int i = 0; i < 2; i++)
        ((Half *)out->result)[i] =
            __builtin_shuffle(((Half *)a)[0], ((Half *)a)[1], ((Half *)source)[i]);
#else
    EACH_LANE out->result[l] = a[source[l]];
#endif
    if (group == ALL_LANES) return;
    EACH_OF(group & LANES_WHERE(!(group >> source[l] & 1)), l) {
        Fault fault = {"absent_lane", party(w, s, l), NOBODY, .detail = source[l]};
        out->result[l] = doubt(w->launch, fault) ? w->launch->poison * 0x01010101u : 0;
    }
}

static u32 reduce(u32 kind, u32 x, u32 y) {
    switch (kind) {
    case SUM: return x + y;
    case MIN_U32: return MIN(x, y);
    case MAX_U32: return MAX(x, y);
    case MIN_S32: return MIN((s32)x, (s32)y);
    case MAX_S32: return MAX((s32)x, (s32)y);
    case AND: return x & y;
    case OR: return x | y;
    default: return x ^ y;
    }
}

static void exchange(Warp *w, const Step *s, u32 group, const u32 *a, const u32 *b, const u32 *c,
                     Outcome *out) {
    u32 kind = s->arg[CO_KIND], first = LOWEST(group), value = 0;
    order_lanes(w, group);
    if (kind == SYNC) return;
    if (kind <= SHUFFLE_IDX) return shuffle(w, s, group, a, b, c, out);
    if (kind == MATCH_ANY) {
        EACH_OF(group, i) out->result[i] = group & LANES_WHERE((a[l] == a[i]) & (b[l] == b[i]));
        return;
    }
    if (kind <= BALLOT) {
        u32 yes = group & LANES_WHERE(a[l]);
        value = kind == BALLOT ? yes
                : kind == VOTE_ANY ? yes != 0 : yes == group || (kind == VOTE_UNI && !yes);
    } else if (kind == MATCH_ALL) {
        value = group & LANES_WHERE((a[l] != a[first]) | (b[l] != b[first])) ? 0 : group;
    } else {
        value = a[first];
        EACH_OF(group & (group - 1), l) value = reduce(kind, value, a[l]);
    }
    EACH_LANE out->result[l] = value, out->flag[l] = value != 0;
}

/* Completes the collective that `lane` waits in, if all its members wait in one of the same kind.
   They may be at different steps, as they may on a card since Volta. */
static void try_to_meet(Warp *w, u32 lane) {
    const Step *steps = w->launch->steps, *s = steps + w->pc[lane];
    u32 group = w->members[lane] & w->live, operands[3][32] ALIGNED = {0};
    if (group & ~w->gathering) return;
    EACH_OF(group, l) {
        const Step *own = steps + w->pc[l];
        if (own->run != s->run || own->arg[CO_KIND] != s->arg[CO_KIND] ||
            (w->members[l] & w->live) != group)
            return;
        for (int k = 0; k < 3; k++) operands[k][l] = ((u32 *)(w->registers + own->arg[CO_A + k]))[l];
    }
    Outcome out;
    exchange(w, s, group, operands[0], operands[1], operands[2], &out);
    EACH_OF(group, l) {
        const u32 *arg = steps[w->pc[l]].arg;
        ((u32 *)(w->registers + arg[CO_RESULT]))[l] = out.result[l];
        ((u32 *)(w->registers + arg[CO_FLAG]))[l] = out.flag[l];
    }
    w->gathering &= ~group;
    wake(w, group, 1);
}

STEP(ptx_collective) {
    const u32 *members = REGISTER(u32, CO_MEMBERS);
    u32 live = w->live;
    if (!(mask & LANES_WHERE((members[l] & live) != mask))) {
        Outcome out;
        exchange(w, s, mask, REGISTER(u32, CO_A), REGISTER(u32, CO_B), REGISTER(u32, CO_C), &out);
        u32 *result = REGISTER(u32, CO_RESULT), *flag = REGISTER(u32, CO_FLAG);
        EACH_LANE put_u32(result, l, mask, out.result[l]);
        EACH_LANE put_u32(flag, l, mask, out.flag[l]);
        return s + 1;
    }
    EACH_OF(mask & LANES_WHERE(!(members[l] & BIT[l])), l)
        fail(w->launch, (Fault){"lane_not_in_mask", party(w, s, l), NOBODY, .detail = members[l]});
    suspend(w, mask, s);
    w->gathering |= mask;
    EACH_LANE put_u32(w->members, l, mask, members[l]);
    for (u32 left = mask; left; left &= ~members[LOWEST(left)] & w->gathering)
        try_to_meet(w, LOWEST(left));
    return s + 1;
}

/* Arguments: a register. */
STEP(ptx_active_mask) {
    u32 *result = REGISTER(u32, 0);
    EACH_LANE put_u32(result, l, mask, mask);
    return s + 1;
}

/* For a step that needs all 32 lanes. If some are missing, these wait for them and come again. */
static int is_whole_warp(Warp *w, const Step *s, u32 mask) {
    if (mask == ALL_LANES) return 1;
    if (w->live != ALL_LANES)
        fail(w->launch,
             (Fault){"partial_warp", party(w, s, LOWEST(mask)), NOBODY, .detail = LOWEST(~w->live)});
    suspend(w, mask, s);
    w->gathering |= mask;
    EACH_LANE put_u32(w->members, l, mask, ALL_LANES);
    if ((w->gathering & LANES_WHERE(w->pc[l] == s - w->launch->steps)) == ALL_LANES) {
        w->gathering = 0;
        wake(w, ALL_LANES, 0);
    }
    return 0;
}

/* Stands before a translated step that needs all 32 lanes. */
STEP(ptx_converge) {
    is_whole_warp(w, s, mask);
    return s + 1;
}
