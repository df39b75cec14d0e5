#include "kernels/cpu/conv/sliding.h"

#include <string.h>

#include "kernels/cpu/conv/writer.h"

/* A single tap with no padding reads a strided view of x, which spares staging what lies between. */
static void skip_unread_pixels(ws_sliding_kernel *kernel)
{
    for (int i = 0; i < 2; i++) {
        ws_sliding_axis *axis = &kernel->sliding.axes[i];
        if (axis->taps > 1 || axis->padding) continue;
        kernel->strides[0][ROW + i] = ws_times(kernel->strides[0][ROW + i], axis->stride);
        axis->x_size = ws_parts(axis->x_size, axis->stride);
        axis->stride = 1;
    }
}

/* The stride along a single channel is free to choose. */
static void make_single_channels_dense(ws_sliding_kernel *kernel)
{
    for (int place = 0; place < 3; place++) {
        ws_shape shape = ws_sliding_shape(&kernel->sliding, ws_sliding_role_of(kernel->sliding.op, place));
        if (shape.sizes[CHANNEL] == 1) kernel->strides[place][CHANNEL] = 1;
    }
}

static bool kernel_varies(const ws_sliding_kernel *kernel)
{
    const ws_sliding *s = &kernel->sliding;
    bool varies = ws_varies(s->images) || ws_axis_varies(&s->axes[0]) || ws_axis_varies(&s->axes[1]);
    for (int place = 0; place < 3; place++)
        for (int axis = 0; axis < 4; axis++)
            varies |= ws_varies(kernel->strides[place][axis]);
    return varies;
}

static bool same_kernel(const ws_sliding_kernel *a, const ws_sliding_kernel *b)
{
    return !memcmp(&a->sliding, &b->sliding, sizeof a->sliding) &&
           !memcmp(a->strides, b->strides, sizeof a->strides) && a->same_operands == b->same_operands &&
           a->accumulate == b->accumulate && a->may_transform == b->may_transform &&
           a->banded_rows == b->banded_rows;
}

ws_routine ws_emit_sliding(ws_text *text, ws_routine_set *set, const ws_sliding_kernel *given)
{
    for (size_t i = 0; i < set->slidings.count; i++)
        if (same_kernel(&set->slidings.items[i].kernel, given)) return set->slidings.items[i].function;

    ws_sliding_kernel kernel = *given;
    const ws_sliding *s = &kernel.sliding;
    ws_writer w = {text,
                   (int)set->slidings.count,
                   s->dtype,
                   ws_dtypes[s->dtype].name,
                   ws_dtype_bytes(s->dtype),
                   .unit = ws_vector_unit_for(set->vector_bytes, s->dtype),
                   .set = set,
                   .varies = kernel_varies(given)};
    ws_require_tiles(text, set);
    ws_line(text, "/* %s: %s images, x " I64 " x %s x %s, y " I64 " x %s x %s */", ws_ops[s->op].name,
            SIZE(&w, s->images), s->x_channels, SIZE(&w, s->axes[0].x_size), SIZE(&w, s->axes[1].x_size),
            s->y_channels, SIZE(&w, s->axes[0].y_size), SIZE(&w, s->axes[1].y_size));
    make_single_channels_dense(&kernel);
    if (s->op == WS_CONV || s->op == WS_CONV_TO_WEIGHT) skip_unread_pixels(&kernel);
    if (ws_is_pooling(s->op))
        ws_emit_pooling(&w, &kernel);
    else if (ws_is_gemm(&kernel))
        ws_emit_as_gemm(&w, &kernel);
    else if (ws_suits_winograd(&w, &kernel))
        ws_emit_winograd(&w, &kernel);
    else if (s->op == WS_CONV_TO_WEIGHT)
        ws_emit_weight_gradient(&w, &kernel);
    else
        ws_emit_convolution(&w, &kernel);
    ws_print(text, "\n");

    if (w.varies && !w.list.numbers.count) ws_list_size(&w.list, 0); /* so that its callers pass them */
    ws_routine function = ws_routine_of(set, w.number, w.scratch_bytes, &w.list);
    if (!WS_PUSH(set->slidings, (ws_emitted_sliding){*given, function})) text->failed = true;
    return function;
}
