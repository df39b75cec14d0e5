/* Recurrences as their definitions read: the oracle for the reference evaluator and the simulator. */
#ifndef WS_TESTS_REFERENCE_RECURRENT_H
#define WS_TESTS_REFERENCE_RECURRENT_H

#include "ir/recurrent.h"

/* All are row-major, and `result` starts as zeros. */
void reference_recur(const ws_recurrence *recurrence, long double *const *operands, long double *result);

#endif
