#include "kernels/cpu/conv/writer.h"

#include <stdlib.h>

void ws_open_function(ws_writer *w)
{
    ws_open(w->text,
            "WS_ROUTINE void sliding_%d(const ws_%s *a, const ws_%s *b, ws_%s *result, void *scratch, "
            "int64_t first_row%s)",
            w->number, w->type, w->type, w->type, ws_sizes_parameter(w));
}

void ws_declare_scratch(ws_writer *w, const char *name, int64_t elements)
{
    ws_line(w->text, "ws_%s *%s = (ws_%s *)((char *)scratch + %s);", w->type, name, w->type,
            SIZE(w, w->scratch_bytes));
    w->scratch_bytes = ws_plus(w->scratch_bytes, ws_padded(ws_times(elements, w->bytes), 64));
}

void ws_open_count(ws_writer *w, const char *index, int64_t count)
{
    ws_open(w->text, "for (int64_t %s = 0; %s < %s; %s++)", index, index, SIZE(w, count), index);
}

ws_cut ws_cut_into(int64_t length, int64_t least_length, int64_t tile, int64_t wanted)
{
    if (ws_varies(length)) {
        int64_t each = ws_round_up(ws_ceil_div(ws_typical(length), wanted), tile);
        return (ws_cut){length, tile, .pieces = ws_parts(length, each), .each = each};
    }
    int64_t tiles = least_length / tile;
    return (ws_cut){length, tile, tiles, .pieces = ws_min(wanted, tiles)};
}

int64_t ws_longest_piece(const ws_cut *cut)
{
    if (cut->each) return cut->each;
    return cut->length - (cut->pieces - 1) * cut->tiles / cut->pieces * cut->tile;
}

void ws_declare_piece(ws_writer *w, const ws_cut *cut, const char *number, const char *start,
                      const char *length)
{
    if (cut->each) {
        ws_line(w->text, "const int64_t %s = %s * " I64 ", %s = ws_clamp(%s - %s, 0, " I64 ");", start,
                number, cut->each, length, SIZE(w, cut->length), start, cut->each);
        return;
    }
    const ws_code scale = ws_code_of("* " I64 " / " I64 " * " I64, cut->tiles, cut->pieces, cut->tile);
    ws_line(w->text, "const int64_t %s = %s %s;", start, number, scale.text);
    ws_line(w->text, "const int64_t %s = (%s == " I64 " ? " I64 " : (%s + 1) %s) - %s;", length, number,
            cut->pieces - 1, cut->length, number, scale.text, start);
}

void ws_emit_either_gemm(ws_writer *w, const char *condition, const ws_routine products[2],
                         const char *operands)
{
    if (!products[0].size_count && !products[1].size_count) {
        ws_line(w->text, "(%s ? gemm_%d : gemm_%d)(%s, scratch);", condition, products[0].number,
                products[1].number, operands);
        return;
    }
    for (int i = 0; i < 2; i++)
        ws_line(w->text, "%s gemm_%d(%s, scratch%s);", i ? "else" : ws_code_of("if (%s)", condition).text,
                products[i].number, operands, ws_pass_sizes(&w->list, w->set, &products[i]).text);
}

static ws_code length_of(ws_writer *w, const ws_copy_axis *axis)
{
    return axis->count ? ws_code_of("(%s) * %s", axis->count, SIZE(w, axis->size))
                       : ws_size_code(&w->list, axis->size);
}

static bool is_single(const ws_copy_axis *axis)
{
    return axis->size == 1 && !axis->count;
}

static void merge_axes(ws_copy_axis *axes, int rank)
{
    for (int round = 1; round < rank; round++)
        for (int pair = 0; pair < rank * rank; pair++) {
            ws_copy_axis *outer = &axes[pair / rank], *inner = &axes[pair % rank];
            if (outer == inner || is_single(outer) || is_single(inner) || inner->count ||
                outer->to != ws_times(inner->to, inner->size) ||
                outer->from != ws_times(inner->from, inner->size))
                continue;
            inner->size = ws_times(inner->size, outer->size);
            inner->count = outer->count;
            *outer = (ws_copy_axis){.size = 1};
        }
}

/* Removes and returns the axis with the least stride on one side. */
static ws_copy_axis take_densest(ws_copy_axis *axes, int rank, bool in_source)
{
    ws_copy_axis *best = NULL;
    for (ws_copy_axis *axis = axes; axis < axes + rank; axis++)
        if (!is_single(axis) &&
            (!best || (in_source ? llabs(ws_typical(axis->from)) < llabs(ws_typical(best->from))
                                 : llabs(ws_typical(axis->to)) < llabs(ws_typical(best->to)))))
            best = axis;
    if (!best) return (ws_copy_axis){.size = 1};
    ws_copy_axis taken = *best;
    *best = (ws_copy_axis){.size = 1};
    return taken;
}

void ws_emit_box_copy(ws_writer *w, const char *to, const char *from, const ws_copy_axis *given, int rank,
                      bool add)
{
    ws_copy_axis axes[4];
    for (int i = 0; i < rank; i++)
        axes[i] = given[i];
    merge_axes(axes, rank);
    const ws_copy_axis columns = take_densest(axes, rank, false), rows = take_densest(axes, rank, true);
    ws_code target = ws_code_of("%s", to), source = ws_code_of("%s", from);
    int levels = 0;
    for (int i = 0; i < rank; i++) {
        if (is_single(&axes[i])) continue;
        ws_open(w->text, "for (int64_t c%d = 0; c%d < %s; c%d++)", i, i, length_of(w, &axes[i]).text, i);
        target = ws_code_of("%s + c%d * %s", target.text, i, SIZE(w, axes[i].to));
        source = ws_code_of("%s + c%d * %s", source.text, i, SIZE(w, axes[i].from));
        levels++;
    }
    ws_emit_copy(w->text, &w->list, w->dtype, (ws_matrix_code){target.text, {rows.to, columns.to}},
                 (ws_matrix_code){source.text, {rows.from, columns.from}}, length_of(w, &rows).text,
                 length_of(w, &columns).text, add);
    ws_close_levels(w->text, levels);
}
