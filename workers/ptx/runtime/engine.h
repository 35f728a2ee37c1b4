/* The state of a launch. The structs up to `Request` are mirrored in native.py. */
#pragma once
#include <setjmp.h>
#include <stddef.h>
#include <stdlib.h>
#include <string.h>

#include "numbers.h"
#include "shadow.h"

enum { WRITABLE = 1, MAY_BE_WRITTEN = 2 };

/* An allocation, a module's variable, or a shared variable at its generic address. */
typedef struct {
    u64 address, size, slack, flags;
} Region;

/* A register that holds its value before the kernel starts. */
enum { CONSTANT, PARAMETER, THREAD_INDEX, BLOCK_INDEX, LANE, WARP, LANE_MASK };
typedef struct {
    u32 offset, width, kind, size;
    u64 value;
} Preset;

typedef struct {
    u64 block;
    s32 thread, step; /* -1 if there is none. */
} Party;

typedef struct {
    const char *cause;
    Party first, second;
    u64 address, detail;
    s64 region;
} Fault;

typedef struct {
    const Step *steps;
    const Preset *presets;
    const u8 *parameters;
    const Region *regions; /* By address. */
    const s32 *owners;     /* For each origin of addresses, its region or -1. */
    char *output;
    u8 *reached; /* If set, a flag for each step. */
    u64 step_count, entry, preset_count, region_count, register_bytes, local_bytes, frame_bytes;
    u64 reserved_offset, reserved_bytes; /* Shared memory that belongs to cooperative groups. */
    u64 shared_bytes, grid[3], block[3], resident_blocks, seed, max_work, output_capacity;
    u64 is_triton;
    u64 may_doubt;  /* The kernel can read an undefined value, so it may have to run again. */
    u64 work, output_size;
    Fault fault;
    char assertion[512];
} Request;

/* The arguments with which every step that touches memory begins. */
enum { ARG_FLAGS, ARG_ORIGIN, ARG_ADDRESS, ARG_OFFSET, ARG_REST };
enum {
    GENERIC, GLOBAL, SHARED, LOCAL, SPACE = 3,
    STRONG = 4,        /* Atomic, volatile or relaxed: it does not race with its like. */
    RELEASE = 8,
    BLOCK_SCOPE = 16,
    STRONG_IF_GLOBAL = 32,
    LANES_AGREE = 64,  /* It stores a sum that each lane has a copy of, equal but for rounding. */
    STORES = 128,
    MERGED = 256,      /* The compiler made it from several in the source. */
    NOT_COHERENT = 512,
    OBSERVES = 1024,   /* An atomic whose result is used. */
};

typedef struct {
    Shadow shadow;
    u8 *original, *result; /* Copies from before the launch and after its first run. */
} RegionState;

/* One `cp.async` of one warp. */
typedef struct {
    const Step *step;
    u32 lanes, size, group[32];
    u64 offset[32];
    u8 data[32 * 16];
} Copy;

typedef struct Block Block;
typedef struct Launch Launch;
enum { WITHIN_BLOCK, WITHIN_GRID, SCOPES };
enum { BARRIERS = 16, RECENT_POLLS = 4 };

struct Warp {
    Services services;
    Launch *launch;
    Block *block;
    u8 *registers, *local;
    const Step *limit; /* The active lanes run up to here, where others are ready. */
    u32 first_thread;
    /* A live lane is active, ready, asleep, gathering for a collective, or at a barrier. */
    u32 live, active, ready, asleep, gathering, at_barrier[BARRIERS];
    u32 pc[32], members[32];
    u32 stored[32]; /* The step of each lane's latest store since it was last at a barrier, or 0. */

    u32 synced;               /* When all lanes last met. */
    u32 (*pair_synced)[32];   /* The same for each pair, once only some have met. */
    u32 *known;               /* For each thread of the block, up to when its accesses are ordered. */
    u32 acquired;             /* When the latest atomic write that this warp has seen was made. */
    u32 fenced[SCOPES][32];

    u64 trace, polls[RECENT_POLLS]; /* Hashes of what turns of a loop read, to tell if it spins. */
    u32 poll_count;
    const Step *poll;

    Copy *copies;
    u32 copy_count, copy_capacity, groups[32];
};

typedef struct {
    u32 warps, expected, votes, voters, arrived[32];
    const Step *step; /* That of the first thread to wait. */
    u32 thread;
    u32 *clock;
} Barrier;

typedef struct {
    u32 offset, *gathered, *completed;
} PhaseClocks;

/* Up to when a block's accesses are fenced and followed by an atomic write. It outlives the block. */
typedef struct {
    u32 all[SCOPES], threads[][SCOPES];
} Published;

enum { DEFINED, NEVER_WRITTEN, IN_FLIGHT };

