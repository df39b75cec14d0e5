/* The libFuzzer target for saved graphs: `make fuzz-graph`. Whatever the reader accepts must survive being
 * written and read again, and must give a C project or an error. */
#include <assert.h>
#include <stdlib.h>
#include <string.h>

#include "export/project.h"

#define DIGITS "0123456789"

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

size_t LLVMFuzzerMutate(char *bytes, size_t length, size_t most);

/* Few mutations of bytes leave a valid graph. So half of them change a number instead: once, or everywhere.
 */
size_t LLVMFuzzerCustomMutator(char *bytes, size_t length, size_t most, unsigned seed)
{
    static const long numbers[] = {0, 1, 2, 3, 4, 5, 7, 8, 16, 17, 64, 257, 1000, 46340, 1 << 24, INT32_MAX};
    if (!length || rand_r(&seed) % 2) return LLVMFuzzerMutate(bytes, length, most);
    ws_text old = {0}, new = {0};
    ws_print(&old, "%.*s", (int)length, bytes);
    const char *text = ws_text_string(&old), *chosen = text + (size_t)rand_r(&seed) % (strlen(text) + 1);
    chosen += strcspn(chosen, DIGITS);
    long from = strtol(chosen, NULL, 10), to = numbers[rand_r(&seed) % (rand_r(&seed) % 2 ? 8 : 16)];
    bool everywhere = rand_r(&seed) % 2;
    for (char *next = (char *)text; *next;) {
        const char *number = next + strcspn(next, DIGITS);
        ws_print(&new, "%.*s", (int)(number - next), next);
        long value = strtol(number, &next, 10);
        bool is_listed = number > text && strchr("[{,-", number[-1]);
        if (*number)
            ws_print(&new, "%ld", (everywhere ? value == from && is_listed : number == chosen) ? to : value);
    }
    length = new.bytes.count < most ? new.bytes.count : most;
    memcpy(bytes, ws_text_string(&new), length);
    ws_text_free(&old);
    ws_text_free(&new);
    return length;
}
