/* Moving the fragments of matrices. Lane 4g + t of a fragment holds elements of row g. */
#include "engine.h"

INLINE void transpose_halves(const u16 *from, u32 *to) {
#if defined(__AVX512BW__) && !defined(__clang__)
#define COLUMN(c) c, c + 8, c + 16, c + 24, c + 32, c + 40, c + 48, c + 56
    typedef u16 Half __attribute__((vector_size(64)));
    Half top = ((Half *)from)[0], bottom = ((Half *)from)[1];
    for (int i = 0; i < 2; i++)
        ((Half *)to)[i] = __builtin_shuffle(
            top, bottom, (Half){COLUMN(0), COLUMN(1), COLUMN(2), COLUMN(3)} + (u16)(4 * i));
#else
    EACH_LANE to[l] = from[16 * (l % 4) + l / 4] | (u32)from[16 * (l % 4) + 8 + l / 4] << 16;
#endif
}

/* `ldmatrix`. Further arguments: whether to transpose, how many matrices, and their registers. */
STEP(ptx_load_matrices) {
    if (!is_whole_warp(w, s, mask)) return s + 1;
    u32 count = s->arg[ARG_REST + 1];
    u64 address[32] ALIGNED;
    u16 rows[4][64] ALIGNED;
    addresses_of(s, r, address);
    order_lanes(w, ALL_LANES);
    load(w, s, low_bits(8 * count), address, 16, rows);
    order_lanes(w, ALL_LANES);
    for (u32 i = 0; i < count; i++)
        if (s->arg[ARG_REST])
            transpose_halves(rows[i], REGISTER(u32, ARG_REST + 2 + i));
        else
            memcpy(REGISTER(u32, ARG_REST + 2 + i), rows[i], sizeof rows[i]);
    return s + 1;
}

/* `stmatrix`, with the same arguments. */
STEP(ptx_store_matrices) {
    if (!is_whole_warp(w, s, mask)) return s + 1;
    u32 count = s->arg[ARG_REST + 1], rows[4][32] ALIGNED;
    u64 address[32] ALIGNED;
    addresses_of(s, r, address);
    for (u32 i = 0; i < count; i++)
        if (s->arg[ARG_REST])
            transpose_halves(REGISTER(u16, ARG_REST + 2 + i), rows[i]);
        else
            memcpy(rows[i], REGISTER(u32, ARG_REST + 2 + i), sizeof rows[i]);
    order_lanes(w, ALL_LANES);
    store(w, s, low_bits(8 * count), address, 16, rows);
    order_lanes(w, ALL_LANES);
    return s + 1;
}

/* `movmatrix`. Arguments: the registers to and from. */
STEP(ptx_transpose) {
    if (!is_whole_warp(w, s, mask)) return s + 1;
    u16 rows[64] ALIGNED;
    memcpy(rows, REGISTER(u32, 1), sizeof rows);
    transpose_halves(rows, REGISTER(u32, 0));
    return s + 1;
}

/* `wmma.load` and `wmma.store`. After these arguments come, for each register, its offset, the row
   of lane 0 and the column of lane 0. Lane 4g + t is g rows and t * F_PITCH columns from there. */
enum { F_STORES = ARG_REST, F_STRIDE, F_BITS, F_PITCH, F_ACROSS, F_COUNT, F_REGISTERS };

STEP(ptx_move_fragment) {
    if (!is_whole_warp(w, s, mask)) return s + 1;
    u32 bits = s->arg[F_BITS], across = s->arg[F_ACROSS], width = MAX(bits / 8, 4u);
    u32 size = across ? bits / 8 : width; /* Across memory's rows, each element is an access. */
    const u32 *stride = REGISTER(u32, F_STRIDE);
    u64 base[32] ALIGNED, address[32] ALIGNED;
    addresses_of(s, r, base);
    EACH_OF(LANES_WHERE(base[l] != base[0] || stride[l] != stride[0]), l)
        fail(w->launch, (Fault){"fragment_differs", party(w, s, l), party(w, s, 0)});
    order_lanes(w, ALL_LANES);
    const u32 *first = s->arg + F_REGISTERS;
    for (const u32 *at = first; at < first + 3 * s->arg[F_COUNT]; at += 3)
        for (u32 element = 0; element < width / size; element++) {
            u8 data[32 * 8] ALIGNED, *lanes = r + at[0] + element * size;
            EACH_LANE {
                s64 row = at[1] + l / 4, column = at[2] + l % 4 * s->arg[F_PITCH] + element;
                s64 index = across ? column * (s32)stride[0] + row : row * (s32)stride[0] + column;
                address[l] = base[0] + (index * bits >> 3);
            }
            if (s->arg[F_STORES]) {
                for (int l = 0; l < 32; l++) copy_bytes(data + l * size, lanes + l * width, size);
                store(w, s, ALL_LANES, address, size, data);
            } else {
                load(w, s, ALL_LANES, address, size, data);
                for (int l = 0; l < 32; l++) copy_bytes(lanes + l * width, data + l * size, size);
            }
        }
    order_lanes(w, ALL_LANES);
    return s + 1;
}
