#include "passes/graph/target.h"

#include <string.h>

#define NAME(id, name) name,
const char *const ws_fusion_names[WS_FUSION_COUNT] = {WS_FUSIONS(NAME)};

ws_status ws_parse_fusions(const char *names, unsigned *fusions, ws_error *error)
{
    *fusions = 0;
    while (names && *(names += strspn(names, ", "))) {
        size_t length = strcspn(names, ", ");
        unsigned named = length == 3 && !strncmp(names, "all", length) ? (1U << WS_FUSION_COUNT) - 1 : 0;
        for (int i = 0; i < WS_FUSION_COUNT; i++)
            if (strlen(ws_fusion_names[i]) == length && !strncmp(names, ws_fusion_names[i], length))
                named = 1U << i;
#define LISTED(id, name) ", " name
        if (!named)
            return ws_fail(error, WS_INVALID,
                           "no fusion is named \"%.*s\"; the names are all" WS_FUSIONS(LISTED), (int)length,
                           names);
        *fusions |= named;
        names += length;
    }
    return WS_OK;
}
