#include "kernels/cpu/conv/microkernel.h"

#include <stdlib.h>

static int by_streamed_offset(const void *first, const void *second)
{
    const ws_term *a = first, *b = second;
    if (a->streamed != b->streamed) return a->streamed < b->streamed ? -1 : 1;
    return a->row != b->row ? a->row - b->row : a->vector - b->vector;
}

/* Neighbouring streamed values feed the same sums, which would make each term wait for the one before. */
static void spread_out(ws_step *step)
{
    const ws_step sorted = *step;
    step->count = 0;
    for (int round = 0; round < sorted.spread; round++)
        for (int i = 0, value = 0; i < sorted.count; i++) {
            value += i > 0 && sorted.terms[i].streamed != sorted.terms[i - 1].streamed;
            if (value % sorted.spread == round) step->terms[step->count++] = sorted.terms[i];
        }
}

static int first_with_held(const ws_step *step, int64_t held)
{
    int i = 0;
    while (step->terms[i].held != held)
        i++;
    return i;
}

void ws_emit_step(ws_writer *w, ws_step *step, const char *streamed, const char *held)
{
    const ws_tile whole = ws_tile_of(w->dtype, w->unit.lanes, 1, w->unit.lanes);
    qsort(step->terms, (size_t)step->count, sizeof *step->terms, by_streamed_offset);
    spread_out(step);
    for (int i = 0, loaded = 0; i < step->count; i++) {
        const ws_term *term = &step->terms[i];
        int holder = first_with_held(step, term->held);
        if (holder == i)
            ws_tile_hold(w->text, &whole, ws_code_of("h%d", i).text,
                         ws_code_of("%s + " I64, held, term->held).text, 0);
        if (i == 0 || term->streamed != step->terms[loaded].streamed) {
            loaded = i;
            if (step->streams_vectors)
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
 * factor stands for the time to build a longer step. */
double ws_step_cycles(int64_t terms, int64_t sums, int64_t streamed, int64_t held)
{
    int64_t loads = streamed + held;
    int64_t slots = ws_max(ws_max(terms, 8 * terms / sums), loads + loads / 4);
    return ((double)slots / 2 + 0.05 * (double)loads + 0.3) * (1 + 0.0003 * (double)terms);
}

bool ws_step_fits(const ws_writer *w, int64_t terms, int64_t sums, int64_t held)
{
    return terms <= WS_MAX_TERMS && sums <= WS_MAX_SUMS && sums + held < w->unit.registers;
}

int64_t ws_positions_met(int64_t pixels, int64_t step, int64_t taps, int64_t tap_step)
{
    int64_t common = ws_gcd(step, tap_step);
    return pixels * taps - ws_max(pixels - tap_step / common, 0) * ws_max(taps - step / common, 0);
}
