/* The generated kernels of convolution and pooling. Small whole numbers make every result exact. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "kernels/cpu/conv/sliding.h"
#include "kernels/cpu/conv/writer.h"
#include "kernels/cpu/emit.h"
#include "reference.h"
#include "reference_sliding.h"
#include "runtime/cpu/library.h"
#include "suite.h"

#define COUNT(array) (sizeof(array) / sizeof *(array))

enum { MAX_KERNELS = 48 };
typedef enum { CHANNELS_LAST, ROW_MAJOR, GAPPED, LAYOUTS } layout;

typedef void kernel_function(const void *a, const void *b, void *result, void *scratch, int64_t first_row);

static ws_sliding_kernel kernels[MAX_KERNELS];
static int kernel_count;

static int64_t draw(int64_t limit)
{
    static uint32_t seed = 1;
    seed = seed * 1664525 + 1013904223;
    return (seed >> 8) % limit;
}

static ws_shape shape_at(const ws_sliding *s, int place)
{
    return ws_sliding_shape(s, ws_sliding_role_of(s->op, place));
}

static void lay_out(const ws_shape *shape, layout kind, int64_t *strides)
{
    static const int orders[LAYOUTS][4] = {{1, 3, 2, 0}, {3, 2, 1, 0}, {2, 0, 3, 1}};
    int64_t stride = kind == GAPPED ? 2 : 1;
    for (int i = 0; i < 4; i++) {
        strides[orders[kind][i]] = stride;
        stride = stride * shape->sizes[orders[kind][i]] + (kind == GAPPED);
    }
}

static void add(ws_sliding sliding, ws_op op, bool any_layout)
{
    ws_sliding_kernel *kernel = &kernels[kernel_count++];
    sliding.op = op;
    *kernel = (ws_sliding_kernel){.sliding = sliding, .accumulate = op == WS_CONV_TO_WEIGHT && draw(2)};
    for (int place = 0; place < 3; place++) {
        ws_shape shape = shape_at(&sliding, place);
        layout usual = ws_sliding_role_of(op, place) == WS_ROLE_W ? ROW_MAJOR : CHANNELS_LAST;
        lay_out(&shape, any_layout ? (layout)draw(LAYOUTS) : usual, kernel->strides[place]);
    }
}

static int64_t offset_of(const ws_shape *shape, const int64_t *strides, int64_t flat)
{
    int64_t offset = 0;
    for (int axis = 3; axis >= 0; flat /= shape->sizes[axis--])
        offset += flat % shape->sizes[axis] * strides[axis];
    return offset;
}

static void *poisoned(size_t bytes)
{
    void *memory = NULL;
    CU_ASSERT_EQUAL_FATAL(posix_memalign(&memory, 64, bytes + !bytes), 0);
    return memset(memory, 0xff, bytes);
}

static bool is_right(ws_library *library, int number, size_t scratch_bytes)
{
    const ws_sliding *s = &kernels[number].sliding;
    long double *values[3];
    void *memory[3];
    for (int place = 0; place < 3; place++) {
        const ws_shape shape = shape_at(s, place);
        const int64_t count = ws_shape_elements(&shape), *strides = kernels[number].strides[place];
        values[place] = malloc((size_t)count * sizeof **values);
        memory[place] =
            poisoned((size_t)(offset_of(&shape, strides, count - 1) + 1) * ws_dtypes[s->dtype].bytes);
        for (int64_t i = 0; (place < 2 || kernels[number].accumulate) && i < count; i++) {
            double value = place < 2 ? (double)draw(7) - 3 : 1;
            if (ws_is_pooling(s->op) && place == 0 && fabs(value) == 3) value = value < 0 ? -INFINITY : NAN;
            values[place][i] = value;
            reference_write(memory[place], s->dtype, offset_of(&shape, strides, i), value);
        }
    }
    reference_slide(s, values[0], values[1], values[2]);
    kernel_function **entry = ws_library_symbol(library, ws_code_of("entry_%d", number).text);
    void *scratch = poisoned(scratch_bytes);
    (*entry)(memory[0], memory[1], memory[2], scratch, 0);
    free(scratch);
    const ws_shape shape = shape_at(s, 2);
    bool right = true;
    for (int64_t i = 0; i < ws_shape_elements(&shape); i++)
        right &= reference_read(memory[2], s->dtype, offset_of(&shape, kernels[number].strides[2], i)) ==
                 values[2][i] + kernels[number].accumulate;
    for (int place = 0; place < 3; place++) {
        free(values[place]);
        free(memory[place]);
    }
    return right;
}

static void check_added(int vector_bytes)
{
    ws_text text = {0};
    ws_routine_set set = {.vector_bytes = vector_bytes};
    ws_routine functions[MAX_KERNELS];
    const int count = kernel_count;
    kernel_count = 0;
    ws_emit_prelude(&text, 0);
    for (int i = 0; i < count; i++) {
        functions[i] = ws_emit_sliding(&text, &set, &kernels[i]);
        ws_line(&text, "void *entry_%d = sliding_%d;", i, functions[i].number);
    }
    ws_library *library;
    ws_error error = {""};
    if (ws_library_load(ws_text_string(&text), 1, &library, &error) != WS_OK) puts(error.message);
    CU_ASSERT_STRING_EQUAL_FATAL(error.message, "");
    for (int i = 0; i < count; i++) {
        bool right = is_right(library, i, functions[i].scratch_bytes);
        if (!right) printf("kernel %d, a %s, is wrong\n", i, ws_ops[kernels[i].sliding.op].name);
        CU_ASSERT(right);
    }
    ws_library_free(library);
    ws_routine_set_free(&set);
    ws_text_free(&text);
}

static ws_sliding square(int64_t images, int64_t from, int64_t to, int64_t groups, int64_t size, int64_t taps,
                         int64_t stride)
{
    const ws_sliding_axis axis = {taps, stride, taps / 2, 1, size, (size - taps % 2) / stride + 1};
    return (ws_sliding){WS_CONV, WS_F32, images, from, to, groups, {axis, axis}};
}

static void convolves_the_layers_of_common_networks(void)
{
    const ws_sliding layers[] = {
        square(2, 1, 16, 1, 28, 3, 1),  square(1, 16, 32, 1, 40, 3, 1),  square(3, 16, 32, 1, 15, 3, 2),
        square(9, 128, 72, 1, 2, 3, 1), square(2, 40, 40, 40, 14, 3, 2), square(3, 32, 64, 1, 8, 1, 2),
        square(3, 24, 40, 1, 7, 1, 1),
    };
    for (size_t i = 0; i < COUNT(layers); i++)
        for (ws_op op = WS_CONV; op <= WS_CONV_TO_WEIGHT; op++)
            add(layers[i], op, false);
    for (int i = 0; i < 6; i++)
        add(square(2, 5, 9, 1, 6, 1, 1), WS_CONV + i % 3, true);
    check_added(0);
}

static void transforms_wide_layers_with_any_border(void)
{
    ws_sliding layers[] = {square(3, 16, 32, 1, 14, 3, 1), square(5, 48, 16, 1, 7, 3, 1),
                           square(2, 144, 128, 1, 6, 3, 1)};
    layers[1].axes[0] = (ws_sliding_axis){3, 1, 0, 1, 13, 11};
    layers[1].axes[1] = (ws_sliding_axis){3, 1, 3, 1, 6, 9};
    for (int bytes = 16; bytes <= 4 * ws_vector_unit_for(0, WS_F32).lanes; bytes *= 2) {
        for (size_t i = bytes == 16; i < COUNT(layers) - (bytes == 16); i++)
            for (ws_op op = WS_CONV; op <= WS_CONV_TO_WEIGHT; op++) {
                add(layers[i], op, false);
                ws_sliding_kernel *kernel = &kernels[kernel_count - 1];
                const ws_shape weight = ws_sliding_shape(&layers[i], WS_ROLE_W);
                if (i == 1)
                    lay_out(&weight, (layout)draw(LAYOUTS), kernel->strides[op == WS_CONV_TO_WEIGHT ? 2 : 1]);
                kernel->may_transform = true;
                CU_ASSERT(ws_suits_winograd(&(ws_writer){.unit = ws_vector_unit_for(bytes, WS_F32)}, kernel));
            }
        check_added(bytes);
    }
}

static ws_sliding_axis random_axis(bool pooling)
{
    ws_sliding_axis axis = {1 + draw(4), 1 + draw(3), draw(4), 1 + draw(2), 1 + draw(11), 1 + draw(9)};
    if (!pooling) return axis;
    axis.padding %= axis.taps;
    axis.x_size += axis.dilation;
    axis.y_size = 1 + draw((axis.x_size + axis.padding - 1) / axis.stride + 1);
    return axis;
}

static void convolves_any_window_and_layout_at_every_vector_width(void)
{
    static const int64_t channels[] = {1, 1, 2, 3, 16, 21};
    for (int bytes = 16; bytes <= 4 * ws_vector_unit_for(0, WS_F32).lanes; bytes *= 2) {
        for (int i = 0; i < 9; i++) {
            int64_t groups = draw(2) ? 1 : channels[draw(6)], from = channels[draw(6)],
                    to = channels[draw(6)];
            if (groups > 3) from = to = 1;
            ws_sliding s = {WS_CONV,     draw(3) ? WS_F32 : WS_F64, 1 + draw(3), groups * from,
                            groups * to, .groups = groups};
            s.axes[0] = random_axis(false);
            s.axes[1] = random_axis(false);
            add(s, WS_CONV + i % 3, true);
        }
        check_added(bytes);
    }
}

static void pools_with_ties_and_nans(void)
{
    const ws_sliding_axis halving = {2, 2, 0, 1, 6, 3};
    for (int i = 0; i < 12; i++) {
        int64_t channels = i < 4 ? 32 : 1 + draw(40);
        ws_sliding s = {WS_MAX_POOL, draw(3) ? WS_F32 : WS_F64, 1 + draw(3), channels, channels,
                        channels,    {halving, halving}};
        for (int axis = 0; i >= 2 && axis < 2; axis++)
            s.axes[axis] = random_axis(true);
        add(s, i % 2 ? WS_MAX_POOL : WS_MAX_UNPOOL, i >= 6);
    }
    check_added(0);
}

WS_SUITE("convolution", WS_TEST(convolves_the_layers_of_common_networks),
         WS_TEST(transforms_wide_layers_with_any_border),
         WS_TEST(convolves_any_window_and_layout_at_every_vector_width), WS_TEST(pools_with_ties_and_nans))
