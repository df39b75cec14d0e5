/* The `.grad` of leaves. The caller has hidden our modes. */
#pragma once

#include "capture/session/session.h"

/* Whether a gradient of this layout can be added to the leaf here, rather than by PyTorch's engine. */
int ws_can_accumulate(PyObject *leaf, const ws_tensor_desc *gradient);
int ws_accumulate(ws_session *session, PyObject *leaf, ws_id gradient);

/* Sets `.grad` to None. A large gradient that nothing else holds is kept for ws_accumulate to fill again. */
int ws_clear_grad(ws_session *session, PyObject *leaf);
