/* Random graphs of every structure that the passes treat specially. Their arithmetic is exact in any order.
 */
#ifndef WS_TESTS_RANDOM_GRAPH_H
#define WS_TESTS_RANDOM_GRAPH_H

#include "trial.h"

trial random_graph(uint64_t seed, int operations);

/* A machine on which even tiny graphs are worth cutting into tiles. */
ws_target random_target(trial *test);

#endif
