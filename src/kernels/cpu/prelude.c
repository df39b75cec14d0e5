#include "kernels/cpu/prelude.h"

#include "kernels/cpu/onednn.h"

#define QUOTED(...) #__VA_ARGS__
#define EXPANDED_AND_QUOTED(...) QUOTED(__VA_ARGS__)

/* The build makes these from the files in prelude/. */
extern const char ws_prelude_vector[], ws_prelude_narrow[], ws_prelude_elementary[];

void ws_emit_prelude(ws_text *text, unsigned needs)
{
    ws_print(text, "%s\n", ws_prelude_vector);
    if (needs & WS_NEEDS_NARROW) ws_print(text, "%s\n", ws_prelude_narrow);
    if (needs & WS_NEEDS_ELEMENTARY) ws_print(text, "%s\n", ws_prelude_elementary);
    ws_print(text, "typedef %s ws_onednn;\n\n", EXPANDED_AND_QUOTED(WS_ONEDNN_TABLE));
}
