/* The prelude: the headers in prelude/, pasted at the top of generated code. prelude/vector.h lists what
 * they offer. Only the parts in use are pasted, because parsing them is much of a small program's build. */
#ifndef WS_KERNELS_CPU_PRELUDE_H
#define WS_KERNELS_CPU_PRELUDE_H

#include "ir/ops.h"
#include "support/text.h"

/* `needs` has the WS_NEEDS bits of the operators and dtypes in use. Also declares onednn.h's `ws_onednn`. */
void ws_emit_prelude(ws_text *text, unsigned needs);

#endif
