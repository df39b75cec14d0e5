/* Divides a graph between the host and the GPU.
 *
 * The host takes what depends on nothing of the GPU's and is either a single number or stored in host memory:
 * Adam's step counts and bias corrections, say. The two graphs exchange values through TRANSFERS, which are
 * extra slots numbered after the caller's. Neither graph writes the caller's host memory, so that a failed
 * run leaves it alone: a transfer holds each such output until the run has succeeded. */
#pragma once

#include "ir/graph.h"

typedef enum { WS_TRANSFER_UP, WS_TRANSFER_DOWN, WS_TRANSFER_KEPT } ws_transfer_route;

typedef struct {
    ws_transfer_route route; /* from the host's graph to the GPU's, from the GPU, or only on the host */
    int64_t bytes;
    int64_t output; /* the caller's slot that it is copied to, or WS_NONE */
} ws_transfer;

typedef struct {
    ws_graph host, device;           /* the host's is empty if it has nothing to do */
    WS_ARRAY(ws_transfer) transfers; /* in the order in which they are copied */
    int64_t slot_count;              /* the caller's */
    ws_id *renamed; /* for each of the caller's nodes, its node in the GPU's graph, or WS_NONE */
} ws_partition;

/* The graph must be verified, and `on_host` has an entry for each of its slots. In the GPU's graph, a product
 * of widened f16 or bf16 values takes them as they are, for the tensor cores; the verifier would not allow
 * it. Free the partition either way. */
ws_status ws_partition_graph(const ws_graph *graph, const bool *on_host, int64_t slot_count,
                             ws_partition *partition, ws_error *error);
void ws_partition_free(ws_partition *partition);
