/* Convolution and pooling as nests. The domain is the images, then blocks of channels that can be computed
 * apart, then the other axes of x, y and w in turn. Of those only rows can be cut; the rest say what a tile
 * touches. */
#pragma once

#include "ir/sliding.h"
#include "passes/schedule/schedule.h"

/* Gives its domain to a nest whose three accesses have strides over their own shapes, and restates them over
 * it. */
void ws_shape_sliding_nest(const ws_graph *graph, const ws_target *target, ws_nest *nest);

/* The part of the nest that has these `sizes`. */
ws_sliding_kernel ws_sliding_part(const ws_graph *graph, const ws_nest *nest, const int64_t *sizes);

double ws_sliding_cost(const ws_graph *graph, const ws_nest *nest); /* of its arithmetic, as in cost.h */
/* What each tile spends on rearranging an operand, or the result, that is not cut. */
double ws_sliding_tile_cost(const ws_nest *nest, const ws_access *access, int axis);
