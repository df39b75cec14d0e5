/* Draws a dropout mask from a generator of PyTorch's, which makes one word at a time and so takes much
 * longer. python/wholestep/capture/learn/masks.py checks that the two agree. */
#pragma once

#include "capture/torch/host.h"

/* draw_mask(mask, chance, generator): False, with the generator as it was, if PyTorch must. */
PyObject *ws_draw_mask_from(PyObject *module, PyObject *args);
