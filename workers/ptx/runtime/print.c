/* `printf` and `assert`. Their arguments are read like any other memory, with the same checks. */
#include <stdio.h>

#include "engine.h"

enum { MAX_TEXT = 4096 };

static u64 read_value(Warp *w, const Step *s, u32 lane, u64 at, u32 size) {
    u64 address[32] ALIGNED = {0}, data[32] ALIGNED, value = 0;
    address[lane] = at;
    load(w, s, BIT[lane], address, size, data);
    memcpy(&value, (u8 *)data + lane * size, size);
    return value;
}

static char *read_text(Warp *w, const Step *s, u32 lane, u64 at, char *text, u32 capacity) {
    u32 length = 0;
    if (!at) return strcpy(text, "(null)");
    while (length + 1 < capacity && (text[length] = read_value(w, s, lane, at + length, 1))) length++;
    text[length] = 0;
    return text;
}

static u64 next_argument(Warp *w, const Step *s, u32 lane, u64 *at, u32 size) {
    *at = (*at + size - 1) / size * size + size;
    return read_value(w, s, lane, *at - size, size);
}

#define PRINT(...) \
    do { \
        u64 room = request->output_capacity - request->output_size; \
        int length = snprintf(request->output + request->output_size, room, __VA_ARGS__); \
        if (length > 0) request->output_size += MIN((u64)length, room - 1); \
    } while (0)

/* Returns how many arguments it took, as the card's printf does. */
static u32 print_lane(Warp *w, const Step *s, u32 lane, u64 format_at, u64 arguments) {
    Request *request = w->launch->request;
    char format[MAX_TEXT], text[MAX_TEXT];
    u32 taken = 0;
    for (const char *at = read_text(w, s, lane, format_at, format, MAX_TEXT); *at;) {
        if (*at != '%' || at[1] == '%') {
            PRINT("%c", *at);
            at += *at == '%' ? 2 : 1;
            continue;
        }
        char spec[64] = "%", *end = spec + 1;
        for (at++; *at && strchr("-+ #.*0123456789h", *at) && end < spec + 40; at++)
            if (*at == '*')
                end += sprintf(end, "%d", (s32)next_argument(w, s, lane, &arguments, 4));
            else
                *end++ = *at;
        int is_long = 0;
        for (; *at && strchr("lzjtL", *at); at++) is_long = 1;
        if (!*at) break;
        char letter = *at++;
        int is_integer = strchr("diouxX", letter) != NULL;
        sprintf(end, "%s%c", is_integer && is_long ? "ll" : "", letter);
        if (!is_integer && !strchr("cspaAeEfFgG", letter)) {
            PRINT("%s", spec);
            continue;
        }
        u32 size = letter == 'c' || (is_integer && !is_long) ? 4 : 8;
        u64 value = next_argument(w, s, lane, &arguments, size);
        taken++;
        if (size == 4) PRINT(spec, (int)value);
        else if (is_integer) PRINT(spec, (long long)value);
        else if (letter == 's') PRINT(spec, read_text(w, s, lane, value, text, MAX_TEXT));
        else if (letter == 'p') PRINT(spec, (void *)value);
        else PRINT(spec, from_f64(value));
    }
    return taken;
}

/* The address is the format's. Further registers: the values' address, and the result. */
STEP(ptx_printf) {
    Request *request = w->launch->request;
    u64 printed = request->output_size;
    EACH_OF(mask, l)
        REGISTER(u32, ARG_REST + 1)[l] =
            print_lane(w, s, l, REGISTER(u64, ARG_ADDRESS)[l], REGISTER(u64, ARG_REST)[l]);
    if (w->launch->probing) request->output_size = printed;
    return s + 1;
}

/* The address is the message's. */
STEP(ptx_assertion_failed) {
    Request *request = w->launch->request;
    u32 lane = LOWEST(mask);
    read_text(w, s, lane, REGISTER(u64, ARG_ADDRESS)[lane], request->assertion,
              sizeof request->assertion);
    fail(w->launch, (Fault){"assert", party(w, s, lane), NOBODY});
}
