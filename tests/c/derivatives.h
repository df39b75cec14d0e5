/* Checks reverse mode against finite differences. */
#ifndef WS_TESTS_DERIVATIVES_H
#define WS_TESTS_DERIVATIVES_H

#include "sample.h"

/* Whether the first and second derivatives of the f64 node `result` are right for every input of the sample.
 * Frees the sample's graph. */
bool derivatives_hold(sample *test, ws_id result);

#endif
