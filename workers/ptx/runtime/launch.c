/* A launch: its memory, its faults, and the runs that tell whether an undefined value matters. */
#include <fenv.h>

#include "engine.h"

struct Chunk {
    Chunk *next;
};

static _Noreturn void fail(Launch *launch, Fault fault) {
    launch->fault = fault;
    longjmp(launch->escape, 1);
}

static _Noreturn void fail_for_memory(Launch *launch) {
    fail(launch, (Fault){"host_memory", NOBODY, NOBODY});
}

/* Zeroed and aligned for vectors. It is freed when the run ends. */
static void *allocate(Launch *launch, u64 bytes) {
    Chunk *chunk = calloc(1, bytes + 128);
    if (!chunk) fail_for_memory(launch);
    chunk->next = launch->chunks;
    launch->chunks = chunk;
    return (void *)(((uintptr_t)(chunk + 1) + 63) & ~(uintptr_t)63);
}

static void *enlarge(Launch *launch, void *old, u64 old_bytes, u64 bytes) {
    void *larger = allocate(launch, bytes);
    return old ? memcpy(larger, old, old_bytes) : larger;
}

static u8 *copy_of(const Region *region) {
    u8 *copy = malloc(region->size + 1);
    return copy ? memcpy(copy, (void *)region->address, region->size) : NULL;
}

static void keep_original(Launch *launch, u32 region) {
    RegionState *state = &launch->regions[region];
    if (state->original || !launch->request->may_doubt) return;
    if (!(state->original = copy_of(&launch->request->regions[region]))) fail_for_memory(launch);
}

/* Notes a read of an undefined value. Returns whether this run is to give it `launch->poison`. */
static int doubt(Launch *launch, Fault fault) {
    if (launch->probing)
        return launch->probed_step == EVERY_DOUBT || launch->probed_step == fault.first.step;
    for (u32 i = 0; i < launch->doubt_count; i++)
        if (launch->doubts[i].first.step == fault.first.step) return 0;
    if (launch->doubt_count < MAX_DOUBTS) launch->doubts[launch->doubt_count++] = fault;
    return 0;
}

/* The set has a fixed size. A load that finds no room in it is taken to be harmless. */
enum { OVERTAKEN_SLOTS = 1 << 16, OVERTAKEN_TRIES = 8 };

static u64 *overtaken_slot(Launch *launch, Party reader, u64 address, u64 *key) {
    *key = mix(mix(mix(reader.block, reader.thread), reader.step), address) | 1;
    for (u64 i = 0; i < OVERTAKEN_TRIES; i++) {
        u64 *slot = &launch->overtaken[((*key >> 8) + i) % OVERTAKEN_SLOTS];
        if (!*slot || *slot == *key) return slot;
    }
    return NULL;
}

/* The fault's first party is a load that is over, so only a later run can give it another value. */
static void doubt_earlier_load(Launch *launch, Fault fault) {
    if (launch->probing) return;
    doubt(launch, fault);
    if (!launch->overtaken && !(launch->overtaken = calloc(OVERTAKEN_SLOTS, sizeof(u64))))
        fail_for_memory(launch);
    u64 key, *slot = overtaken_slot(launch, fault.first, fault.address, &key);
    if (slot) *slot = key;
}

static int is_overtaken(Launch *launch, Party reader, u64 address, u32 size) {
    for (u32 i = 0; i < size; i++) {
        u64 key, *slot = overtaken_slot(launch, reader, address + i, &key);
        if (slot && *slot) return doubt(launch, (Fault){.first = reader});
    }
    return 0;
}

/* Runs the grid once. Returns whether it ended without a fault. */
static int run_once(Launch *launch) {
    launch->work = launch->now = launch->turn_count = launch->turn_capacity = 0;
    launch->published_capacity = 0;
    launch->turns = NULL, launch->published = NULL, launch->released = NULL;
    launch->fault.cause = NULL;
    for (u64 i = 0; i < launch->request->region_count; i++) {
        const Region *region = &launch->request->regions[i];
        u64 readable = region->size + region->slack;
        launch->regions[i].shadow = (Shadow){.size = readable, .shift = WIDEST_SHIFT};
    }
    if (!setjmp(launch->escape)) run_grid(launch);
    for (Chunk *next; launch->chunks; launch->chunks = next) {
        next = launch->chunks->next;
        free(launch->chunks);
    }
    return !launch->fault.cause;
}

static int is_out_of_memory(const Launch *launch) {
    return launch->fault.cause && !strcmp(launch->fault.cause, "host_memory");
}

/* Runs again with other undefined values. Returns whether the outcome differs from the first. */
static int outcome_changes(Launch *launch, int step, u8 poison) {
    const Request *request = launch->request;
    for (u64 i = 0; i < request->region_count; i++)
        if (launch->regions[i].original)
            memcpy((void *)request->regions[i].address, launch->regions[i].original,
                   request->regions[i].size);
    launch->probing = 1, launch->probed_step = step, launch->poison = poison;
    int changes = !run_once(launch);
    for (u64 i = 0; i < request->region_count; i++) {
        const RegionState *state = &launch->regions[i];
        const u8 *first = state->result ? state->result : state->original;
        void *memory = (void *)request->regions[i].address;
        if (first && memcmp(memory, first, request->regions[i].size)) {
            memcpy(memory, first, request->regions[i].size);
            changes = 1;
        }
    }
    return changes;
}

/* An undefined value is a fault only if the results depend on it. */
static Fault judge_doubts(Launch *launch) {
    /* NaN or -1, then a large and a very negative number in each float format. */
    static const u8 poisons[] = {0xff, 0x7b, 0xfb};
    const Request *request = launch->request;
    for (u64 i = 0; i < request->region_count; i++)
        if (launch->regions[i].original &&
            !(launch->regions[i].result = copy_of(&request->regions[i])))
            return (Fault){"host_memory", NOBODY, NOBODY};
    launch->max_work = 16 * launch->work + (1 << 20);
    for (u32 p = 0; p < sizeof poisons; p++) {
        if (!outcome_changes(launch, EVERY_DOUBT, poisons[p])) continue;
        if (is_out_of_memory(launch)) return launch->fault;
        for (u32 i = 0; i + 1 < launch->doubt_count; i++)
            if (outcome_changes(launch, launch->doubts[i].first.step, poisons[p]))
                return launch->doubts[i];
        return launch->doubts[launch->doubt_count - 1];
    }
    return (Fault){0};
}

void ptx_launch(Request *request) {
    Launch launch = {.request = request, .steps = request->steps, .max_work = request->max_work};
    launch.threads = request->block[0] * request->block[1] * request->block[2];
    launch.is_backwards = request->seed % 2; /* So seeds 2n and 2n + 1 try both orders. */
    launch.warps = (launch.threads + 31) / 32;
    launch.regions = calloc(request->region_count + 1, sizeof(RegionState));
    if (!launch.regions) {
        request->fault = (Fault){"host_memory", NOBODY, NOBODY};
        return;
    }
    fenv_t callers; /* A library built with -ffast-math may have turned subnormals off. */
    fegetenv(&callers);
    fesetenv(FE_DFL_ENV);
    int ended_well = run_once(&launch);
    request->work = launch.work;
    request->fault = ended_well && launch.doubt_count ? judge_doubts(&launch) : launch.fault;
    fesetenv(&callers);
    for (u64 i = 0; i < request->region_count; i++) {
        free(launch.regions[i].original);
        free(launch.regions[i].result);
    }
    free(launch.regions);
    free(launch.overtaken);
}
