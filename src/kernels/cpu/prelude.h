/* The prelude: the headers in prelude/, pasted at the top of generated code. prelude/vector.h lists what
 * they offer. Only the parts in use are pasted, because parsing them is much of a small program's build. */
#ifndef WS_KERNELS_CPU_PRELUDE_H
#define WS_KERNELS_CPU_PRELUDE_H

#include "support/text.h"

/* Parts besides vector.h, which is always pasted. */
enum {
    WS_NEEDS_NARROW = 1,     /* the dtypes u8, i8, i16, f16 and bf16 */
    WS_NEEDS_ELEMENTARY = 2, /* exp, log, tanh, pow and the other functions of libm */
    WS_NEEDS_ALL = 3,
};

/* The parts whose names appear in `code`: emit a program's body first, then ask. */
unsigned ws_prelude_needs(const char *code);

/* Also declares `ws_onednn`, the table of onednn.h. */
void ws_emit_prelude(ws_text *text, unsigned needs);

#endif
