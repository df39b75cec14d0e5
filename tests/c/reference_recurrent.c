#include "reference_recurrent.h"

#include <math.h>
#include <stdlib.h>

typedef long double number;

static number sigmoid(number x)
{
    return 1 / (1 + expl(-x));
}

static int64_t steps_of(const ws_recurrence *r)
{
    return r->counts ? r->counts : r->rows / r->batch;
}

static int64_t count_at(const ws_recurrence *r, number *const *operands, int64_t step)
{
    return r->counts ? (int64_t)operands[WS_COUNTS_OPERAND][step] : r->batch;
}

static bool counts_are_valid(const ws_recurrence *r, number *const *operands)
{
    int64_t rows = 0;
    for (int64_t step = 0; step < steps_of(r); step++) {
        const int64_t count = count_at(r, operands, step);
        if (count < 1 || (step ? count > count_at(r, operands, step - 1) : count != r->batch)) return false;
        rows += count;
    }
    return rows == r->rows;
}

static void go_forward(const ws_recurrence *r, number *const *operands, number *result, int64_t row,
                       int64_t sequence)
{
    const int64_t width = r->width, gates = ws_cells[r->cell].gates, saves = ws_cells[r->cell].saved;
    number *state = result + ws_section_start(r, WS_ENDS) + sequence * width;
    number *previous = result + ws_section_start(r, WS_PREVIOUS) + row * width;
    for (int64_t j = 0; j < width; j++)
        previous[j] = state[j];
    for (int64_t j = 0; j < width; j++) {
        number x[4] = {0}, share[4] = {0}, saved[6] = {0};
        for (int64_t gate = 0; gate < gates; gate++) {
            x[gate] = operands[0][(row * gates + gate) * width + j];
            share[gate] = operands[2][gate * width + j];
            for (int64_t k = 0; k < width; k++)
                share[gate] += previous[k] * operands[1][(gate * width + j) * width + k];
            saved[gate] = sigmoid(x[gate] + share[gate]);
        }
        if (r->cell == WS_CELL_LSTM) {
            number *c = &state[r->batch * width + j];
            saved[2] = tanhl(x[2] + share[2]);
            saved[4] = *c;
            *c = saved[1] * *c + saved[0] * saved[2];
            saved[5] = tanhl(*c);
            state[j] = saved[3] * saved[5];
        } else if (r->cell == WS_CELL_GRU) {
            saved[2] = tanhl(x[2] + saved[0] * share[2]);
            saved[3] = share[2];
            state[j] = (1 - saved[1]) * saved[2] + saved[1] * previous[j];
        } else {
            state[j] = r->cell == WS_CELL_TANH ? tanhl(x[0] + share[0]) : fmaxl(x[0] + share[0], 0);
        }
        result[row * width + j] = state[j];
        for (int64_t i = 0; r->saves && i < saves; i++)
            result[ws_section_start(r, WS_SAVED) + (row * saves + i) * width + j] = saved[i];
    }
}

static void go_back(const ws_recurrence *r, number *const *operands, number *result, int64_t row,
                    int64_t sequence)
{
    const int64_t width = r->width, gates = ws_cells[r->cell].gates, saves = ws_cells[r->cell].saved;
    number *to_state = result + ws_section_start(r, WS_TO_INITIAL) + sequence * width;
    number *to_x = result + row * gates * width;
    number *to_share = to_x + (r->cell == WS_CELL_GRU ? ws_section_start(r, WS_TO_SHARE) : 0);
    for (int64_t j = 0; j < width; j++) {
        const number to_h = to_state[j] + operands[2][row * width + j], h = operands[0][row * width + j];
        number s[6] = {0};
        for (int64_t i = 0; i < saves; i++)
            s[i] = operands[0][ws_section_start(r, WS_SAVED) + (row * saves + i) * width + j];
        to_state[j] = 0;
        if (r->cell == WS_CELL_LSTM) {
            number *to_c = &to_state[r->batch * width + j];
            *to_c += to_h * s[3] * (1 - s[5] * s[5]);
            to_x[j] = *to_c * s[2] * s[0] * (1 - s[0]);
            to_x[width + j] = *to_c * s[4] * s[1] * (1 - s[1]);
            to_x[2 * width + j] = *to_c * s[0] * (1 - s[2] * s[2]);
            to_x[3 * width + j] = to_h * s[5] * s[3] * (1 - s[3]);
            *to_c *= s[1];
        } else if (r->cell == WS_CELL_GRU) {
            const number previous = operands[0][ws_section_start(r, WS_PREVIOUS) + row * width + j];
            const number to_n = to_x[2 * width + j] = to_h * (1 - s[1]) * (1 - s[2] * s[2]);
            to_share[j] = to_x[j] = to_n * s[3] * s[0] * (1 - s[0]);
            to_share[width + j] = to_x[width + j] = to_h * (previous - s[2]) * s[1] * (1 - s[1]);
            to_share[2 * width + j] = to_n * s[0];
            to_state[j] = to_h * s[1];
        } else {
            to_x[j] = to_h * (r->cell == WS_CELL_TANH ? 1 - h * h : h > 0);
        }
    }
    for (int64_t k = 0; k < gates * width; k++)
        for (int64_t j = 0; j < width; j++)
            to_state[j] += to_share[k] * operands[1][k * width + j];
}

void reference_recur(const ws_recurrence *r, number *const *operands, number *result)
{
    if (!counts_are_valid(r, operands)) return;
    const bool is_forward = r->op == WS_RECUR;
    for (int64_t i = 0; i < ws_cells[r->cell].states * r->batch * r->width; i++)
        result[ws_section_start(r, is_forward ? WS_ENDS : WS_TO_INITIAL) + i] = operands[3][i];
    for (int64_t turn = 0; turn < steps_of(r); turn++) {
        const int64_t step = r->reversed == is_forward ? steps_of(r) - 1 - turn : turn;
        int64_t row = 0;
        for (int64_t before = 0; before < step; before++)
            row += count_at(r, operands, before);
        for (int64_t sequence = 0; sequence < count_at(r, operands, step); sequence++)
            (is_forward ? go_forward : go_back)(r, operands, result, row + sequence, sequence);
    }
}
