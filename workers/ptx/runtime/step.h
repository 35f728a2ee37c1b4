/* What the runtime and the translated instructions share.

A kernel is an array of steps. A step does one instruction for the lanes of one warp that are in
`mask`, and returns the next step. A register is an array of 32 lanes, of 32 or 64 bits each, and a
step's arguments are mostly offsets into the warp's registers. */
#pragma once
#include <stdint.h>

typedef uint8_t u8;
typedef uint16_t u16;
typedef uint32_t u32;
typedef uint64_t u64;
typedef int8_t s8;
typedef int16_t s16;
typedef int32_t s32;
typedef int64_t s64;

typedef struct Warp Warp;
typedef struct Step Step;

struct Step {
    const Step *(*run)(Warp *, const Step *, u8 *registers, u32 mask);
    const u32 *arg;
    u32 guard;  /* The predicate's register, or 0. */
    u32 negate; /* All ones for `@!p`. */
};

typedef u64 Combine(u64 old, u64 b, u64 c);

/* The first member of a warp: the way from a translated instruction to the runtime.
   `data` holds `size` bytes for each lane. */
typedef struct {
    void (*load)(Warp *, const Step *, u32 mask, const u64 *address, u32 size, void *data);
    void (*store)(Warp *, const Step *, u32 mask, const u64 *address, u32 size, void *data);
    void (*update)(Warp *, const Step *, u32 mask, const u64 *address, u32 size, Combine *,
                   const u64 *b, const u64 *c, u64 *old);
} Services;

/* Generic addresses of these spaces lie where no host address does. */
#define SHARED_WINDOW 0x5300000000000000ull
#define LOCAL_WINDOW 0x4c00000000000000ull
#define IN_WINDOW(address, window) ((address) >> 32 == (window) >> 32)

#define ALL_LANES 0xffffffffu
#define INLINE static inline __attribute__((always_inline))
#define ALIGNED __attribute__((aligned(64)))
#define STEP(name) const Step *name(Warp *w, const Step *s, u8 *r, u32 mask)
#define SERVICES ((const Services *)w)
#define REGISTER(type, index) ((type *)__builtin_assume_aligned(r + s->arg[index], 64))

/* Two registers are the same or apart, so no lane depends on another. */
#ifdef __clang__
#define EACH_LANE _Pragma("clang loop vectorize(assume_safety)") for (int l = 0; l < 32; l++)
#else
#define EACH_LANE _Pragma("GCC ivdep") for (int l = 0; l < 32; l++)
#endif
#define EACH_OF(lanes, l) \
    for (u32 left_##l = (lanes), l; left_##l && (l = __builtin_ctz(left_##l), 1); \
         left_##l &= left_##l - 1)

#define FOUR_BITS(n) 1u << (n), 2u << (n), 4u << (n), 8u << (n)
static const u32 BIT[32] ALIGNED = {FOUR_BITS(0),  FOUR_BITS(4),  FOUR_BITS(8),  FOUR_BITS(12),
                                    FOUR_BITS(16), FOUR_BITS(20), FOUR_BITS(24), FOUR_BITS(28)};

/* These write lane `l` if it is in `mask`, with no branch, so that the loop is vectorised. */
INLINE void put_u32(u32 *lanes, int l, u32 mask, u32 value) {
    u32 chosen = -(u32)((mask & BIT[l]) != 0);
    lanes[l] ^= (lanes[l] ^ value) & chosen;
}

INLINE void put_u64(u64 *lanes, int l, u32 mask, u64 value) {
    u64 chosen = (s64)(s32)-(u32)((mask & BIT[l]) != 0);
    lanes[l] ^= (lanes[l] ^ value) & chosen;
}
