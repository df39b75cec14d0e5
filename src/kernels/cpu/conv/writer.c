#include "kernels/cpu/conv/writer.h"

#include <stdlib.h>

void ws_open_function(ws_writer *w)
{
    ws_open(w->text,
            "WS_ROUTINE void sliding_%d(const ws_%s *a, const ws_%s *b, ws_%s *result, void *scratch, "
            "int64_t first_row)",
            w->number, w->type, w->type, w->type);
}

void ws_declare_scratch(ws_writer *w, const char *name, int64_t elements)
{
    ws_line(w->text, "ws_%s *%s = (ws_%s *)((char *)scratch + %zu);", w->type, name, w->type,
            w->scratch_bytes);
    w->scratch_bytes += (size_t)ws_round_up(elements * w->bytes, 64);
}

void ws_open_count(ws_writer *w, const char *index, int64_t count)
{
    ws_open(w->text, "for (int64_t %s = 0; %s < " I64 "; %s++)", index, index, count, index);
}

ws_cut ws_cut_into(int64_t length, int64_t least_length, int64_t tile, int64_t wanted)
{
    int64_t tiles = least_length / tile;
    return (ws_cut){length, tile, tiles, ws_min(wanted, tiles)};
}

int64_t ws_longest_piece(const ws_cut *cut)
{
    return cut->length - (cut->pieces - 1) * cut->tiles / cut->pieces * cut->tile;
}

void ws_declare_piece(ws_writer *w, const ws_cut *cut, const char *number, const char *start,
                      const char *length)
{
    const ws_code scale = ws_code_of("* " I64 " / " I64 " * " I64, cut->tiles, cut->pieces, cut->tile);
    ws_line(w->text, "const int64_t %s = %s %s;", start, number, scale.text);
    ws_line(w->text, "const int64_t %s = (%s == " I64 " ? " I64 " : (%s + 1) %s) - %s;", length, number,
            cut->pieces - 1, cut->length, number, scale.text, start);
}

static ws_code length_of(const ws_copy_axis *axis)
{
    return axis->count ? ws_code_of("(%s) * " I64, axis->count, axis->size) : ws_code_of(I64, axis->size);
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
                outer->to != inner->to * inner->size || outer->from != inner->from * inner->size)
                continue;
            inner->size *= outer->size;
            inner->count = outer->count;
            *outer = (ws_copy_axis){.size = 1};
        }
}

/* Removes and returns the axis with the least stride on one side. */
static ws_copy_axis take_densest(ws_copy_axis *axes, int rank, bool in_source)
{
    ws_copy_axis *best = NULL;
    for (ws_copy_axis *axis = axes; axis < axes + rank; axis++)
        if (!is_single(axis) && (!best || (in_source ? llabs(axis->from) < llabs(best->from)
                                                     : llabs(axis->to) < llabs(best->to))))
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
        ws_open(w->text, "for (int64_t c%d = 0; c%d < %s; c%d++)", i, i, length_of(&axes[i]).text, i);
        target = ws_code_of("%s + c%d * " I64, target.text, i, axes[i].to);
        source = ws_code_of("%s + c%d * " I64, source.text, i, axes[i].from);
        levels++;
    }
    ws_emit_copy(w->text, w->dtype, (ws_matrix_code){target.text, {rows.to, columns.to}},
                 (ws_matrix_code){source.text, {rows.from, columns.from}}, length_of(&rows).text,
                 length_of(&columns).text, add);
    ws_close_levels(w->text, levels);
}
