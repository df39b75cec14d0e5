/* A trial whose sizes vary. Its graph is built with the handles of ir/numbers.h, between `begin` and `end`.
 */
#ifndef WS_TESTS_SIZED_TRIAL_H
#define WS_TESTS_SIZED_TRIAL_H

#include "ir/algebra.h"
#include "trial.h"

enum { SYMBOLS = 3 };

/* Start it zeroed, but for the trial's seed and the sizing's example. */
typedef struct {
    trial test;
    ws_sizing sizing;
    ws_algebra *algebra;
    int64_t n[SYMBOLS]; /* a handle for each symbol, which is at least 1 */
} sized_trial;

#define AT(...) ((const int64_t[SYMBOLS]){__VA_ARGS__})

void sized_begin(sized_trial *sized);
ws_id sized_const(ws_graph *graph, ws_dtype dtype, int64_t number);
/* Fills the sizing, and leaves the graph at its example. */
void sized_end(sized_trial *sized);
/* Makes these symbols the example, and puts the graph there. */
void sized_move(sized_trial *sized, const int64_t *symbols);
void sized_free(sized_trial *sized);

/* For the example as it stands. */
ws_program *sized_compile(sized_trial *sized, const ws_target *target);
/* Moves the trial, and says whether the program fits there and agrees with the reference. */
bool sized_agrees(sized_trial *sized, ws_program *program, const int64_t *symbols, int threads);

#endif
