/* The shadow of memory: for each cell, its last write and two of its reads. */
#pragma once
#include "step.h"

/* One access. The time is in the upper half, and is 0 if there has been none. */
typedef u64 Access;
#define TIME_OF(access) ((u32)((access) >> 32))
enum {
    TAG_THREAD = 1023,
    TAG_UPDATE = 1 << 10,       /* An atomic, which is kept among the reads. */
    TAG_WARP_AGREES = 1 << 11,  /* Other lanes wrote the same value. */
    TAG_OTHERS_AGREE = 1 << 12, /* So did other warps. */
    TAG_STEP_SHIFT = 13,
};

/* A cell is as wide as the narrowest access so far. There is an array for each width. */
enum { WIDEST_SHIFT = 5 };
enum { WRITES, LATEST_READS, DISTANT_READS, LAYERS };
typedef struct {
    Access *cells[LAYERS][WIDEST_SHIFT + 1];
    u64 size;
    u32 shift;
    u8 is_shared, has_updates, has[LAYERS];
} Shadow;

/* Most reads of shared memory meet no write before the next barrier. So they are only listed, and
   enter the shadow if a write comes near. A bit stands for a 64th of the memory. */
typedef struct {
    u32 offset[32];
    Access access;
    u64 zones;
    u32 lanes, size;
} ListedRead;

enum { MAX_LISTED_READS = 8192 };
typedef struct {
    ListedRead *reads;
    u32 count, capacity, zone_shift;
    u64 read_zones, written_zones;
} ReadList;
