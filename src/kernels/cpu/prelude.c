#include "kernels/cpu/prelude.h"

#include <string.h>

#include "kernels/cpu/onednn.h"

#define QUOTED(...) #__VA_ARGS__
#define EXPANDED_AND_QUOTED(...) QUOTED(__VA_ARGS__)

/* The build makes these from the files in prelude/. */
extern const char ws_prelude_vector[], ws_prelude_narrow[], ws_prelude_elementary[];

static bool mentions_any(const char *code, const char *const *names)
{
    for (; *names; names++)
        if (strstr(code, *names)) return true;
    return false;
}

unsigned ws_prelude_needs(const char *code)
{
    static const char *const narrow[] = {"_u8",  "_i8",   "_i16",  "_f16",   "_bf16", "_vu8",
                                         "_vi8", "_vi16", "_vf16", "_vbf16", NULL};
    static const char *const elementary[] = {"ws_exp",   "ws_log",      "ws_sin_", "ws_cos_",
                                             "ws_tanh_", "ws_sigmoid_", "ws_erf_", "ws_pow_",
                                             "ws_fmod_", "ws_atan2_",   NULL};
    return (mentions_any(code, narrow) ? WS_NEEDS_NARROW : 0) |
           (mentions_any(code, elementary) ? WS_NEEDS_ELEMENTARY : 0);
}

void ws_emit_prelude(ws_text *text, unsigned needs)
{
    ws_print(text, "%s\n", ws_prelude_vector);
    if (needs & WS_NEEDS_NARROW) ws_print(text, "%s\n", ws_prelude_narrow);
    if (needs & WS_NEEDS_ELEMENTARY) ws_print(text, "%s\n", ws_prelude_elementary);
    ws_print(text, "typedef %s ws_onednn;\n\n", EXPANDED_AND_QUOTED(WS_ONEDNN_TABLE));
}
