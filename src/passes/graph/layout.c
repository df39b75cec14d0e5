/* Chooses each value's order of axes in memory. Wishes flow backward, from outputs and from operators that
 * need a layout. Then layouts flow forward: a value follows its operands, and the wish decides where they
 * disagree or where, as for a product, any layout is as cheap as another. */
#include <stdlib.h>

#include "ir/recurrent.h"
#include "ir/sliding.h"
#include "passes/graph/passes.h"

enum { FEW_CHANNELS = 4 };

typedef struct {
    bool wished; /* until the forward sweep passes it, its layout holds a wish */
    bool firm;   /* its layout comes from memory or from a kernel, so its readers should follow it */
} opinion;

typedef struct {
    const ws_graph *graph;
    ws_value *values;
    opinion *opinions;
} chooser;

/* Channels last for images, and row-major for weights. */
static ws_layout sliding_layout(const ws_graph *graph, ws_id id, int place)
{
    static const ws_layout channels_last = {.strides = {4, 1, 3, 2}};
    const ws_sliding sliding = ws_sliding_of(graph, id);
    const ws_sliding_role role = ws_sliding_role_of(sliding.op, place);
    const ws_shape shape = ws_sliding_shape(&sliding, role);
    return ws_dense_layout(&shape, role == WS_ROLE_W ? NULL : &channels_last);
}

static void wish(const chooser *choose, ws_id id, const ws_layout *like)
{
    if (choose->opinions[id].wished) return;
    ws_shape shape = ws_shape_of(choose->graph, id);
    choose->values[id].layout = ws_dense_layout(&shape, like);
    choose->opinions[id].wished = true;
}

static bool same_shape(const ws_graph *graph, ws_id a, ws_id b)
{
    ws_shape x = ws_shape_of(graph, a), y = ws_shape_of(graph, b);
    return ws_shape_equal(&x, &y);
}

/* Whether the operand's axes are the node's, so that one's order means something to the other. */
static bool shares_axes(const ws_graph *graph, ws_id id, int number)
{
    ws_op op = ws_op_of(graph, id);
    if (ws_is_sliding(op) || ws_is_recurrent(op) || ws_is_routine(op)) return false;
    if (ws_is_elementwise(op)) return same_shape(graph, id, ws_operand(graph, id, number));
    if (op == WS_VIEW || op == WS_MATMUL || op == WS_RESULT || op == WS_DELEGATE || op == WS_CHECK)
        return false;
    return number == 0 || op == WS_CONCAT;
}

static void pass_wishes_back(const chooser *choose, ws_id id)
{
    const ws_graph *graph = choose->graph;
    ws_op op = ws_op_of(graph, id);
    const ws_layout *own = choose->opinions[id].wished ? &choose->values[id].layout : NULL;
    ws_layout layout;
    if (op == WS_OUTPUT) {
        layout = ws_slot_layout(graph, id);
        wish(choose, ws_operand(graph, id, 0), &layout);
    } else if (ws_is_sliding(op)) {
        for (int i = 0; i < 2; i++) {
            layout = sliding_layout(graph, id, i);
            wish(choose, ws_operand(graph, id, i), &layout);
        }
    } else if (ws_is_recurrent(op) || ws_is_routine(op)) {
        for (int i = 0; i < ws_operand_count(graph, id); i++)
            wish(choose, ws_operand(graph, id, i), NULL);
    } else if (op == WS_VIEW) {
        ws_id source = ws_operand(graph, id, 0);
        if (own && ws_layout_behind(graph, id, own, &layout))
            wish(choose, source, &layout);
        else if (ws_op_of(graph, source) == WS_VIEW) /* the two did not compose, but may in memory */
            wish(choose, source, NULL);
    } else if (own && !ws_is_reduction(op) && op != WS_ARGMAX && op != WS_GATHER) {
        for (int i = 0; i < ws_operand_count(graph, id); i++)
            if (shares_axes(graph, id, i)) wish(choose, ws_operand(graph, id, i), own);
    }
}

static bool is_matrix(const ws_shape *shape, const ws_layout *layout)
{
    return layout->strides[shape->rank - 1] == 1 || layout->strides[shape->rank - 2] == 1;
}

static void follow_operands(const chooser *choose, ws_id id)
{
    const ws_graph *graph = choose->graph;
    ws_shape shape = ws_shape_of(graph, id);
    ws_layout chosen = choose->values[id].layout;
    opinion *own = &choose->opinions[id];
    for (int i = 0; i < ws_operand_count(graph, id); i++) {
        ws_id operand = ws_operand(graph, id, i);
        if (!choose->opinions[operand].firm || !shares_axes(graph, id, i)) continue;
        ws_layout offered = ws_dense_layout(&shape, &choose->values[operand].layout);
        if (own->firm && own->wished && !ws_layout_equal(&offered, &chosen)) return;
        if (!own->firm) chosen = offered;
        own->firm = true;
    }
    choose->values[id].layout = chosen;
}

static void settle(const chooser *choose, ws_id id)
{
    const ws_graph *graph = choose->graph;
    ws_shape shape = ws_shape_of(graph, id);
    ws_layout *layout = &choose->values[id].layout;
    opinion *own = &choose->opinions[id];
    if (!own->wished) *layout = ws_dense_layout(&shape, NULL);
    switch (ws_op_of(graph, id)) {
    case WS_INPUT:
        *layout = ws_slot_layout(graph, id);
        own->firm = !ws_layout_repeats(&shape, layout);
        break;
    case WS_VIEW: {
        ws_id source = ws_operand(graph, id, 0);
        ws_shape base = ws_shape_of(graph, source);
        ws_layout window = ws_window_of(graph, id);
        if (!ws_layout_through(&base, &choose->values[source].layout, &shape, &window, layout))
            *layout = window;
        own->firm = choose->opinions[source].firm && !ws_layout_repeats(&shape, layout);
        break;
    }
    case WS_MATMUL:
        if (!is_matrix(&shape, layout)) *layout = ws_dense_layout(&shape, NULL);
        own->firm = true;
        break;
    case WS_RECUR:
    case WS_RECUR_BACK:
    case WS_ATTEND:
    case WS_ATTEND_BACK:
    case WS_ORDER:
    case WS_RESULT:
        *layout = ws_dense_layout(&shape, NULL);
        own->firm = true;
        break;
    case WS_CONV:
    case WS_CONV_TO_INPUT:
    case WS_MAX_POOL:
    case WS_MAX_UNPOOL: /* a few channels fill no vector, so they may lie as they are wished */
        if (!own->wished || shape.sizes[1] > FEW_CHANNELS) *layout = sliding_layout(graph, id, 2);
        own->firm = true;
        break;
    default: follow_operands(choose, id);
    }
}

bool ws_choose_layouts(const ws_graph *graph, ws_value *values)
{
    chooser choose = {graph, values, calloc((size_t)ws_count(graph) + 1, sizeof(opinion))};
    if (!choose.opinions) return false;
    for (ws_id id = ws_count(graph) - 1; id >= 0; id--)
        pass_wishes_back(&choose, id);
    for (ws_id id = 0; id < ws_count(graph); id++)
        settle(&choose, id);
    free(choose.opinions);
    return true;
}
