/* Random graphs of every structure that the passes treat specially. Their arithmetic is exact in any order.
 */
#ifndef WS_TESTS_RANDOM_GRAPH_H
#define WS_TESTS_RANDOM_GRAPH_H

#include "sized_trial.h"

trial random_graph(uint64_t seed, int operations);
/* One whose sizes vary. It is valid, and exact, wherever random_symbols may put it. */
void random_sized_graph(sized_trial *sized, uint64_t seed, int operations);
void random_symbols(trial *test, int64_t symbols[SYMBOLS]);

/* A machine on which even tiny graphs are worth cutting into tiles. */
/* It takes whatever oneDNN can compute, however small. */
extern const ws_engine greedy_engine;

ws_target random_target(trial *test);

#endif
