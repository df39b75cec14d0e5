/* Convolutions and poolings with their gradients, as trials. */
#ifndef WS_TESTS_RANDOM_LAYER_H
#define WS_TESTS_RANDOM_LAYER_H

#include "ir/sliding.h"
#include "sized_trial.h"

/* Its inputs are row-major, unless they may have `any_layout`. */
void add_layer(trial *test, bool any_layout, ws_sliding sliding);
/* One in which some of the images, heights and widths vary. It is valid wherever random_symbols may put it.
 */
void random_layer(sized_trial *sized, uint64_t seed);

#endif
