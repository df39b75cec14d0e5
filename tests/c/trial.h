/* A graph with memory for its slots, to run in some way and compare with the reference. A failure ends the
 * test. */
#ifndef WS_TESTS_TRIAL_H
#define WS_TESTS_TRIAL_H

#include "runtime/cpu/program.h"

/* Start it zeroed, with a seed. */
typedef struct {
    ws_graph graph;
    int64_t slots;
    uint64_t seed;
    bool exact; /* inputs are small integers and results must be equal; else they are in (0, 1) and close */
} trial;

typedef ws_status (*trial_runner)(const void *subject, const ws_bindings *bindings);

uint64_t trial_random(trial *test, uint64_t limit); /* below `limit` */

#define SHAPE(...) (&(ws_shape){sizeof((int64_t[]){__VA_ARGS__}) / sizeof(int64_t), {__VA_ARGS__}})
ws_id trial_input(trial *test, ws_dtype dtype, const ws_shape *shape); /* row-major; integers are 0 to 3 */
void trial_output(trial *test, ws_id value, ws_id overwrites);

/* Whether `run` leaves all memory as the reference does, and ends as it does. The delegate negates each
 * operand into the result of that number, and fails if its slot is odd. Outputs that overlap do so with the
 * first input. */
bool trial_agrees(trial *test, trial_runner run, const void *subject, int threads);

/* Compiles the graph and checks it with one thread and with three. The caller frees the program. */
ws_program *trial_compile(trial *test, const ws_target *target);

#endif
