/* The operators that carry a state along sequences: the part of one recurrent layer and direction that
 * cannot be done for all steps at once, and its backward pass.
 *
 * The ROWS are those of the first step, then those of the second, and so on. Each step has a row for every
 * sequence of the batch. Or, if there is a fifth operand, `counts` [steps] of i64, step t has rows only for
 * the first counts[t] sequences, as in a PackedSequence. Unless the counts begin with the batch, never rise,
 * stay positive and add up to the rows, the result is all zeros.
 *
 *     RECUR       (x [rows, gates * width], w [gates * width, width], bias [gates * width],
 *                  initial [states, batch, width])
 *     RECUR_BACK  (a RECUR that saves, w, the gradient of its OUTPUTS, the gradient of its ENDS)
 *
 * x is the input's share of the gates, and h w' + bias is the state's. The cells combine them as PyTorch's
 * do. All are f32 or f64, and none is empty. A result has one axis, and is its SECTIONS end to end. */
#pragma once

#include "ir/graph.h"

/* attrs: [cell, reversed, saves] */
enum { WS_RECURRENCE_ATTRS = 3 };

/* clang-format off */
#define WS_CELLS(X) /* id, name, gates, states, how many widths a row saves */ \
    X(TANH, "tanh", 1, 1, 0) \
    X(RELU, "relu", 1, 1, 0) \
    X(GRU, "gru", 3, 1, 4)   /* the gates r, z and n, and the state's share of n */ \
    X(LSTM, "lstm", 4, 2, 6) /* the gates i, f, g and o, the old c, and the tanh of the new */

typedef enum {
#define WS_ID(id, ...) WS_CELL_##id,
    WS_CELLS(WS_ID)
#undef WS_ID
    WS_CELL_COUNT
} ws_cell;
/* clang-format on */

typedef struct {
    const char *name;
    int64_t gates, states, saved;
} ws_cell_info;

extern const ws_cell_info ws_cells[WS_CELL_COUNT];

typedef enum {
    /* Of a RECUR. Only the first two have derivatives. */
    WS_OUTPUTS,  /* [rows, width]: h after each row */
    WS_ENDS,     /* [states, batch, width]: each sequence's state after the last of its rows to be taken */
    WS_PREVIOUS, /* [rows, width]: h before each row */
    WS_SAVED,    /* [rows, saved * width], or empty unless it saves */
    /* Of a RECUR_BACK: gradients. */
    WS_TO_X,
    WS_TO_INITIAL,
    WS_TO_SHARE, /* of h w' + bias. It is empty unless the cell is a GRU: for the others it equals TO_X */
} ws_section;

enum { WS_COUNTS_OPERAND = 4 };

typedef struct {
    ws_op op;
    ws_dtype dtype;
    ws_cell cell;
    bool reversed, saves;
    int64_t rows, batch, width;
    int64_t counts; /* how many, or 0 without that operand */
} ws_recurrence;

static inline bool ws_is_recurrent(ws_op op)
{
    return op == WS_RECUR || op == WS_RECUR_BACK;
}

ws_shape ws_section_shape(const ws_recurrence *recurrence, ws_section section);
int64_t ws_section_start(const ws_recurrence *recurrence, ws_section section);

ws_recurrence ws_recurrence_of(const ws_graph *graph, ws_id id);
ws_id ws_recur(ws_graph *graph, const ws_recurrence *recurrence, const ws_id *operands);
ws_id ws_section_of(ws_graph *graph, ws_id id, ws_section section); /* a view */
bool ws_recurrence_valid(const ws_graph *graph, ws_id id);