struct Block {
    u64 index, serial;
    Warp *warps;
    u8 *shared, *state; /* `state` says for each shared byte whether it is defined. */
    Shadow shadow;
    ReadList list;
    u32 live_warps, rounds;
    u32 started, resumed, synced; /* Times. `synced` is that of the last barrier of all threads. */
    u32 fenced[SCOPES], fenced_warps;
    Barrier barriers[BARRIERS];
    const Step *bypass; /* A store that a thread came to without the barrier before it. */
    Party bypasser, bypassed;
    PhaseClocks *phases;
    u32 phase_count;
};

/* From `time` on, this block ran. */
typedef struct {
    u32 time;
    u64 serial;
} Turn;

enum { MAX_DOUBTS = 64, RELEASE_SLOTS = 1 << 14, EVERY_DOUBT = -1 };
typedef struct Chunk Chunk;

struct Launch {
    Request *request;
    const Step *steps;
    u64 work, max_work;
    u32 threads, warps;
    int is_backwards; /* Blocks mostly start in falling order. */
    u32 now;     /* Goes up at each synchronisation. An access is stamped with it. */
    u64 changes; /* Counts what may end another thread's wait. */
    RegionState *regions;
    u32 last_region;
    Turn *turns;
    u64 turn_count, turn_capacity;
    Published **published; /* By a block's serial number. */
    u64 published_capacity;
    u32 *released; /* By a hash of the address, when it was last written atomically. */

    /* Reads of undefined values: one for each step. Later runs give them other values. */
    Fault doubts[MAX_DOUBTS];
    u32 doubt_count;
    int probing, probed_step;
    u8 poison;
    u64 *overtaken; /* A set of hashes: the loads whose memory an unordered write then changed. */

    Chunk *chunks;
    Fault fault;
    jmp_buf escape;
};

#define NOBODY ((Party){0, -1, -1})
#define LOWEST(lanes) ((u32)__builtin_ctz(lanes))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define LANES_WHERE(condition) \
    ({ \
        s32 chosen_[32] ALIGNED; \
        EACH_LANE chosen_[l] = -((condition) != 0); \
        sign_bits(chosen_); \
    })

INLINE u32 sign_bits(const s32 *lanes) {
    u32 bits = 0;
#if defined(__AVX512DQ__)
    typedef s32 Part __attribute__((vector_size(64)));
    for (int i = 0; i < 2; i++) bits |= __builtin_ia32_cvtd2mask512(((Part *)lanes)[i]) << 16 * i;
#elif defined(__AVX__)
    typedef float Part __attribute__((vector_size(32)));
    for (int i = 0; i < 4; i++) bits |= __builtin_ia32_movmskps256(((Part *)lanes)[i]) << 8 * i;
#else
    for (int l = 0; l < 32; l++) bits |= lanes[l] & BIT[l];
#endif
    return bits;
}

/* Warps run out of order, which defeats the processor's own prefetching. */
INLINE void prefetch_ahead(const Launch *launch, const void *run, u32 bytes) {
    const u8 *ahead = (const u8 *)run + (launch->is_backwards ? -16 : 16) * (s64)bytes;
    for (u32 i = 0; i < bytes; i += 64) __builtin_prefetch(ahead + i);
}

INLINE u64 mix(u64 a, u64 b) {
    u64 x = (a ^ a >> 31) * 0x9e3779b97f4a7c15 + b;
    x = (x ^ x >> 29) * 0xbf58476d1ce4e5b9;
    return x ^ x >> 32;
}

INLINE Party party(const Warp *w, const Step *s, u32 lane) {
    return (Party){w->block->index, w->first_thread + lane, s - w->launch->steps};
}

/* launch.c */
static _Noreturn void fail(Launch *, Fault);
static int doubt(Launch *, Fault);
static void doubt_earlier_load(Launch *, Fault);
static int is_overtaken(Launch *, Party, u64 address, u32 size);
static void *allocate(Launch *, u64 bytes);
static void *enlarge(Launch *, void *old, u64 old_bytes, u64 bytes);
static void keep_original(Launch *, u32 region);

/* schedule.c */
static void run_grid(Launch *);
static u64 block_at(const Launch *, u64 serial);
static void suspend(Warp *, u32 lanes, const Step *at);
static void wake(Warp *, u32 lanes, u32 advance);
static u32 tick(Launch *);
STEP(ptx_branch);

/* ordering.c */
static int is_ordered(const Warp *, u32 thread, Access, int is_shared);
static u64 serial_at(const Launch *, u32 time);
static void order_lanes(Warp *, u32 lanes);
static void order_block(Launch *, Block *);
static void give_clock(Warp *, u32 lanes, u32 **clock);
static void take_clock(Warp *, const u32 *clock);
static void fence(Warp *, u32 lanes, int block_scope);
static void release_at(Warp *, u64 address);
static void acquire_at(Warp *, u64 address);

/* barriers.c */
static void barriers_after_exit(Warp *);
static _Noreturn void fail_stuck(Launch *, Block *);

/* collectives.c */
static int is_whole_warp(Warp *, const Step *, u32 mask);
