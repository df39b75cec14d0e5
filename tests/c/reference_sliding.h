/* Convolution and pooling as their definitions read: the oracle for the reference evaluator and the kernels.
 */
#ifndef WS_TESTS_REFERENCE_SLIDING_H
#define WS_TESTS_REFERENCE_SLIDING_H

#include "ir/sliding.h"

/* All three are row-major. */
void reference_slide(const ws_sliding *sliding, const long double *a, const long double *b,
                     long double *result);

#endif
