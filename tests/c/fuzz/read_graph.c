/* The libFuzzer target for saved graphs: `make fuzz-graph`. Whatever the reader accepts must survive being
 * written and read again, and must give a C project or an error. */
#include <assert.h>
#include <stdlib.h>
#include <string.h>

#include "export/project.h"

static void use(const ws_saved *saved, int threads)
{
    ws_text text = {0};
    ws_saved again = {0};
    ws_error error;
    ws_saved_write(saved, &text);
    ws_status status = ws_saved_read(text.bytes.items, text.bytes.count, &again, &error);
    assert(status == WS_OK && ws_graph_equal(&saved->graph, &again.graph));
    ws_saved_free(&again);
    ws_text_free(&text);

    ws_project project = {0};
    ws_target target = {.threads = threads, .cache_bytes = 4096};
    (void)ws_project_write(saved, &target, "step", &project, &error);
    ws_project_free(&project);
}

/* From memory of exactly this size, so that ASan sees a read past its end. */
static void try_reading(const char *bytes, size_t length)
{
    char *exact = memcpy(malloc(length ? length : 1), bytes, length);
    ws_saved saved = {0};
    ws_error error;
    if (ws_saved_read(exact, length, &saved, &error) == WS_OK) use(&saved, 1 + (int)(length % 3));
    ws_saved_free(&saved);
    free(exact);
}

int LLVMFuzzerTestOneInput(const char *bytes, size_t length)
{
    try_reading(bytes, length);
    /* No mutation would get past the checksum, so it is made anew. */
    ws_text sealed = {0};
    ws_print(&sealed, "%.*s", (int)length, bytes);
    const char *seal = strstr(ws_text_string(&sealed), "\nsha256 ");
    if (seal) sealed.bytes.count = (size_t)(seal + 1 - sealed.bytes.items);
    ws_saved_seal(&sealed);
    try_reading(sealed.bytes.items, sealed.bytes.count);
    ws_text_free(&sealed);
    return 0;
}
