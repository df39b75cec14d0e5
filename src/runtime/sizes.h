/* What a program whose sizes vary keeps of its algebra: where it is right, and the numbers that a run needs.
 */
#pragma once

#include "ir/formulas.h"
#include "kernels/code.h"

/* Start it zeroed. */
typedef struct {
    ws_formulas guards, numbers;
    size_t guard_count;
    size_t *delegates; /* for each nest that is one, where its numbers start */
    int symbol_count;
    int64_t most_tuned[WS_MAX_SYMBOLS];
} ws_program_sizes;

enum { WS_FEW_VALUES = 2048 };

/* Room for one evaluation, which is on the stack unless there are many values. */
typedef struct {
    int64_t *values;
    int64_t few[WS_FEW_VALUES];
} ws_evaluation;

/* Replaces `near` with larger typical values, if a schedule for those would serve more sizes at next to no
 * cost to the present ones. Returns whether it did. */
bool ws_aim_higher(const ws_algebra *algebra, const ws_schedule *schedule, const ws_target *target,
                   int64_t *near);

/* `numbers` is the emitter's list. The delegates' are added to it. False if memory runs out. */
bool ws_keep_sizes(ws_program_sizes *sizes, const ws_algebra *algebra, const ws_schedule *schedule,
                   ws_size_list *numbers);
void ws_program_sizes_free(ws_program_sizes *sizes);

/* Both fail with WS_INVALID at symbols that the program does not fit, or with WS_NO_MEMORY. */
ws_status ws_check_sizes(const ws_program_sizes *sizes, const int64_t *symbols);
/* End the evaluation either way. */
ws_status ws_evaluate_sizes(const ws_program_sizes *sizes, const int64_t *symbols, ws_evaluation *evaluation);
void ws_end_evaluation(ws_evaluation *evaluation);

bool ws_sizes_are_tuned_for(const ws_program_sizes *sizes, const int64_t *symbols);
