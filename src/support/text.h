/* A growing string with indentation, for dumps and generated code. Start it zeroed.
 * It remembers running out of memory in `failed`, so callers check once at the end. */
#pragma once

#include "support/array.h"

#include <stdint.h>

typedef struct {
    WS_ARRAY(char) bytes; /* NUL-terminated once anything is written */
    int depth;
    bool failed;
} ws_text;

#define WS_PRINTF __attribute__((format(printf, 2, 3)))
void ws_print(ws_text *text, const char *format, ...) WS_PRINTF; /* no indent, no newline */
void ws_line(ws_text *text, const char *format, ...) WS_PRINTF;  /* one indented line */
void ws_open(ws_text *text, const char *format, ...) WS_PRINTF;  /* a line ending in "{" */
void ws_close(ws_text *text);
void ws_close_levels(ws_text *text, int levels);
void ws_print_numbers(ws_text *text, const char *separator, const int64_t *numbers, int count);
const char *ws_text_string(const ws_text *text);
void ws_text_free(ws_text *text);
