#include "kernels/cpu/conv/microkernel.h"

#include <stdlib.h>

static int by_streamed_offset(const void *first, const void *second)
{
    const ws_tile_term *a = first, *b = second;
    if (a->streamed != b->streamed) return a->streamed < b->streamed ? -1 : 1;
    return a->row != b->row ? a->row - b->row : a->vector - b->vector;
}

/* Neighbouring streamed values feed the same sums, which would make each term wait for the one before. */
static void spread_out(ws_microkernel *micro)
{
    const ws_microkernel sorted = *micro;
    micro->count = 0;
    for (int round = 0; round < sorted.spread; round++)
        for (int i = 0, value = 0; i < sorted.count; i++) {
            value += i > 0 && sorted.terms[i].streamed != sorted.terms[i - 1].streamed;
            if (value % sorted.spread == round) micro->terms[micro->count++] = sorted.terms[i];
        }
}

static int first_with_held(const ws_microkernel *micro, int64_t held)
{
    int i = 0;
    while (micro->terms[i].held != held)
        i++;
    return i;
}

void ws_emit_microkernel(ws_writer *w, ws_microkernel *micro, const char *streamed, const char *held)
{
    const ws_tile whole = ws_tile_of(w->dtype, w->unit.lanes, 1, w->unit.lanes);
    qsort(micro->terms, (size_t)micro->count, sizeof *micro->terms, by_streamed_offset);
    spread_out(micro);
    for (int i = 0, loaded = 0; i < micro->count; i++) {
        const ws_tile_term *term = &micro->terms[i];
        int holder = first_with_held(micro, term->held);
        if (holder == i)
            ws_tile_hold(w->text, &whole, ws_code_of("h%d", i).text,
                         ws_code_of("%s + " I64, held, term->held).text, 0);
        if (i == 0 || term->streamed != micro->terms[loaded].streamed) {
            loaded = i;
            if (micro->streams_vectors)
                ws_tile_hold(w->text, &whole, ws_code_of("s%d", i).text,
                             ws_code_of("%s + " I64, streamed, term->streamed).text, 0);
            else
                ws_line(w->text, "const ws_t%s s%d = %s[" I64 "] - (ws_t%s){0};", w->type, i, streamed,
                        term->streamed, w->type);
        }
        ws_line(w->text, "WS_ADD_PRODUCT_%s(c%d_%d, s%d, h%d);", w->type, term->row, term->vector, loaded,
                holder);
    }
}

/* Two multiply-adds and nearly two loads start in a cycle, and a sum can take a term every fourth. The last
 * factor stands for the time to build a longer microkernel. */
double ws_microkernel_cycles(int64_t terms, int64_t sums, int64_t streamed, int64_t held)
{
    int64_t loads = streamed + held;
    int64_t slots = ws_max(ws_max(terms, 8 * terms / sums), loads + loads / 4);
    return ((double)slots / 2 + 0.05 * (double)loads + 0.3) * (1 + 0.0003 * (double)terms);
}

bool ws_microkernel_fits(const ws_writer *w, int64_t terms, int64_t sums, int64_t held)
{
    return terms <= WS_MAX_TILE_TERMS && sums <= WS_MAX_SUMS && sums + held < w->unit.registers;
}

int64_t ws_positions_met(int64_t pixels, int64_t stride, int64_t taps, int64_t tap_stride)
{
    int64_t common = ws_gcd(stride, tap_stride);
    return pixels * taps - ws_max(pixels - tap_stride / common, 0) * ws_max(taps - stride / common, 0);
}
