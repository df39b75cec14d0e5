/* Short pieces of generated code, passed by value. The C and CUDA emitters share them. */
#pragma once

#include "passes/schedule/schedule.h"
#include "support/table.h"

typedef struct {
    char text[320];
} ws_code;

ws_code ws_code_of(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* The numbers that vary in one function, which a run hands it as the array `sizes`. Start it zeroed. */
typedef struct {
    WS_ARRAY(int64_t) numbers;
    bool failed;
} ws_size_list;

void ws_list_size(ws_size_list *list, int64_t number);       /* at its end */
size_t ws_place_of_size(ws_size_list *list, int64_t number); /* which is added if need be */
/* A plain number's digits, or else its entry in `sizes`, which is added if need be. */
ws_code ws_size_code(ws_size_list *list, int64_t number);

/* A pointwise operator's expression from the table, over operands of this dtype. */
ws_code ws_expression(ws_op op, ws_dtype dtype, const ws_code *operands);

/* What a reduction's line makes of two partial results. */
ws_code ws_combine(const ws_instruction *line, ws_code a, ws_code b);
/* An access's distance from its first element, as a sum over the indices iAXIS of `axes`, a bit mask. */
ws_code ws_sized_distance(ws_size_list *list, const ws_nest *nest, int access, unsigned axes);

/* The distinct functions of a file, told apart by their bodies or their names. Start it zeroed. */
typedef struct {
    WS_ARRAY(ws_text) texts;
    ws_table table;
} ws_function_set;

/* Takes `text`, and gives the number of its equal in the set. Returns its string if it is new, and the caller
 * then defines that function in `file`; else NULL. Failure shows in `file`. */
const char *ws_add_function(ws_function_set *set, ws_text text, int32_t *number, ws_text *file);
void ws_function_set_free(ws_function_set *set);
