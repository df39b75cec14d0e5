/* Building, tidying and joining the nests that are loops. */
#pragma once

#include "passes/schedule/schedule.h"

ws_nest ws_empty_loop(ws_id node, int rank, const int64_t *sizes, unsigned reduced);

/* Appends an instruction, with its access if it has one, and returns its number: that of an equal one if the
 * loop has it, or of the value stored if it loads what the loop stores. WS_NONE if memory runs out. */
int32_t ws_loop_add(ws_nest *loop, ws_instruction line, const ws_access *access);

/* Points `access` at a new buffer in the arena, which holds the points of `loop` in row-major order. */
bool ws_loop_add_buffer(ws_schedule *schedule, const ws_nest *loop, ws_dtype dtype, ws_access *access);
/* Adds a line that loads `from`, and one that stores it, or reduces it by `op`, at `to`. */
bool ws_loop_add_move(const ws_schedule *schedule, ws_nest *loop, ws_op op, ws_access from, ws_access to);

/* Sorts the axes into memory order, drops those of size 1 and joins those that every access walks as one. */
void ws_loop_tidy(ws_nest *loop);

/* Undoes a join: splits the axis along which `access` crosses multiples of `period`. False if none can be. */
bool ws_loop_split(ws_nest *loop, const ws_access *access, int64_t period);

/* Whether the access has a different element for each point. */
bool ws_access_is_full(const ws_nest *nest, const ws_access *access);
bool ws_access_same(const ws_access *a, const ws_access *b);

/* Builds in `joined` a loop that does `first` and then `second` point by point, pairing the points at which
 * they touch the same element of `buffer`. WS_UNSUPPORTED if that would change the result. */
ws_status ws_loop_join(const ws_nest *first, const ws_nest *second, int32_t buffer, ws_nest *joined);

/* Removes the stores to buffers that are not `needed`, and whatever only they used. */
bool ws_loop_drop_stores(ws_nest *loop, const bool *needed);
