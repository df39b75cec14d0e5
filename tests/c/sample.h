/* A graph with data for its inputs, so that a test can read any node's value. Start it zeroed. */
#ifndef WS_TESTS_SAMPLE_H
#define WS_TESTS_SAMPLE_H

#include "ir/build.h"

enum { SAMPLE_INPUTS = 8, SAMPLE_ELEMENTS = 512 };

typedef struct {
    ws_graph graph;
    int count;
    ws_id inputs[SAMPLE_INPUTS];
    double data[SAMPLE_INPUTS][SAMPLE_ELEMENTS];
    uint64_t seed;
} sample;

/* A shape of rank 1 or more:  SIZES(2, 3) */
#define SIZES(...) (&(ws_shape){sizeof((int64_t[]){__VA_ARGS__}) / sizeof(int64_t), {__VA_ARGS__}})

double sample_uniform(sample *from, double low, double high);
/* Both append an f64 INPUT. */
ws_id sample_random(sample *from, const ws_shape *shape, double low, double high);
ws_id sample_given(sample *from, const ws_shape *shape, const double *values);
/* Verifies the graph and evaluates one node into `values`, in row-major order. */
void sample_read(sample *from, ws_id id, double *values);
/* Whether the node is within `tolerance` of `expected`, relative to the larger of 1 and its size. */
bool sample_near(sample *from, ws_id id, const double *expected, double tolerance);

#endif
